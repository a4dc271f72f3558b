"""The frozen models that an episode may call beside its policy, such as a simulated user."""

from dataclasses import dataclass, field
from pathlib import PurePath

from arbor.errors import ArborError, InvalidInput, ModelNotFound
from arbor.protocol.episodes import HELPER_MODEL
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Model, Weights


@dataclass(frozen=True)
class Helpers:
    by_name: dict[str, Weights] = field(default_factory=dict)
    # The base model that the policy's own workers hold unchanged. None if they train its full weights.
    frozen_base: Model | None = None

    @classmethod
    def of(cls, named: dict[str, Weights] | None, base: Model, is_frozen: bool) -> "Helpers":
        """The helpers of a policy on `base`, which `is_frozen` unless the policy trains its full weights."""
        if named is None:
            named = {base.name: Weights(base)} if is_frozen else {}

        def as_the_policy_holds(weights: Weights) -> Weights:
            if weights.model.folder != base.folder:
                return weights
            return weights.quantised(base.quantization) if weights.adapter else Weights(base)

        by_name = {name: as_the_policy_holds(weights) for name, weights in named.items()}
        return cls(by_name, base if is_frozen else None)

    @property
    def guests(self) -> list[Weights]:
        """The helpers that the policy's own workers can serve."""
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
                "this episode has no helper. Name one with the option `helpers`, which trained full weights "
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
    names: list[str] | None, user: str | None, catalog: Catalog
) -> dict[str, Weights] | None:
    """The weights that the option `helpers` names, or None if it is not set."""
    found = {}
    for name in names or []:
        if catalog.run_as_model(name, user):
            raise InvalidInput(f"helpers: {name} is a run, whose weights may change; name a checkpoint of it")
        try:
            found[name] = await catalog.find(name, user)
        except ArborError as error:
            raise type(error)(f"helpers: {error}") from None
    return None if names is None else found
