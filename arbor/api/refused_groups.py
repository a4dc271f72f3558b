"""Ending the episodes of a group that is refused, so that another attempt under their names begins afresh."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError

from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Services
from arbor.errors import ArborError
from arbor.runs.grpo.lookup import live_grpo_run


class StepRoute(LargeBodyRoute):
    """Ends a refused group's episodes, even if its body fails validation and never reaches the handler."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_end_episodes(request: Request) -> Response:
            try:
                return await handle(request)
            except (ArborError, RequestValidationError):
                # Best effort: the refused request's body may be malformed, and its run may be gone.
                with suppress(ArborError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    await _end_episodes(request)
                raise

        return handle_or_end_episodes


async def _end_episodes(request: Request) -> None:
    server: Services = request.app.state.services
    body, user = await asyncio.to_thread(json.loads, await request.body()), request.scope["user"]
    if names := [item["episode"] for item in body["batch"] if isinstance(item.get("episode"), str)]:
        record = server.arbor_ai.run_for(str(body.get("job_id") or ""), user)
        await live_grpo_run(server.runs, record).episodes.end(names)
