"""The fields that a Tinker run adds to a run's stored record, and the methods that update them."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import ClassVar, TypeVar

from msgspec import field
from msgspec.structs import replace

from arbor.runs.journal import Journal, PublishedStep
from arbor.store.database import Database
from arbor.store.payloads import Payload
from arbor.store.records import Ending, RunRecord, State
from arbor.store.tinker_calls import (
    ForwardBackwardCall,
    ForwardBackwardResult,
    LoadResult,
    OptimStepResult,
    TinkerCall,
    TinkerResult,
    closes_step,
)

T = TypeVar("T")

# The options that a Tinker run takes from the server's `training.defaults`. The rest are for GRPO runs.
SHARED_OPTIONS = {
    "quantization",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "max_context_length",
    "report_to",
    "logging_steps",
    "profile_steps",
}
# How many calls' idempotency keys are kept. A client retries only its few calls that are in flight.
_REMEMBERED_KEYS = 64


class TinkerRecord(RunRecord, frozen=True, kw_only=True):
    has_tinker_paths: ClassVar[bool] = True
    # A Tinker run has few options, since its loss and its optimizer's settings come with each call.
    option_names: ClassVar[frozenset[str]] = frozenset(
        {*SHARED_OPTIONS, "lora", "lora_config", "bf16", "seed"}
    )

    kind: str = "tinker"
    # The number of the client's last accepted call, and that of the last call that has its result.
    last_call: int = 0
    last_result: int = 0
    last_call_at: float | None = None
    # Set when the client's session has finished: the state that the run takes after its last result.
    final_state: State | None = None
    # The numbers that the server gave to Loops' latest calls, by Idempotency-Key, to recognise retries.
    # Loops' own numbers are of no use, since its calls arrive out of order.
    numbers_by_key: dict[str, int] = field(default_factory=dict)
    # The optimizer's step count. It goes on from a loaded optimizer, and restarts after a load without one.
    optimizer_steps: int = 0

    @property
    def work_accepted(self) -> int:
        return self.last_call

    @property
    def work_done(self) -> int:
        return self.last_result

    @property
    def ending(self) -> Ending | None:
        return Ending(self.final_state, False, self.client_error) if self.final_state else None

    @property
    def keeps_weights(self) -> bool:
        # A run that ended untrained keeps no weights: Tinker's SDK starts one for every checkpoint download.
        return self.live or self.step > 0

    def awaits_result(self, number: int) -> bool:
        return self.last_result < number <= self.last_call


class TinkerJournal(Journal):
    record: TinkerRecord

    def __init__(self, record: TinkerRecord, database: Database) -> None:
        super().__init__(record, database)
        self._calls, self._payloads = database.tinker_calls, database.payloads

    async def add_call(self, number: int, call: TinkerCall, key: str | None = None) -> None:
        async with self._storable(call) as stored:
            old = self.record
            keys = dict([*old.numbers_by_key.items(), (key, number)][-_REMEMBERED_KEYS:]) if key else {}
            record = replace(
                old,
                last_call=number,
                last_call_at=time.time(),
                numbers_by_key=keys,
                step=old.step + closes_step(call),
            )
            with self._committing(record):
                self._calls.add(record.id, number, old.step + 1, stored)

    async def call_after(self, number: int) -> tuple[int, TinkerCall] | None:
        return await self._calls.after(self.record.id, number)

    @property
    def queued_bytes(self) -> int:
        """The size of the stored calls whose step is not yet published."""
        return self._calls.bytes_after(self.record.id, self.record.policy_version)

    async def add_result(self, number: int, result: TinkerResult, added_gradient: bool = False) -> None:
        """Store a mid-step call's result. The call is kept for crash recovery if it added a gradient."""
        async with self._storable(result) as stored:
            with self._committing(record := replace(self.record, last_result=number)):
                self._calls.add_result(record.id, number, stored)
                if not added_gradient:
                    self._calls.drop(record.id, number)

    @asynccontextmanager
    async def _storable(self, value: T) -> AsyncIterator[T | Payload]:
        """The value as the database takes it: a large one is written to a file, which a `Payload` names."""
        if isinstance(value, ForwardBackwardCall | ForwardBackwardResult):
            async with self._payloads.writing(self.record.id, value) as payload:
                yield payload
        else:
            yield value

    def add_step_result(
        self, number: int, result: TinkerResult, step: PublishedStep, state_is_saved: bool = False
    ) -> None:
        """Store the result of a call that ends a step. Recovery skips the step if it changed no weights."""
        saved_step = step.number if state_is_saved else self.record.saved_step
        record = replace(step.applied_to(self.record), last_result=number, saved_step=saved_step)
        if isinstance(result, OptimStepResult | LoadResult):
            record = replace(record, optimizer_steps=result.optimizer_steps)
        with self._committing(record):
            self._calls.add_result(record.id, number, result)
            self._database.add_step(record)
            if not step.has_new_weights:
                self._calls.drop_step(record.id, step.number)

    def set_final_state(self, state: State, client_error: str | None) -> None:
        self._commit(replace(self.record, final_state=state, client_error=client_error))
