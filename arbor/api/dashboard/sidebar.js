// The list of runs beside every view.

import { pathOf } from "./address.js";
import { facts, html } from "./dom.js";
import { number } from "./format.js";
import { badgesOf, differing, kindOf, namedValues, nameOf, optionsOf, progressOf } from "./labels.js";

// The table has the rest.
const MOST_RUNS = 50;
const MOST_OPTIONS = 4;

export function sidebar(all, selected) {
  const runs = all.filter((run, index) => index < MOST_RUNS || run === selected);
  const kinds = [...Map.groupBy(runs, kindOf)];
  const names = new Map(kinds.map(([kind, ofKind]) => [kind, differing(ofKind.map(optionsOf))]));
  const older = all.length - runs.length;
  return [
    runs.map((run) => entry(run, names.get(kindOf(run)), run === selected)),
    older > 0 && html("a", { href: "#/runs", class: "quiet" }, `${number(older)} older runs`),
  ];
}

function entry(run, differences, isSelected) {
  const metric = ["reward", "loss"].find((name) => name in run.metrics);
  const own = namedValues(optionsOf(run), differences, 24).slice(0, MOST_OPTIONS);
  return html(
    "a",
    { href: `#${pathOf(run.job_id)}`, "aria-current": isSelected && "page", "data-key": run.job_id },
    html("b", {}, nameOf(run)),
    html("span", {}, badgesOf(run)),
    facts(kindOf(run), progressOf(run), metric && `${metric} ${number(run.metrics[metric])}`),
    own.length > 0 && facts(own),
  );
}
