"""The closing word of `arbor.train`: is the model better than the one that it started from?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arbor.client.client import AsyncClient, Client
from arbor.client.evaluation.evaluate import measure_model
from arbor.client.evaluation.report import Report, Reporter
from arbor.client.evaluation.wording import details, partial_credit, table
from arbor.client.rollouts.outcomes import mean_metrics
from arbor.client.rollouts.scores import GroupScorer
from arbor.client.rollouts.setup import RolloutSetup
from arbor.client.run import AsyncRun
from arbor.client.tasks.labels import label_of
from arbor.client.training.notices import trained_nothing, why_no_signal
from arbor.client.training.validation import BEST, Validator
from arbor.config.basics import SAMPLING_OPTIONS
from arbor.protocol import solving
from arbor.protocol.changes import Verdict
from arbor.protocol.evaluations import TaskScores
from arbor.protocol.run_state import RunState

Metrics = dict[str, float]

_MOST_STEPS_COMPARED = 10


@dataclass(frozen=True)
class Closing:
    client: Client
    server: AsyncClient
    run: AsyncRun
    setup: RolloutSetup
    scorer: GroupScorer

    async def validated(self, validator: Validator, tasks: Sequence[Any], model: str) -> Verdict:
        """`model` is the name of the starting weights."""
        best, state = validator.best_version or 0, await self.run.status()
        measured = []
        for version, weights in ((0, model), (best, state.checkpoints[BEST])):
            stored = await self.run._task_scores(version) if version in validator.scores else None
            try:
                measured.append((weights, stored or await self._measure_now(weights, tasks, state)))
            except Exception as error:  # The trained model must reach the user, whatever a rollout raises.
                cause = f"step {version} could not be validated: {solving.one_line(repr(error))}"
                return Verdict("unclear", f"It is unclear whether the model is better, since {cause}")
        versions = _trained_versions(validator.scores)
        reporter = Reporter(
            labels=[label_of(index, task) for index, task in enumerate(tasks)],
            weights=self.setup.validation_weights,
            failure_score=self.setup.failure_score,
            pass_score=self.scorer.fixed_pass_score,
        )
        return _of_validation(reporter.report(measured, chosen_from=versions), best, validator.scores, state)

    async def _measure_now(self, weights: str, tasks: Sequence[Any], state: RunState) -> TaskScores:
        """Scores that the run lacks, as the start's when a later call has other tasks or rewards."""
        await self.run.terminate()  # Other weights may need the run's devices.
        given = [
            name for name in SAMPLING_OPTIONS if state.option_sources[name] not in ("default", "planner")
        ]
        options = {name: state.options[name] for name in given}
        if state.options["lora"]:
            options.setdefault("helpers", [state.base_model])
        return await measure_model(self.client, self.server, weights, options, self.setup, tasks)

    async def unvalidated(self) -> Verdict:
        state = await self.run.status()
        # Rewards from before the user changed something may be on another scale.
        since = max((each["step"] for each in state.changes if each["cause"] == "request"), default=0)
        count = min(_MOST_STEPS_COMPARED, max(1, (state.step - since) // 4))
        first, last = [
            [each["metrics"] for each in await self.run._list(f"steps?after={after}&limit={count}")]
            for after in (since, max(since, state.step - count))
        ]
        return _of_training(first, last, self.scorer, state)


def _trained_versions(scores: dict[int, float]) -> int:
    return max(1, len(scores.keys() - {0}))


def _of_validation(report: Report, best: int, scores: dict[int, float], state: RunState) -> Verdict:
    """`report` compares the starting weights with version `best`, which has the highest of the `scores`."""
    versions, last, course = _trained_versions(scores), max(scores), _course_of(state)
    if last != best:
        course.append(f"The last step, {last}, scored {scores[last]:.3f}. Resuming goes on from there.")
    (start, model), (difference,) = report.models, report.differences
    tasks = f"{len(start.task_scores)} validation task(s)"
    if not best:
        headline = (
            f"Nothing was learnt: no trained version beat the starting weights' {start.score:.3f} on "
            f"{tasks}, so the result is the starting weights."
        )
        return Verdict("unclear", "\n".join([headline, *course]))
    opening = {
        "better": "Only the score is better" if difference.stalled_rewards else "The model is better",
        "worse": "The model is worse",
        "unclear": "It is unclear whether the model is better"
        if difference.difference > 0
        else "Nothing was learnt",
    }
    interval = "{:+.3f} to {:+.3f}".format(*difference.interval)
    interval += f", widened for being the best of {versions}" if versions > 1 else ""
    lines = [
        f"{opening[difference.verdict]}: on {tasks}, it scored {start.score:.3f} at the start and "
        f"{model.score:.3f} at step {best}.",
        f"The change is {difference.difference:+.3f}, with a 95% interval of {interval}.",
        *details(report, model, difference),
    ]
    return Verdict(difference.verdict, "\n".join(lines + course))


def _of_training(
    first: Sequence[Metrics], last: Sequence[Metrics], scorer: GroupScorer, state: RunState
) -> Verdict:
    """Without validation, all that can be told is how the rewards of the first and the last steps differ."""
    before, after = mean_metrics(first), mean_metrics(last)
    moved = solving.rewards_moved(before, after)
    lines = ["Without validation tasks, Arbor cannot tell whether the model is better."]
    if first != last and "reward" in before and "reward" in after:
        lines.append(f"The training reward went from {before['reward']:.3f} to {after['reward']:.3f}.")
        lines += table(
            [solving.one_line(name), f"{old:.3f} to {new:.3f}"] for name, (old, new) in moved.items()
        )
        goals = solving.goals(scorer.ranges, scorer.weights)
        if after["reward"] > before["reward"] and (stalled := solving.stalled(moved, goals)):
            lines.append(partial_credit(stalled))
    course = _course_of(state)
    return Verdict(None, "\n".join(course if trained_nothing(state) else lines + course))


def _course_of(state: RunState) -> list[str]:
    lines = [
        f"At step {each['step']}, {each['text']}." for each in state.changes if each["cause"] == "collapse"
    ]
    if trained_nothing(state):
        why = f": {cause}" if (cause := why_no_signal(state)) else ""
        lines.append(
            f"Nothing was trained, since none of {state.groups['accepted']} group(s) had a signal{why}."
        )
    return lines
