// Browsing a run's groups: a step, one of its groups, and that group's completions side by side.

import { html, mean, number, quiet, show } from "./dom.js";
import { read, routeOf } from "./server.js";

const ITEMS_PER_PAGE = 32;

export class Groups {
  // The step that the reader chose, or null to follow the newest.
  chosen = null;
  choice = {};
  turn = 0;

  constructor(id, onTrouble) {
    this.route = `${routeOf(id)}/groups`;
    this.choose = (change) => {
      Object.assign(this, change);
      this.refresh().catch(onTrouble);
    };
    const move = (label, text, by) =>
      html("button", { "aria-label": label, onclick: () => this.pick(this.step + by) }, text);
    this.input = html("input", {
      type: "number",
      min: 1,
      id: "step",
      onchange: () => this.pick(this.input.valueAsNumber),
    });
    this.follow = html(
      "button",
      { onclick: () => this.choose({ chosen: null, choice: {} }) },
      "Follow the newest",
    );
    const picker = [move("Earlier step", "‹", -1), this.input, move("Later step", "›", 1), this.follow];
    this.list = html("div", { class: "groups" });
    this.detail = html("div");
    this.element = html(
      "div",
      {},
      html("div", { class: "controls" }, html("label", { for: "step" }, "Step"), picker),
      this.list,
      this.detail,
    );
  }

  get step() {
    return this.chosen ?? this.newest;
  }

  pick(step) {
    this.choose({ chosen: Math.min(Math.max(1, Math.round(step) || 1), this.run.step + 1), choice: {} });
  }

  async update(run) {
    // A step that is still open gains groups. A closed one never changes.
    const grew = this.step > this.run?.step && run.groups.accepted > this.run.groups.accepted;
    Object.assign(this, { run, newest: Math.max(1, run.step) });
    if (grew || this.step !== this.drawn) await this.refresh();
  }

  async refresh() {
    const [turn, step] = [++this.turn, this.step];
    const { data } = await read(this.route, { step });
    const { number = (data.find((group) => !group.skipped) ?? data[0])?.number, offset = 0 } = this.choice;
    const query = { offset, limit: ITEMS_PER_PAGE, new_only: true };
    const group = number && (await read(`${this.route}/${number}`, query));
    if (turn !== this.turn) return;

    this.drawn = step;
    if (this.chosen || document.activeElement !== this.input) this.input.value = step;
    this.follow.setAttribute("aria-pressed", this.chosen === null);
    const go = (choice) => this.choose({ chosen: step, choice: { number, ...choice } });
    show(this.list, [step, data, number], () =>
      data.length
        ? data.map((each) => tab(each, each.number === number, go))
        : quiet(
            step > this.run.step
              ? "No group has been posted for this step."
              : "This step's groups are no longer kept.",
          ),
    );
    show(this.detail, [group, offset], () => group && [drawGroup(group), pager(group, offset, go)]);
  }
}

function tab(group, selected, go) {
  const attributes = { "aria-pressed": String(selected), onclick: () => go({ number: group.number }) };
  return html(
    "button",
    attributes,
    `Group ${group.number} `,
    quiet(group.skipped ? "skipped" : `mean ${number(mean(group.rewards))}`),
  );
}

function pager(group, offset, go) {
  const total = group.rewards.length;
  const turn = (text, to) =>
    html("button", { disabled: to < 0 || to >= total, onclick: () => go({ offset: to }) }, text);
  const range = quiet(`${offset + 1} to ${offset + group.items.length} of ${total}`);
  return (
    total > ITEMS_PER_PAGE &&
    html(
      "div",
      { class: "controls" },
      turn("Previous", offset - ITEMS_PER_PAGE),
      range,
      turn("Next", offset + ITEMS_PER_PAGE),
    )
  );
}

function drawGroup({ items, skipped }) {
  const first = items[0]?.calls[0].prompt;
  const shared = items.every((item) => item.calls[0].prompt === first) ? first : "";
  return [
    skipped && html("p", { class: "notice" }, `Skipped: ${skipped}.`),
    shared && prompt(shared, true),
    html(
      "div",
      { class: "items" },
      items.map((item) => drawItem(item, shared)),
    ),
  ];
}

const prompt = (text, open) =>
  html(
    "details",
    { open },
    html("summary", {}, "Prompt"),
    html("pre", { class: "prompt", dir: "auto" }, text),
  );

function drawItem({ reward, advantage, masked, calls }, shared) {
  const tone = advantage > 0 ? "better" : advantage < 0 ? "worse" : "";
  const notes = [
    `${calls.reduce((sum, call) => sum + call.completion_tokens, 0)} tokens`,
    calls.some((call) => call.finish_reason === "length") && "truncated",
    masked && "masked",
    calls.some((call) => call.policy_version === null) && "retokenized",
  ];
  // The server has already cut each later prompt to what is new.
  const news = ({ prompt }, index) => (index ? prompt : prompt.slice(shared.length));
  return html(
    "article",
    { class: tone },
    html(
      "header",
      {},
      html("span", {}, quiet("Reward "), html("b", {}, number(reward))),
      html(
        "span",
        {},
        quiet("Advantage "),
        html("b", { class: "advantage" }, (advantage > 0 ? "+" : "") + number(advantage)),
      ),
    ),
    calls.map((call, index) => [
      news(call, index) && prompt(news(call, index), false),
      html("pre", { class: "completion", dir: "auto" }, call.completion),
    ]),
    html("footer", {}, quiet(notes.filter(Boolean).join(" · "))),
  );
}
