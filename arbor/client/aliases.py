"""The methods of a client that manage aliases, their keys and their feedback."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from arbor.client import bodies
from arbor.client.bodies import Json
from arbor.client.connection import ApiRequest
from arbor.client.operations import operation
from arbor.client.run import read_state
from arbor.client.samples import Sample
from arbor.errors import InvalidInput
from arbor.protocol.aliases import ALIAS_KEY_PREFIX, AliasState, Gate, key_id
from arbor.protocol.run_state import RunState


def _read(reply: Json) -> AliasState:
    return msgspec.convert(reply, AliasState)


def _route(alias: str) -> str:
    if "/" in alias:
        raise InvalidInput(f"an alias's name has no slash, unlike {alias!r}; the name comes before the model")
    return f"aliases/{bodies.path_segment(alias)}"


def _naming(model: str | os.PathLike[str]) -> Json:
    return {"model": bodies.located(model), "typed_as": model if isinstance(model, str) else None}


class AliasOperations:
    @operation
    def list_aliases(self) -> ApiRequest[list[AliasState]]:
        return ApiRequest("GET", "aliases", lambda reply: list(map(_read, reply["data"])))

    @operation
    def get_alias(self, name: str) -> ApiRequest[AliasState]:
        return ApiRequest("GET", _route(name), _read)

    @operation
    def roll_back(self, name: str) -> ApiRequest[AliasState]:
        """Undo the alias's latest promotion that has not been undone yet."""
        return ApiRequest("POST", f"{_route(name)}/rollback", _read)

    @operation
    def configure_alias(
        self, name: str, *, keep_replies_hours: float | None = None, keep_versions: int | None = None
    ) -> ApiRequest[AliasState]:
        """A setting that is left out stays as it is."""
        body = {"keep_replies_hours": keep_replies_hours, "keep_versions": keep_versions}
        return ApiRequest("PATCH", _route(name), _read, body)

    @operation
    def delete_alias(self, name: str) -> ApiRequest[None]:
        """Delete an alias with its weights, keys, replies and feedback."""
        return ApiRequest("DELETE", _route(name), lambda _: None)

    @operation
    def create_key(self, alias: str, *, label: str | None = None) -> ApiRequest[str]:
        """A key that can only sample the alias and send feedback. The server cannot show it again."""
        return ApiRequest("POST", f"{_route(alias)}/keys", lambda reply: reply["key"], {"label": label})

    @operation
    def revoke_key(self, key: str) -> ApiRequest[None]:
        """`key` is an application's key, or its id among the alias's `keys`."""
        name = key_id(key) if key.startswith(ALIAS_KEY_PREFIX) else key
        return ApiRequest("DELETE", f"keys/{bodies.path_segment(name)}", lambda _: None)

    @operation
    def feedback(
        self, alias: str, response: Sample | str | Sequence[Sample | str], reward: float | bool
    ) -> ApiRequest[str]:
        """Rate a reply, or all the replies of a conversation. Returns "stored", "changed" or "duplicate"."""
        replies = [response] if isinstance(response, Sample | str) else response
        ids = [each if isinstance(each, str) else each.id for each in replies]
        body = {"response_id": ids, "reward": float(reward)}
        return ApiRequest("POST", f"{_route(alias)}/feedback", lambda reply: reply["outcome"], body)

    @operation
    def export_feedback(self, alias: str, file: str | os.PathLike[str]) -> ApiRequest[int]:
        """Write the rated replies that are kept to a new file, as a log. Returns its number of lines."""
        return bodies.download(f"{_route(alias)}/feedback", file)

    @operation
    def _promote(self, name: str, model: str | os.PathLike[str], gate: Gate | None) -> ApiRequest[AliasState]:
        body = _naming(model) | {"gate": msgspec.to_builtins(gate)}
        return ApiRequest("PUT", _route(name), _read, body)

    @operation
    def _stage(self, name: str, model: str | os.PathLike[str]) -> ApiRequest[str]:
        body = _naming(model)
        return ApiRequest("POST", f"{_route(name)}/versions", lambda reply: reply["model"], body)

    @operation
    def _start_candidate(self, alias: str, options: dict[str, Any]) -> ApiRequest[RunState]:
        return ApiRequest(
            "POST", f"{_route(alias)}/candidate", read_state, bodies.with_models_located(options)
        )
