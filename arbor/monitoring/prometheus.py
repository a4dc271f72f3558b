"""Collecting the server's Prometheus metrics, limited to the runs and processes that one user may see."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from arbor.monitoring.processes import ProcessInfo
from arbor.sampling.sampler import Sampler
from arbor.store.records import RunRecord


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    runs: list[RunRecord]
    processes: list[ProcessInfo]
    # Each live run's current state by id. The database does not show, for example, that a run is suspended.
    live_states: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        runs, sampler = self.runs, self.sampler
        yield GaugeMetricFamily("arbor_waiting_choices", "Choices waiting or being sampled", sampler.waiting)
        for name, total in sampler.totals.items():
            yield CounterMetricFamily(f"arbor_{name}", "Over all sampling requests that were answered", total)
        states = Counter((run.kind, self.live_states.get(run.id, run.public_state)) for run in runs)
        yield _gauge("runs", "Runs in the storage", ["kind", "state"], states)
        children = Counter((child.name, child.state) for child in self.processes)
        yield _gauge("processes", "Child processes, with the latest ended", ["name", "state"], children)

        # Only live runs get metrics of their own, since the time series of ended runs would pile up.
        live = [run for run in runs if run.live]
        yield _gauge("run_step", "Closed steps", ["run"], {(run.id,): run.step for run in live})
        versions = {(run.id,): run.policy_version for run in live}
        yield _gauge("run_policy_version", "Trained steps", ["run"], versions)
        warnings = {(run.id,): len(run.public_warnings) for run in live}
        yield _gauge("run_warnings", "Warnings in the run's state", ["run"], warnings)
        groups = {
            (run.id, outcome): count
            for run in live
            for outcome, count in asdict(run.group_counts).items()
            if outcome != "accepted"  # "accepted" is the total of the other counts, so it would count twice.
        }
        yield _gauge("run_groups", "Accepted groups", ["run", "outcome"], groups)
        last = {(run.id, name): value for run in live for name, value in run.metrics.items()}
        yield _gauge("run_metric", "The last step's metrics", ["run", "name"], last)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"arbor_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
