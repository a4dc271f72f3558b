// A run's evaluations, and one task's answers at two versions.

import { isLinkTo, navigate, parameter } from "./address.js";
import { AS_CONVERSATION, labelledValue, rollouts } from "./conversation.js";
import { badge, controls, h, quiet, redraw, section, table } from "./elements.js";
import { distinctFormat, number } from "./format.js";
import { oneAtATime, read, routeOf } from "./server.js";

const MOST_COLUMNS = 64;

export class Evaluations {
  isLinked = isLinkTo("task");
  // The two versions and the task on show. They are kept so that a new evaluation does not replace them.
  shown = {};

  constructor(id) {
    this.route = `${routeOf(id)}/evaluations`;
  }

  scrollIfLinked() {
    if (this.isLinked) document.querySelector(".evaluations + .controls")?.scrollIntoView();
    this.isLinked = false;
  }

  update = oneAtATime(async (run, evaluations) => {
    this.scoreTable = evaluations.length > 0 && h(ScoreTable, { evaluations, best: run.best_evaluation });
    redraw();
    const kept = evaluations.filter((each) => each.answers);
    const key = JSON.stringify([kept, ["before", "after", "task"].map(parameter)]);
    if (!kept.length || key === this.loadedKey) return;

    const versions = kept.map((each) => String(each.policy_version));
    const choice = (name, otherwise) => parameter(name) ?? this.shown[name] ?? otherwise;
    const before = choice("before", versions[0]);
    // With only one version so far, `after` stays unset, so that the next evaluation can fill it.
    const after = choice("after", versions.length > 1 ? versions.at(-1) : undefined);
    const pair = [before, after].filter(Boolean);
    const rewards = await Promise.all(pair.map((version) => this.rewardsAt(version)));
    const tasks = [...new Set(rewards.flatMap((each) => [...each.keys()]))];
    const task = choice("task", tasks[0]);
    const answerAt = (version, side) =>
      rewards[side].has(task) &&
      read(`${this.route}/${Number(version)}/answer`, { task, ...AS_CONVERSATION });
    const answers = await Promise.all(pair.map(answerAt));

    this.loadedKey = key;
    this.shown = { before, after, task };
    const withRewards = (each) =>
      `${rewards.map((of) => (of.has(each) ? number(of.get(each)) : "none")).join(" → ")} · ${each}`;
    this.selects = [
      this.select("Task", "task", tasks, withRewards),
      this.select("Before", "before", versions, (version) => `step ${version}`),
      after && this.select("After", "after", versions, (version) => `step ${version}`),
    ];
    this.answers = h(Answers, { key: JSON.stringify(this.shown), versions: pair, answers });
    redraw();
  });

  render() {
    if (!this.scoreTable) return null;
    const scores = h("div", { class: "evaluations" }, this.scoreTable);
    return section("Evaluations", scores, controls(this.selects), this.answers);
  }

  async rewardsAt(version) {
    const { data } = await read(`${this.route}/${Number(version)}/answers`);
    return new Map(data.map(({ task, reward }) => [task, reward]));
  }

  select(label, name, values, text) {
    const options = values.map((value) => h("option", { value, key: value }, text(value)));
    const onChange = ({ target }) => navigate({ ...this.shown, [name]: target.value });
    return h("label", {}, label, h("select", { value: this.shown[name], onChange }, options));
  }
}

function ScoreTable({ evaluations, best }) {
  const names = [...new Set(evaluations.flatMap((each) => Object.keys(each.metrics)))]
    .sort((one, other) => (other === best?.metric) - (one === best?.metric))
    .slice(0, MOST_COLUMNS);
  const valueOf = (metrics, name) => (Object.hasOwn(metrics, name) ? [metrics[name]] : []);
  const formats = names.map((name) =>
    distinctFormat(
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

function Answers({ versions, answers }) {
  const format = distinctFormat(answers.filter(Boolean).map((answer) => answer.reward));
  const cards = answers.flatMap(({ reward, calls }, key) => {
    const header = calls && [
      labelledValue("Step", versions[key]),
      labelledValue("Reward", format(reward), "reward"),
    ];
    return calls ? [{ key, header, calls }] : [];
  });
  const lacking = versions.filter((_, side) => !answers[side]);
  return h(
    "div",
    { class: "answers" },
    lacking.map((version) => h("p", {}, quiet(`No answer to this task is kept from step ${version}.`))),
    rollouts(cards),
  );
}
