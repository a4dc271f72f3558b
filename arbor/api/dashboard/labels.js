// How a run is named and summed up, wherever it appears.

import { DIGESTS } from "./digests.js";
import { badge, h, quiet } from "./elements.js";
import { number } from "./format.js";

const KINDS = { grpo: "GRPO", supervised: "SFT", dpo: "DPO", tinker: "Tinker" };
const NESTED_OPTIONS = ["lora_config", "reward_weights", "validation_weights", "generation_kwargs"];
// The options that users vary most. They come first, since the sidebar has room for only a few.
const MAIN_OPTIONS = ["learning_rate", "beta", "loss_type", "lora_config.r"];

// Options that the server fills in when it plans a run. They are null until then, and are hidden so that
// the null does not look like the user's choice.
const PLANNED_OPTIONS = [
  "bf16",
  "max_staleness",
  "max_context_length",
  "gradient_checkpointing",
  "micro_batch_tokens",
];

export const kindOf = (run) => KINDS[run.kind] ?? run.kind;

export const nameOf = (run) => run.name ?? run.job_id;

export const isLive = (run) => run.ended_at === null;

export const progressOf = (run) =>
  `step ${number(run.policy_version)}` + (run.step > run.policy_version ? ` of ${number(run.step)}` : "");

export const badgesOf = (run) => [
  badge(run.state),
  run.warnings.length > 0 && h("span", { class: "badge warned", title: "It has warnings" }, "!"),
];

/** The evaluation that the server ranks best. The page never ranks, so it agrees with the checkpoint `best`. */
export const bestAmong = (evaluations, run) =>
  evaluations.find((each) => each.policy_version === run.best_evaluation?.policy_version);

/** Goes beside an evaluation's score, which says little about the model if many tasks raised an error. */
export const failedBadge = (evaluation) =>
  evaluation?.metrics.failed > 0 && [" ", badge("warned", `${number(evaluation.metrics.failed)} failed`)];

/** What follows the value of a run's best evaluation, as in "0.9 accuracy at step 20, 3 failed". */
export function aboutBest({ best_evaluation: { metric, policy_version } }, evaluation) {
  const step = `${metric === "score" ? "" : `${metric} `}at step ${number(policy_version)}`;
  return [quiet(` ${step}`), failedBadge(evaluation)];
}

/** The option that an entry such as `reward_weights.length` is a part of. */
export const familyOf = (name) => name.split(".")[0];

/** A run's and its loop's options as a flat Map, in which each part of a nested option is its own entry. */
export function optionsOf(run) {
  const entries = Object.entries({ ...run.options, ...run.loop_options }).flatMap(([name, value]) => {
    if (!NESTED_OPTIONS.includes(name)) return [[name, value]];
    const label = (key) => (name === "lora_config" && key !== "r" ? key : `${name}.${key}`);
    const parts = Object.entries(value ?? {}).map(([key, setting]) => [label(key), setting]);
    return parts.length ? parts : [[name, null]];
  });
  return new Map(entries.filter(([name, value]) => value !== null || !PLANNED_OPTIONS.includes(name)));
}

export function optionText(value) {
  if (value === null || value.length === 0) return "none";
  if (Array.isArray(value)) return value.map(optionText).join();
  if (typeof value === "object") return JSON.stringify(value);
  const isTiny = typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3;
  return isTiny ? value.toExponential() : String(value);
}

/** A label such as "beta 0.1" for each of `names` that is in `options`. Values are cut to `length`. */
export const optionLabels = (options, names, length) =>
  names
    .filter((name) => options.has(name))
    .map((name) => `${name}\u00a0${optionText(options.get(name)).slice(0, length)}`);

/** The names of the options in which runs differ. `options` has one result of `optionsOf` for each run. */
export function differingOptions(options) {
  const families = options.map((each) => new Set([...each.keys()].map(familyOf)));
  // A run differs by lacking one reward's weight, but not by lacking an option that its kind does not have.
  const differs = (name) => {
    const having = options.filter((_, run) => families[run].has(familyOf(name)));
    return new Set(having.map((each) => optionText(each.get(name) ?? null))).size > 1;
  };
  const names = new Set([...MAIN_OPTIONS, ...options.flatMap((each) => [...each.keys()])]);
  // A run's id already shows its suffix, and a digest means nothing to a reader.
  return [...names].filter((name) => name !== "suffix" && !(name in DIGESTS) && differs(name));
}
