// A run's curves, and where its time goes. Each step is fetched once.

import { Chart } from "./chart.js";
import { html, mean, number, quiet, show } from "./dom.js";
import { read, routeOf } from "./server.js";

const TITLES = {
  reward: "Reward",
  loss: "Loss",
  validation_loss: "Validation loss",
  accuracy: "Preference accuracy",
  validation_accuracy: "Validation accuracy",
  margin: "Reward margin",
  kl: "KL divergence",
  entropy: "Entropy",
  completion_length: "Completion length",
  logprob_gap: "Sampler-trainer gap",
  grad_norm: "Gradient norm",
  skipped_groups: "Skipped groups",
  learning_rate: "Learning rate",
};
const ORDER = Object.keys(TITLES);
const MAX_CHARTS = 48;
const STEPS_PER_READ = 2000;
const TIMED_STEPS = 20;

export class Steps {
  curves = html("div", { class: "curves" });
  time = html("div", { class: "time" });
  charts = new Map();
  latest = [];
  last = 0;

  constructor(id, onPick) {
    Object.assign(this, { id, onPick });
  }

  async update(run) {
    const before = this.last;
    while (this.last < run.policy_version) {
      const { data } = await read(`${routeOf(this.id)}/steps`, { after: this.last, limit: STEPS_PER_READ });
      if (!data.length) break;
      for (const { step, metrics } of data) this.add(step, metrics);
      this.latest = [...this.latest, ...data.map((step) => step.metrics)].slice(-TIMED_STEPS);
      this.last = data.at(-1).step;
    }
    const place = (name) => (ORDER.includes(name) ? ORDER.indexOf(name) : ORDER.length);
    const names = [...this.charts.keys()].sort((a, b) => place(a) - place(b));
    show(this.curves, names, () =>
      names.length
        ? names.map((name) => this.charts.get(name).element)
        : quiet("No step has been trained yet."),
    );
    if (this.last > before) this.charts.forEach((chart) => chart.draw(this.last));
    const timed = this.latest.filter((metrics) => metrics.step_seconds);
    show(this.time, timed, () => timed.length > 0 && timeSplit(timed, run.kind));
  }

  add(step, metrics) {
    for (const [name, value] of Object.entries(metrics)) {
      const title = name.startsWith("client/") ? name : TITLES[name];
      if (title && !this.charts.has(name) && this.charts.size < MAX_CHARTS) {
        this.charts.set(name, new Chart(title, this.onPick));
      }
      this.charts.get(name)?.points.push([step, value]);
    }
  }
}

function timeSplit(steps, kind) {
  const seconds = (name) => mean(steps.map((metrics) => metrics[name] ?? 0));
  const [whole, training, publishing] = ["step_seconds", "train_seconds", "publish_seconds"].map(seconds);
  const rest = ["supervised", "dpo"].includes(kind) ? "Validating and saving" : "Sampling and scoring";
  const parts = [
    ["waiting", rest, Math.max(0, whole - training - publishing)],
    ["training", "Training", training],
    ["publishing", "Publishing", publishing],
  ];
  return [
    html(
      "div",
      { class: "split" },
      parts.map(([name, , time]) => html("i", { class: name, style: { flexGrow: time / whole } })),
    ),
    html(
      "p",
      {},
      parts.map(([name, label, time]) =>
        html("span", {}, html("i", { class: name }), `${label} ${number(time)} s`),
      ),
      quiet(`A step takes ${number(whole)} s, on average over the last ${steps.length}`),
    ),
  ];
}
