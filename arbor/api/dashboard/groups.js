// Browsing a run's groups: a step, one of its groups, and that group's rollouts.

import { change, here, isLinkTo, note } from "./address.js";
import { AS_CONVERSATION, figure, rollouts } from "./conversation.js";
import { button, html, notice, quiet, section, show } from "./dom.js";
import { distinguishing, mean, number, signed } from "./format.js";
import { oneAtATime, read, routeOf } from "./server.js";

const ITEMS_PER_PAGE = 32;

const asked = (name) => Math.max(0, Number.parseInt(here().query.get(name)) || 0);

function unlessMissing(error) {
  if (error.cause !== 404) throw error;
}

/** A group that is shown goes into the address, and so stays, unless the reader asks to follow the run. */
export class Groups {
  follows = false;
  isLinked = isLinkTo("step") || isLinkTo("group");
  input = html("input", {
    type: "number",
    min: 1,
    id: "step",
    onchange: () => this.pick(this.input.valueAsNumber),
  });
  follow = button("Follow the newest", () => this.setFollowing(!this.follows));
  list = html("div", { class: "groups" });
  // Whoever begins to read stops following.
  detail = html("div", { onpointerdown: () => this.follows && this.setFollowing(false) });

  constructor(id) {
    this.route = `${routeOf(id)}/groups`;
    const move = (label, text, by) => button(text, () => this.pick(this.step + by), { "aria-label": label });
    const picker = [move("Earlier step", "‹", -1), this.input, move("Later step", "›", 1), this.follow];
    const controls = html("div", { class: "controls" }, html("label", { for: "step" }, "Step"), picker);
    this.element = section("Groups", controls, this.list, this.detail);
  }

  pick = (wanted) => {
    this.follows = false;
    const step = Math.min(Math.max(1, Math.round(wanted) || 1), this.run.step + 1);
    this.input.value = step;
    change({ step, group: null, offset: null });
  };

  setFollowing(follows) {
    this.follows = follows;
    change({});
  }

  scrollIfLinked() {
    if (this.isLinked) this.element.scrollIntoView();
    this.isLinked = false;
  }

  update = oneAtATime(async (run) => {
    this.run = run;
    this.follow.setAttribute("aria-pressed", this.follows);
    const newest = Math.max(1, run.step);
    if (this.follows && asked("step") !== newest) note({ step: newest, group: null, offset: null });
    // A step that is still open gains groups. A closed one never changes.
    const wanted = (step) =>
      JSON.stringify([step, asked("group"), asked("offset"), step > run.step && run.groups.accepted]);
    const address = location.hash;
    if (!this.element.isConnected || wanted(asked("step") || newest) === this.drawn) return;

    const offset = asked("offset");
    const { step, groups, group } = await this.read(asked("step"), asked("group"), offset, newest);
    if (location.hash !== address) return;
    if (group) note({ step, group: group.number });
    if (step !== this.step) this.input.value = step;
    Object.assign(this, { step, drawn: wanted(step) });
    show(this.list, groups.length ? this.tabs(groups, group) : quiet(this.whyEmpty(step)));
    const lacking =
      groups.length > 0 && quiet(`This step has no group ${asked("group")}, or keeps it no longer.`);
    show(
      this.detail,
      group ? html("div", { "data-key": `${group.number} ${offset}` }, detail(group, offset)) : lacking,
    );
  });

  async read(askedStep, askedGroup, offset, newest) {
    const readGroup = (number) =>
      read(`${this.route}/${number}`, { offset, limit: ITEMS_PER_PAGE, ...AS_CONVERSATION });
    const known = askedGroup && !askedStep ? await readGroup(askedGroup).catch(unlessMissing) : null;
    const step = askedStep || known?.step || newest;
    const { data: groups } = await read(this.route, { step });
    const chosen = askedGroup
      ? groups.find((each) => each.number === askedGroup)
      : (groups.find((each) => !each.skipped) ?? groups[0]);
    return { step, groups, group: known ?? (chosen && (await readGroup(chosen.number))) };
  }

  whyEmpty(step) {
    return step > this.run.step
      ? "No group has been posted for this step."
      : "This step's groups are no longer kept.";
  }

  tabs(groups, shown) {
    const rewardsOf = (group) => group.rewards.filter((reward) => reward !== null);
    const scored = groups.filter((group) => !group.skipped && rewardsOf(group).length);
    const format = distinguishing(
      scored.map((group) => mean(rewardsOf(group))),
      6,
    );
    return groups.map((group) => {
      const choose = () => {
        this.follows = false;
        change({ step: group.step, group: group.number, offset: null });
      };
      const figures = rewardsOf(group).length ? `mean ${format(mean(rewardsOf(group)))}` : "no reward";
      const summary = quiet(group.skipped ? "skipped" : figures);
      const attributes = { "aria-pressed": String(group.number === shown?.number), "data-key": group.number };
      return button([`Group ${group.number} `, summary], choose, attributes);
    });
  }
}

function detail(group, offset) {
  const { items, rewards, skipped } = group;
  const format = distinguishing(
    [...rewards, ...items.map((item) => item.shaped_reward)].filter(Number.isFinite),
  );
  return [
    skipped && notice("warned", `Skipped: ${skipped}.`),
    rollouts(items.map((item, key) => card(item, key, format))),
    rewards.length > ITEMS_PER_PAGE && pager(offset, items.length, rewards.length),
  ];
}

function card(item, key, format) {
  const { reward, shaped_reward, advantage, masked, taught, calls } = item;
  const isTaughtOnly = taught && reward === null && !advantage;
  const header = [
    reward !== null && figure("Reward", format(reward), "reward"),
    shaped_reward !== reward && figure("After the length penalty", format(shaped_reward), "shaped"),
    !isTaughtOnly && figure("Advantage", signed(advantage), "advantage"),
  ];
  const tone = advantage > 0 ? "better" : advantage < 0 && "worse";
  const notes = [masked && "masked", taught && "taught by the teacher"];
  return { key, tone, header, calls, notes, remarks: remarks(item) };
}

/** What was posted beside the reward, as pairs of a name and a text. */
function remarks({ reward, named_rewards, hint, metadata }) {
  const named = Object.entries(named_rewards);
  const parts = named.map(([name, value]) => `${name} ${number(value)}`).join(" · ");
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return [
    named.some(([, value]) => named.length > 1 || value !== reward) && ["Rewards", parts],
    hint && ["Hint", hint],
    ...Object.entries(metadata).map(([name, value]) => [name, asText(value)]),
  ].filter(Boolean);
}

function pager(offset, shown, total) {
  const turn = (text, to) =>
    button(text, () => change({ offset: to || null }), { disabled: to < 0 || to >= total });
  const range = quiet(`${offset + 1} to ${offset + shown} of ${total}`);
  return html(
    "div",
    { class: "controls" },
    turn("Previous", offset - ITEMS_PER_PAGE),
    range,
    turn("Next", offset + ITEMS_PER_PAGE),
  );
}
