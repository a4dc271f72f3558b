"""A sampling client's id. It says what it samples, so a restart of the server loses nothing."""

import base64
from typing import Self

import msgspec

from arbor.errors import NotFound


class SamplerId(msgspec.Struct, frozen=True, array_like=True):
    """It grants nothing: the user's right to the model is checked at each use."""

    # Tells clients of one model apart, since each counts its requests from 0.
    client: str
    model: str
    # If the model is a checkpoint, when it was saved.
    saved_at: float | None = None

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(text), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise NotFound(f"there is no sampler {text!r}") from None
