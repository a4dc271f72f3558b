"""Putting a server's objects together, and taking them down in the right order."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from arbor.api.arbor_ai.clients import ArborAiClients
from arbor.api.services import Services
from arbor.config.server import ServerConfig
from arbor.monitoring.processes import ProcessList
from arbor.monitoring.wandb_feed import Trackers
from arbor.processes.devices import Layout
from arbor.processes.sites import Sites
from arbor.processes.supervisor import Supervisor
from arbor.runs.aliases.promotion import Aliases
from arbor.runs.aliases.serving import ServedAliases, load_alias_in_use
from arbor.runs.context import RunContext
from arbor.runs.grpo.candidates import Candidates
from arbor.runs.helpers import HelperKeeper
from arbor.runs.housekeeping import Housekeeping
from arbor.runs.model_names import ModelNames
from arbor.runs.planning.planner import Planner
from arbor.runs.registry import Registry
from arbor.runs.sessions import Sessions
from arbor.runs.teachers import Teachers
from arbor.runs.trainers import Trainers
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.policies import Policies
from arbor.sampling.sampler import Sampler
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.launcher import Launcher
from arbor.sampling.workers.pools import Pools
from arbor.store.disk_usage import DiskUsage
from arbor.store.mailbox import Mailbox
from arbor.store.storage import Storage

# The size of the server's thread pool. It is large, so that short work never queues behind long work.
_THREADS = 32
# A session is closed this long after its last heartbeat. Scoring can keep a live client silent for minutes.
_ABANDONED_SESSION_SECONDS = 3600


@asynccontextmanager
async def assembled(
    config: ServerConfig, layout: Layout, engines: list[Engine], sites: Sites, storage: Storage
) -> AsyncIterator[Services]:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    database, folders, limits = storage.database, storage.folders, config.limits
    catalog = Catalog(database, folders, config.models)
    supervisor = Supervisor(folders.logs, folders.compiled, sites)
    launcher = Launcher(layout, config.timeouts, folders, supervisor)
    planner = Planner(layout, engines, config.inference.release_cache)
    policies = Policies(Pools(launcher, limits.models), planner.pool_to_sample)
    trackers = Trackers(database, folders.root, supervisor, config.timeouts)
    context = RunContext(
        limits=limits,
        save_seconds=config.training.save_seconds,
        publishes_in_memory=config.inference.publish_in_memory and not config.ray,
        database=database,
        folders=folders,
        catalog=catalog,
        planner=planner,
        policies=policies,
        trainers=Trainers(config, layout, folders, supervisor),
        teachers=Teachers(catalog, folders),
        helpers=HelperKeeper(catalog, folders),
        on_wake=trackers.follow,
    )
    await load_alias_in_use(context, config.timeouts.idle)
    runs = Registry(context)
    sessions = Sessions(runs, context)
    mailbox = Mailbox(folders.root / "mailbox")

    async def trim_files() -> None:
        await supervisor.trim_logs(limits.log_bytes)
        await asyncio.to_thread(mailbox.expire)
        await sessions.close_silent(_ABANDONED_SESSION_SECONDS)

    served_aliases = ServedAliases(runs, context)
    aliases, candidates = Aliases(served_aliases, context), Candidates(runs, served_aliases, context)
    chores = [trim_files, aliases.tidy, served_aliases.tidy, candidates.feed_all]
    housekeeping = Housekeeping(runs, catalog, policies, config.timeouts.idle, chores)
    model_names = ModelNames(runs, sessions, served_aliases, context)
    follows_seeds = not any(engine.why_seeds_are_ignored for engine in engines)
    try:
        yield Services(
            config=config,
            database=database,
            folders=folders,
            files=storage.files,
            mailbox=mailbox,
            disk_usage=DiskUsage(folders),
            catalog=catalog,
            sampler=Sampler(model_names.of_request, limits.waiting_requests, follows_seeds),
            runs=runs,
            sessions=sessions,
            model_names=model_names,
            arbor_ai=ArborAiClients(runs, database),
            processes=ProcessList(supervisor, catalog),
            aliases=aliases,
            served_aliases=served_aliases,
            candidates=candidates,
        )
    finally:
        housekeeping.stop()
        candidates.stop()
        # Close the runs first, or they would take the shutdown of their workers for a crash.
        await runs.close()
        await asyncio.gather(policies.close(), trackers.close(), served_aliases.close_all())
