"""The order in which tasks come up."""

import math
import random
from collections import Counter
from functools import lru_cache
from typing import Any

# A task that was solved, or failed, n times in a row comes up in every 2**n-th epoch. This is the cap on n.
_LONGEST_STREAK = 3
# How many unfinished groups the run's metadata records, to redo after a crash. Any others are skipped.
_UNFINISHED_KEPT = 1000


class TaskOrder:
    """Endless shuffled epochs of the tasks. A *position* is an index into them, and yields one group."""

    def __init__(self, tasks: int, seed: int, progress: dict[str, Any]) -> None:
        """`progress` is an earlier result of `progress()`, or empty for a new run."""
        self._tasks, self._seed = tasks, seed
        self._next: int = progress.get("next", 0)
        self._unfinished = set[int](progress.get("unfinished", []))
        if progress.get("tasks", tasks) != tasks:  # With another number of tasks, a new pass begins.
            self._next, self._unfinished = math.ceil(self._next / tasks) * tasks, set()
        self._interrupted = sorted(self._unfinished, reverse=True)
        self._streak, self._due_in_pass = Counter[int](), Counter[int]()
        self._lowest, self._highest = float("inf"), float("-inf")

    def take(self) -> int:
        if self._interrupted:
            return self._interrupted.pop()
        while self._due_in_pass[self.task_at(self._next)] > self._next // self._tasks:
            self._next += 1
        self._unfinished.add(self._next)
        self._next += 1
        return self._next - 1

    def task_at(self, position: int) -> int:
        which_pass, place = divmod(position, self._tasks)
        return _shuffled(self._tasks, self._seed, which_pass)[place]

    def finish(self, position: int, rewards: list[float]) -> None:
        """Note a group's rewards. A task whose rollouts all got the top reward comes up less often.

        So does one whose rollouts all failed, or a few broken tasks would crowd out the solved ones.
        """
        self._unfinished.discard(position)
        self._lowest, self._highest = min([self._lowest, *rewards]), max([self._highest, *rewards])
        task, rests = self.task_at(position), not rewards or self._lowest < self._highest == min(rewards)
        self._streak[task] = min(self._streak[task] + 1, _LONGEST_STREAK) if rests else 0
        self._due_in_pass[task] = position // self._tasks + 2 ** self._streak[task] if rests else 0

    def put_back(self, positions: list[int]) -> None:
        """Have unfinished groups rolled out again, before any others."""
        self._interrupted = sorted([*self._interrupted, *positions], reverse=True)

    def progress(self) -> dict[str, Any]:
        unfinished = sorted(self._unfinished)[-_UNFINISHED_KEPT:]
        return {"tasks": self._tasks, "seed": self._seed, "next": self._next, "unfinished": unfinished}


@lru_cache(maxsize=4)
def _shuffled(tasks: int, seed: int, which_pass: int) -> list[int]:
    return random.Random(f"{seed} {which_pass}").sample(range(tasks), tasks)
