"""How the user wants tasks rolled out and scored, which `arbor.train` and `arbor.evaluate` take alike."""

import inspect
import os
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from arbor.client.arguments import require_at_least, require_numbers, require_seconds
from arbor.client.environments import load_environment
from arbor.client.rollouts.agent_settings import turn_off_agents_sdk_tracing
from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.commands import command_rollout
from arbor.client.rollouts.conversations import score_episodes
from arbor.client.rollouts.episodes import EpisodeRollouts, RolloutFunction
from arbor.client.rollouts.prompts import PromptRollouts, with_prompts
from arbor.client.rollouts.reward_functions import RewardFunction, RewardFunctions, named_functions
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import GroupScorer, RewardWeights
from arbor.client.run import AsyncRun, Run
from arbor.client.tasks.reading import read_tasks
from arbor.client.threads import Foreground
from arbor.errors import InvalidInput

T = TypeVar("T")
Tasks = Iterable[Any] | str | os.PathLike[str]

_FILES_PER_ROLLOUT = 16


class RolloutSetup:
    def __init__(
        self,
        *,
        rollout: RolloutFunction | str | None,
        reward: RewardFunction | Sequence[RewardFunction] | None,
        env: str | None,
        reward_weights: RewardWeights | Sequence[float] | None,
        validation_weights: RewardWeights | Sequence[float] | None = None,
        generation_kwargs: Mapping[str, Any] | None,
        rollout_timeout: float | None,
        reward_timeout: float | None,
        failure_score: float | None,
        concurrency: int,
        steps: int = 0,
    ) -> None:
        """Checks the arguments. Reward functions are told of `steps`."""
        require_at_least(1, concurrency=concurrency)
        require_seconds(rollout_timeout=rollout_timeout, reward_timeout=reward_timeout)
        require_numbers(failure_score=failure_score)
        if generation_kwargs and (rollout or env):
            raise InvalidInput("generation_kwargs goes with a reward; an agent sets those in its own calls")
        self.environment = load_environment(env) if env else None
        agent = self.environment.rollout if self.environment else rollout
        self._agent = None if agent is None else _rollout_function(agent)
        self._foreground = Foreground()
        self.caller = BoundedCaller(self._foreground, reward_timeout)
        functions = {} if reward is None else named_functions(reward)
        self._rewards = RewardFunctions(functions, steps, self.caller)
        self.weights = _weights(reward_weights, list(functions))
        self.validation_weights = (
            self.weights if validation_weights is None else _weights(validation_weights, list(functions))
        )
        self.sampling, self.failure_score = dict(generation_kwargs or {}), failure_score
        # The user's own code that decides a score. For an environment, its name says enough.
        self.scoring_code = [rollout, *functions.values()]
        self._timeout, self._concurrency = rollout_timeout, concurrency

    def read(self, tasks: Tasks | None) -> Sequence[Any]:
        return read_tasks(tasks) if self._agent else with_prompts(read_tasks(tasks))

    def scorer(self) -> GroupScorer:
        return GroupScorer(self.weights, self.validation_weights, fixed_failure_score=self.failure_score)

    def runner(self, run: AsyncRun, blocking_run: Run, scorer: GroupScorer) -> RolloutRunner:
        """`blocking_run` is a handle on the same run or session as `run`, for users' functions."""
        if not self._agent:
            return RolloutRunner(PromptRollouts(run, self._rewards, self.sampling), scorer, self._concurrency)
        if self._rewards.functions:
            scorer.rescore = partial(score_episodes, run, self._rewards)
        rollouts = EpisodeRollouts(self._agent, blocking_run, run, self.caller, self._timeout)
        return RolloutRunner(rollouts, scorer, self._concurrency)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that uses this setup's runners."""
        if self._agent:
            turn_off_agents_sdk_tracing()
        _allow_open_files(_FILES_PER_ROLLOUT * self._concurrency)
        return self._foreground.run_users_code(work)


def require_variety(settings: Mapping[str, Any]) -> None:
    if 0 in (settings.get("temperature"), settings.get("top_p")) or settings.get("top_k") == 1:
        raise InvalidInput(
            "greedy sampling makes a task's rollouts all alike, so there is nothing to compare"
        )


def _weights(weights: RewardWeights | Sequence[float] | None, functions: list[str]) -> RewardWeights:
    if isinstance(weights, Mapping):
        return {str(name): float(weight) for name, weight in weights.items()}
    if weights and len(weights) != len(functions):
        raise InvalidInput(
            "reward_weights and validation_weights are dicts, or lists with one weight for each function"
        )
    return dict(zip(functions, map(float, weights or []), strict=False))


def _rollout_function(rollout: Any) -> RolloutFunction:
    function = command_rollout(rollout) if isinstance(rollout, str) else rollout
    try:
        inspect.signature(function).bind("task", "episode")
    except TypeError as error:
        raise InvalidInput(f"rollout is a function of a task and an episode, or a command: {error}") from None
    return function


def _allow_open_files(count: int) -> None:
    """Raise the limit on open files, since each rollout holds several and macOS allows only 256."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
