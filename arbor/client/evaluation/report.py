"""What an evaluation finds: each model's scores, and how each differs from the first."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean

from arbor.client.evaluation.intervals import (
    Interval,
    Scale,
    difference_interval,
    scale_of,
    score_interval,
    verdict_of,
)
from arbor.client.evaluation.measurement import earned, failures_in, reward_means, task_means
from arbor.client.evaluation.wording import report_in_words
from arbor.client.rollouts.scores import RewardWeights, failure_score_among
from arbor.protocol import solving
from arbor.protocol.changes import Comparison
from arbor.protocol.evaluations import TaskScores


@dataclass(frozen=True, kw_only=True)
class Part:
    """A model's score on the tasks that share a value in the column `by`."""

    tasks: int
    score: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    model: str
    quantization: str | None
    score: float
    interval: Interval
    rewards: dict[str, float]
    # How many rollouts failed. Each counts with the failure score.
    failed: int
    # How many tasks were solved by all their samples, by none, and by some.
    tasks: dict[str, int]
    # How many tasks' samples did not all score alike. Only those would teach a run anything.
    varied: int
    # For each k, the chance that at least one of k samples solves a task.
    pass_at: dict[int, float]
    by: dict[str, Part]
    # Each task's mean score, in the order of the tasks.
    task_scores: list[float]


@dataclass(frozen=True, kw_only=True)
class Gain:
    """A model's mean advantage over the first model, task by task."""

    difference: float
    interval: Interval
    verdict: Comparison


@dataclass(frozen=True, kw_only=True)
class Difference(Gain):
    model: str
    rewards: dict[str, Gain]
    # The labels of the tasks that the model scores higher and lower on, with the largest changes first.
    better_tasks: list[str]
    worse_tasks: list[str]
    # The rewards that are still to be earned and stayed where they were, although the score rose.
    stalled_rewards: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    models: list[ModelReport]
    differences: list[Difference]
    samples: int
    # The column by which the scores are broken down.
    by: str | None
    # The score with which a rollout solves its task.
    pass_score: float

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __repr__(self) -> str:
        return report_in_words(self)


@dataclass(frozen=True, kw_only=True)
class Reporter:
    """Turns scores on one list of tasks into a report."""

    labels: Sequence[str]
    weights: RewardWeights
    # The user's values for these two. With None, they follow from the scores of all the models together.
    failure_score: float | None = None
    pass_score: float | None = None
    # The column that the scores are broken down by, and each task's value in it.
    by: str | None = None
    parts: Sequence[str] = ()
    quantizations: Mapping[str, str | None] = field(default_factory=dict)

    def report(self, measured: Sequence[tuple[str, TaskScores]], chosen_from: int = 1) -> Report:
        """`chosen_from` is among how many models the later ones were picked as the best on these tasks."""
        all_scores = [score for _, tasks in measured for score in earned(tasks)]
        ranges = solving.widened({}, ((solving.TOTAL, score) for score in all_scores))
        for _, tasks in measured:
            for name, means in tasks.rewards.items():
                ranges = solving.widened(ranges, ((name, mean) for mean in means if mean is not None))
        to_pass = solving.pass_score(ranges, self.weights) if self.pass_score is None else self.pass_score
        failure_score = failure_score_among(all_scores, self.failure_score)
        scales = {name: scale_of(*extremes) for name, extremes in ranges.items()}
        scale = scales[solving.TOTAL] = scale_of(*all_scores, failure_score, self.pass_score or 0)
        models = [self._of_model(name, tasks, failure_score, to_pass, scale) for name, tasks in measured]
        goals, differences = solving.goals(ranges, self.weights), []
        for model, (_, tasks) in zip(models[1:], measured[1:], strict=True):
            changes = _reward_changes(measured[0][1], tasks)
            changes[solving.TOTAL] = _changes(models[0].task_scores, model.task_scores)
            gains = {name: _gain(each, scales[name], chosen_from) for name, each in changes.items() if each}
            differences.append(self._difference(models[0], model, gains, goals))
        samples = len(measured[0][1].scores[0])
        return Report(models=models, differences=differences, samples=samples, by=self.by, pass_score=to_pass)

    def _of_model(
        self, name: str, tasks: TaskScores, failure_score: float, to_pass: float, scale: Scale
    ) -> ModelReport:
        means, samples = task_means(tasks, failure_score), len(tasks.scores[0])
        solved = Counter(
            sum(each is not None and each >= to_pass for each in scores) for scores in tasks.scores
        )
        always, never = solved[samples], solved[0]
        by_part = defaultdict[str, list[float]](list)
        for part, mean in zip(self.parts, means, strict=False):
            by_part[part].append(mean)
        return ModelReport(
            model=name,
            quantization=self.quantizations.get(name),
            score=fmean(means),
            interval=score_interval(means, scale),
            rewards=dict(reward_means(tasks)),
            failed=failures_in(tasks),
            tasks={"always": always, "never": never, "mixed": len(means) - always - never},
            varied=sum(len(set(scores)) > 1 for scores in tasks.scores),
            pass_at={k: _pass_at(k, samples, solved) for k in range(1, samples + 1)},
            by={
                part: Part(tasks=len(some), score=fmean(some), interval=score_interval(some, scale))
                for part, some in sorted(by_part.items(), key=lambda each: _naturally(each[0]))
            },
            task_scores=means,
        )

    def _difference(
        self, first: ModelReport, model: ModelReport, gains: dict[str, Gain], goals: Mapping[str, float]
    ) -> Difference:
        changes = _changes(first.task_scores, model.task_scores)
        largest_first = sorted(range(len(changes)), key=lambda task: -abs(changes[task]))
        gain, rewards = gains[solving.TOTAL], {name: gains[name] for name in first.rewards if name in gains}
        moved = {name: (first.rewards[name], model.rewards[name]) for name in rewards}
        return Difference(
            **vars(gain),
            model=model.model,
            rewards=rewards,
            better_tasks=[self.labels[task] for task in largest_first if changes[task] > 0],
            worse_tasks=[self.labels[task] for task in largest_first if changes[task] < 0],
            stalled_rewards=solving.stalled(moved, goals) if gain.difference > 0 else [],
        )


def _gain(changes: Sequence[float], scale: Scale, chosen_from: int) -> Gain:
    interval = difference_interval(changes, scale, chosen_from)
    return Gain(difference=fmean(changes), interval=interval, verdict=verdict_of(interval))


def _changes(before: Sequence[float | None], after: Sequence[float | None]) -> list[float]:
    """The change on each task that has a value for both models."""
    return [new - old for old, new in zip(before, after, strict=False) if old is not None and new is not None]


def _reward_changes(first: TaskScores, other: TaskScores) -> dict[str, list[float]]:
    return {name: _changes(before, other.rewards.get(name, [])) for name, before in first.rewards.items()}


def _naturally(text: str) -> list[str]:
    """A key that sorts 2 before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _pass_at(k: int, samples: int, solved: Counter[int]) -> float:
    """The unbiased estimate. `solved` counts the tasks by how many of their samples solved them."""
    missed = sum(tasks * math.comb(samples - hits, k) for hits, tasks in solved.items())
    return 1 - missed / (math.comb(samples, k) * solved.total())
