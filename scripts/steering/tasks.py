"""Three small tasks that SmolLM2-135M can learn in a few steps. Each has other held-out rows.

Only the first asks for an exact reply. On the others the model hardly ever samples one, so that luck would
decide a run, and not its rate.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from arbor.cli.demo_task import held_out_trips, training_trips

Row = dict[str, Any]
HELD_OUT = 40


@dataclass(frozen=True)
class Task:
    training: list[Row]
    held_out: list[Row]
    solves: Callable[[Row, str], bool]


def names_it(row: Row, reply: str) -> bool:
    return row["answer"].lower() in reply.lower() and row["decoy"].lower() not in reply.lower()


def _is_exact(row: Row, reply: str) -> bool:
    return reply.strip().removesuffix(".").lower() == row["answer"].lower()


def _row(question: str, answer: str, decoy: str) -> Row:
    system = {"role": "system", "content": "Answer with one word."}
    return {"prompt": [system, {"role": "user", "content": question}], "answer": answer, "decoy": decoy}


def trips() -> Task:
    """The demo's task."""
    training, held_out = (
        [{"prompt": trip.messages, "answer": trip.destination, "decoy": trip.start} for trip in some]
        for some in (training_trips(200), held_out_trips(HELD_OUT))
    )
    return Task(training, held_out, _is_exact)


def colours() -> Task:
    """Say which colour one of two things has."""
    shades = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]

    def rows(things: list[str], count: int) -> list[Row]:
        chance, found = random.Random(0), []
        for _ in range(count):
            (first, second), pair = chance.sample(things, 2), chance.sample(shades, 2)
            asked = chance.randrange(2)
            text = f"The {first} is {pair[0]} and the {second} is {pair[1]}."
            question = f"{text}\nColour of the {(first, second)[asked]}:"
            found.append(_row(question, pair[asked], pair[1 - asked]))
        return found

    training = rows(["car", "hat", "door", "cup", "bike", "shirt", "box", "chair", "pen", "boat"], 200)
    return Task(training, rows(["lamp", "bag", "kite", "sofa", "coat"], HELD_OUT), names_it)


def jobs() -> Task:
    """Say what a person's job is."""
    wordings = [
        "{name} works as a {job} in {city}.",
        "{name}, a {job} from {city}, likes to swim.",
        "In {city} there lives a {job} called {name}.",
    ]

    def rows(names: list[str], trades: list[str], count: int) -> list[Row]:
        chance, found = random.Random(0), []
        for _ in range(count):
            name, job, city = map(chance.choice, (names, trades, ["Rome", "Paris", "Boston", "Cairo"]))
            text = chance.choice(wordings).format(name=name, job=job, city=city)
            found.append(_row(f"{text}\n{name}'s job:", job, city))
        return found

    trades = ["teacher", "doctor", "farmer", "pilot", "baker", "lawyer", "singer", "driver", "writer"]
    training = rows(["Anna", "Tom", "Maria", "James", "Lucy", "Omar", "Nina", "Paul"], trades, 200)
    held_out = rows(["Sara", "Ben", "Ivan", "Emma"], ["nurse", "chef", "painter", "dentist"], HELD_OUT)
    return Task(training, held_out, names_it)


TASKS = {"trips": trips, "colours": colours, "jobs": jobs}
