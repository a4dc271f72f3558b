// The page of one run.

import { cancelRun, deleteCheckpoint, deleteRuns } from "./actions.js";
import { pathOf } from "./address.js";
import { Curves } from "./curves.js";
import { button, facts, h, notice, quiet, redraw, section, table } from "./elements.js";
import { Evaluations } from "./evaluations.js";
import { bytes, moment, number } from "./format.js";
import { Groups } from "./groups.js";
import { History } from "./history.js";
import { badgesOf, isLive, kindOf, nameOf, optionsOf, optionText, progressOf } from "./labels.js";
import { Processes } from "./processes.js";
import { oneAtATime, read, routeOf } from "./server.js";
import { timeSplit } from "./time.js";

export class RunView {
  constructor(run) {
    this.id = run.job_id;
    this.history = new History(this.id);
    this.groups = run.kind === "grpo" ? new Groups(this.id) : null;
    this.curves = new Curves(this.groups?.pickStep);
    this.evaluations = new Evaluations(this.id);
    this.processes = new Processes({ job_id: this.id });
  }

  async update(run) {
    this.run = run;
    const parts = [this.updateHistory(run), this.updateCheckpoints(), this.processes.update()];
    await Promise.all([...parts, this.groups?.update(run)]);
    // Scrolling to a linked group or answer waits until now, when all sections above it have their heights.
    for (const part of [this.groups, this.evaluations]) part?.scrollIfLinked();
  }

  async updateHistory(run) {
    await this.history.update(run);
    this.curves.histories = [this.history];
    redraw();
    await this.evaluations.update(run, this.history.evaluations);
  }

  updateCheckpoints = oneAtATime(async () => {
    const { data } = await read(`${routeOf(this.id)}/checkpoints`);
    this.checkpointTable = data.length ? checkpointTable(this.id, data) : quiet("There are none.");
    redraw();
  });

  render() {
    const { run } = this;
    const options = [...optionsOf(run)].map((each) => option(each, run.option_sources));
    return [
      h("header", { class: "heading" }, heading(run)),
      this.curves.render(),
      timeSplit(this.history.latestMetrics, run.kind),
      this.groups?.render(),
      this.evaluations.render(),
      section("Options", h("dl", { class: "options" }, options)),
      section("Checkpoints", this.checkpointTable),
      section("Processes", this.processes.render()),
    ];
  }
}

function heading(run) {
  const { trained, skipped, queued } = run.groups;
  const groups = `groups: ${number(trained)} trained, ${number(skipped)} skipped, ${number(queued)} queued`;
  const action = isLive(run)
    ? button("Cancel run", () => cancelRun(run))
    : button("Delete run", async () => (await deleteRuns([run])) && location.replace("#/runs"));
  const line = (content) => h("p", {}, content);
  return [
    h("div", { class: "title" }, h("h1", {}, h("span", {}, nameOf(run)), badgesOf(run)[0]), action),
    line(facts(run.name && run.job_id, kindOf(run), run.base_model, moment(run.created_at))),
    line(facts(progressOf(run), run.kind === "grpo" && groups, `${bytes(run.disk_bytes)} on disk`)),
    run.started_from !== run.base_model || run.parent ? line(quiet("Started from ", origin(run))) : null,
    run.end_reason && !run.error && ending(run),
    run.waiting_for && notice("calm", `It goes on by itself when devices are free: ${run.waiting_for}.`),
    run.error && !run.waiting_for && h("pre", { class: "notice bad" }, run.error),
    run.warnings.map((warning) => notice("warned", h("b", {}, "Warning: "), warning)),
  ];
}

function origin({ parent, started_from }) {
  if (!parent) return started_from;
  const link = h("a", { href: `#${pathOf(parent.job_id)}` }, parent.job_id);
  return [`the checkpoint ${parent.checkpoint} of `, link, `, at step ${number(parent.step)}`];
}

function ending(run) {
  const text = `Ended ${moment(run.ended_at)}, because ${run.end_reason}`;
  return run.state === "interrupted" ? notice("warned", text) : h("p", {}, quiet(text));
}

function option([name, value], sources) {
  const text = optionText(value);
  // An adapter setting such as `lora_alpha` has no entry in `sources`, and shares that of `lora_config`.
  const source = sources[name.split(".")[0]] ?? sources.lora_config ?? "default";
  const origin = source !== "default" && h("small", {}, `from the ${source}`);
  const shown = h("dd", { class: text === "none" && "quiet" }, text);
  return h("div", {}, h("dt", {}, h("span", {}, name), origin), shown);
}

function checkpointTable(id, saved) {
  const row = (each) => [
    each.tinker_path?.split("/").slice(-2).join("/") ?? each.name,
    number(each.step),
    moment(each.created_at),
    bytes(each.disk_bytes),
    h("code", {}, each.tinker_path ?? each.path),
    button("Delete", () => deleteCheckpoint(id, each), { "aria-label": `Delete checkpoint ${each.name}` }),
  ];
  const headings = ["Name", "Step", "Saved", "Size", "Path", ""];
  return table(
    headings,
    saved.map((each) => [each.name, row(each)]),
  );
}
