"""What any loop that feeds a run does besides: follow its state, validate when due, and show progress."""

import asyncio
import logging
from abc import ABC, abstractmethod

from tqdm.auto import tqdm

from arbor.client.run import AsyncRun
from arbor.client.training.validation import Validator
from arbor.errors import ArborError
from arbor.protocol.run_state import RunState

log = logging.getLogger("arbor")

POLL_SECONDS = 0.05


class Driver(ABC):
    def __init__(self, run: AsyncRun, state: RunState, steps: int, validator: Validator | None) -> None:
        self._run, self._state, self._steps, self._validator = run, state, steps, validator
        self._warned = set(state.warnings)
        self._bar = tqdm(total=steps, initial=state.policy_version, desc="Training", unit="step")

    @abstractmethod
    async def _feed(self) -> None:
        """Post groups until the run has all its steps, with `_validate_if_due` after each."""

    def _figures(self) -> dict[str, float | None]:
        """The loop's own figures for the progress bar."""
        return {}

    async def train(self) -> None:
        """Train until the last step is served and validated."""
        try:
            await self._validate_if_due()
            await self._feed()
            await self._wait_for_trainer()
            if self._validator:
                await self._validator.finish()
        finally:
            if self._validator:
                await self._validator.cancel()
            self._bar.close()

    async def _validate_if_due(self) -> None:
        """Begin a validation if one is due. Posting waits until it ends or its version is checkpointed."""
        step, last = self._state.step, self._steps
        if self._validator and self._validator.is_due(step, last):
            await self._wait_for_trainer()
            await self._validator.begin(step, is_last=step >= last)
            self._show()

    async def _wait_for_trainer(self) -> None:
        while self._state.policy_version < self._state.step:
            self._note(await self._later_state())

    async def _later_state(self) -> RunState:
        state = await self._run._status_after(version := self._state.policy_version)
        if state.policy_version == version:  # A server that is stopping answers at once.
            await asyncio.sleep(POLL_SECONDS)
        return state

    async def _refresh(self) -> None:
        self._note(await self._run.status())

    def _note(self, state: RunState) -> None:
        self._state = state
        if state.ended_at is not None or state.state in ("blocked", "queued"):
            raise ArborError(f"run {state.job_id} cannot go on: {state.error or f'it is {state.state}'}")
        for warning in state.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("Arbor: %s", warning)
        if state.policy_version > self._bar.n:
            self._show()

    def _show(self) -> None:
        scores = self._validator.scores if self._validator else {}
        shown = {"validation": scores[max(scores)] if scores else None, **self._figures()}
        self._bar.set_postfix(
            {name: value for name, value in shown.items() if value is not None}, refresh=False
        )
        if not self._bar.update(self._state.policy_version - self._bar.n):
            self._bar.refresh()
