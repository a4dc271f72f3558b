// The lists of aliases and of runs beside every view.

import { aliasPathOf, pathOf } from "./address.js";
import { badge, facts, h } from "./elements.js";
import { number } from "./format.js";
import { badgesOf, differingOptions, kindOf, optionLabels, nameOf, optionsOf, progressOf } from "./labels.js";

// The sidebar lists only this many of the newest runs, and links to the table of runs for the others.
const MOST_RUNS = 50;
const MOST_OPTIONS = 4;

export const aliasEntries = (aliases, selected) =>
  aliases.map(({ name, version, model }) =>
    h(
      "a",
      { href: `#${aliasPathOf(name)}`, "aria-current": name === selected?.name ? "page" : null, key: name },
      h("b", { class: "clipped", title: name }, name),
      h("span", {}, badge("calm", `version ${version}`)),
      h("span", { class: "quiet clipped", title: model }, `Alias of ${model}`),
    ),
  );

export function runEntries(all, selected) {
  const runs = all.filter((run, index) => index < MOST_RUNS || run === selected);
  const kinds = [...Map.groupBy(runs, kindOf)];
  const names = new Map(kinds.map(([kind, ofKind]) => [kind, differingOptions(ofKind.map(optionsOf))]));
  const older = all.length - runs.length;
  return [
    runs.map((run) => entry(run, names.get(kindOf(run)), run === selected)),
    older > 0 && h("a", { href: "#/runs", class: "quiet" }, `${number(older)} older runs`),
  ];
}

function entry(run, differences, isSelected) {
  const metric = ["reward", "loss"].find((name) => name in run.metrics);
  const options = optionLabels(optionsOf(run), differences, 24).slice(0, MOST_OPTIONS);
  return h(
    "a",
    { href: `#${pathOf(run.job_id)}`, "aria-current": isSelected ? "page" : null, key: run.job_id },
    h("b", { class: "clipped", title: nameOf(run) }, nameOf(run)),
    h("span", {}, badgesOf(run)),
    facts(kindOf(run), progressOf(run), metric && `${metric} ${number(run.metrics[metric])}`),
    options.length > 0 && facts(options),
  );
}
