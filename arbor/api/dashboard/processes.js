// The state and last log lines of each process.

import { badge, h, quiet, redraw } from "./elements.js";
import { moment } from "./format.js";
import { oneAtATime, read } from "./server.js";

export class Processes {
  constructor(query = {}) {
    this.query = query;
  }

  update = oneAtATime(async () => {
    this.processes = (await read("processes", this.query)).data;
    redraw();
  });

  render() {
    const rows = this.processes?.map(row);
    return h(
      "div",
      { class: "processes" },
      rows?.length === 0 ? quiet("None since the server started.") : rows,
    );
  }
}

function row({ name, state, model, started_at, log, last_lines }) {
  const lines = last_lines
    ? last_lines.join("\n") || "Its log is empty."
    : "It has also worked for other users, so its log is not shown.";
  return h(
    "details",
    { open: state === "failed", key: log },
    h("summary", {}, h("b", {}, name), badge(state), " ", quiet(`${model} · ${moment(started_at)}`)),
    h("pre", {}, lines),
    quiet(log),
  );
}
