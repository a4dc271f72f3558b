// A run's evaluations, and one task's answers at two versions.

import { navigate, parameter } from "./address.js";
import { AS_CONVERSATION, labelledValue, rollouts } from "./conversation.js";
import { badge, controls, h, quiet, redraw, section, table } from "./elements.js";
import { distinctFormat, number } from "./format.js";
import { bestAmong, failedBadge } from "./labels.js";
import { oneAtATime, read, routeOf } from "./server.js";

const MOST_COLUMNS = 64;

export class Evaluations {
  // The two versions and the task on show. They are kept so that a new evaluation does not replace them.
  shown = {};

  constructor(id) {
    this.route = `${routeOf(id)}/evaluations`;
  }

  update = oneAtATime(async (run, evaluations) => {
    this.scoreTable = evaluations.length > 0 && h(ScoreTable, { evaluations, run });
    redraw();
    const kept = evaluations.filter((each) => each.answers);
    const best = bestAmong(kept, run)?.policy_version.toString();
    const key = JSON.stringify([kept, best, ["before", "after", "task"].map(parameter)]);
    if (!kept.length || key === this.loadedKey) return;

    const versions = kept.map((each) => String(each.policy_version));
    const choice = (name, otherwise) => parameter(name) ?? this.shown[name] ?? otherwise;
    const before = choice("before", versions[0]);
    const others = versions.filter((version) => version !== before);
    // With only one version so far, `after` stays unset, so that the next evaluation can fill it.
    const after = choice("after", others.includes(best) ? best : others.at(-1));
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
    const asStep = (version) => `step ${version}${version === best ? " (best)" : ""}`;
    this.selects = [
      this.select("Task", "task", tasks, withRewards),
      this.select("Before", "before", versions, asStep),
      after && this.select("After", "after", versions, asStep),
    ];
    this.answers = h(Answers, { key: JSON.stringify(this.shown), shown: this.shown, answers });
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
    const onChange = ({ target }) => navigate({ ...this.shown, [name]: target.value, at: "evaluations" });
    return h("label", {}, label, h("select", { value: this.shown[name], onChange }, options));
  }
}

function ScoreTable({ evaluations, run }) {
  const [best, ranked] = [bestAmong(evaluations, run), run.best_evaluation?.metric];
  const names = [...new Set(evaluations.flatMap((each) => Object.keys(each.metrics)))]
    .filter((name) => name !== "failed")
    .sort((one, other) => (other === ranked) - (one === ranked))
    .slice(0, MOST_COLUMNS);
  const valueOf = (metrics, name) => (Object.hasOwn(metrics, name) ? [metrics[name]] : []);
  const formats = names.map((name) =>
    distinctFormat(
      evaluations.flatMap(({ metrics }) => valueOf(metrics, name)),
      6,
    ),
  );
  const row = (each) => [
    [
      `${number(each.policy_version)} `,
      each === best && badge("best"),
      best && each.series !== best.series && quiet("scored in another way"),
    ],
    ...names.map((name, place) => [
      valueOf(each.metrics, name).map(formats[place]),
      place === 0 && failedBadge(each),
    ]),
  ];
  return table(
    ["Step", ...names],
    evaluations.map((each) => [each.policy_version, row(each)]),
  );
}

function Answers({ shown, answers }) {
  const versions = [shown.before, shown.after].filter(Boolean);
  const format = distinctFormat(answers.filter(Boolean).map((answer) => answer.reward));
  const cards = answers.flatMap(({ reward, calls }, side) => {
    if (!calls) return [];
    const header = labelledValue("Reward", format(reward), "reward");
    return { id: ["before", "after"][side], title: `Step ${versions[side]}`, header, calls };
  });
  const lacking = versions.filter((_, side) => !answers[side]);
  return h(
    "div",
    { class: "answers" },
    lacking.map((version) => h("p", {}, quiet(`No answer to this task is kept from step ${version}.`))),
    rollouts(cards, shown),
  );
}
