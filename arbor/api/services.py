"""The server's shared objects, and the request's user, as dependencies of the routes."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request

from arbor.api.arbor_ai.clients import ArborAiClients
from arbor.api.messages import Name
from arbor.config.server import ServerConfig
from arbor.monitoring.processes import ProcessList
from arbor.runs.aliases.promotion import Aliases
from arbor.runs.aliases.serving import ServedAliases
from arbor.runs.grpo.candidates import Candidates
from arbor.runs.model_names import ModelNames
from arbor.runs.registry import Registry
from arbor.runs.sessions import Sessions
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.sampler import Sampler
from arbor.store.database import Database
from arbor.store.disk_usage import DiskUsage
from arbor.store.files import Files
from arbor.store.folders import Folders
from arbor.store.mailbox import Mailbox


@dataclass(frozen=True)
class Services:
    config: ServerConfig
    database: Database
    folders: Folders
    files: Files
    mailbox: Mailbox
    disk_usage: DiskUsage
    catalog: Catalog
    sampler: Sampler
    runs: Registry
    sessions: Sessions
    model_names: ModelNames
    processes: ProcessList
    arbor_ai: ArborAiClients
    aliases: Aliases
    served_aliases: ServedAliases
    candidates: Candidates


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _user(request: Request) -> str | None:
    user: str | None = request.scope["user"]
    return user


Server = Annotated[Services, Depends(_services)]
# The name of the request's user, or None on a server without keys.
User = Annotated[str | None, Depends(_user)]
RetryKey = Annotated[Name | None, Header(alias="Idempotency-Key")]
