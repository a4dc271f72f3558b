// A chart for each metric, with a line for each run.

import { Draft } from "./address.js";
import { Chart } from "./chart.js";
import { button, controls, h, quiet, redraw } from "./elements.js";

// The titles of Arbor's own metrics. Their charts come first, in this order.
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
// A client can report hundreds of metrics of its own, so only this many get a chart until the user asks.
const CUSTOM_CHARTS = 12;
const MOST_SMOOTHING = 0.99;
const COLLATOR = new Intl.Collator("en", { numeric: true });

const isCustom = (name) => /^(client|evaluation)\//.test(name) && !TITLES.has(name);
// Validation metrics are measured only now and then, so a step without one is no gap in their line.
const isOccasional = (name) => /^(evaluation\/|validation_)/.test(name);

export class Curves {
  // One History for each run to draw. A run's index here chooses its colour.
  histories = [];
  smoothing = new Draft("smoothing", "0");
  customLimit = CUSTOM_CHARTS;

  constructor(onPickStep) {
    this.onPickStep = onPickStep;
  }

  /** The smoothing as a number within the slider's range, since the address can hold any text. */
  get decay() {
    return Math.min(Math.max(0, Number(this.smoothing.value) || 0), MOST_SMOOTHING);
  }

  render() {
    if (!this.histories.length) return null;
    const present = new Set(this.histories.flatMap((each) => [...each.series.keys()]));
    const custom = [...present].filter(isCustom).sort(COLLATOR.compare);
    const names = [
      ...[...TITLES.keys()].filter((name) => present.has(name)),
      ...custom.slice(0, this.customLimit),
    ];
    if (!names.length) return h("div", { class: "curves" }, quiet("No step has been trained yet."));

    const slider = h("input", {
      type: "range",
      min: 0,
      max: MOST_SMOOTHING,
      step: 0.01,
      ...this.smoothing.attributes(),
      value: this.decay,
    });
    const hiddenCount = custom.length - this.customLimit;
    const showMore = () => {
      this.customLimit += 4 * CUSTOM_CHARTS;
      redraw();
    };
    return [
      h("div", { class: "controls smoothing" }, h("label", {}, "Smoothing", slider)),
      h(
        "div",
        { class: "curves" },
        names.map((name) => this.chart(name)),
      ),
      hiddenCount > 0 &&
        controls(quiet(`${hiddenCount} more of your own metrics`), button("Show more", showMore)),
    ];
  }

  chart(name) {
    // Smoothing the few, distant points of an occasional metric would only make its line lag.
    const smoothing = isOccasional(name) ? 0 : this.decay;
    return h(Chart, {
      key: name,
      title: TITLES.get(name) ?? name,
      lines: this.histories.map((each) => each.series.get(name)),
      changes: this.histories.map((each) => each.changes.filter(({ step }) => step <= each.lastStep)),
      lastStep: Math.max(1, ...this.histories.map((each) => each.lastStep)),
      smoothing,
      joinsGaps: isOccasional(name),
      revision: JSON.stringify([smoothing, this.histories.map((each) => [each.route, each.revision])]),
      onPickStep: this.onPickStep,
    });
  }
}
