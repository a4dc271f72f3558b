"""The demo's task: name the destination of a travel request, and nothing else.

The held-out requests use other wordings and other cities. Half name the destination first, so
copying the first or the last city cannot pass.
"""

import random
from dataclasses import dataclass

_TRAINING_WORDINGS = [
    "Get me to {to} from {start}.",
    "I need a flight from {start} to {to}.",
    "Book a train to {to}, leaving from {start}.",
    "We leave {start} on Monday and go to {to}.",
    "One ticket to {to} from {start}, please.",
    "How do I travel from {start} to {to}?",
    "I want to visit {to}. I live in {start}.",
    "I am in {start} and must reach {to} tonight.",
    "Find a bus to {to} that starts in {start}.",
    "From {start}, take me to {to}.",
]
_HELD_OUT_WORDINGS = [
    "Plan a trip from {start} to {to}.",
    "Is there a way to {to} from {start}?",
    "She is driving to {to} from {start}.",
    "Starting in {start}, I am heading to {to}.",
]
_TRAINING_CITIES = (
    "Rome Boston Paris London Berlin Madrid Tokyo Chicago Dublin Vienna "
    "Sydney Toronto Moscow Cairo Seattle Denver Athens Miami Delhi Houston"
)
_HELD_OUT_CITIES = "Lisbon Prague Dallas Beijing Atlanta Munich Oslo Detroit Venice Montreal"


@dataclass(frozen=True)
class Trip:
    request: str
    start: str
    destination: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [
            {"role": "system", "content": "Answer with one word."},
            {"role": "user", "content": f"{self.request}\nDestination city:"},
        ]

    def is_exact(self, answer: str) -> bool:
        return answer.strip().removesuffix(".") == self.destination

    def reward(self, answer: str) -> float:
        """An answer earns 0.5 for naming the destination but not the start, and 0.5 for saying no more."""
        return 0.5 * (self.destination in answer and self.start not in answer) + 0.5 * self.is_exact(answer)


def training_trips(count: int) -> list[Trip]:
    return _trips(_TRAINING_WORDINGS, _TRAINING_CITIES.split(), count)


def held_out_trips(count: int) -> list[Trip]:
    return _trips(_HELD_OUT_WORDINGS, _HELD_OUT_CITIES.split(), count)


def _trips(wordings: list[str], cities: list[str], count: int) -> list[Trip]:
    """`count` trips between distinct pairs of cities, phrased with each of the wordings in turn."""
    pairs = random.Random(0).sample([(a, b) for a in cities for b in cities if a != b], count)
    return [
        Trip(wordings[index % len(wordings)].format(start=start, to=to), start, to)
        for index, (start, to) in enumerate(pairs)
    ]
