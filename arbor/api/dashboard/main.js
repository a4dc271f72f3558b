// The list of runs, which view is open, and keeping both up to date.

import { html, number, quiet, show } from "./dom.js";
import { Processes } from "./processes.js";
import { kindOf, progressOf, RunView, stateOf } from "./run.js";
import { read } from "./server.js";

const REFRESH_MILLISECONDS = 2000;

const [list, place, trouble] = ["runs", "view", "trouble"].map((id) => document.getElementById(id));
const linkTo = (run) => `#/runs/${encodeURIComponent(run.job_id)}`;
let current = {};

function onTrouble(error) {
  trouble.textContent = error.message;
  trouble.hidden = false;
}

function entry(run, selected) {
  const metric = ["reward", "loss"].find((name) => name in run.metrics);
  const facts = [kindOf(run), progressOf(run), metric && `${metric} ${number(run.metrics[metric])}`];
  return html(
    "a",
    { href: linkTo(run), "aria-current": selected && "page", title: run.job_id },
    html("b", {}, run.job_id),
    html(
      "span",
      {},
      stateOf(run),
      run.warnings.length > 0 && html("span", { class: "badge warned", title: "It has warnings" }, "!"),
    ),
    quiet(facts.filter(Boolean).join(" · ")),
  );
}

function open(address, run) {
  if (run) return new RunView(run, onTrouble);
  if (address === "#/processes") {
    const processes = new Processes();
    return {
      element: html("div", {}, html("h1", {}, "Processes"), processes.element),
      update: () => processes.update(),
    };
  }
  const text = address
    ? "There is no such run."
    : "No runs yet. One appears here as soon as a program starts it.";
  return { element: html("p", {}, quiet(text)), update() {} };
}

async function refresh() {
  const { data: runs } = await read("runs");
  // Once the newest run is open, a newer one must not take its place.
  if (!location.hash && runs.length) location.replace(linkTo(runs[0]));
  const address = location.hash;
  const run = runs.find((each) => [linkTo(each), `#/runs/${each.job_id}`].includes(address));
  show(list, [runs, address], () => runs.map((each) => entry(each, each === run)));
  if (current.address !== address || current.found !== Boolean(run)) {
    current = { address, found: Boolean(run), view: open(address, run) };
    place.replaceChildren(current.view.element);
    list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    document.title = run ? `${run.job_id} · Arbor` : "Arbor";
  }
  await current.view.update(run);
  trouble.hidden = true;
}

let hurry = () => {};
addEventListener("hashchange", () => hurry());
document.addEventListener("visibilitychange", () => hurry());
while (true) {
  const hurried = new Promise((resolve) => (hurry = resolve));
  if (!document.hidden) await refresh().catch(onTrouble);
  await Promise.race([hurried, new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS))]);
}
