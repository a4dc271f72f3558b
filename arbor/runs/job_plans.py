"""From what a job is asked for to its tokens, options and number of steps."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.runs.origins import Origin
from arbor.sampling.chat import Conversation, Message
from arbor.sampling.sampler import completion_room
from arbor.store.datasets import Dataset, Example
from arbor.store.records import Job

# Each reply is stored with its whole prompt, so a long conversation counts many times.
MAX_STORED_TOKENS = 250_000_000
MAX_STEPS = 10_000_000
_KEPT_CHECKPOINTS = 3


@dataclass(frozen=True)
class Line:
    """Replies to train on, each with what came before it."""

    # Its file and number, for errors.
    place: str
    turns: list[tuple[Conversation, Message]]


@dataclass(frozen=True)
class JobOrder:
    job: Job
    training: Iterable[Line]
    validation: Iterable[Line]


@dataclass(frozen=True)
class JobPlan:
    job: Job
    options: RunOptions
    dataset: Dataset


def plan_job(order: JobOrder, origin: Origin) -> JobPlan:
    """Tokenises every line, which can take minutes."""
    training, tokens = _examples(order.training, origin)
    validation, _ = _examples(order.validation, origin)
    job = replace(order.job, examples=len(training), tokens=tokens)
    if job.steps > MAX_STEPS:
        raise InvalidInput(f"the job would take {job.steps:,} steps, and may take {MAX_STEPS:,}")

    asked = origin.options.model_dump(exclude_unset=True)
    usual_rate = (1e-5 if job.beta is None else 1e-6) * (10 if origin.options.adapter else 1)
    rate = asked.get("learning_rate", usual_rate) * job.learning_rate_multiplier
    defaults = {
        "lr_scheduler_type": "linear",
        "save_steps": job.steps_per_epoch,
        "save_total_limit": _KEPT_CHECKPOINTS,
    }
    options = RunOptions.parse(defaults | asked | {"learning_rate": rate, "max_steps": job.steps})
    return JobPlan(job, options, Dataset(training, validation))


def _examples(lines: Iterable[Line], origin: Origin) -> tuple[list[Raw], int]:
    """Also gives the number of tokens that carry loss."""
    examples, trained, stored = [], 0, 0
    for line in lines:
        try:
            turns = [_tokens(conversation, reply, origin) for conversation, reply in line.turns]
            trained += sum(len(completion) for _, completion in turns)
            stored += sum(len(prompt) + len(completion) for prompt, completion in turns)
            if stored > MAX_STORED_TOKENS:
                raise InvalidInput(
                    f"a file's replies and their prompts may have {MAX_STORED_TOKENS:,} tokens"
                )
        except InvalidInput as error:
            raise type(error)(f"{line.place}: {error}") from None
        examples.append(Example(turns).packed())
    return examples, trained


def _tokens(conversation: Conversation, reply: Message, origin: Origin) -> tuple[list[int], list[int]]:
    chat = origin.model.chat
    prompt, completion = chat.prompt(conversation), chat.turn(conversation, reply)
    if len(completion) > (room := completion_room(prompt, origin.model, origin.options)):
        raise InvalidInput(
            f"a reply has {len(completion)} tokens, but the context leaves room for {room} after its prompt"
        )
    return prompt, completion
