// The bar that shows how a step's time divides into waiting, training and publishing.

import { h, quiet } from "./elements.js";
import { mean, number } from "./format.js";

// Labels for the time spent neither training nor publishing, by kind of run. They say "waiting" and not
// "sampling" because the server cannot know what a client does meanwhile.
const REST_LABELS = { grpo: "Waiting for groups", tinker: "Waiting for the client" };

export function timeSplit(latestMetrics, kind) {
  const steps = latestMetrics.filter((metrics) => metrics.step_seconds);
  if (!steps.length) return null;
  const seconds = (name) => mean(steps.map((metrics) => metrics[name] ?? 0));
  const [whole, training, publishing] = ["step_seconds", "train_seconds", "publish_seconds"].map(seconds);
  const parts = [
    ["waiting", REST_LABELS[kind] ?? "Validating and saving", Math.max(0, whole - training - publishing)],
    ["training", "Training", training],
    ["publishing", "Publishing", publishing],
  ];
  const bars = parts.map(([name, , time]) => h("i", { class: name, style: { flexGrow: time / whole } }));
  const legend = parts.map(([name, label, time]) =>
    h("span", {}, h("i", { class: name }), `${label} ${number(time)} s`),
  );
  return h(
    "div",
    { class: "time" },
    h("div", { class: "split" }, bars),
    h("p", {}, legend, quiet(`A step takes ${number(whole)} s, on average over the last ${steps.length}`)),
  );
}
