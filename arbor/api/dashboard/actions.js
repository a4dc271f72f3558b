// What the reader can change: ending and deleting. Each asks first.

import { button, notice, show } from "./dom.js";
import { bytes, counted, sum } from "./format.js";
import { post, remove, routeOf } from "./server.js";

const NAMED_RUNS = 12;

const refusals = document.getElementById("refusals");

/** A refusal stays until it is dismissed, and does not stop the other steps. Gives whether all went well. */
async function confirmed(question, ...steps) {
  if (!confirm(question)) return false;
  const errors = [];
  for (const step of steps) await step().catch((error) => errors.push(error.message));
  const dismiss = button("Dismiss", () => show(refusals));
  show(refusals, errors.length > 0 && notice("bad", `Not done: ${errors.join("; ")}. `, dismiss));
  dispatchEvent(new Event("runschange"));
  return !errors.length;
}

export const cancelRun = ({ job_id }) =>
  confirmed(`End ${job_id} now, without a last checkpoint? It cannot be undone.`, () =>
    post("fine_tuning/grpo/cancel", { job_id }),
  );

/** `runs` are newest first, so one that is built on another goes before it. */
export function deleteRuns(runs) {
  const ids = runs.slice(0, NAMED_RUNS).map(({ name, job_id }) => (name ? `${name} (${job_id})` : job_id));
  const list = [...ids, ...(runs.length > ids.length ? [`and ${runs.length - ids.length} more`] : [])];
  const size = bytes(sum(runs.map((run) => run.disk_bytes)));
  return confirmed(
    `Delete ${counted(runs.length, "run")}, with all checkpoints, groups and metrics (${size})? ` +
      `It cannot be undone.\n\n${list.join("\n")}`,
    ...runs.map((run) => () => remove(routeOf(run.job_id))),
  );
}

export const deleteCheckpoint = (id, { name, disk_bytes }) =>
  confirmed(`Delete the checkpoint ${name} (${bytes(disk_bytes)})? It cannot be undone.`, () =>
    remove(`${routeOf(id)}/checkpoints/${encodeURIComponent(name)}`),
  );
