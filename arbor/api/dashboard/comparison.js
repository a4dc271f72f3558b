// All runs in a table, and the curves of those that are chosen.

import { deleteRuns } from "./actions.js";
import { currentAddress, Draft, navigate, parameter, pathOf } from "./address.js";
import { changeList } from "./changes.js";
import { columnsFor, matches } from "./columns.js";
import { Curves } from "./curves.js";
import { digestLabels } from "./digests.js";
import { button, controls, facts, h, quiet, redraw, section, table } from "./elements.js";
import { bytes, counted, sum } from "./format.js";
import { History } from "./history.js";
import { bestAmong, differingOptions, optionLabels, nameOf, optionsOf } from "./labels.js";
import { ignoreNotFound, oneAtATime, read, routeOf } from "./server.js";

// style.css has a colour for this many runs, from .run0 on.
const MOST_OVERLAID = 8;
const ROWS_AT_ONCE = 100;
const COLLATOR = new Intl.Collator("en", { numeric: true });

const bestKey = (run) => JSON.stringify([run.job_id, run.best_evaluation]);

export class Comparison {
  filter = new Draft("filter");
  curves = new Curves();
  histories = new Map();
  rowLimit = ROWS_AT_ONCE;
  // The best evaluation of each run by `bestKey`. A run's state does not say how many tasks failed in it.
  bests = new Map();

  async update(runs) {
    this.runs = runs.map((run) => ({
      ...run,
      flatOptions: optionsOf(run),
      best: this.bests.get(bestKey(run)),
    }));
    await Promise.all([this.updateCurves(), this.updateBests()]);
  }

  updateBests = oneAtATime(async () => {
    for (const run of this.runs) {
      if (!run.best_evaluation || this.bests.has(bestKey(run))) continue;
      const found = await read(`${routeOf(run.job_id)}/evaluations`).catch(ignoreNotFound);
      run.best = bestAmong(found?.data ?? [], run);
      this.bests.set(bestKey(run), run.best);
    }
    redraw();
  });

  async updateCurves() {
    const overlaid = this.chosenRuns().slice(0, MOST_OVERLAID);
    const historyOf = ({ job_id }) => [job_id, this.histories.get(job_id) ?? new History(job_id)];
    const histories = (this.histories = new Map(overlaid.map(historyOf)));
    await Promise.all(overlaid.map((run) => histories.get(run.job_id).update(run)));
    // A later update may have begun meanwhile, with other runs chosen.
    if (histories !== this.histories) return;
    this.legend = legend(overlaid, this.chosenRuns().length, this.runs);
    this.curves.histories = [...histories.values()];
    redraw();
  }

  /** The ticked runs, in the order in which they were ticked, so that ticking another changes no colour. */
  chosenRuns() {
    const byId = new Map(this.runs.map((run) => [run.job_id, run]));
    return [...new Set(currentAddress().query.getAll("run"))].flatMap((id) => byId.get(id) ?? []);
  }

  render() {
    const chosen = this.chosenRuns();
    const matching = this.runs.filter(matches(this.filter.value));
    const digests = digestLabels(matching, this.runs);
    const filterInput = h("input", {
      type: "search",
      "aria-label": "Filter",
      placeholder: "Filter, as in: grpo beta=0.1",
      ...this.filter.attributes(),
    });
    const showAll = () => {
      this.rowLimit = Infinity;
      redraw();
    };
    return [
      h("h1", {}, "Runs"),
      controls(filterInput, summary(matching, chosen, this.runs)),
      Object.values(digests).map((each) => each.warning),
      h("div", { class: "runs" }, runTable(matching, chosen, this.rowLimit, digests)),
      matching.length > this.rowLimit &&
        controls(quiet(`The first ${this.rowLimit} are shown`), button("Show all", showAll)),
      section("Curves", h("div", { class: "legend" }, this.legend), this.curves.render()),
    ];
  }
}

function summary(matching, chosen, all) {
  const count = (matching.length < all.length ? `${matching.length} of ` : "") + counted(all.length, "run");
  const size = bytes(sum(matching.map((run) => run.disk_bytes)));
  // Chosen runs that the filter hides are spared, so that nothing is deleted unseen.
  const inView = matching.filter((run) => chosen.includes(run));
  const remove = button("Delete chosen", () => deleteRuns(inView, all));
  return h("span", { class: "summary" }, facts(count, size), inView.length > 0 && remove);
}

function runTable(runs, chosen, rowLimit, digests) {
  const columns = columnsFor(runs, digests);
  const sort = parameter("sort") ?? "-created";
  const sortColumn = columns.find((column) => column.key === sort.replace(/^-/, ""));
  const sorted = sortedBy(runs, sortColumn, sort.startsWith("-"));
  const headings = [checkbox("Choose all", sorted, chosen), ...columns.map((each) => heading(each, sort))];
  const row = (run) => [
    run.job_id,
    [checkbox(`Choose ${run.job_id}`, [run], chosen), ...columns.map((column) => column.cell(run))],
  ];
  return table(headings, sorted.slice(0, rowLimit).map(row));
}

function checkbox(label, runs, chosen) {
  const checked = runs.length > 0 && runs.every((run) => chosen.includes(run));
  const next = checked ? chosen.filter((run) => !runs.includes(run)) : [...new Set([...chosen, ...runs])];
  const onChange = () => navigate({ run: next.map((run) => run.job_id) });
  return h("input", { type: "checkbox", "aria-label": label, checked, onChange });
}

function heading({ key, title }, sort) {
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
  return h(
    "th",
    { key, "data-column": key, "aria-sort": order },
    button(title, () => navigate({ sort: order === "descending" ? key : `-${key}` })),
  );
}

/** Runs that have no value in the column come last, in ascending and in descending order. */
function sortedBy(runs, column, descending) {
  if (!column) return runs;
  const compare = (one, other) =>
    typeof one === "number" && typeof other === "number" ? one - other : COLLATOR.compare(one, other);
  const { true: valued = [], false: others = [] } = Object.groupBy(runs, (run) => column.value(run) != null);
  return [
    ...valued.sort((one, other) => (descending ? -1 : 1) * compare(column.value(one), column.value(other))),
    ...others,
  ];
}

function legend(runs, chosenCount, all) {
  if (!runs.length) return quiet("Choose runs in the table to see their curves together.");
  const names = differingOptions(runs.map((run) => run.flatOptions));
  const digests = Object.values(digestLabels(runs, all));
  const entry = (run, place) => {
    const link = h("a", { href: `#${pathOf(run.job_id)}` }, nameOf(run));
    return h(
      "div",
      { key: run.job_id },
      h("i", { class: `run${place}` }),
      link,
      digests.map((each) => each.badgeOf(run)),
      " ",
      facts(optionLabels(run.flatOptions, names, 40)),
      changeList(run.changes),
    );
  };
  return [
    runs.map(entry),
    chosenCount > runs.length &&
      quiet(`Only the first ${runs.length} of ${chosenCount} chosen runs are drawn.`),
  ];
}
