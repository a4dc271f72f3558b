"""Reasoning Gym: generated questions, each answered in one turn."""

import ast
import dataclasses
import re
import threading
from typing import TYPE_CHECKING, Any

from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer
from sympy import parse_expr

from arbor.client.environments import VALIDATION_TASKS, Environment, refuse_unknown, sampling_params
from arbor.client.rollouts.bounded_calls import call_from_rollout
from arbor.errors import InvalidInput

if TYPE_CHECKING:
    from arbor.client.rollouts.episodes import Episode

# The library's own seed is random, which would give a resumed run another validation set.
_DEFAULTS = {"seed": 0, "size": 100_000}
_DEFAULTS_OF_TASK = {"word_ladder": {"size": 20_000}}  # The library refuses a larger size.
_SCORING_SECONDS = 10
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")

# The scorers of these tasks hand the model's answer to `eval`, or to SymPy's parser, which calls `eval`.
SCORED_WITH_EVAL = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
SCORED_WITH_SYMPY = {
    "countdown",
    "puzzle24",
    "polynomial_multiplication",
    "simple_integration",
    "intermediate_integration",
}
# The formulas that are safe to parse: numbers, operators, one-letter variables and these names.
_NAMES = "a?(?:sin|cos|tan|cot|sec|csc)h?|arc(?:sin|cos|tan)|exp|log|ln|sqrt|cbrt|[Aa]bs|pi|const(?:ant)?"
_NUMBER = r"(?:\d+\.\d+|\d+\.(?!\s*[A-Za-z])|\.?\d+)(?:e[-+]?\d+)?"
# Some of the library's own answers hold an `Integral(f, x)`, which is the only use for a comma.
_INTEGRAL = r"Integral\(|,\s*[A-Za-z]\)"
_FORMULA = re.compile(rf"(?:{_NUMBER}|{_INTEGRAL}|[-+*/^()!\s]|(?:{_NAMES}|[A-Za-z]_?\d*)\b)++", re.ASCII)
# A scorer gets this text in place of an answer that is code, and scores it as an unparsable answer.
_NO_ANSWER = "?"


def load(name: str, settings: dict[str, Any]) -> Environment:
    refuse_unknown("reasoning-gym task", [name], DATASETS)
    fields = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    refuse_unknown(f"{name} setting", settings, [*fields, "system_prompt"])
    prompt = str(settings.pop("system_prompt", ""))
    system = [{"role": "system", "content": SYSTEM_PROMPTS.get(prompt, prompt)}] if prompt else []
    try:
        dataset = create_dataset(name, **_defaults(name) | settings)
        split = _Split(dataset)
    except Exception as error:
        raise InvalidInput(f"reasoning-gym cannot make {name} with settings {settings}: {error}") from error

    def rollout(index: int, episode: "Episode") -> float:
        entry = split.entry(index)
        messages = [*system, {"role": "user", "content": entry["question"]}]
        reply = episode.sample(messages, **sampling_params(episode)).text
        score = max(_score(dataset, answer, entry) for answer in _answers(reply))
        return float(score >= 1) if episode.is_validation else score

    return Environment(tasks=split.training, validation=split.held_out or None, rollout=rollout)


def _defaults(name: str) -> dict[str, int]:
    return _DEFAULTS | _DEFAULTS_OF_TASK.get(name, {})


class _Split:
    """A dataset's indices, for training and held out. Entries are made on demand, since some are slow."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._lock = dataset, threading.Lock()
        self._entries = {index: dataset[index] for index in range(min(2 * VALIDATION_TASKS, len(dataset)))}
        # An easy dataset repeats questions, so deduplicate by text, or held-out ones would also be trained.
        distinct = list({entry["question"]: index for index, entry in self._entries.items()}.values())
        half = len(distinct) // 2
        self.held_out, self._substitutes = distinct[:half], distinct[half:]
        self.training = sorted(set(range(len(dataset))) - set(self.held_out))
        self._held_out_questions = {self._entries[index]["question"] for index in self.held_out}

    def entry(self, index: int) -> Any:
        # Make each entry once: some datasets use the global `random`, and would give each rollout another.
        with self._lock:
            if index not in self._entries:
                self._entries[index] = self._dataset[index]
        if self._entries[index]["question"] in self._held_out_questions and index not in self.held_out:
            return self._entries[self._substitutes[index % len(self._substitutes)]]
        return self._entries[index]


def _score(dataset: Any, answer: str, entry: Any) -> float:
    if answer != entry["answer"] and _would_run_as_code(answer, entry["metadata"].get("source_dataset")):
        answer = _NO_ANSWER

    def score() -> float:
        return 0 if _would_fool_the_scorer(answer, entry) else dataset.score_answer(answer, entry)

    try:
        return float(call_from_rollout(score, _SCORING_SECONDS))
    except Exception:
        # A malformed answer can crash or hang a scorer. It scores 0, so that training discourages it.
        return 0.0


def _would_fool_the_scorer(answer: str, entry: Any) -> bool:
    """Whether the answer is wrong in a way that its task's scorer misses, and that training would find."""
    match entry["metadata"].get("source_dataset"):
        case "game_of_life_halting":  # The scorer gives any text 1.
            return bool(answer.strip("'\". ").capitalize() != entry["answer"])
        case "complex_arithmetic":  # The scorer gives NaN 1.
            return "nan" in answer.replace(" ", "").lower()
        case "puzzle24":  # The scorer takes any four numbers, and rounds their result down.
            numbers = sorted(map(int, re.findall(r"\d+", answer)))
            return numbers != sorted(entry["metadata"]["numbers"]) or bool(parse_expr(answer) != 24)
    return False


def _would_run_as_code(answer: str, task: str | None) -> bool:
    if task in SCORED_WITH_SYMPY:
        return not _FORMULA.fullmatch(answer)
    if task in SCORED_WITH_EVAL:
        try:
            ast.literal_eval(answer.strip())
        except Exception as error:
            # An answer that is not valid Python, such as a grid of numbers, is harmless to `eval`.
            return not isinstance(error, SyntaxError)
    return False


def _answers(reply: str) -> set[str]:
    """The reply's candidate answers: a tagged or boxed one, or else both its whole text and its last line."""
    text = reply.rpartition("</think>")[2].strip()
    if (tagged := extract_answer(text)) is not None:
        return {tagged}
    if boxed := _BOXED.findall(text):
        return {boxed[-1].strip()}
    return {text, text.rpartition("\n")[2].strip()}
