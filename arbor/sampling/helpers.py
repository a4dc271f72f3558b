"""The frozen models that an episode may call beside its policy, such as a simulated user."""

from dataclasses import dataclass, field
from pathlib import PurePath

from arbor.errors import InvalidInput, ModelNotFound
from arbor.protocol.episodes import HELPER_MODEL
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Model, Weights


@dataclass(frozen=True)
class Helpers:
    by_name: dict[str, Weights] = field(default_factory=dict)
    # The base model that the policy's own workers hold unchanged. None if they train its full weights.
    frozen_base: Model | None = None

    @property
    def on_the_policys_workers(self) -> list[Weights]:
        return [weights for weights in self.by_name.values() if weights.model == self.frozen_base]

    @property
    def by_other_model(self) -> dict[Model, list[Weights]]:
        """The helpers that need workers of their own, by the model that those must hold."""
        groups: dict[Model, list[Weights]] = {}
        for weights in self.by_name.values():
            if weights.model != self.frozen_base:
                groups.setdefault(weights.model, []).append(weights)
        return groups

    def named(self, name: str) -> Weights:
        """The helper that a call's `model` means. A lone helper answers to any name, as the policy does."""
        if not self.by_name:
            raise InvalidInput(
                "this episode has no helper. Name one with the option `helpers`, which a run of full weights "
                "and a comparison of different base models need"
            )
        if name in self.by_name:
            return self.by_name[name]
        if name == HELPER_MODEL or len(self.by_name) == 1:
            return next(iter(self.by_name.values()))
        # The client makes a folder's path absolute, while the agent names the folder as its user typed it.
        ending = tuple(part for part in PurePath(name).parts if part != "..")
        alike = [own for own in self.by_name if PurePath(own).parts[-len(ending) :] == ending]
        if len(alike) != 1:
            raise ModelNotFound(f"the model {name!r} is not one of the helpers: {', '.join(self.by_name)}")
        return self.by_name[alike[0]]


async def find_helpers(
    names: list[str] | None, base: Model, is_frozen: bool, user: str | None, catalog: Catalog
) -> Helpers:
    """The helpers of a policy on `base`, which `is_frozen` unless the policy trains its full weights."""
    if names is None:
        return Helpers({base.name: Weights(base)}, base) if is_frozen else Helpers()
    found = {}
    for name in names:
        weights = await catalog.find(name, user)
        # A helper on the policy's base holds it as the policy does, so that the two can share workers.
        if weights.model.folder == base.folder:
            weights = weights.quantised(base.quantization) if weights.adapter else Weights(base)
        found[name] = weights
    return Helpers(found, base if is_frozen else None)
