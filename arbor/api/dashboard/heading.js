// The top of a run's page: its state, what it has achieved, what is wrong, and the buttons that end it.

import { cancelRun, deleteRuns, finishRun } from "./actions.js";
import { pathOf } from "./address.js";
import { BusyButton, button, facts, h, notice, quiet } from "./elements.js";
import { bytes, moment, number } from "./format.js";
import { aboutBest, badgesOf, bestAmong, isLive, kindOf, nameOf, progressOf } from "./labels.js";

export function heading(run, allRuns, evaluations) {
  const { trained, skipped, queued } = run.groups;
  const groups = `groups: ${number(trained)} trained, ${number(skipped)} skipped, ${number(queued)} queued`;
  const title = h("h1", {}, h("span", {}, nameOf(run)), badgesOf(run)[0]);
  const line = (...content) => h("p", {}, content);
  return h(
    "header",
    { class: "heading" },
    h("div", { class: "title" }, title, h("div", { class: "actions" }, actions(run, allRuns))),
    line(facts(run.name && run.job_id, kindOf(run), run.base_model, moment(run.created_at))),
    line(facts(progressOf(run), run.kind === "grpo" && groups, `${bytes(run.disk_bytes)} on disk`)),
    run.started_from !== run.base_model || run.parent ? line(quiet("Started from ", origin(run))) : null,
    run.best_evaluation &&
      line(
        quiet("Best validation "),
        h("b", {}, number(run.best_evaluation.value)),
        aboutBest(run, bestAmong(evaluations, run)),
      ),
    run.end_reason && !run.error && ending(run),
    run.verdict && verdict(run.verdict),
    run.waiting_for && notice("calm", `It goes on by itself when devices are free: ${run.waiting_for}.`),
    run.error && !run.waiting_for && h("pre", { class: "notice bad" }, run.error),
    run.warnings.map((warning) => notice("warned", h("b", {}, "Warning: "), warning)),
  );
}

const verdict = ({ verdict, text }) =>
  notice(`verdict ${verdict ?? "calm"}`, h("b", {}, verdict ? `Verdict: ${verdict}\n` : ""), text);

function actions(run, allRuns) {
  if (!isLive(run))
    return button("Delete run", async () => (await deleteRuns([run], allRuns)) && location.replace("#/runs"));
  // Finishing can be slow, since a parked run must load its model before it can save a checkpoint.
  const finish = h(BusyButton, { text: "Finish run", busyText: "Finishing…", work: () => finishRun(run) });
  return [run.kind === "grpo" && finish, button("Cancel run", () => cancelRun(run))];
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
