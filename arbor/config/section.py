"""The base of every group of settings."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from arbor.errors import InvalidInput, describe_problems

# Lets a field that is a list of texts take a single text.
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Section(BaseModel):
    """Refuses keys that it does not know, and reads a null as a key left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return without_nulls(values) if isinstance(values, Mapping) else values

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidInput(describe_problems(error.errors(), cls._keys_at)) from None

    @classmethod
    def _keys_at(cls, path: Sequence[Any]) -> list[str]:
        """The keys of the section that `path` leads to from this one, or none if it leads to no section."""
        if not path:
            return list(cls.model_fields)
        annotation = field.annotation if (field := cls.model_fields.get(path[0])) else None
        for kind in (annotation, *get_args(annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                return kind._keys_at(path[1:])
        return []


class Settings(Section):
    """A section that users write. The docstring under each field is its description in the manual."""

    model_config = ConfigDict(use_attribute_docstrings=True)


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
