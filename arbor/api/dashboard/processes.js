// The state and last log lines of each process.

import { badge, html, quiet, show } from "./dom.js";
import { moment } from "./format.js";
import { oneAtATime, read } from "./server.js";

export class Processes {
  element = html("div", { class: "processes" });

  constructor(query = {}) {
    this.query = query;
  }

  update = oneAtATime(async () => {
    const { data } = await read("processes", this.query);
    show(this.element, data.length ? data.map(row) : quiet("None since the server started."));
  });
}

function row({ name, state, model, started_at, log, last_lines }) {
  const lines = last_lines
    ? last_lines.join("\n") || "Its log is empty."
    : "It has also worked for other users, so its log is not shown.";
  return html(
    "details",
    { open: state === "failed", "data-key": log },
    html("summary", {}, html("b", {}, name), badge(state), " ", quiet(`${model} · ${moment(started_at)}`)),
    html("pre", {}, lines),
    quiet(log),
  );
}
