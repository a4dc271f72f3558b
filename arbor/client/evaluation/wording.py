"""A report as people read it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from arbor.protocol.solving import one_line, some_of

if TYPE_CHECKING:
    from arbor.client.evaluation.report import Difference, Gain, ModelReport, Report

_PARTS_SHOWN, _NAME_CHARACTERS = 30, 40


def report_in_words(report: "Report") -> str:
    models, first = report.models, report.models[0]
    names = [f"model {number}" for number in range(1, len(models) + 1)]
    counted = f"{len(first.task_scores)} task(s), with {report.samples} sample(s) each"
    lines = [
        f"{name}: {each.model}" + (", in 4 bits" if each.quantization else "")
        for name, each in zip(names, models, strict=True)
    ]
    lines += [f"{counted}. A score of {report.pass_score:.3g} solves a task.", ""]
    lines += table([["", *names], *_rows(report)])
    for name, model, difference in zip(names[1:], models[1:], report.differences, strict=True):
        lines += ["", f"{name} against model 1: {gain_in_words(difference)}"]
        lines += [f"  {line}" for line in details(report, model, difference)]
    if report.samples > 1:
        lines += ["", _can_training_work(models[-1], names[-1])]
    return "\n".join(lines)


def gain_in_words(gain: "Gain") -> str:
    low, high = gain.interval
    return f"{gain.verdict}, {gain.difference:+.3f} ({low:+.3f} to {high:+.3f})"


def details(report: "Report", model: "ModelReport", difference: "Difference") -> list[str]:
    """Each reward's change, the tasks that changed, and a caveat if the gain is only partial credit."""
    first = report.models[0]
    lines = table(
        [_name(name), f"{first.rewards[name]:.3f} to {model.rewards[name]:.3f}", gain_in_words(gain)]
        for name, gain in difference.rewards.items()
    )
    for word, tasks in (("better", difference.better_tasks), ("worse", difference.worse_tasks)):
        if tasks:
            lines.append(f"{len(tasks)} task(s) got {word}: {some_of(tasks)}")
    before, after = (each.pass_at[1] * len(each.task_scores) for each in (first, model))
    lines.append(
        f"{before:.4g} of {len(first.task_scores)} task(s) were solved before, and {after:.4g} after, "
        f"at a pass_score of {report.pass_score:.3g}."
    )
    if model.quantization != first.quantization:
        lines.append(
            "Only one of the two is in 4 bits. To see what training alone did, give quantization=nf4."
        )
    if difference.stalled_rewards:
        lines.append(partial_credit(difference.stalled_rewards))
    elif difference.verdict == "better" and after <= before < len(first.task_scores):
        lines.append("The score rose, but no more tasks are solved. The gain may be all partial credit.")
    return lines


def partial_credit(stalled: Sequence[str]) -> str:
    names = " and ".join(map(_name, stalled))
    return f"The score rose, but {names} did not move. The model may only be collecting partial credit."


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _rows(report: "Report") -> list[list[str]]:
    models, samples = report.models, report.samples
    rows = [["score", *(_estimate(each.score, each.interval) for each in models)]]
    for name in dict.fromkeys(name for each in models for name in each.rewards):
        values = (f"{each.rewards[name]:.3f}" if name in each.rewards else "" for each in models)
        rows.append([f"  {_name(name)}", *values])
    shown = [k for k in models[0].pass_at if k == samples or k.bit_count() == 1]
    rows += [[f"pass@{k}", *(f"{each.pass_at[k]:.3f}" for each in models)] for k in shown]
    if samples > 1:
        for kind, label in (("always", "always"), ("mixed", "sometimes"), ("never", "never")):
            rows.append([f"{label} solved", *(str(each.tasks[kind]) for each in models)])
    rows.append(["failed rollouts", *(str(each.failed) for each in models)])
    parts = list(models[0].by.items())
    for value, part in parts[:_PARTS_SHOWN]:
        scores = (_estimate(each.by[value].score, each.by[value].interval) for each in models)
        rows.append([f"{_name(f'{report.by}={value}')} ({part.tasks})", *scores])
    if len(parts) > _PARTS_SHOWN:
        rows.append([f"and {len(parts) - _PARTS_SHOWN} more", *[""] * len(models)])
    return rows


def _can_training_work(model: "ModelReport", name: str) -> str:
    mixed, always, never = (model.tasks[kind] for kind in ("mixed", "always", "never"))
    if mixed:
        return f"Training learns from tasks that are sometimes solved, and {name} has {mixed} of those."
    if model.varied:
        return (
            f"No task is sometimes solved by {name}, so training could only follow partial credit at first."
        )
    cause = "too easy" if not never else "too hard" if not always else "either too easy or too hard"
    return f"Training {name} would learn nothing: each task's samples score alike, so the tasks are {cause}."


def _estimate(score: float, interval: Sequence[float]) -> str:
    return f"{score:.3f} ({interval[0]:.3f} to {interval[1]:.3f})"


def _name(text: str) -> str:
    return one_line(text, _NAME_CHARACTERS)
