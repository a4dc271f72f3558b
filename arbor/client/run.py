"""A client's handle on a run."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from arbor.client import bodies
from arbor.client.bodies import Json, PostedAnswers, PostedMetrics, Prompt, RolloutName, Score
from arbor.client.connection import ApiRequest
from arbor.client.holding import Hold, what_stopped
from arbor.client.operations import Asynchronous, Blocking, operation
from arbor.client.samples import Sample
from arbor.errors import ArborError, InvalidInput, NotFound
from arbor.protocol.episodes import ClosedEpisode
from arbor.protocol.evaluations import TaskScores
from arbor.protocol.feedback import Receipt
from arbor.protocol.run_state import RunState

T = TypeVar("T")


def read_state(reply: Json) -> RunState:
    return msgspec.convert(reply, RunState)


class _RunOperations:
    def __init__(self, client: Any, job_id: str, holder: str | None = None) -> None:
        """`client` is a `Client` or an `AsyncClient`. With a `holder` id, heartbeats are sent under it."""
        self._client, self._send = client, client._send
        self.job_id = self.model = job_id
        self._holder = holder
        self._hold = Hold(client._connection, self.job_id, holder, user=self) if holder else None
        self._route = f"runs/{quote(self.job_id, safe='')}"

    @operation
    def sample(
        self, /, prompt: Prompt, *, episode: str | None = None, **params: Any
    ) -> ApiRequest[list[Sample]]:
        return bodies.sampling(self.model, prompt, episode, params)

    @operation
    def step(
        self,
        rollouts: Sequence[RolloutName],
        rewards: Sequence[Score] | None = None,
        *,
        metrics: PostedMetrics | None = None,
        task: str | None = None,
    ) -> ApiRequest[Receipt]:
        """Post one group. A rollout whose reward is None is left out. Distillation needs no `rewards`."""
        return self._step(rollouts, rewards, metrics, task=task)

    @operation
    def status(self) -> ApiRequest[RunState]:
        return ApiRequest("GET", self._route, read_state)

    @operation
    def episode(self, /, name: str, **flags: bool) -> ApiRequest[list[Json]]:
        """The episode's model calls so far. `flags` become query parameters, such as `as_messages=True`."""
        route = f"{self._route}/episodes/{bodies.path_segment(bodies.episode_name(name))}?{urlencode(flags)}"
        return ApiRequest("GET", route, lambda reply: reply["data"])

    @operation
    def open_episodes(self, names: Sequence[str]) -> ApiRequest[list[str]]:
        """For each episode, an API key that can only sample at its address, until it is closed or posted."""
        return self._on_episodes("open", names, list[str])

    @operation
    def close_episodes(self, names: Sequence[str]) -> ApiRequest[list[ClosedEpisode]]:
        """Refuse the episodes' later calls. They can still be posted."""
        return self._on_episodes("close", names, list[ClosedEpisode])

    @operation
    def add_evaluation(
        self,
        policy_version: int,
        metrics: PostedMetrics,
        answers: PostedAnswers | None = None,
        *,
        series: str | None = None,
        _task_scores: TaskScores | None = None,
    ) -> ApiRequest[None]:
        """`answers` maps a name for each task to a rollout and its reward, by which versions are compared."""
        items = [
            {"task": task, "reward": float(reward)} | bodies.source(rollout)
            for task, (rollout, reward) in (answers or {}).items()
        ]
        body = {"policy_version": policy_version, "metrics": bodies.numbers(metrics), "answers": items}
        body |= {"series": series, "task_scores": msgspec.to_builtins(_task_scores)}
        return ApiRequest("POST", f"{self._route}/evaluations", lambda _: None, body)

    @operation
    def evaluations(self) -> ApiRequest[dict[int, dict[str, float]]]:
        """The metrics of each evaluated policy version."""
        route = f"{self._route}/evaluations"
        return ApiRequest(
            "GET", route, lambda reply: {each["policy_version"]: each["metrics"] for each in reply["data"]}
        )

    @operation
    def update_model(self) -> ApiRequest[RunState]:
        """Wait until every group posted so far is trained and served."""
        return self._command("update_model")

    @operation
    def checkpoint(
        self, name: str, metadata: Mapping[str, Any] | None = None, *, copy_of: str | None = None
    ) -> ApiRequest[str]:
        """Save the weights once all full steps are trained, or copy checkpoint `copy_of`. Returns a path."""
        body = self._body(checkpoint_name=name, metadata=dict(metadata or {}), copy_of=copy_of)
        return ApiRequest("POST", "fine_tuning/grpo/checkpoint", lambda reply: reply["path"], body)

    @operation
    def terminate(self) -> ApiRequest[RunState]:
        """Train what is left, save the checkpoint `final` and free the trainer. Sampling goes on working."""
        return self._command("terminate")

    @operation
    def cancel(self) -> ApiRequest[RunState]:
        """End the run at once, without a checkpoint."""
        return self._command("cancel")

    @operation
    def export_rollouts(self, file: str | os.PathLike[str]) -> ApiRequest[int]:
        """Write the run's scored rollouts to a new file, as a log. Returns its number of lines."""
        return bodies.download(f"{self._route}/rollouts", file)

    @operation
    def delete(self) -> ApiRequest[int]:
        """Delete a run that has ended, with all that is stored of it. Returns the bytes freed."""
        return ApiRequest("DELETE", self._route, lambda reply: reply["freed_bytes"])

    @operation
    def delete_checkpoint(self, name: str) -> ApiRequest[int]:
        """Delete one of the run's checkpoints. Returns the bytes freed."""
        route = f"{self._route}/checkpoints/{bodies.path_segment(name)}"
        return ApiRequest("DELETE", route, lambda reply: reply["freed_bytes"])

    @operation
    def _status_after(self, version: int) -> ApiRequest[RunState]:
        """The state as soon as a later version is served, or after a second."""
        return ApiRequest("GET", f"{self._route}?after_version={version}", read_state)

    @operation
    def _list(self, what: str) -> ApiRequest[list[Json]]:
        """Fetch one of the run's lists, such as "checkpoints" or "evaluations", as raw JSON."""
        return ApiRequest("GET", f"{self._route}/{what}", lambda reply: reply["data"])

    @operation
    def _post(self, /, what: str, **body: Any) -> ApiRequest[Json]:
        """Post to one of the run's own routes, such as "warnings" or "verdict"."""
        return ApiRequest("POST", f"{self._route}/{what}", dict, body)

    @operation
    def _grpo(self, /, action: str, **body: Any) -> ApiRequest[Json]:
        return ApiRequest("POST", f"fine_tuning/grpo/{action}", dict, self._body(**body))

    @operation
    def _task_scores(self, version: int) -> ApiRequest[TaskScores | None]:
        route = f"{self._route}/evaluations/{version}/task_scores"
        return ApiRequest("GET", route, lambda reply: reply and msgspec.convert(reply, TaskScores))

    @operation
    def _rebuild(self, /, action: str, rate: float, **more: Any) -> ApiRequest[RunState]:
        """`action` is "roll_back", "try_rate" or "adopt_rate"."""
        body = self._body(learning_rate=rate, **more)
        return ApiRequest("POST", f"fine_tuning/grpo/{action}", read_state, body)

    def _step(
        self,
        rollouts: Sequence[RolloutName],
        rewards: Sequence[Score] | None,
        metrics: PostedMetrics | None,
        **more: Any,
    ) -> ApiRequest[Receipt]:
        body = self._body(batch=bodies.batch(rollouts, rewards), metrics=bodies.numbers(metrics), **more)
        return ApiRequest(
            "POST", "fine_tuning/grpo/step", lambda reply: msgspec.convert(reply["receipt"], Receipt), body
        )

    def _command(self, name: str, error: BaseException | None = None) -> ApiRequest[RunState]:
        """With the `error` that ended the script, a terminated or cancelled run shows as interrupted."""
        cause = {"client_error": stopped} if (stopped := what_stopped(error)) else {}
        return ApiRequest("POST", f"fine_tuning/grpo/{name}", read_state, self._body(**cause))

    def _body(self, **fields: Any) -> Json:
        return {"job_id": self.job_id, "holder": self._holder, **fields}

    def _on_episodes(self, action: str, names: Sequence[str], answer: type[T]) -> ApiRequest[T]:
        if isinstance(names, str):
            raise InvalidInput(f"give a list of episodes' names, such as [{names!r}]")
        body = {"names": list(map(bodies.episode_name, names)), "holder": self._holder}
        route = f"{self._route}/episodes/{action}"
        return ApiRequest("POST", route, lambda reply: msgspec.convert(reply["data"], answer), body)


def _was_given_up(state: RunState) -> bool:
    return state.ended_at is not None and state.state in ("cancelled", "interrupted")


@contextmanager
def _ending_block(error: BaseException | None) -> Iterator[None]:
    """A failure to terminate must not hide the block's own error, and the block may have deleted the run."""
    try:
        yield
    except ArborError as refusal:
        if error is None and refusal.code != NotFound.code:
            raise


class Run(_RunOperations, Blocking):
    """A GRPO run. Leaving a `with` block terminates it, even after an error, to save what was learned."""

    def sample_many(self, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        return list(self._client.sample_many(self.model, prompts, **params))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with _ending_block(error):
            if not _was_given_up(self.status()):
                self._send(self._command("terminate", error))


class AsyncRun(_RunOperations, Asynchronous):
    """A handle on a GRPO run, like `Run`, but with methods that are awaited."""

    async def sample_many(self, prompts: Iterable[Prompt], **params: Any) -> list[list[Sample]]:
        return list(await self._client.sample_many(self.model, prompts, **params))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with _ending_block(error):
            if not _was_given_up(await self.status()):
                await self._send(self._command("terminate", error))
