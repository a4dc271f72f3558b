"""TextArena: games for one player, each played as one conversation."""

import contextlib
import inspect
import pkgutil
import random
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from arbor.client.environments import VALIDATION_TASKS, Environment, refuse_unknown, sampling_params
from arbor.errors import ArborError, ContextOverflow, InvalidInput

if TYPE_CHECKING:
    from arbor.client.rollouts.episodes import Episode

_TRAINING_GAMES = 100_000
_MAX_MOVES = 50
# This many invalid moves in a row lose any game.
_MOVES_TO_FORFEIT = 20
_GLOBAL_RANDOM = threading.Lock()


def load(name: str, settings: dict[str, Any]) -> Environment:
    refuse_unknown("TextArena game", [name], ENV_REGISTRY)
    max_moves = settings.pop("max_moves", _MAX_MOVES)
    if type(max_moves) is not int or max_moves < 1:
        raise InvalidInput(f"max_moves must be a positive whole number, not {max_moves!r}")
    _check(name, settings)

    def rollout(seed: int, episode: "Episode") -> float:
        game = _Game(name, settings, seed)
        messages: list[dict[str, str]] = []
        for move in range(max_moves):
            messages.append({"role": "user", "content": game.news()})
            try:
                reply = episode.sample(messages, **sampling_params(episode)).text
            except ArborError as error:
                if move == 0 or error.code != ContextOverflow.code:
                    raise
                break
            messages.append({"role": "assistant", "content": reply})
            if game.play(reply.rpartition("</think>")[2].strip()):
                return game.reward()
        # An unfinished game is forfeited, since a fixed score could make giving up early pay better.
        game.forfeit()
        return game.reward()

    seeds = range(VALIDATION_TASKS + _TRAINING_GAMES)
    return Environment(tasks=seeds[VALIDATION_TASKS:], validation=seeds[:VALIDATION_TASKS], rollout=rollout)


def _check(name: str, settings: dict[str, Any]) -> None:
    """Check a game's name and settings by starting it, since the registry does not say what it needs."""
    try:
        entry = ENV_REGISTRY[name].entry_point
        known = inspect.signature(pkgutil.resolve_name(entry) if isinstance(entry, str) else entry).parameters
        refuse_unknown(f"{name} setting", settings, [*known, "max_moves"])
        _Game(name, settings, seed=0).news()
    except InvalidInput:
        raise
    except Exception as error:
        if isinstance(error, AssertionError | ValueError) and "player" in str(error).lower():
            raise InvalidInput(f"{name} is not a game for one player: {error}") from error
        raise InvalidInput(f"TextArena cannot start {name} with settings {settings}: {error!r}") from error


class _Game:
    """A TextArena game with its own random state, so that concurrent games cannot affect each other."""

    def __init__(self, name: str, settings: dict[str, Any], seed: int) -> None:
        self._random_state = random.Random(seed).getstate()
        with self._own_random():
            self._game = textarena.make(name, **settings)
            self._game.reset(num_players=1, seed=seed)
        # Some games for several players start with one, and then never finish a move.
        if not isinstance(self._game.state, textarena.SinglePlayerState):
            raise ValueError("it is written for several players")

    def news(self) -> str:
        """What the game has said since the last move."""
        game = self._game
        # The wrappers would repeat the whole history, which the conversation already has.
        while isinstance(game, textarena.Wrapper):
            game = game.env
        with self._own_random():
            _, messages = game.get_observation()
        texts = [text for _, text, kind in messages if kind is not textarena.ObservationType.PLAYER_ACTION]
        # Messages that are not text are skipped, since the game Countdown logs each move as a number.
        return "\n".join(text for text in texts if isinstance(text, str)) or "Your move."

    def play(self, move: str) -> bool:
        """Returns whether the game is over."""
        with self._own_random():
            return bool(self._game.step(move)[0])

    def forfeit(self) -> None:
        for _ in range(_MOVES_TO_FORFEIT):
            if self.play(""):
                return

    def reward(self) -> float:
        rewards, details = self._game.close()
        if not rewards:
            return 0.0
        if isinstance(rewards[0], str):
            # After an invalid move, some games put the reason in `rewards` and the reward in "reason".
            return float(details[0]["reason"].rpartition(" ")[2])
        return float(rewards[0])

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        """Gives Python's global `random`, from which games draw, this game's own state during the block."""
        with _GLOBAL_RANDOM:
            borrowed = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(borrowed)
