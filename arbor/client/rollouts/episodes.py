"""Rolling a task out with the user's own function, which calls the model at an episode's address."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from arbor.client import bodies
from arbor.client.bodies import Prompt
from arbor.client.rollouts.agent_settings import agent_environment
from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.outcomes import Attempt, Failed, Outcome, Scored, timed_out
from arbor.client.rollouts.scores import feedback_of, require_number
from arbor.client.run import AsyncRun, Run
from arbor.client.samples import Sample
from arbor.client.users_loop import on_users_loop
from arbor.errors import ArborError, ContextOverflow, InvalidInput
from arbor.protocol.batching import Batcher
from arbor.protocol.episodes import HELPER_MODEL, ClosedEpisode, EpisodeName
from arbor.protocol.feedback import Feedback


class Endpoint(ABC):
    """The URL, API key and model name with which a rollout calls a model."""

    def __init__(self, run: Run, path: str, api_key: str, model: str, contexts: dict[str, int]) -> None:
        """`contexts` has each model's context length once any of the run's episodes has asked for it."""
        self._run, self._contexts = run, contexts
        self.base_url = str(run._client._connection.url.join(f"../runs/{run.job_id}/{path}/v1"))
        # This key can only sample in its episode, and only until the rollout ends.
        self.api_key = api_key
        self.model = model
        self._variables: dict[str, str] = {}

    @property
    def env(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's SDKs, Claude Code and Codex here."""
        if self.model not in self._contexts:
            listed = self._run._client._request("GET", f"{self.base_url}/models/{self.model}")
            self._contexts[self.model] = listed["max_model_len"]
        if not self._variables:  # The agents' files are written once, since a rollout may add to them.
            context, folder = self._contexts[self.model], self._scratch_folder()
            self._variables = agent_environment(self.base_url, self.api_key, self.model, context, folder)
        return dict(self._variables)

    @abstractmethod
    def _scratch_folder(self) -> Path:
        """A folder of this endpoint's own, which is deleted when the rollout ends."""


class Helper(Endpoint):
    """An episode's frozen models, such as a simulated user. Calls to them are not trained on."""

    def __init__(self, episode: "Episode") -> None:
        path = f"helpers/{episode.name}"
        super().__init__(episode._run, path, episode.api_key, HELPER_MODEL, episode._contexts)
        self._episode = episode

    def _scratch_folder(self) -> Path:
        return self._episode._subfolder("helper")

    def sample(self, prompt: Prompt, model: str = HELPER_MODEL, **params: Any) -> Sample:
        """One reply, for a rollout that needs no SDK. It blocks."""
        request = bodies.sampling(model, prompt, None, params | {"n": 1})
        samples: list[Sample] = self._run._client._send(
            replace(request, route=f"{self.base_url}/{request.route}")
        )
        return samples[0]


class Episode(Endpoint):
    """The address of a rollout's policy. Calls to `base_url` join that rollout."""

    def __init__(self, run: Run, name: EpisodeName, api_key: str, contexts: dict[str, int]) -> None:
        super().__init__(run, f"episodes/{name}", api_key, run.job_id, contexts)
        self.name = str(name)
        self.helper = Helper(self)
        self.is_validation = name.validated_version is not None
        # The rewards given through `reward`, each with the id of the model call that earned it.
        self._call_rewards: list[tuple[str, float]] = []
        self._scratch: TemporaryDirectory[str] | None = None

    @property
    def env(self) -> dict[str, str]:
        return super().env | {
            "ARBOR_HELPER_BASE_URL": self.helper.base_url,
            "ARBOR_HELPER_API_KEY": self.helper.api_key,
            "ARBOR_HELPER_MODEL": self.helper.model,
            "ARBOR_EPISODE_FOLDER": str(self.folder),
        }

    @property
    def folder(self) -> Path:
        """A folder for the rollout to work in. It begins empty, and is deleted when the rollout ends."""
        return self._subfolder("work")

    def _subfolder(self, name: str) -> Path:
        (folder := self._scratch_folder() / name).mkdir(exist_ok=True)
        return folder

    def _scratch_folder(self) -> Path:
        self._scratch = self._scratch or TemporaryDirectory(
            prefix="arbor-episode-", ignore_cleanup_errors=True
        )
        return Path(self._scratch.name)

    async def _delete_folder(self) -> None:
        if self._scratch:
            await asyncio.to_thread(self._scratch.cleanup)

    def sample(self, prompt: Prompt, **params: Any) -> Sample:
        """One reply, for a rollout that needs no SDK. It blocks."""
        return self._run.sample(prompt, episode=self.name, n=1, **params)[0]

    def reward(self, value: float, call: Sample | str | None = None) -> None:
        """Reward one call: a sample, a response's id or, by default, the episode's last call to finish."""
        if call is None:
            if not (last := self._run.episode(self.name, last=True)):
                raise InvalidInput("episode.reward is for the call that was just made, and there is none yet")
            call = str(last[0]["id"])
        self._call_rewards.append((call if isinstance(call, str) else call.id, require_number(value)))

    def _with_call_rewards(self, feedback: Feedback) -> Feedback:
        if self._call_rewards and feedback.call_rewards is not None:
            raise InvalidInput("a rollout either calls episode.reward or returns call_rewards, not both")
        sums = defaultdict[str, float](float)
        for call, value in self._call_rewards:
            sums[call] += value
        return replace(feedback, call_rewards=dict(sums)) if sums else feedback


RolloutFunction = Callable[[Any, Episode], Any]


class EpisodeRollouts:
    def __init__(
        self,
        function: RolloutFunction,
        blocking_run: Run,
        run: AsyncRun,
        caller: BoundedCaller,
        timeout: float | None,
    ) -> None:
        """`blocking_run` is a handle on the same run as `run`, for users' functions."""
        self._function, self._blocking_run = function, blocking_run
        self._caller, self._timeout = caller, timeout
        self._contexts: dict[str, int] = {}
        self._opening, self._closing = Batcher(run.open_episodes), Batcher(run.close_episodes)

    def attempts(self, task: Any, episodes: list[EpisodeName]) -> list[Attempt]:
        return [self._attempt(task, name) for name in episodes]

    async def _attempt(self, task: Any, name: EpisodeName) -> list[Outcome]:
        try:
            episode = Episode(self._blocking_run, name, await self._opening.answer(name), self._contexts)
        except ArborError as error:
            return [Failed("raised", error)]
        try:
            async with asyncio.timeout(self._timeout):
                outcome = await self._roll_out(task, episode)
        except TimeoutError:
            outcome = None
        except asyncio.CancelledError:
            # A thread cannot be cancelled, so its calls would keep the workers busy. The closing is not
            # awaited, so that Ctrl-C stays quick.
            self._closing.add(name)
            raise
        finally:
            await episode._delete_folder()
        closed = await self._close(name)
        if closed.overflowed and not closed.sample_ids and isinstance(outcome, Scored):
            too_long = "the agent's first prompt is too long for the model's maximum context length"
            return [Failed("raised", ContextOverflow(too_long))]
        if isinstance(outcome, Scored) and outcome.feedback != Feedback():
            return [outcome]
        if closed.overflowed and closed.sample_ids:
            overflow = ContextOverflow("the rollout's conversation outgrew the model's context")
            return [Failed("overflowed", overflow, closed.sample_ids)]
        return [outcome or timed_out(self._timeout, closed.sample_ids, closed.idle_seconds)]

    async def _roll_out(self, task: Any, episode: Episode) -> Outcome:
        self._caller.serve_this_rollout()
        try:
            call = partial(self._function, own_copy(task), episode)
            score = call() if inspect.iscoroutinefunction(self._function) else await asyncio.to_thread(call)
            score = await on_users_loop(score) if inspect.isawaitable(score) else score
            return Scored(episode.name, episode._with_call_rewards(feedback_of(score)))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (own_task := asyncio.current_task()) and own_task.cancelling():
                raise asyncio.CancelledError from None
            # An agent's own SystemExit or cancellation must not end the training.
            if not isinstance(error, Exception):
                error = RuntimeError(f"the rollout raised {error!r}").with_traceback(error.__traceback__)
            return Failed("raised", error)

    async def _close(self, name: str) -> ClosedEpisode:
        """Revoke the episode's key. Returns its sample ids, idle time, and whether its context overflowed."""
        try:
            return await self._closing.answer(name)
        except ArborError:
            return ClosedEpisode(sample_ids=[], overflowed=False, idle_seconds=0)


def own_copy(task: Any) -> Any:
    """Copy a task's dicts and lists, so that an agent that changes its task affects no other rollout."""
    if type(task) is dict:
        return {key: own_copy(value) for key, value in task.items()}
    return list(map(own_copy, task)) if type(task) is list else task
