// Small elements that all views share. Preact turns every string into a text node, so nothing from the
// server is read as markup.

import { Component, h } from "./vendor/preact/preact.mjs";

export { Component, createRef, Fragment, h, render } from "./vendor/preact/preact.mjs";

/** Has main.js render the open view again. Views call this after their state has changed. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** The section's id lets a link point at it, as in `at=groups`. */
export const section = (title, ...children) =>
  h("section", { id: title.toLowerCase() }, h("h2", {}, title), children);

export const controls = (...children) => h("div", { class: "controls" }, children);

export const quiet = (...text) => h("span", { class: "quiet" }, text);

export const badge = (tone, text = tone) => h("span", { class: `badge ${tone}` }, text);

/** Cuts a user's text short, so that it cannot push a table's other columns away. Hovering shows all. */
export const clipped = (text, content = text) => h("span", { class: "clipped", title: text }, content);

export const notice = (tone, ...text) => h("p", { class: `notice ${tone}` }, text);

/** A line such as "GRPO · step 3". Falsy texts are left out, so a caller can write `condition && text`. */
export const facts = (...texts) => quiet(texts.flat().filter(Boolean).join(" · "));

export const button = (text, onClick, attributes = {}) => h("button", { onClick, ...attributes }, text);

/** A button that shows `busyText`, and cannot be pressed again, until its slow `work` is done. */
export class BusyButton extends Component {
  render({ text, busyText, work }, { isBusy }) {
    const onClick = async () => {
      this.setState({ isBusy: true });
      await work();
      this.setState({ isBusy: false });
    };
    return button(isBusy ? busyText : text, onClick, { disabled: isBusy });
  }
}

/** Buttons that call `goTo` with the offset of the previous or next page, unless all fits on one page. */
export function pager(offset, size, total, goTo) {
  if (!offset && total <= size) return null;
  return controls(
    button("Previous", () => goTo(Math.max(0, offset - size)), { disabled: !offset }),
    quiet(`${offset + 1} to ${Math.min(offset + size, total)} of ${total}`),
    button("Next", () => goTo(offset + size), { disabled: offset + size >= total }),
  );
}

/** Each row is `[key, cells]`. A heading or cell that needs attributes is passed as a whole `th` or `td`. */
export function table(headings, rows) {
  const cells = (tag, contents) => contents.map((each) => (each?.type === tag ? each : h(tag, {}, each)));
  const body = rows.map(([key, contents]) => h("tr", { key }, cells("td", contents)));
  return h(
    "div",
    { class: "table" },
    h("table", {}, h("thead", {}, h("tr", {}, cells("th", headings))), h("tbody", {}, body)),
  );
}
