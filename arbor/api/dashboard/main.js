// Opens the view that the address names, and keeps it up to date.
//
// A view is an object with two methods. `update` reads from the server into the view's fields, and `render`
// describes the page from those fields. Preact then changes only what differs, so an update leaves the
// focus, selected text, scroll positions and opened details alone.

import { currentAddress, pathOf, showTarget } from "./address.js";
import { Comparison } from "./comparison.js";
import { h, notice, quiet, render } from "./elements.js";
import { nameOf } from "./labels.js";
import { Processes } from "./processes.js";
import { RunView } from "./run.js";
import { NO_ANSWER, read } from "./server.js";
import { sidebar } from "./sidebar.js";

const REFRESH_MILLISECONDS = 2000;
// How long the list of runs may take before the page says that the server does not answer.
const SILENCE_MILLISECONDS = 4000;

const [runList, viewArea, trouble] = ["runs", "view", "trouble"].map((id) => document.getElementById(id));
// The error messages from the last reading of the list of runs, and from the open view's last update.
const problems = { list: null, view: null };
let runs = null;
let opened = {};
// Whether the address came from a link, so that the next update must scroll to what it points at.
let isLinkFollowed = true;

function reportProblem(source, message) {
  problems[source] = message;
  const text = problems.list ?? problems.view;
  render(text && notice("bad", text), trouble);
}

function createView(path, run) {
  if (run) return new RunView(run);
  if (path === "/runs") return new Comparison();
  if (path === "/processes") {
    const processes = new Processes();
    return { update: processes.update, render: () => [h("h1", {}, "Processes"), processes.render()] };
  }
  const text = path
    ? "There is no such run."
    : "No runs yet. One appears here as soon as a program starts it.";
  return { update() {}, render: () => h("p", {}, quiet(text)) };
}

const renderView = () => render(opened.view.render(), viewArea);

async function updatePage() {
  if (!runs) return;
  // The newest run opens by default. It goes into the address so that a newer run does not replace it.
  if (!currentAddress().path && runs.length) history.replaceState(null, "", `#${pathOf(runs[0].job_id)}`);
  const { path } = currentAddress();
  const run = runs.find((each) => [pathOf(each.job_id), `/runs/${each.job_id}`].includes(path));
  render(sidebar(runs, run), runList);
  if (opened.path !== path || opened.isRun !== Boolean(run)) {
    opened = { path, isRun: Boolean(run), view: createView(path, run) };
    // The new view must not inherit the old one's elements, with their scroll positions and focus.
    render(null, viewArea);
    runList.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    scrollTo(0, 0);
    document.title = run ? `${nameOf(run)} · Arbor` : "Arbor";
  }
  const { view } = opened;
  const scrolls = isLinkFollowed;
  isLinkFollowed = false;
  const updated = Promise.resolve(view.update(runs, run));
  // Rendering before the view's requests return shows what needs only the list of runs, such as a heading.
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
  const silence = setTimeout(() => reportProblem("list", NO_ANSWER), SILENCE_MILLISECONDS);
  try {
    runs = (await read("runs")).data;
    reportProblem("list", null);
    updatePage();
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
  if (!document.hidden) await refreshRuns();
  await Promise.race([requested, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
}
