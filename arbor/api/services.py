"""What the routes work with."""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from arbor.api.dialects import Rounds
from arbor.config.server import ServerConfig
from arbor.runs.registry import Runs
from arbor.sampling.policies import Policies
from arbor.sampling.sampler import Sampler
from arbor.store.storage import Storage


@dataclass(frozen=True)
class Services:
    config: ServerConfig
    storage: Storage
    policies: Policies
    sampler: Sampler
    runs: Runs
    # For each live run of a client that polls for batch ids.
    rounds: dict[str, Rounds] = field(default_factory=dict)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Server = Annotated[Services, Depends(_services)]
