// Opens the view that the address names, and keeps it up to date.
//
// A view is an object with two methods. `update` reads from the server into the view's fields, and `render`
// describes the page from those fields. Preact then changes only what differs, so an update leaves the
// focus, selected text, scroll positions and opened details alone.

import { aliasPathOf, currentAddress, pathOf, showTarget } from "./address.js";
import { AliasView } from "./alias.js";
import { Comparison } from "./comparison.js";
import { h, notice, quiet, render } from "./elements.js";
import { nameOf } from "./labels.js";
import { Processes } from "./processes.js";
import { RunView } from "./run.js";
import { NO_ANSWER, read } from "./server.js";
import { aliasEntries, runEntries } from "./sidebar.js";

const REFRESH_MILLISECONDS = 2000;
// How long the lists may take before the page says that the server does not answer.
const SILENCE_MILLISECONDS = 4000;

const byId = (id) => document.getElementById(id);
const [aliasList, runList, viewArea, trouble] = ["aliases", "runs", "view", "trouble"].map(byId);
// The error messages from the last reading of the lists, and from the open view's last update.
const problems = { list: null, view: null };
let runs = null;
let aliases = null;
let opened = {};
// Whether the address came from a link, so that the next update must scroll to what it points at.
let isLinkFollowed = true;

function reportProblem(source, message) {
  problems[source] = message;
  const text = problems.list ?? problems.view;
  render(text && notice("bad", text), trouble);
}

const isOfAlias = (path) => path.startsWith(aliasPathOf(""));

/** Whether the view must wait for the list of aliases. That of a run never does. */
function needsAliases() {
  const { path } = currentAddress();
  return path ? isOfAlias(path) : !runs.length;
}

function createView(path, run, alias) {
  if (run) return new RunView(run);
  if (alias) return new AliasView();
  if (path === "/runs") return new Comparison();
  if (path === "/processes") {
    const processes = new Processes();
    return { update: processes.update, render: () => [h("h1", {}, "Processes"), processes.render()] };
  }
  const text = path
    ? `There is no such ${isOfAlias(path) ? "alias" : "run"}.`
    : "No runs yet. One appears here as soon as a program starts it.";
  return { update() {}, render: () => h("p", {}, quiet(text)) };
}

const renderView = () => render(opened.view.render(), viewArea);

const renderAliases = () => render(aliasEntries(aliases ?? [], opened.alias), aliasList);

async function updatePage() {
  if (!runs || (needsAliases() && !aliases)) return;
  // The newest run opens by default, or else the first alias. It goes into the address so that a newer run
  // does not replace it.
  const home = runs.length ? pathOf(runs[0].job_id) : aliases?.length && aliasPathOf(aliases[0].name);
  if (!currentAddress().path && home) history.replaceState(null, "", `#${home}`);
  const { path } = currentAddress();
  const run = runs.find((each) => [pathOf(each.job_id), `/runs/${each.job_id}`].includes(path));
  const alias = aliases?.find((each) => aliasPathOf(each.name) === path);
  const subject = run ?? alias;
  render(runEntries(runs, run), runList);
  if (opened.path !== path || opened.exists !== Boolean(subject)) {
    opened = { path, alias, exists: Boolean(subject), view: createView(path, run, alias) };
    renderAliases();
    // The new view must not inherit the old one's elements, with their scroll positions and focus.
    render(null, viewArea);
    document.querySelector("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    scrollTo(0, 0);
    document.title = subject ? `${nameOf(subject)} · Arbor` : "Arbor";
  }
  const { view } = opened;
  const scrolls = isLinkFollowed;
  isLinkFollowed = false;
  const updated = Promise.resolve(view.update(runs, subject));
  // Rendering before the view's requests return shows what needs only the lists, such as a heading.
  renderView();
  const problem = await updated.then(
    () => null,
    (error) => error.message,
  );
  if (view !== opened.view) return;
  reportProblem("view", problem);
  // Scrolling waits until now, when all sections above the target have their heights.
  showTarget(scrolls);
}

async function refreshRuns() {
  runs = (await read("runs")).data;
  if (!needsAliases()) updatePage();
}

async function refreshAliases() {
  aliases = (await read("aliases")).data;
  renderAliases();
}

async function refreshLists() {
  const silence = setTimeout(() => reportProblem("list", NO_ANSWER), SILENCE_MILLISECONDS);
  try {
    await Promise.all([refreshRuns(), refreshAliases()]);
    reportProblem("list", null);
    if (needsAliases()) updatePage();
  } catch (error) {
    reportProblem("list", error.message);
  } finally {
    clearTimeout(silence);
  }
}

let refreshNow = () => {};
addEventListener("redraw", renderView);
// Unlike "hashchange", this event also comes for a link to the address that the page already has.
addEventListener("popstate", ({ state }) => {
  isLinkFollowed = !state?.isWrittenByPage;
  updatePage();
});
addEventListener("runschange", () => refreshNow());
document.addEventListener("visibilitychange", () => refreshNow());
while (true) {
  const requested = new Promise((resolve) => (refreshNow = resolve));
  if (!document.hidden) await refreshLists();
  await Promise.race([requested, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
}
