// The state and last log lines of each process.

import { badge, html, moment, quiet, show } from "./dom.js";
import { read } from "./server.js";

export class Processes {
  element = html("div", { class: "processes" });
  // By log file. They are kept, so that one that was opened stays open.
  rows = new Map();

  constructor(query = {}) {
    this.query = query;
  }

  async update() {
    const { data } = await read("processes", this.query);
    const rows = data.map((process) => this.row(process));
    const logs = data.map((process) => process.log);
    show(this.element, logs, () => (rows.length ? rows : quiet("None since the server started.")));
  }

  row({ name, state, model, started_at, log, last_lines }) {
    if (!this.rows.has(log))
      this.rows.set(log, html("details", { open: state === "failed" }, html("summary"), html("div")));
    const [summary, body] = this.rows.get(log).children;
    show(summary, state, () => [
      html("b", {}, name),
      badge(state),
      quiet(`${model} · ${moment(started_at)}`),
    ]);
    show(body, [last_lines], () => [
      html(
        "pre",
        {},
        last_lines
          ? last_lines.join("\n") || "Its log is empty."
          : "It also works for other users, so its log is not shown.",
      ),
      quiet(log),
    ]);
    return this.rows.get(log);
  }
}
