"""How the benchmark prints its figures."""

from collections.abc import Iterable
from statistics import median


def spread(figures: Iterable[float]) -> str:
    figures = list(figures)
    return f"{median(figures):.3g} ({min(figures):.3g} to {max(figures):.3g})"


def report_split(name: str, steps: list[dict[str, float]]) -> None:
    split = ", ".join(f"{part} {median(s[part] for s in steps):.3g}" for part in steps[0] if part != "step")
    print(f"  {name}: {spread(step['step'] for step in steps)} s a step: {split}")
