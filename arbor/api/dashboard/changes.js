// The changes in a run's course, such as other options or a rollback, as marks on a chart and as a list.

import { h, quiet } from "./elements.js";
import { number } from "./format.js";

// A mark is a thin line, so it answers to the pointer this many pixels to each side.
const REACH = 4;

const stepOf = ({ step, restored_step }) => `${restored_step === null ? "After step" : "Step"} ${number(step)}`;

/** A dashed line at a change, and a shade over the steps that it undid. `x` gives a step's position. */
export function changeMark(change, x, top, bottom) {
  const [start, end] = [x(change.restored_step ?? change.step), x(change.step)];
  const area = (kind, left, right) => h("rect", { class: kind, x: left, width: right - left, y: top, height: bottom - top });
  return h(
    "g",
    { class: "change" },
    h("title", {}, `${stepOf(change)}: ${change.text}`),
    start < end && area("undone", start, end),
    area("reach", end - REACH, end + REACH),
    h("line", { x1: end, x2: end, y1: top, y2: bottom }),
  );
}

export function changeList(changes) {
  const item = (change) => h("li", {}, quiet(`${stepOf(change)}: `), change.text);
  return changes.length > 0 && h("ul", { class: "changes" }, changes.map(item));
}
