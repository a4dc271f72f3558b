"""A run that the Tinker or Loops SDK drives: it stores each training call, to be carried out in order."""

from arbor.errors import Overloaded, TooLarge
from arbor.processes.waiting import uninterrupted
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.runs.context import RunContext
from arbor.runs.creation import NewRun
from arbor.runs.run import LiveRun
from arbor.runs.tinker.learner import TinkerLearner
from arbor.runs.tinker.record import TinkerJournal, TinkerRecord
from arbor.sampling.models.model import Model
from arbor.store.folders import Folders
from arbor.store.records import State
from arbor.store.tinker_calls import ForwardBackwardCall, TinkerCall


class NewTinkerRun(NewRun):
    record_type = TinkerRecord

    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> TinkerRecord:
        return TinkerRecord(**self._common_fields("tinker", start, ranks))


class TinkerRun(LiveRun):
    _journal: TinkerJournal

    def __init__(self, record: TinkerRecord, context: RunContext, model: Model | None) -> None:
        super().__init__(TinkerJournal(record, context.database), context, model)
        self._limits = context.limits

    def _new_learner(self, model: Model, context: RunContext) -> TinkerLearner:
        return TinkerLearner(self._journal, self._requests, model, self.options, context)

    async def accept(self, label: int | str, call: TinkerCall) -> int:
        """Store a training call on disk, and return its number.

        `label` identifies a retry. It is Tinker's own number for the call, or Loops' idempotency key.
        """
        if self._number_for(label) > self._journal.record.last_call:
            # Get devices before storing the call, so that it can still be refused if none are free.
            await self._wake_until(lambda: self.phase.holds_devices)
        async with self._accepting:
            if (number := self._number_for(label)) > self._journal.record.last_call:
                self._require_not_ending()
                self._require_room_in_queue(call)
                await uninterrupted(self._store(number, call, label if isinstance(label, str) else None))
        return number

    def _number_for(self, label: int | str) -> int:
        record = self._journal.record
        return label if isinstance(label, int) else record.numbers_by_key.get(label, record.last_call + 1)

    async def _store(self, number: int, call: TinkerCall, key: str | None) -> None:
        await self._journal.add_call(number, call, key)
        self._wake()

    def _require_room_in_queue(self, call: TinkerCall) -> None:
        record, limits = self._journal.record, self._limits
        if record.last_call - record.last_result >= limits.queued_groups:
            raise Overloaded(
                f"{limits.queued_groups} requests are waiting for the trainer (limits.queued_groups)"
            )
        if isinstance(call, ForwardBackwardCall) and self._journal.queued_bytes >= limits.queued_bytes:
            full = (
                f"{limits.queued_bytes} bytes of data are waiting for an optimizer step (limits.queued_bytes)"
            )
            if record.has_backlog:
                raise Overloaded(full)
            if call.backward:  # Only an optimizer step empties the queue, so waiting would not help.
                raise TooLarge(f"{full}; call optim_step first")

    async def wait_for_result(self, number: int) -> None:
        """Wait until the call of this number has its result. Raises if the run ends or is blocked first."""
        if self._journal.record.awaits_result(number):
            await self._wake_until(lambda: not self._journal.record.awaits_result(number))

    def finish(self, state: State, client_error: str | None) -> None:
        """End the run once every accepted call has its result, or at once if none is waiting."""
        if self.record.has_backlog:
            self._journal.set_final_state(state, client_error)
        else:
            self._journal.end(state, client_error)
