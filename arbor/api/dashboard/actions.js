// Ending runs, deleting runs and checkpoints, rolling aliases back and revoking their keys. The page can undo
// none of them, so each asks first.

import { button, notice, render } from "./elements.js";
import { bytes, counted, sum } from "./format.js";
import { isLive, nameOf } from "./labels.js";
import { aliasRouteOf, post, remove, routeOf } from "./server.js";

const MOST_RUNS_NAMED = 12;

const refusals = document.getElementById("refusals");

function showRefusals(reasons) {
  const dismiss = button("Dismiss", () => render(null, refusals));
  render(reasons.length > 0 && notice("bad", `Not done: ${reasons.join("; ")}. `, dismiss), refusals);
}

/**
 * Asks the question, sends the requests in order, and returns whether all succeeded. If the server refuses
 * one, the others are still sent, and the reason is shown until the user dismisses it.
 */
async function confirmAndSend(question, ...requests) {
  if (!confirm(question)) return false;
  const errors = [];
  for (const request of requests) await request().catch((error) => errors.push(error.message));
  showRefusals(errors);
  dispatchEvent(new Event("runschange"));
  return !errors.length;
}

export const finishRun = (run) =>
  confirmAndSend(
    `Finish ${nameOf(run)}?\n\n` +
      "It trains the groups that it has accepted, and keeps all its steps in the checkpoint final. " +
      (run.name ? "A script can resume it by its name." : "A new run can start from there.") +
      "\n\nRollouts under way are lost, and a script that still trains it gets an error.",
    () => post("fine_tuning/grpo/terminate", { job_id: run.job_id }),
  );

export const cancelRun = (run) =>
  confirmAndSend(
    `Cancel ${nameOf(run)}? It cannot be undone.\n\n` +
      "It ends at once, and keeps its metrics and the checkpoints that it has.\n\n" +
      "It saves no last checkpoint, so no run can go on from the steps since then." +
      (run.name && run.step ? " Its name cannot be used again until you delete the run." : ""),
    () => post("fine_tuning/grpo/cancel", { job_id: run.job_id }),
  );

/** Why the server would refuse to delete a run while the `others` exist, if it would. */
function whyProtected(run, others) {
  if (isLive(run)) return `${nameOf(run)} has not ended`;
  const dependant = others.find((other) => Object.values(run.checkpoints).includes(other.base_model));
  return dependant && `${nameOf(run)} holds the base model of ${nameOf(dependant)}`;
}

function listed(lines) {
  const rest = lines.length - MOST_RUNS_NAMED;
  return [...lines.slice(0, MOST_RUNS_NAMED), ...(rest > 0 ? [`and ${rest} more`] : [])].join("\n");
}

/** Deletes those of the `chosen` runs that are not protected, and returns whether that succeeded. */
export async function deleteRuns(chosen, all) {
  const [deletable, staying, reasons] = [[], [], []];
  // `all` is newest first, so a run's fate is known before that of the run that it is built on.
  for (const run of all) {
    const reason = chosen.includes(run) && whyProtected(run, staying);
    if (reason) reasons.push(reason);
    (chosen.includes(run) && !reason ? deletable : staying).push(run);
  }
  if (!deletable.length) return showRefusals(reasons);
  const names = deletable.map(({ name, job_id }) => (name ? `${name} (${job_id})` : job_id));
  const size = bytes(sum(deletable.map((run) => run.disk_bytes)));
  return confirmAndSend(
    `Delete ${counted(deletable.length, "run")}, with all checkpoints, groups and metrics (${size})? ` +
      `It cannot be undone.\n\n${listed(names)}` +
      (reasons.length ? `\n\nThese stay:\n${listed(reasons)}` : ""),
    ...deletable.map((run) => () => remove(routeOf(run.job_id))),
  );
}

export const deleteCheckpoint = (id, { name, disk_bytes }) =>
  confirmAndSend(`Delete the checkpoint ${name} (${bytes(disk_bytes)})? It cannot be undone.`, () =>
    remove(`${routeOf(id)}/checkpoints/${encodeURIComponent(name)}`),
  );

export function rollBack({ name, version, previous_version, versions }) {
  const question =
    `Roll ${name} back from version ${version} to version ${previous_version}?\n\n` +
    `It then serves ${versions[previous_version - 1].model} to every application that uses it.`;
  // The page stands still while it asks. If someone else rolled back meanwhile, this must not go back again.
  return confirmAndSend(question, () => post(`${aliasRouteOf(name)}/rollback`, { from_version: version }));
}

export const revokeKey = (alias, { id, label }) =>
  confirmAndSend(
    `Revoke ${id}${label ? ` (${label})` : ""}? It cannot be undone.\n\n` +
      `An application that has this key can no longer use ${alias.name}.`,
    () => remove(`keys/${encodeURIComponent(id)}`),
  );
