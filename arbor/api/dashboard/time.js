// Where a run's time goes.

import { html, quiet } from "./dom.js";
import { mean, number } from "./format.js";

// What the trainer does for the rest of a step. The server cannot know what a client spends its time on.
const REST = { grpo: "Waiting for groups", tinker: "Waiting for the client" };

export function timeSplit(latest, kind) {
  const steps = latest.filter((metrics) => metrics.step_seconds);
  if (!steps.length) return null;
  const seconds = (name) => mean(steps.map((metrics) => metrics[name] ?? 0));
  const [whole, training, publishing] = ["step_seconds", "train_seconds", "publish_seconds"].map(seconds);
  const parts = [
    ["waiting", REST[kind] ?? "Validating and saving", Math.max(0, whole - training - publishing)],
    ["training", "Training", training],
    ["publishing", "Publishing", publishing],
  ];
  const bars = parts.map(([name, , time]) => html("i", { class: name, style: { flexGrow: time / whole } }));
  const legend = parts.map(([name, label, time]) =>
    html("span", {}, html("i", { class: name }), `${label} ${number(time)} s`),
  );
  return [
    html("div", { class: "split" }, bars),
    html("p", {}, legend, quiet(`A step takes ${number(whole)} s, on average over the last ${steps.length}`)),
  ];
}
