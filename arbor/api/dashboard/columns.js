// The columns of the table of runs, and its filter. Each run must carry the fields that `Comparison` adds.

import { pathOf } from "./address.js";
import { badge, clipped, h } from "./elements.js";
import { bytes, distinctFormat, moment, number } from "./format.js";
import { aboutBest, badgesOf, differingOptions, kindOf, nameOf, optionText } from "./labels.js";

const MOST_DIGITS = 6;

/** `value(run)` is what the column sorts by, and `cell(run)` is what it shows. */
const column = (key, title, value, cell = (run) => clipped(value(run))) => ({ key, title, value, cell });

const verdictOf = (run) => run.verdict?.verdict;

/** The columns for these runs. To keep the table narrow, those that tell no runs apart are left out. */
export function columnsFor(runs, digests) {
  const ifDiffering = (each) => new Set(runs.map(each.value)).size > 1 && each;
  const measured = (key, title, value, note = () => null) => {
    const values = runs.map(value).filter((each) => each != null);
    const format = distinctFormat(values, MOST_DIGITS);
    return (
      values.length > 0 &&
      column(key, title, value, (run) => value(run) != null && [format(value(run)), note(run)])
    );
  };
  return [
    column("run", "Run", nameOf, (run) =>
      clipped(nameOf(run), h("a", { href: `#${pathOf(run.job_id)}` }, nameOf(run))),
    ),
    column("state", "State", (run) => run.state, badgesOf),
    measured(
      "best",
      "Best validation",
      (run) => run.best_evaluation?.value,
      (run) => [aboutBest(run, run.best), digests.measure.badgeOf(run)]),
    runs.some(verdictOf) && column("verdict", "Verdict", verdictOf, (run) => verdictOf(run) && h("span", { title: run.verdict.text }, badge(verdictOf(run)))),
    column(
      "step",
      "Step",
      (run) => run.policy_version,
      (run) => number(run.policy_version),
    ),
    measured("reward", "Reward", (run) => run.metrics.reward, digests.reward_code.badgeOf),
    ...differingOptions(runs.map((run) => run.flatOptions)).map(optionColumn),
    measured("loss", "Loss", (run) => run.metrics.loss),
    measured("validation_loss", "Validation loss", (run) => run.metrics.validation_loss),
    ifDiffering(column("kind", "Kind", kindOf)),
    ifDiffering(column("model", "Model", (run) => run.base_model)),
    ifDiffering(
      column("parent", "Started from", ({ parent }) => parent && `${parent.job_id}, ${parent.checkpoint}`),
    ),
    column(
      "disk",
      "Disk",
      (run) => run.disk_bytes,
      (run) => bytes(run.disk_bytes),
    ),
    column(
      "created",
      "Created",
      (run) => run.created_at,
      (run) => moment(run.created_at),
    ),
  ].filter(Boolean);
}

function optionColumn(name) {
  const value = (run) => run.flatOptions.get(name);
  const cell = (run) => run.flatOptions.has(name) && clipped(optionText(value(run)));
  return column(`options.${name}`, name, value, cell);
}

/**
 * Returns a test of whether a run matches every word of the filter. A word such as `beta=0.1` matches an
 * option. Any other word matches a part of the run's name, id, kind, state or model.
 */
export function matches(filter) {
  const words = filter
    .toLowerCase()
    .replace(/\s*=\s*/g, "=")
    .split(/\s+/)
    .filter(Boolean);
  return (run) => {
    const text = [run.name, run.job_id, kindOf(run), run.state, run.base_model].join(" ").toLowerCase();
    const hasOption = (name, wanted) => {
      const value = run.flatOptions.get(run.flatOptions.has(name) ? name : `lora_config.${name}`);
      if (typeof value === "number") return !wanted || value === Number(wanted);
      return (
        value !== undefined && (!wanted || [optionText(value).toLowerCase(), String(value)].includes(wanted))
      );
    };
    return words.every(
      (word) => text.includes(word) || (word.includes("=") && hasOption(...word.split("="))),
    );
  };
}
