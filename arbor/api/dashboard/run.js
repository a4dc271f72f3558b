// The page of one run.

import { deleteCheckpoint } from "./actions.js";
import { changeList } from "./changes.js";
import { Curves } from "./curves.js";
import { button, h, quiet, redraw, section, table } from "./elements.js";
import { Evaluations } from "./evaluations.js";
import { bytes, moment, number } from "./format.js";
import { Groups } from "./groups.js";
import { heading } from "./heading.js";
import { History } from "./history.js";
import { familyOf, optionsOf, optionText } from "./labels.js";
import { Processes } from "./processes.js";
import { oneAtATime, read, routeOf } from "./server.js";
import { Tasks } from "./tasks.js";
import { timeSplit } from "./time.js";

export class RunView {
  constructor(run) {
    this.id = run.job_id;
    this.history = new History(this.id);
    this.groups = run.kind === "grpo" ? new Groups(this.id) : null;
    this.tasks = run.kind === "grpo" ? new Tasks(this.id) : null;
    this.curves = new Curves(this.groups?.goToStep);
    this.evaluations = new Evaluations(this.id);
    this.processes = new Processes({ job_id: this.id });
  }

  async update(allRuns, run) {
    this.allRuns = allRuns;
    this.run = run;
    const parts = [this.updateHistory(run), this.updateCheckpoints(), this.processes.update()];
    await Promise.all([...parts, this.tasks?.update(run), this.groups?.update(run)]);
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
    const options = [...optionsOf(run)].map((each) => option(each, run));
    return [
      heading(run, this.allRuns, this.history.evaluations),
      this.curves.render(),
      changeList(run.changes),
      timeSplit(this.history.latestMetrics, run.kind),
      this.tasks?.render(),
      this.groups?.render(),
      this.evaluations.render(),
      section("Options", h("dl", { class: "options" }, options)),
      section("Checkpoints", this.checkpointTable),
      section("Processes", this.processes.render()),
    ];
  }
}

function option([name, value], { option_sources: sources, loop_options }) {
  const text = optionText(value);
  // An adapter setting such as `lora_alpha` has no entry in `sources`, and shares that of `lora_config`.
  const source = familyOf(name) in loop_options ? "loop" : sources[familyOf(name)] ?? sources.lora_config ?? "default";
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
