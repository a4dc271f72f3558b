// A run's training tasks, by whether their rollouts solved them never, sometimes or always.

import { addressWith, navigate, numberInAddress, parameter } from "./address.js";
import { button, controls, h, pager, quiet, redraw, section, table } from "./elements.js";
import { number } from "./format.js";
import { groupParameters } from "./groups.js";
import { oneAtATime, read, routeOf } from "./server.js";

const TASKS_PER_PAGE = 50;
const KINDS = { never: "Never solved", mixed: "Sometimes solved", always: "Always solved" };

export class Tasks {
  constructor(id) {
    this.route = `${routeOf(id)}/tasks`;
  }

  update = oneAtATime(async (run) => {
    const solved = Object.keys(KINDS).find((kind) => kind === parameter("solved")) ?? "never";
    const query = { solved, offset: numberInAddress("tasks_offset"), limit: TASKS_PER_PAGE };
    const key = JSON.stringify([query, run.groups.accepted, run.step]);
    if (key === this.loadedKey) return;
    this.page = { ...query, ...(await read(this.route, query)) };
    this.loadedKey = key;
    redraw();
  });

  render() {
    if (!this.page || !Object.values(this.page.counts).some(Boolean)) return null;
    const { solved, offset, pass_score, counts, data } = this.page;
    const show = (kind, from) => navigate({ solved: kind, tasks_offset: from || null, at: "tasks" });
    const tabs = Object.entries(KINDS).map(([kind, title]) =>
      button([`${title} `, h("b", {}, number(counts[kind]))], () => show(kind, 0), { "aria-pressed": kind === solved }),
    );
    const headings = ["Task", "Rollouts", "Mean reward", "Highest", "Last step"];
    return section(
      "Tasks",
      controls(tabs, quiet(`A reward of ${number(pass_score)} or more solves a task.`)),
      data.length > 0 && table(headings, data.map(row)),
      pager(offset, TASKS_PER_PAGE, counts[solved], (from) => show(solved, from)),
    );
  }
}

function row({ task, rollouts, mean, highest, last_step, last_group }) {
  const link = h("a", { href: addressWith(groupParameters(last_step, last_group)), dir: "auto" }, task);
  return [task, [h("td", { class: "task" }, link), ...[rollouts, mean, highest, last_step].map((each) => number(each))]];
}
