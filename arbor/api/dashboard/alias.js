// The page of one alias: what it serves, its traffic, its versions, its history and its keys.

import { revokeKey, rollBack } from "./actions.js";
import { navigate, numberInAddress, pathOf } from "./address.js";
import {
  badge,
  BusyButton,
  button,
  clipped,
  facts,
  Fragment,
  h,
  pager,
  quiet,
  redraw,
  section,
  table,
} from "./elements.js";
import { counted, moment, number, signed } from "./format.js";
import { badgesOf, nameOf } from "./labels.js";
import { aliasRouteOf, ignoreNotFound, oneAtATime, read } from "./server.js";
import { trafficChart } from "./traffic.js";

const ROWS_PER_PAGE = 50;
const ACTION_TONES = { promoted: "better", rolled_back: "warned", refused: "bad" };
const GATE_HEADINGS = ["Verdict", "Difference", "95% interval", "Tasks", "Required"];
const COUNTS = {
  replies: "Replies",
  prompt_tokens: "Prompt tokens",
  completion_tokens: "Completion tokens",
  feedback: "Feedback",
};

const inWords = (name) => name.replace("_", " ");

export class AliasView {
  async update(runs, alias) {
    this.alias = alias;
    this.candidate = runs.find((run) => run.job_id === alias.candidate);
    await this.updateTraffic();
  }

  updateTraffic = oneAtATime(async () => {
    // An alias that was deleted just now is no trouble, since the next list of aliases closes this view.
    this.traffic = await read(`${aliasRouteOf(this.alias.name)}/traffic`).catch(ignoreNotFound);
    redraw();
  });

  render() {
    const { alias, traffic } = this;
    return [
      heading(alias, this.candidate),
      section("Traffic", traffic && trafficChart(traffic.hours)),
      section("Versions", traffic && versionTable(alias, traffic.versions)),
      section("History", historyTable(alias)),
      section("Keys", alias.keys.length ? keyTable(alias) : quiet("There are none.")),
    ];
  }
}

function heading(alias, candidate) {
  const title = h("h1", {}, h("span", {}, alias.name), badge("calm", "alias"));
  const action =
    alias.previous_version !== null &&
    h(BusyButton, { text: "Roll back", busyText: "Rolling back…", work: () => rollBack(alias) });
  const hours = alias.keep_replies_hours;
  const keeping = hours ? `Replies are kept for ${counted(hours, "hour")}` : "Replies are not kept";
  const link = candidate && h("a", { href: `#${pathOf(candidate.job_id)}` }, nameOf(candidate));
  const line = (...content) => h("p", {}, content);
  return h(
    "header",
    { class: "heading" },
    h("div", { class: "title" }, title, h("div", { class: "actions" }, action)),
    line(quiet("Serves "), h("b", {}, `version ${alias.version}`), quiet(", from "), alias.model),
    line(facts(`Created ${moment(alias.created_at)}`, keeping)),
    candidate && line(quiet("Candidate run "), link, " ", badgesOf(candidate)),
  );
}

/** A table of one page of `items`, newest first. The address holds its offset as `NAME_offset`. */
function pagedTable(name, headings, items, cellsOf) {
  const offset = Math.min(numberInAddress(`${name}_offset`), items.length - 1);
  const shown = items.toReversed().slice(offset, offset + ROWS_PER_PAGE);
  const rows = shown.map((item) => [item.at ?? item.version, cellsOf(item)]);
  const goTo = (from) => navigate({ [`${name}_offset`]: from || null, at: name });
  // The key makes each page a new table, so that it does not open at the last page's scroll position.
  const page = h(Fragment, { key: offset }, table(headings, rows));
  return [page, pager(offset, ROWS_PER_PAGE, items.length, goTo)];
}

function versionTable(alias, traffic) {
  const byVersion = new Map(traffic.map((each) => [each.version, each]));
  const row = ({ version, model, kept }) => {
    const counts = byVersion.get(version) ?? {};
    const mark = version === alias.version ? badge("running", "served") : !kept && quiet("no longer kept");
    return [
      [`${version} `, mark],
      ...Object.keys(COUNTS).map((name) => number(counts[name] ?? 0)),
      counts.feedback > 0 && number(counts.reward_sum / counts.feedback),
      clipped(model),
    ];
  };
  const headings = ["Version", ...Object.values(COUNTS), "Mean reward", "Model"];
  return pagedTable("versions", headings, alias.versions, row);
}

function historyTable({ history, versions }) {
  const gateHeadings = history.some((event) => event.gate) ? GATE_HEADINGS : [];
  const row = ({ at, action, version, gate }) => [
    moment(at),
    badge(ACTION_TONES[action], inWords(action)),
    version,
    clipped(versions[version - 1].model),
    ...(gate ? gateCells(gate) : gateHeadings.map(() => null)),
  ];
  return pagedTable("history", ["Time", "Event", "Version", "Model", ...gateHeadings], history, row);
}

const gateCells = ({ verdict, difference, interval, tasks, require }) => [
  badge(verdict),
  signed(difference),
  interval.map(signed).join(" to "),
  number(tasks),
  inWords(require),
];

function keyTable(alias) {
  const row = (key) => [
    key.id,
    key.label && clipped(key.label),
    moment(key.created_at),
    button("Revoke", () => revokeKey(alias, key), { "aria-label": `Revoke ${key.id}` }),
  ];
  return table(
    ["Id", "Label", "Created", ""],
    alias.keys.map((key) => [key.id, row(key)]),
  );
}
