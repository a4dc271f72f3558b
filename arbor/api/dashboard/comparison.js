// All runs in a table, and the curves of those that are chosen.

import { deleteRuns } from "./actions.js";
import { change, here, pathOf } from "./address.js";
import { columnsFor, matches } from "./columns.js";
import { Curves } from "./curves.js";
import { button, facts, html, quiet, section, show, table } from "./dom.js";
import { bytes, counted, sum } from "./format.js";
import { History } from "./history.js";
import { differing, namedValues, nameOf, optionsOf } from "./labels.js";

// As many as there are colours.
const MOST_OVERLAID = 8;
const ROWS_AT_ONCE = 100;
const COLLATOR = new Intl.Collator("en", { numeric: true });

export class Comparison {
  filter = html("input", {
    type: "search",
    "aria-label": "Filter",
    placeholder: "Filter, as in: grpo beta=0.1",
    oninput: () => this.draw(),
    onchange: () => change({ filter: this.filter.value || null }),
  });
  summary = html("span", { class: "summary" });
  table = html("div", { class: "runs" });
  legend = html("div", { class: "legend" });
  curves = new Curves();
  element = html(
    "div",
    {},
    html("h1", {}, "Runs"),
    html("div", { class: "controls" }, this.filter, this.summary),
    this.table,
    section("Curves", this.legend, this.curves.element),
  );
  histories = new Map();
  rows = ROWS_AT_ONCE;

  async update(runs) {
    this.runs = runs.map((run) => ({ ...run, flatOptions: optionsOf(run) }));
    if (document.activeElement !== this.filter) this.filter.value = here().query.get("filter") ?? "";
    this.draw();
    const overlaid = this.chosen().slice(0, MOST_OVERLAID);
    const historyOf = ({ job_id }) => [job_id, this.histories.get(job_id) ?? new History(job_id)];
    const histories = (this.histories = new Map(overlaid.map(historyOf)));
    await Promise.all(overlaid.map((run) => histories.get(run.job_id).update(run)));
    if (histories !== this.histories) return;
    show(this.legend, legend(overlaid, this.chosen().length));
    this.curves.element.hidden = !overlaid.length;
    this.curves.draw([...histories.values()]);
  }

  /** In the order in which they were chosen, so that choosing another changes no colour. */
  chosen() {
    const byId = new Map(this.runs.map((run) => [run.job_id, run]));
    return [...new Set(here().query.getAll("run"))].flatMap((id) => byId.get(id) ?? []);
  }

  draw() {
    const [chosen, shown] = [this.chosen(), this.runs.filter(matches(this.filter.value))];
    const columns = columnsFor(shown);
    const sort = here().query.get("sort") ?? "-created";
    const sorted = sortedBy(
      shown,
      columns.find((column) => column.key === sort.replace(/^-/, "")),
      sort.startsWith("-"),
    );
    const box = (label, runs) => {
      const checked = runs.length > 0 && runs.every((run) => chosen.includes(run));
      const next = checked ? chosen.filter((run) => !runs.includes(run)) : [...new Set([...chosen, ...runs])];
      const onchange = () => change({ run: next.map((run) => run.job_id) });
      return html("input", { type: "checkbox", "aria-label": label, checked, onchange });
    };
    const row = (run) => [
      run.job_id,
      [box(`Choose ${run.job_id}`, [run]), ...columns.map((column) => column.cell(run))],
    ];
    const headings = [box("Choose all", sorted), ...columns.map((column) => heading(column, sort))];
    const showAll = () => {
      this.rows = Infinity;
      this.draw();
    };
    show(
      this.table,
      table(headings, sorted.slice(0, this.rows).map(row)),
      shown.length > this.rows &&
        html(
          "div",
          { class: "controls" },
          quiet(`The first ${this.rows} are shown`),
          button("Show all", showAll),
        ),
    );
    const size = bytes(sum(shown.map((run) => run.disk_bytes)));
    const count =
      (shown.length < this.runs.length ? `${shown.length} of ` : "") + counted(this.runs.length, "run");
    // A chosen run that the filter hides is still drawn, but is not deleted unseen.
    const doomed = shown.filter((run) => chosen.includes(run));
    const remove = button(`Delete ${doomed.length} chosen`, () => deleteRuns(doomed));
    show(this.summary, quiet(`${count} · ${size}`), doomed.length > 0 && remove);
  }
}

function heading({ key, title }, sort) {
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[sort];
  return html(
    "th",
    { "aria-sort": order, "data-key": key },
    button(title, () => change({ sort: order === "descending" ? key : `-${key}` })),
  );
}

/** Runs without a value come last, either way. */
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

function legend(runs, chosen) {
  if (!runs.length) return quiet("Choose runs in the table to see their curves together.");
  const names = differing(runs.map((run) => run.flatOptions));
  const entry = (run, place) => {
    const link = html("a", { href: `#${pathOf(run.job_id)}` }, nameOf(run));
    return html(
      "p",
      { "data-key": run.job_id },
      html("i", { class: `run${place}` }),
      link,
      " ",
      facts(namedValues(run.flatOptions, names, 40)),
    );
  };
  return [
    runs.map(entry),
    chosen > runs.length && quiet(`Only the first ${runs.length} of ${chosen} chosen runs are drawn.`),
  ];
}
