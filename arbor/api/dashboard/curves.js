// A chart for each metric, with a line for each run.

import { change, here } from "./address.js";
import { Chart } from "./chart.js";
import { button, html, quiet, show } from "./dom.js";

// These are always drawn, in this order.
const TITLES = new Map([
  ["reward", "Reward"],
  ["evaluation/score", "Validation score"],
  ["teacher_kl", "KL from the teacher"],
  ["loss", "Loss"],
  ["validation_loss", "Validation loss"],
  ["accuracy", "Preference accuracy"],
  ["validation_accuracy", "Validation accuracy"],
  ["margin", "Reward margin"],
  ["kl", "KL divergence"],
  ["entropy", "Entropy"],
  ["completion_length", "Completion length"],
  ["logprob_gap", "Sampler-trainer gap"],
  ["grad_norm", "Gradient norm"],
  ["skipped_groups", "Skipped groups"],
  ["learning_rate", "Learning rate"],
]);
// The client's own metrics follow, so many at a time.
const OWN_CHARTS = 12;

const isOwn = (name) => /^(client|evaluation)\//.test(name) && !TITLES.has(name);
// Other metrics are due in every step, so their lines break where a step has none.
const isOccasional = (name) => /^(evaluation\/|validation_)/.test(name);

export class Curves {
  grid = html("div", { class: "curves" });
  more = html("div", { class: "controls" });
  charts = new Map();
  ownCharts = OWN_CHARTS;
  smoothing = html("input", {
    type: "range",
    min: 0,
    max: 0.99,
    step: 0.01,
    oninput: () => this.draw(),
    onchange: () => change({ smoothing: this.smoothing.valueAsNumber || null }),
  });
  controls = html("div", { class: "controls smoothing" }, html("label", {}, "Smoothing", this.smoothing));
  element = html("div", {}, this.controls, this.grid, this.more);

  /** `onPick` gets a step that was clicked. */
  constructor(onPick) {
    this.onPick = onPick;
  }

  /** The colour of each history is that of its place. */
  draw(histories = this.histories) {
    this.histories = histories;
    // While the slider is dragged, it is ahead of the address.
    const inAddress = Number(here().query.get("smoothing")) || 0;
    if (inAddress !== this.inAddress) this.smoothing.value = this.inAddress = inAddress;
    const smoothing = this.smoothing.valueAsNumber;
    const drawn = JSON.stringify([
      smoothing,
      this.ownCharts,
      histories.map((each) => [each.route, each.revision]),
    ]);
    if (drawn === this.drawn) return;
    this.drawn = drawn;

    const present = new Set(histories.flatMap((each) => [...each.series.keys()]));
    const own = [...present].filter(isOwn).sort(new Intl.Collator("en", { numeric: true }).compare);
    const names = [
      ...[...TITLES.keys()].filter((name) => present.has(name)),
      ...own.slice(0, this.ownCharts),
    ];
    const charts = names.map((name) => this.chart(name));
    show(
      this.grid,
      charts.length ? charts.map((chart) => chart.element) : quiet("No step has been trained yet."),
    );
    this.controls.hidden = !charts.length;
    this.offer(own.length - this.ownCharts);

    const lastStep = Math.max(1, ...histories.map((each) => each.lastStep));
    for (const name of names) {
      const lines = histories.map((each) => each.series.get(name));
      // Smoothing a few points far apart would only make them lag.
      const style = isOccasional(name) ? { joinsGaps: true, smoothing: 0 } : { joinsGaps: false, smoothing };
      this.chart(name).draw({ lines, lastStep, ...style });
    }
  }

  offer(hidden) {
    const showMore = () => {
      this.ownCharts += 4 * OWN_CHARTS;
      this.draw();
    };
    show(
      this.more,
      hidden > 0 && [quiet(`${hidden} more of your own metrics`), button("Show more", showMore)],
    );
  }

  chart(name) {
    if (!this.charts.has(name)) this.charts.set(name, new Chart(name, TITLES.get(name) ?? name, this.onPick));
    return this.charts.get(name);
  }
}
