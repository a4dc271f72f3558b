// A run's evaluations, and one task's answers at two versions.

import { change, here, isLinkTo } from "./address.js";
import { AS_CONVERSATION, figure, rollouts } from "./conversation.js";
import { badge, html, quiet, section, show, table } from "./dom.js";
import { distinguishing, number } from "./format.js";
import { oneAtATime, read, routeOf } from "./server.js";

const MOST_COLUMNS = 64;

export class Evaluations {
  isLinked = isLinkTo("task");
  scores = html("div", { class: "evaluations" });
  controls = html("div", { class: "controls" });
  answers = html("div", { class: "answers" });
  element = section("Evaluations", this.scores, this.controls, this.answers);
  // The versions and the task that are shown. A newer evaluation does not take their place.
  shown = {};

  constructor(id) {
    this.route = `${routeOf(id)}/evaluations`;
    this.element.hidden = true;
  }

  scrollIfLinked() {
    if (this.isLinked) this.controls.scrollIntoView();
    this.isLinked = false;
  }

  update = oneAtATime(async (run, evaluations) => {
    this.element.hidden = !evaluations.length;
    show(this.scores, scores(evaluations, run.best_evaluation));
    const kept = evaluations.filter((each) => each.answers);
    const { query } = here();
    const drawn = JSON.stringify([kept, ["before", "after", "task"].map((name) => query.get(name))]);
    if (!kept.length || drawn === this.drawn) return;

    const versions = kept.map((each) => String(each.policy_version));
    const choice = (name, otherwise) => query.get(name) ?? this.shown[name] ?? otherwise;
    const before = choice("before", versions[0]);
    // With only one version so far, the second place stays free for the next.
    const after = choice("after", versions.length > 1 ? versions.at(-1) : undefined);
    const pair = [before, after].filter(Boolean);
    const rewards = await Promise.all(pair.map((version) => this.rewardsAt(version)));
    const tasks = [...new Set(rewards.flatMap((each) => [...each.keys()]))];
    const task = choice("task", tasks[0]);
    const answerAt = (version, side) =>
      rewards[side].has(task) &&
      read(`${this.route}/${Number(version)}/answer`, { task, ...AS_CONVERSATION });
    const answers = await Promise.all(pair.map(answerAt));

    Object.assign(this, { drawn, shown: { before, after, task } });
    const withRewards = (each) =>
      `${rewards.map((of) => (of.has(each) ? number(of.get(each)) : "none")).join(" → ")} · ${each}`;
    show(
      this.controls,
      this.select("Task", "task", tasks, withRewards),
      this.select("Before", "before", versions, (version) => `step ${version}`),
      after && this.select("After", "after", versions, (version) => `step ${version}`),
    );
    show(this.answers, html("div", { "data-key": JSON.stringify(this.shown) }, sideBySide(pair, answers)));
  });

  async rewardsAt(version) {
    const { data } = await read(`${this.route}/${Number(version)}/answers`);
    return new Map(data.map(({ task, reward }) => [task, reward]));
  }

  select(label, name, values, text) {
    const options = values.map((value) => html("option", { value, "data-key": value }, text(value)));
    const onchange = ({ target }) => change({ ...this.shown, [name]: target.value });
    return html(
      "label",
      { "data-key": name },
      label,
      html("select", { value: this.shown[name], onchange }, options),
    );
  }
}

function scores(evaluations, best) {
  const names = [...new Set(evaluations.flatMap((each) => Object.keys(each.metrics)))]
    .sort((one, other) => (other === best?.metric) - (one === best?.metric))
    .slice(0, MOST_COLUMNS);
  const valueOf = (metrics, name) => (Object.hasOwn(metrics, name) ? [metrics[name]] : []);
  const formats = names.map((name) =>
    distinguishing(
      evaluations.flatMap(({ metrics }) => valueOf(metrics, name)),
      6,
    ),
  );
  const row = ({ policy_version: version, metrics }) => [
    [`${number(version)} `, version === best?.policy_version && badge("best")],
    ...names.map((name, place) => valueOf(metrics, name).map(formats[place])),
  ];
  return table(
    ["Step", ...names],
    evaluations.map((each) => [each.policy_version, row(each)]),
  );
}

function sideBySide(versions, answers) {
  const format = distinguishing(answers.filter(Boolean).map((answer) => answer.reward));
  const cards = answers.flatMap(({ reward, calls }, key) => {
    const header = calls && [figure("Step", versions[key]), figure("Reward", format(reward), "reward")];
    return calls ? [{ key, header, calls }] : [];
  });
  const lacking = versions.filter((_, side) => !answers[side]);
  return [
    lacking.map((version) => html("p", {}, quiet(`No answer to this task is kept from step ${version}.`))),
    rollouts(cards),
  ];
}
