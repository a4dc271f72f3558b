"""GET /metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from arbor.api.services import Server, Services, User

router = APIRouter()


@router.get("/metrics")
async def metrics(server: Server, user: User) -> Response:
    return Response(generate_latest(_Collector(server, user)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collector:
    server: Services
    user: str | None

    def collect(self) -> Iterator[Metric]:
        runs, sampler = list(self.server.catalog.runs(self.user)), self.server.sampler
        yield GaugeMetricFamily("arbor_waiting_choices", "Choices waiting or being sampled", sampler.waiting)
        for name, total in sampler.totals.items():
            yield CounterMetricFamily(f"arbor_{name}", "Over all sampling requests that were answered", total)
        states = Counter((run.public_kind, run.state) for run in runs)
        yield _gauge("runs", "Runs in the storage", ["kind", "state"], states)
        children = Counter((child.name, child.state) for child in self.server.children.of(self.user))
        yield _gauge("processes", "Child processes, with the latest ended", ["name", "state"], children)

        # Series of ended runs would pile up for ever.
        live = [run for run in runs if run.live]
        yield _gauge("run_step", "Closed steps", ["run"], {(run.id,): run.step for run in live})
        versions = {(run.id,): run.policy_version for run in live}
        yield _gauge("run_policy_version", "Trained steps", ["run"], versions)
        warnings = {(run.id,): len(run.public_warnings) for run in live}
        yield _gauge("run_warnings", "Warnings in the run's state", ["run"], warnings)
        groups = {
            (run.id, outcome): count
            for run in live
            for outcome, count in {
                "queued": run.queued,
                "trained": run.trained,
                "skipped": run.skipped,
            }.items()
        }
        yield _gauge("run_groups", "Accepted groups", ["run", "outcome"], groups)
        last = {(run.id, name): value for run in live for name, value in run.metrics.items()}
        yield _gauge("run_metric", "The last step's metrics", ["run", "name"], last)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"arbor_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
