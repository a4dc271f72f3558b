// Cancelling runs, and deleting runs and checkpoints. None can be undone, so each asks first.

import { button, notice, render } from "./elements.js";
import { bytes, counted, sum } from "./format.js";
import { post, remove, routeOf } from "./server.js";

const MOST_RUNS_NAMED = 12;

const refusals = document.getElementById("refusals");

/**
 * Asks the question, sends the requests in order, and returns whether all succeeded. If the server refuses
 * one, the others are still sent, and the reason is shown until the user dismisses it.
 */
async function confirmAndSend(question, ...requests) {
  if (!confirm(question)) return false;
  const errors = [];
  for (const request of requests) await request().catch((error) => errors.push(error.message));
  const dismiss = button("Dismiss", () => render(null, refusals));
  render(errors.length > 0 && notice("bad", `Not done: ${errors.join("; ")}. `, dismiss), refusals);
  dispatchEvent(new Event("runschange"));
  return !errors.length;
}

export const cancelRun = ({ job_id }) =>
  confirmAndSend(`End ${job_id} now, without a last checkpoint? It cannot be undone.`, () =>
    post("fine_tuning/grpo/cancel", { job_id }),
  );

/** `runs` must be newest first, since the server refuses to delete a run that a later one is built on. */
export function deleteRuns(runs) {
  const ids = runs
    .slice(0, MOST_RUNS_NAMED)
    .map(({ name, job_id }) => (name ? `${name} (${job_id})` : job_id));
  const list = [...ids, ...(runs.length > ids.length ? [`and ${runs.length - ids.length} more`] : [])];
  const size = bytes(sum(runs.map((run) => run.disk_bytes)));
  return confirmAndSend(
    `Delete ${counted(runs.length, "run")}, with all checkpoints, groups and metrics (${size})? ` +
      `It cannot be undone.\n\n${list.join("\n")}`,
    ...runs.map((run) => () => remove(routeOf(run.job_id))),
  );
}

export const deleteCheckpoint = (id, { name, disk_bytes }) =>
  confirmAndSend(`Delete the checkpoint ${name} (${bytes(disk_bytes)})? It cannot be undone.`, () =>
    remove(`${routeOf(id)}/checkpoints/${encodeURIComponent(name)}`),
  );
