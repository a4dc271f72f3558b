"""What only the client can notice of a run. It goes into the run's warnings, like what the server notices."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from arbor.client.evaluation.identity import digest_of
from arbor.client.rollouts.outcomes import Failed, Outcome
from arbor.client.tasks.labels import label_of
from arbor.protocol.run_state import RunState
from arbor.protocol.solving import some_of

# Losses are reported once they are this share of at least this many rollouts.
_LOST_SHARE, _FEWEST_ROLLOUTS = 0.25, 32
# How the server's warnings begin that say why a run's groups have no signal.
_NO_SIGNAL_CAUSES = ("the tasks are too", "most rollouts are older")


def trained_nothing(state: RunState) -> bool:
    return 0 < state.groups["accepted"] == state.groups["skipped"]


def why_no_signal(state: RunState) -> str | None:
    return next((each for each in state.warnings if each.startswith(_NO_SIGNAL_CAUSES)), None)


def overlap_of(training: Sequence[Any], held_out: Sequence[Any]) -> str | None:
    """A warning if validation tasks are trained on too. Rows with equal prompts count as one task."""

    def key(task: Any) -> str:
        return digest_of(task.get("prompt", task) if isinstance(task, Mapping) else task)

    trained = set(map(key, training))
    if not (shared := [label_of(index, task) for index, task in enumerate(held_out) if key(task) in trained]):
        return None
    return (
        f"{len(shared)} of {len(held_out)} validation tasks are also training tasks, so validation may "
        f"reward memorising them: {some_of(shared)}"
    )


class Losses:
    """Counts the rollouts that failed or were left out, by task and by cause."""

    def __init__(self) -> None:
        self._rollouts, self._is_reported = 0, False
        self._by_task, self._by_cause = Counter[str](), Counter[str]()

    def note(self, task: str, outcomes: Sequence[Outcome]) -> str | None:
        """Returns a warning, once, when too many are lost."""
        # A reply that does not parse is an ordinary mistake, which training mends.
        causes = [each.why for each in outcomes if isinstance(each, Failed) and each.why != "unparsed"]
        self._rollouts += len(outcomes)
        self._by_task.update([task] * len(causes))
        self._by_cause.update(causes)
        lost = self._by_cause.total()
        if self._is_reported or self._rollouts < _FEWEST_ROLLOUTS or lost < _LOST_SHARE * self._rollouts:
            return None
        self._is_reported = True
        return (
            f"many rollouts are lost: {lost} of the first {self._rollouts} "
            f"({', '.join(f'{count} {cause}' for cause, count in self._by_cause.most_common())}), "
            f"most of all on {some_of(task for task, _ in self._by_task.most_common())}"
        )
