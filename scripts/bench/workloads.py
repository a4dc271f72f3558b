"""The work that both sides are given."""

import random
from dataclasses import dataclass, field

import transformers

from arbor.cli.demo_task import Trip, training_trips

Messages = list[dict[str, str]]

GROUP_SIZE = 8
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
LEARNING_RATE = 5e-4
MOST_STEPS = 30


def words_of(model: str) -> list[str]:
    """Words, each with a space before it, that are one token for the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.decode([token]) for token in range(min(len(tokenizer), 5000))]
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and text.isascii()]
    return [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]


@dataclass(frozen=True)
class Group:
    messages: Messages
    # How many tokens each completion has, whatever the model would rather say. For a trip, at most.
    lengths: list[int]
    trip: Trip | None = None
    # Completions that are trained on in place of samples.
    written: list[str] = field(default_factory=list)
    # For each rollout, what it is told after each turn but its last. Its replies are equally long.
    results: list[list[str]] = field(default_factory=lambda: [[]] * GROUP_SIZE)

    @property
    def turns(self) -> int:
        return 1 + len(self.results[0])

    def reward(self, index: int, text: str) -> float:
        return self.trip.reward(text) if self.trip else float(index)


@dataclass(frozen=True)
class Workload:
    model: str
    device: str
    dtype: str
    steps: list[list[Group]]
    # In one step, with each shared prefix counted once.
    prompt_tokens: int = 0
    seed: int = 0

    @property
    def completion_tokens(self) -> int:
        """In an average step after the first."""
        steps = self.steps[1:]
        return sum(group.turns * sum(group.lengths) for groups in steps for group in groups) // len(steps)


@dataclass(frozen=True)
class Shape:
    shared: int
    own: int
    shortest: int
    longest: int
    groups: int = 4
    sampled: bool = True
    turns: int = 1
    # The tokens of a tool's result.
    result: int = 0

    def on(self, model: str, device: str, dtype: str) -> Workload:
        tokenizer, chance = transformers.AutoTokenizer.from_pretrained(model), random.Random(0)
        words = words_of(model)

        def text(tokens: int) -> str:
            return "".join(chance.choices(words, k=tokens))

        def chat(system: str, user: str) -> Messages:
            return [{"role": "system", "content": system}, {"role": "user", "content": user}]

        # The template's own tokens count towards the prompt.
        frame = len(tokenizer.apply_chat_template(chat("", ""), add_generation_prompt=True)["input_ids"])
        system = text(max(0, self.shared - frame))

        def group() -> Group:
            lengths = [chance.randint(self.shortest, self.longest) for _ in range(GROUP_SIZE)]
            written = [] if self.sampled else [text(length - 1) for length in lengths]
            results = [[text(self.result) for _ in range(self.turns - 1)] for _ in lengths]
            return Group(
                chat(system, text(self.own - max(0, frame - self.shared))), lengths, None, written, results
            )

        steps = [[group() for _ in range(self.groups)] for _ in range(MOST_STEPS)]
        # The first step only warms up. On a GPU, TRL's attention plans once for each length that it meets.
        if device == "cuda":
            steps[0][0].lengths[0] = self.longest
        elif self.sampled:
            steps[0] = [Group(chat("", text(8)), [4] * GROUP_SIZE) for _ in range(self.groups)]
        results = GROUP_SIZE * (self.turns - 1) * self.result
        return Workload(model, device, dtype, steps, self.shared + self.groups * (self.own + results))


DSPY = Shape(shared=400, own=40, shortest=16, longest=32)
LONG = Shape(shared=0, own=40, shortest=20, longest=200)
AGENT = Shape(shared=1000, own=40, shortest=16, longest=32, groups=1, turns=5, result=24)
MEMORY = Shape(shared=0, own=96, shortest=4000, longest=4000, groups=1, sampled=False)


def demo(model: str, device: str, dtype: str, seed: int) -> Workload:
    groups = [Group(trip.messages, [6] * GROUP_SIZE, trip) for trip in training_trips(4 * MOST_STEPS)]
    return Workload(model, device, dtype, [groups[i : i + 4] for i in range(0, len(groups), 4)], seed=seed)
