"""OpenAI's lists, which are read a page at a time."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any

from fastapi import Query

from arbor.errors import InvalidInput

Json = dict[str, Any]
Limit = Annotated[int, Query(ge=1, le=10_000)]


def page(entries: Iterable[Json], after: str | None, limit: int) -> Json:
    rest = iter(entries)
    if after is not None and not any(entry["id"] == after for entry in rest):
        raise InvalidInput(f"after: {after!r} is not in this list")
    data = list(islice(rest, limit))
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return {"object": "list", "data": data, "has_more": next(rest, None) is not None} | ends
