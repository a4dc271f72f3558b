"""The training loop for logged conversations: it posts them in shuffled passes, and samples nothing."""

import math
from collections.abc import Sequence

from arbor.client.bodies import Json
from arbor.client.run import AsyncRun
from arbor.client.tasks.logs import Logged
from arbor.client.training.driver import Driver
from arbor.client.training.order import TaskOrder
from arbor.client.training.validation import Validator
from arbor.protocol.run_state import RunState

# A short log is gone through up to `_MOST_PASSES` times, to get `_ENOUGH_STEPS`. A long one gets one pass.
_MOST_PASSES, _ENOUGH_STEPS = 2, 100
# The trainer has this many steps waiting, so that it never waits for the client.
_STEPS_AHEAD = 2


def steps_for(logs: Sequence[Logged], per_step: int) -> int:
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
        self, run: AsyncRun, state: RunState, logs: Sequence[Logged], steps: int, validator: Validator | None
    ) -> None:
        super().__init__(run, state, steps, validator)
        self._logs, self._group_size = logs, state.loop_options["group_size"]
        self._order = TaskOrder(len(logs), state.options["seed"], {})

    async def _feed(self) -> None:
        while self._state.step < self._steps:
            # The count of accepted groups is the place in the logs, so a resumed script goes on from there.
            number, size = self._state.groups["accepted"], self._group_size
            logs = (
                self._logs[self._order.task_at(place)] for place in range(number * size, (number + 1) * size)
            )
            await self._run._grpo(
                "step", batch=list(map(_item, logs)), batch_id=f"logs-{number}", task="logs"
            )
            await self._refresh()
            await self._validate_if_due()
            while self._state.step - self._state.policy_version > _STEPS_AHEAD:
                self._note(await self._later_state())
            if self._validator:
                self._validator.raise_any_failure()
