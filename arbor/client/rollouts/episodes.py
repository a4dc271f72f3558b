"""Rolling a task out with the user's own function, which calls the model at an episode's address."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from arbor.client import calls
from arbor.client.async_client import AsyncRun
from arbor.client.calls import Prompt
from arbor.client.client import Client
from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.outcomes import Attempt, Failed, Outcome, Scored, timed_out
from arbor.client.rollouts.scores import feedback_of, require_number
from arbor.client.types import ClosedEpisode, Feedback, Sample
from arbor.client.users_loop import on_users_loop
from arbor.errors import ArborError, ContextOverflow, InvalidInput
from arbor.protocol.episodes import EpisodeName


class Episode:
    """One rollout's way to the model. Every call to `base_url` is a part of the rollout."""

    def __init__(self, client: Client, job_id: str, name: EpisodeName) -> None:
        self._client = client
        self.name = str(name)
        self.base_url = str(client._connection.url.join(f"../runs/{job_id}/episodes/{self.name}/v1"))
        self.api_key = client._connection.key
        self.model = job_id
        self.is_validation = name.validated_version is not None
        # Each with the id of its call.
        self._call_rewards: list[tuple[str, float]] = []

    @property
    def env(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's SDKs at the episode."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "OPENAI_MODEL": self.model,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
            "ANTHROPIC_MODEL": self.model,
            # The Agents SDK would send each rollout to OpenAI, along with the key above.
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }

    def sample(self, prompt: Prompt, **params: Any) -> Sample:
        """One reply, for a rollout that needs no SDK. It blocks."""
        return self._client.sample(self.model, prompt, episode=self.name, n=1, **params)[0]

    def reward(self, value: float, call: Sample | str | None = None) -> None:
        """Reward one call: a sample, a response's id or, by default, the episode's last call to finish."""
        if call is None:
            if not (last := self._client._make(calls.episode(self.model, self.name, last=True))):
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


@dataclass(frozen=True)
class EpisodeRollouts:
    function: RolloutFunction
    client: Client
    run: AsyncRun
    caller: BoundedCaller
    timeout: float | None

    def attempts(self, task: Any, episodes: list[EpisodeName]) -> list[Attempt]:
        return [self._attempt(task, name) for name in episodes]

    async def _attempt(self, task: Any, name: EpisodeName) -> list[Outcome]:
        try:
            async with asyncio.timeout(self.timeout):
                outcome = await self._roll_out(task, Episode(self.client, self.run.job_id, name))
        except TimeoutError:
            outcome = None
        if isinstance(outcome, Scored) and outcome.feedback != Feedback():
            return [outcome]
        closed = await self._close(name)
        if closed.overflowed and closed.sample_ids:
            error = ContextOverflow("the rollout's conversation outgrew the model's context")
            return [Failed("overflowed", error, closed.sample_ids)]
        return [outcome or timed_out(self.timeout, closed.sample_ids, closed.idle_seconds)]

    async def _roll_out(self, task: Any, episode: Episode) -> Outcome:
        self.caller.serve_this_rollout()
        try:
            call = partial(self.function, own_copy(task), episode)
            score = call() if inspect.iscoroutinefunction(self.function) else await asyncio.to_thread(call)
            score = await on_users_loop(score) if inspect.isawaitable(score) else score
            return Scored(episode.name, episode._with_call_rewards(feedback_of(score)))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (own_task := asyncio.current_task()) and own_task.cancelling():
                raise asyncio.CancelledError from None
            if not isinstance(error, Exception):  # It is the agent's own, and must not end the training.
                error = RuntimeError(f"the rollout raised {error!r}").with_traceback(error.__traceback__)
            return Failed("raised", error)

    async def _close(self, name: str) -> ClosedEpisode:
        """The server knows why an episode's calls ended, whatever SDK or program made them."""
        try:
            return await self.run._make(calls.close_episode(self.run.job_id, name))
        except ArborError:
            return ClosedEpisode(sample_ids=[], overflowed=False, idle_seconds=0)


def own_copy(task: Any) -> Any:
    """Of its dicts and lists, since an agent that appends to a task's messages would mix rollouts up."""
    if type(task) is dict:
        return {key: own_copy(value) for key, value in task.items()}
    return list(map(own_copy, task)) if type(task) is list else task
