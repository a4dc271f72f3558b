// Browsing a run's groups: a step, one of its groups, and that group's rollouts.

import { addressWith, navigate, numberInAddress, parameter, writeAddress } from "./address.js";
import { AS_CONVERSATION, labelledValue, rollouts } from "./conversation.js";
import { button, controls, h, notice, pager, quiet, redraw, section } from "./elements.js";
import { distinctFormat, mean, number, signed } from "./format.js";
import { ignoreNotFound, oneAtATime, read, routeOf } from "./server.js";

const ITEMS_PER_PAGE = 32;

/** The address's parameters that show a group, or a step's first group if `group` is null. */
export const groupParameters = (step, group = null, offset = 0) => ({
  step,
  group,
  offset: offset || null,
  follow: null,
  at: "groups",
});

const isFollowing = () => parameter("follow") !== null;

/** The shown group goes into the address, so new steps do not replace it until "Follow the newest" is on. */
export class Groups {
  typedStep = "";

  constructor(id) {
    this.route = `${routeOf(id)}/groups`;
  }

  pickStep(wanted) {
    this.typedStep = Math.min(Math.max(1, Math.round(wanted) || 1), this.run.step + 1);
    navigate(groupParameters(this.typedStep));
  }

  /** Acts as a link, which scrolls to the groups and lets the browser's Back button return. */
  goToStep = (step) => location.assign(addressWith(groupParameters(Math.max(1, step))));

  update = oneAtATime(async (run) => {
    this.run = run;
    const newest = Math.max(1, run.step);
    if (isFollowing() && numberInAddress("step") !== newest)
      writeAddress({ ...groupParameters(newest), follow: 1 });
    const [askedStep, askedGroup, offset] = ["step", "group", "offset"].map(numberInAddress);
    // Groups are read again only when this key changes. Only a step that is still open can gain groups.
    const keyOf = (step, number) =>
      JSON.stringify([step, number, offset, step > run.step && run.groups.accepted]);
    if (keyOf(askedStep || newest, askedGroup) === this.loadedKey) return;

    const address = location.hash;
    const { step, groups, group } = await this.read(askedStep, askedGroup, offset, newest);
    if (location.hash !== address) return;
    if (group) writeAddress({ step, group: group.number });
    if (step !== this.step) this.typedStep = step;
    this.step = step;
    this.loadedKey = keyOf(step, group?.number ?? askedGroup);
    this.tabList = groups.length ? this.tabs(groups, group) : quiet(this.whyEmpty(step));
    const missing =
      groups.length > 0 && quiet(`This step has no group ${askedGroup}, or keeps it no longer.`);
    // A group can have thousands of turns. Preact skips a component whose node is reused, so it is kept.
    this.detail = group ? h(GroupDetail, { key: `${group.number} ${offset}`, group, offset }) : missing;
    redraw();
  });

  async read(askedStep, askedGroup, offset, newest) {
    const readGroup = (number) =>
      read(`${this.route}/${number}`, { offset, limit: ITEMS_PER_PAGE, ...AS_CONVERSATION });
    const known = askedGroup && !askedStep ? await readGroup(askedGroup).catch(ignoreNotFound) : null;
    const step = askedStep || known?.step || newest;
    const { data: groups } = await read(this.route, { step });
    const chosen = askedGroup
      ? groups.find((each) => each.number === askedGroup)
      : (groups.find((each) => !each.skipped) ?? groups[0]);
    return { step, groups, group: known ?? (chosen && (await readGroup(chosen.number))) };
  }

  render() {
    const stepInput = h("input", {
      type: "number",
      min: 1,
      id: "step",
      value: this.typedStep,
      onInput: ({ target }) => (this.typedStep = target.value),
      onChange: ({ target }) => this.pickStep(target.valueAsNumber),
    });
    return section(
      "Groups",
      controls(
        h("label", { for: "step" }, "Step"),
        button("‹", () => this.pickStep(this.step - 1), { "aria-label": "Earlier step" }),
        stepInput,
        button("›", () => this.pickStep(this.step + 1), { "aria-label": "Later step" }),
        button("Follow the newest", () => navigate({ follow: isFollowing() ? null : 1 }), {
          "aria-pressed": isFollowing(),
        }),
      ),
      h("div", { class: "groups" }, this.tabList),
      // A click in a group stops following, so that the next step does not replace what the user is reading.
      h("div", { onPointerDown: () => isFollowing() && navigate({ follow: null }) }, this.detail),
    );
  }

  whyEmpty(step) {
    const restoring = this.run.changes.find((each) => each.step === step && each.restored_step !== null);
    if (restoring) return `This step trained no groups. ${restoring.text}`;
    return step > this.run.step
      ? "No group has been posted for this step."
      : "This step's groups are no longer kept.";
  }

  tabs(groups, shown) {
    const rewardsOf = (group) => group.rewards.filter((reward) => reward !== null);
    const scored = groups.filter((group) => !group.skipped && rewardsOf(group).length);
    const format = distinctFormat(
      scored.map((group) => mean(rewardsOf(group))),
      6,
    );
    return groups.map((group) => {
      const choose = () => navigate(groupParameters(group.step, group.number));
      const meanReward = rewardsOf(group).length ? `mean ${format(mean(rewardsOf(group)))}` : "no reward";
      const summary = quiet(group.skipped ? "skipped" : meanReward);
      const attributes = { "aria-pressed": group.number === shown?.number, key: group.number, title: group.task };
      return button([`Group ${group.number} `, summary, group.task && h("small", {}, group.task)], choose, attributes);
    });
  }
}

function GroupDetail({ group, offset }) {
  const { items, rewards, skipped, task } = group;
  const format = distinctFormat(
    [...rewards, ...items.map((item) => item.shaped_reward)].filter(Number.isFinite),
  );
  const cards = items.map((item, index) => card(item, offset + index + 1, format));
  return [
    task && h("p", { class: "task" }, quiet("Task "), h("b", { dir: "auto" }, task)),
    skipped && notice("warned", `Skipped: ${skipped}.`),
    rollouts(cards, groupParameters(group.step, group.number, offset)),
    pager(offset, ITEMS_PER_PAGE, rewards.length, (to) => navigate(groupParameters(group.step, group.number, to))),
  ];
}

function card(item, place, format) {
  const { reward, shaped_reward, advantage, masked, taught, calls } = item;
  const isTaughtOnly = taught && reward === null && !advantage;
  const header = [
    reward !== null && labelledValue("Reward", format(reward), "reward"),
    shaped_reward !== reward && labelledValue("After the length penalty", format(shaped_reward), "shaped"),
    !isTaughtOnly && labelledValue("Advantage", signed(advantage), "advantage"),
  ];
  const tone = advantage > 0 ? "better" : advantage < 0 && "worse";
  const notes = [masked && "masked", taught && "taught by the teacher"];
  return {
    id: `rollout-${place}`,
    title: `Rollout ${place}`,
    tone,
    header,
    calls,
    notes,
    remarks: remarks(item),
  };
}

/** A rollout's named rewards, hint and metadata, as `[name, text]` pairs. */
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
