"""The training loop for logged conversations: it posts them in shuffled passes, and samples nothing."""

import math
from collections.abc import Sequence

from arbor.client.bodies import Json
from arbor.client.evaluation.identity import digest_of
from arbor.client.run import AsyncRun
from arbor.client.tasks.logs import Logged
from arbor.client.training.driver import Driver
from arbor.client.training.order import TaskOrder
from arbor.client.training.validation import Validator
from arbor.errors import InvalidInput
from arbor.protocol.changes import Verdict
from arbor.protocol.run_state import RunState

# A short log is gone through up to `_MOST_PASSES` times, to get `_ENOUGH_STEPS`. A long one gets one pass.
_MOST_PASSES, _ENOUGH_STEPS = 2, 100
# The trainer has this many steps waiting, so that it never waits for the client.
_STEPS_AHEAD = 2
# The key, in the run's metadata, of the step and the group at which it began on the present logs.
_START = "logs"


def _steps_for(logs: Sequence[Logged], per_step: int) -> int:
    one_pass = math.ceil(len(logs) / per_step)
    return max(one_pass, min(math.ceil(_MOST_PASSES * len(logs) / per_step), _ENOUGH_STEPS))


async def check_logs(run: AsyncRun, logs: Sequence[Logged], group_size: int) -> None:
    """Have the server read every conversation, so that a bad one is refused before any is trained."""
    for start in range(0, len(logs), group_size):
        await run._grpo("check", batch=list(map(_item, logs[start : start + group_size])))


def _item(logged: Logged) -> Json:
    feedback = {"reward": logged.reward, "advantage": logged.advantage}
    return {"log": logged.fields, "place": logged.place[-1000:], **feedback}


class LogLoop(Driver):
    def __init__(
        self,
        run: AsyncRun,
        state: RunState,
        logs: Sequence[Logged],
        steps: int | None,
        validator: Validator | None,
    ) -> None:
        """Without `steps`, it takes as many as the logs need, after any that the run had from other logs."""
        self._logs, self._group_size = logs, state.loop_options["group_size"]
        self._order = TaskOrder(len(logs), state.options["seed"], {})
        # The run's id is in the digest, since a run from a checkpoint inherits the metadata.
        digest = digest_of([state.job_id, self._group_size, *([each.fields, each.reward] for each in logs)])
        self._start = state.metadata.get(_START, {})
        if self._start.get("digest") != digest:
            self._start = {"digest": digest, "step": state.step, "group": state.groups["accepted"]}
            if steps is not None and 0 < state.step >= steps:
                raise InvalidInput(
                    f"the run has {state.step} steps from other data; ask for more, or leave steps out"
                )
        if steps is None:
            steps = self._start["step"] + _steps_for(
                logs, self._group_size * state.options["groups_per_step"]
            )
        super().__init__(run, state, steps, validator)

    async def _feed(self) -> None:
        while self._state.step < self._steps:
            # The count of accepted groups gives the place in the logs, also for a resumed script.
            number = self._state.groups["accepted"]
            first = (number - self._start["group"]) * self._group_size
            logs = (self._logs[self._order.task_at(first + each)] for each in range(self._group_size))
            bookkeeping = {
                "batch_id": f"logs-{number}",
                "task": "logs",
                "run_metadata": {_START: self._start},
            }
            await self._run._grpo("step", batch=list(map(_item, logs)), **bookkeeping)
            await self._refresh()
            await self._validate_if_due()
            while self._state.step - self._state.policy_version > _STEPS_AHEAD:
                self._note(await self._later_state())
            if self._validator:
                self._validator.raise_any_failure()

    def unvalidated(self) -> Verdict:
        liked, steps = sum(each.advantage > 0 for each in self._logs), self._state.step - self._start["step"]
        return Verdict(
            None,
            f"The run has trained {steps} step(s) on these {len(self._logs)} conversations, "
            f"of which {liked} are rated above the mean.\n"
            "Without validation tasks, Arbor cannot tell whether the model is better.",
        )
