"""How a check passes or fails. Of one that passes, only the lines that begin with two spaces are shown."""

import sys

from arbor.modeling.model import LanguageModel


def require(what: str, value: float, low: float = 0, high: float = 1) -> None:
    print(f"  {what}: {value:.3g} (must be from {low:g} to {high:g})")
    if not low <= value <= high:
        sys.exit(1)


def require_fast_paths(model: LanguageModel, *names: str) -> None:
    """fla refuses to go backward on Hopper before Triton 3.7.1, and the plain kernel is then right."""
    faults = {name: fault for name, fault in model.fast_paths.faults.items() if "upgrade Triton" not in fault}
    for name in model.fast_paths.faults.keys() - faults.keys():
        print(f"  Without {name}, which needs a later Triton")
    missing = set(names) - model.fast_paths.proven if model.has_fast_paths else set()
    assert not faults, f"fast paths do not work here: {faults}"
    assert not missing, f"fast paths were not tried: {missing}"


def require_no_fallback(warnings: list[str]) -> None:
    """Arbor goes on without a fast path or with less memory, which would hide the fault from a check."""
    signs = ("slower without", "ran out of memory")
    found = [each for each in warnings if any(sign in each for sign in signs) and "Triton" not in each]
    assert not found, found
