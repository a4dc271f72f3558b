// A run's metrics over its steps. Each step is fetched once.

import { oneAtATime, read, routeOf } from "./server.js";

const STEPS_PER_READ = 10_000;
const LATEST_STEPS = 20;

export class History {
  // Maps a metric's name to `{ steps, values }`. The names of evaluation metrics begin with `evaluation/`.
  series = new Map();
  lastStep = 0;
  latestMetrics = [];
  evaluations = [];
  changes = [];
  // Rises whenever `series` or `changes` grow, so that charts are drawn again only when there is something new.
  revision = 0;

  constructor(id) {
    this.route = routeOf(id);
  }

  update = oneAtATime(async (run) => {
    await Promise.all([this.readSteps(run.policy_version), this.readEvaluations()]);
    if (run.changes.length !== this.changes.length) this.revision++;
    this.changes = run.changes;
  });

  async readSteps(last) {
    while (this.lastStep < last) {
      const { data } = await read(`${this.route}/steps`, { after: this.lastStep, limit: STEPS_PER_READ });
      if (!data.length) break;
      for (const { step, metrics } of data) if (step > this.lastStep) this.add(step, metrics, "");
      const newest = data.slice(-LATEST_STEPS).map((each) => each.metrics);
      this.latestMetrics = [...this.latestMetrics, ...newest].slice(-LATEST_STEPS);
      this.lastStep = data.at(-1).step;
      this.revision++;
    }
  }

  async readEvaluations() {
    const { data } = await read(`${this.route}/evaluations`);
    if (JSON.stringify(data) === JSON.stringify(this.evaluations)) return;
    for (const name of this.series.keys()) if (name.startsWith("evaluation/")) this.series.delete(name);
    for (const { policy_version, metrics } of data) this.add(policy_version, metrics, "evaluation/");
    this.evaluations = data;
    this.revision++;
  }

  add(step, metrics, prefix) {
    for (const name in metrics) {
      let series = this.series.get(prefix + name);
      if (!series) this.series.set(prefix + name, (series = { steps: [], values: [] }));
      series.steps.push(step);
      series.values.push(metrics[name]);
    }
  }
}
