"""A sampling client's id, which encodes its model so that the server need store nothing."""

import base64
from typing import Self

import msgspec

from arbor.errors import NotFound
from arbor.store.records import Checkpoint


def is_inflight(checkpoint: Checkpoint) -> bool:
    return checkpoint.metadata.get("kind") == "inflight"


class SamplerId(msgspec.Struct, frozen=True, array_like=True):
    """The id is no credential: the user's right to the model is checked at each use."""

    # Tells sampling clients of one model apart, since each numbers its requests from 0. It begins with the
    # id of the client's session and a colon.
    client: str
    model: str
    # The time at which the checkpoint was saved, to notice if it is overwritten. None for other models.
    saved_at: float | None = None
    # Whether the client follows the weights that its run saves later with `kind="inflight"`.
    inflight: bool = False

    @property
    def session(self) -> str:
        return self.client.partition(":")[0]

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(text), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise NotFound(f"there is no sampler {text!r}") from None
