// The page of one run.

import { badge, html, moment, number, quiet, section, show } from "./dom.js";
import { Groups } from "./groups.js";
import { Processes } from "./processes.js";
import { read, routeOf } from "./server.js";
import { Steps } from "./steps.js";

const KINDS = { grpo: "GRPO", supervised: "SFT", dpo: "DPO", tinker: "Tinker" };

export const kindOf = (run) => KINDS[run.kind] ?? run.kind;
export const stateOf = (run) => badge(run.parked ? "parked" : run.state);
export const progressOf = (run) =>
  `step ${number(run.policy_version)}` + (run.step > run.policy_version ? ` of ${number(run.step)}` : "");

export class RunView {
  heading = html("header", { class: "heading" });
  checkpoints = html("div");

  constructor(run, onTrouble) {
    this.id = run.job_id;
    this.groups = run.kind === "grpo" ? new Groups(this.id, onTrouble) : null;
    this.steps = new Steps(this.id, (step) => this.groups?.pick(step));
    this.processes = new Processes({ job_id: this.id });
    this.element = html(
      "div",
      {},
      this.heading,
      this.steps.curves,
      this.steps.time,
      this.groups && section("Groups", this.groups.element),
      section("Checkpoints", this.checkpoints),
      section("Processes", this.processes.element),
    );
  }

  async update(run) {
    show(this.heading, run, heading);
    const checkpoints = read(`${routeOf(this.id)}/checkpoints`).then(({ data }) =>
      show(this.checkpoints, data, table),
    );
    const updates = [checkpoints, this.steps.update(run), this.groups?.update(run), this.processes.update()];
    // All must have ended before the next round, or steps would be added twice.
    await Promise.allSettled(updates);
    await Promise.all(updates);
  }
}

function heading(run) {
  const { trained, skipped, queued } = run.groups;
  const groups =
    run.kind === "grpo" &&
    `groups: ${number(trained)} trained, ${number(skipped)} skipped, ${number(queued)} queued`;
  const facts = [kindOf(run), run.base_model, progressOf(run), groups, moment(run.created_at)];
  return [
    html("h1", {}, html("span", {}, run.job_id), stateOf(run)),
    html("p", {}, quiet(facts.filter(Boolean).join(" · "))),
    run.error && html("pre", { class: "notice bad" }, run.error),
    run.warnings.map((warning) => html("p", { class: "notice" }, html("b", {}, "Warning: "), warning)),
  ];
}

function table(checkpoints) {
  if (!checkpoints.length) return quiet("None has been saved.");
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(tag, {}, cell)),
    );
  return html(
    "table",
    {},
    row("th", ["Name", "Step", "Saved", "Folder"]),
    checkpoints.map(({ name, step, created_at, path }) =>
      row("td", [name, step, moment(created_at), html("code", {}, path)]),
    ),
  );
}
