// Which view is open, and keeping it up to date.

import { here, pathOf } from "./address.js";
import { Comparison } from "./comparison.js";
import { html, notice, quiet, show } from "./dom.js";
import { nameOf } from "./labels.js";
import { Processes } from "./processes.js";
import { RunView } from "./run.js";
import { NO_ANSWER, read } from "./server.js";
import { sidebar } from "./sidebar.js";

const REFRESH_MILLISECONDS = 2000;
// After so long without the list of runs, the reader is told. The request goes on.
const SILENCE_MILLISECONDS = 4000;

const [list, place, trouble] = ["runs", "view", "trouble"].map((id) => document.getElementById(id));
// What is wrong with the list of runs, and with the open view.
const problems = { list: null, view: null };
let [runs, current] = [null, {}];

function report(source, message) {
  problems[source] = message;
  const text = problems.list ?? problems.view;
  show(trouble, text && notice("bad", text));
}

function open(path, run) {
  if (run) return new RunView(run);
  if (path === "/runs") return new Comparison();
  if (path === "/processes") {
    const processes = new Processes();
    return {
      element: html("div", {}, html("h1", {}, "Processes"), processes.element),
      update: processes.update,
    };
  }
  const text = path
    ? "There is no such run."
    : "No runs yet. One appears here as soon as a program starts it.";
  return { element: html("p", {}, quiet(text)), update() {} };
}

async function draw() {
  if (!runs) return;
  // Once the newest run is open, a newer one must not take its place.
  if (!here().path && runs.length) history.replaceState(null, "", `#${pathOf(runs[0].job_id)}`);
  const { path } = here();
  const run = runs.find((each) => [pathOf(each.job_id), `/runs/${each.job_id}`].includes(path));
  show(list, sidebar(runs, run));
  if (current.path !== path || current.isRun !== Boolean(run)) {
    current = { path, isRun: Boolean(run), view: open(path, run) };
    place.replaceChildren(current.view.element);
    list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    scrollTo(0, 0);
    document.title = run ? `${nameOf(run)} · Arbor` : "Arbor";
  }
  const { view } = current;
  const problem = await Promise.resolve(view.update(run ?? runs)).then(
    () => null,
    (error) => error.message,
  );
  if (view === current.view) report("view", problem);
}

async function refresh() {
  const silence = setTimeout(() => report("list", NO_ANSWER), SILENCE_MILLISECONDS);
  try {
    runs = (await read("runs")).data;
    report("list", null);
    draw();
  } catch (error) {
    report("list", error.message);
  } finally {
    clearTimeout(silence);
  }
}

let hurry = () => {};
addEventListener("hashchange", draw);
addEventListener("runschange", () => hurry());
document.addEventListener("visibilitychange", () => hurry());
while (true) {
  const hurried = new Promise((resolve) => (hurry = resolve));
  if (!document.hidden) await refresh();
  await Promise.race([hurried, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
}
