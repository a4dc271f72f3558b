"""Going on with a named run under other options."""

from dataclasses import dataclass
from typing import Any

from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.protocol.changes import Differences, differences
from arbor.runs.creation import NewRun
from arbor.runs.options import Resolved, default_rate, require_sound, resolve, without_effect
from arbor.sampling.models.model import Model
from arbor.store.records import RunRecord

# The options that belong to the model or to its adapter's shape.
_FIXED = {"lora", "lora_config", "quantization", "chat_template"}
# Options that affect neither training nor sampling. They keep their values if a request leaves them out.
_INCIDENTAL = {
    *("suffix", "resume", "save_steps", "save_total_limit", "micro_batch_tokens", "gradient_checkpointing"),
    *("report_to", "logging_steps", "log_completions", "profile_steps"),
}
# Options that decide what the trainer loads. Steps from before a change of these could not be replayed.
_OF_THE_TRAINER = {"teacher", "teacher_weight", "beta", "off_policy", "bf16", "fp32_head", "seed"}


@dataclass(frozen=True)
class Steering:
    """What a request to go on with a run changes."""

    options: RunOptions
    changed: Differences
    changed_in_loop: Differences
    # The new values of the record's fields.
    fields: dict[str, Any]

    @property
    def needs_saved_state(self) -> bool:
        return bool(self.changed.keys() & _OF_THE_TRAINER)

    def replaces_teacher_of(self, record: RunRecord) -> bool:
        return "teacher" in self.changed or self.options.has_teacher != bool(record.teacher)


def steering_for(new: NewRun, record: RunRecord, model: Model) -> Steering:
    """Raises if the run cannot go on as the request asks."""
    inherited = {name: record.options[name] for name, each in record.sources.items() if each == "checkpoint"}
    now = resolve({**new.layers, "checkpoint": inherited}, new.rates, model.size)
    names = _names_to_change(record, now)
    loop_options = record.loop_options | new.loop_options
    if loop_options.get("tries_rates") != record.loop_options.get("tries_rates"):
        names.append("learning_rate")
    has, wanted = RunOptions.parse(record.options).model_dump(), now.options.model_dump()
    options = RunOptions.parse(has | {name: wanted[name] for name in names})
    sources = record.sources | {name: now.sources.get(name, "default") for name in names}
    resolved = Resolved(options, {name: each for name, each in sources.items() if each != "default"})
    require_sound(resolved, model.size, model.context_length, record.earlier_steps)
    incidental = {name: value for name, value in record.asked.items() if name in _INCIDENTAL}
    fields = {
        "options": options.model_dump(),
        "sources": resolved.sources,
        "asked": incidental | dict(new.layers["request"]),
        "loop_options": loop_options,
        "default_learning_rate": default_rate(options.adapter, new.rates, model.size),
        "warnings": list(dict.fromkeys(record.warnings + without_effect(resolved))),
    }
    changed_in_loop = differences(
        record.loop_options, {name: loop_options[name] for name in record.loop_options}
    )
    return Steering(options, differences(has, options.model_dump()), changed_in_loop, fields)


def _names_to_change(record: RunRecord, now: Resolved) -> list[str]:
    """The options that a request gives another value than the last request did, or no longer gives.

    Asking for the same again changes nothing, so a rate that a rollback has lowered stays lowered.
    """
    given = {
        name
        for name, source in now.sources.items()
        if source == "request" or (source == record.sources.get(name, source) == "client" and name != "lora")
    }
    has, wanted = RunOptions.parse(record.options).in_full(), now.options.in_full()
    was_asked = RunOptions.parse(record.options | record.asked).in_full()
    names = sorted(given | (record.asked.keys() - _INCIDENTAL))
    changing = [name for name in names if wanted[name] not in (has[name], was_asked[name])]
    for name in _FIXED.intersection(changing):
        difference = f"not {wanted[name]!r}" if name in given else "which this call leaves out"
        raise InvalidInput(
            f"the run named {record.name!r} has {name} {was_asked[name]!r}, {difference}; "
            "choose another name, or ask for the same"
        )
    return changing
