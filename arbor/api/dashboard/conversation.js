// Rollouts side by side, each as a conversation.

import { addressWith } from "./address.js";
import { facts, h, notice, quiet } from "./elements.js";
import { counted, number, signed, sum } from "./format.js";

// Query parameters that make the server return each model call as chat messages, without those that an
// earlier turn already has.
export const AS_CONVERSATION = { new_only: true, as_messages: true };

const ROLES = {
  system: "System",
  developer: "Developer",
  user: "User",
  tool: "Tool result",
  assistant: "Assistant",
  prompt: "Prompt",
};
const NO_TOKENIZER = "The text cannot be shown, since the model's tokenizer is no longer on the server.";

/**
 * Each card is `{ id, title, tone, header, calls, remarks, notes }`. The messages that all rollouts begin with
 * are shown once, above the cards. `parameters` are those with which a link opens these rollouts again.
 */
export function rollouts(cards, parameters) {
  const link = (at, text) => h("a", { href: addressWith({ ...parameters, at }) }, text);
  const openings = cards.map(({ calls }) => calls[0].messages);
  const isCommon = (message, place) =>
    openings.every((other) => JSON.stringify(other[place]) === JSON.stringify(message));
  const firstDifference = openings[0]?.findIndex((message, place) => !isCommon(message, place));
  const common = openings[0]?.slice(0, firstDifference < 0 ? undefined : firstDifference) ?? [];
  const isLong = cards.some(({ calls }) => calls.length > 1);
  return [
    openings.includes(undefined) && notice("warned", NO_TOKENIZER),
    common.length > 0 && h("div", { class: "opening" }, common.map(message)),
    h(
      "div",
      { class: isLong ? "items long" : "items" },
      cards.map((each) => card(each, common.length, link)),
    ),
  ];
}

function card({ id, title, tone, header, calls, remarks = [], notes = [] }, commonCount, link) {
  const about = facts(
    calls.length > 1 && counted(calls.length, "turn"),
    counted(sum(calls.map((call) => call.completion_tokens)), "token"),
    calls.some((call) => call.finish_reason === "length") && "truncated",
    calls.some((call) => call.policy_version === null) && "retokenized",
    notes,
  );
  const hasOwnCredit = calls.some((call) => call.reward != null || call.advantage !== calls[0].advantage);
  const turns = calls.map((call, index) => {
    if (!call.reply) return null;
    const turnId = `${id}-turn-${index + 1}`;
    const heading = h("h4", {}, link(turnId, `Turn ${index + 1}`), aboutTurn(call, index, hasOwnCredit));
    return h(
      "div",
      { class: "turn", id: turnId },
      calls.length > 1 && heading,
      turnBody(call, index ? 0 : commonCount),
    );
  });
  return h(
    "article",
    { class: tone, id, key: id },
    h("h3", {}, link(id, title)),
    h("header", {}, header),
    h("div", { class: "turns", tabindex: calls.length > 1 && 0 }, turns),
    remarks.map(([name, remark]) => h("div", { class: "remark" }, label(name), textBlock("", remark))),
    h("footer", {}, about),
  );
}

function aboutTurn(call, index, hasOwnCredit) {
  const credit = hasOwnCredit && [
    call.reward !== null && `reward ${number(call.reward)}`,
    `advantage ${signed(call.advantage)}`,
  ];
  const departs = index > 0 && call.continues !== index - 1;
  const place =
    call.continues === null ? "begins another conversation" : `goes on from turn ${call.continues + 1}`;
  return facts(credit, departs && place, call.finish_reason === "length" && "truncated");
}

function turnBody(call, commonCount) {
  return [
    call.messages.slice(commonCount).map(message),
    h("div", { class: "reply" }, messageBody(call.reply)),
    h(
      "details",
      { class: "raw" },
      h("summary", {}, "Raw tokens"),
      textBlock("prompt", call.prompt),
      textBlock("completion", call.completion),
    ),
  ];
}

const message = ({ role, ...body }) =>
  h("div", { class: `message ${role}` }, label(ROLES[role]), messageBody(body));

const messageBody = ({ reasoning, content, tool_calls = [] }) => [
  reasoning && h("div", { class: "reasoning" }, label("Reasoning"), textBlock("", reasoning)),
  content ? textBlock("content", content) : !tool_calls.length && quiet("(no text)"),
  tool_calls.map((call) =>
    h(
      "div",
      { class: "call" },
      label("Tool call"),
      textBlock("", h("b", {}, call.name), " ", JSON.stringify(call.arguments)),
    ),
  ),
];

const label = (name) => h("small", {}, name);

const textBlock = (kind, ...content) => h("pre", { class: kind, dir: "auto" }, content);

export const labelledValue = (name, value, kind = false) =>
  h("span", {}, quiet(`${name} `), h("b", { class: kind }, value));
