// The page's address holds all that is being looked at, as in #/runs/ID?step=3&group=9, so it can be shared.
// Its parameter `at` is the id of the element that a link points at, such as a turn.

import { redraw } from "./elements.js";

export function currentAddress() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { path, query: new URLSearchParams(query) };
}

export const parameter = (name) => currentAddress().query.get(name);

/** A whole number from the address, or 0 if the address has none by this name. */
export const numberInAddress = (name) => Math.max(0, Number.parseInt(parameter(name)) || 0);

export const pathOf = (id) => `/runs/${encodeURIComponent(id)}`;

export const aliasPathOf = (name) => `/aliases/${encodeURIComponent(name)}`;

/** The current address with these parameters changed. An array repeats a parameter, and null removes one. */
export function addressWith(parameters) {
  const { path, query } = currentAddress();
  for (const [name, value] of Object.entries(parameters)) {
    query.delete(name);
    for (const each of [value ?? []].flat()) query.append(name, each);
  }
  return `#${path}${query.size ? "?" : ""}${query}`;
}

/** Writes parameters into the address, without updating the page or adding to the browser's history. */
export const writeAddress = (parameters) =>
  history.replaceState({ isWrittenByPage: true }, "", addressWith(parameters));

/** Writes parameters into the address, and updates the page to match. Unlike a link, it does not scroll. */
export function navigate(parameters) {
  writeAddress(parameters);
  dispatchEvent(new PopStateEvent("popstate", { state: history.state }));
}

/** Marks the element that `at` names. This bypasses Preact, which would render thousands of turns again. */
export function showTarget(scrolls) {
  const target = document.getElementById(parameter("at"));
  document.querySelector("[data-target]")?.removeAttribute("data-target");
  target?.setAttribute("data-target", "");
  // A turn scrolls within its rollout's card. The card then scrolls, so that its heading is in view too.
  if (scrolls) for (const each of [target, target?.closest("article")]) each?.scrollIntoView();
}

/**
 * The value of an input that is saved in the address. The page follows each edit at once, but the address
 * gets only the finished value, since browsers limit how often a page may change its address.
 */
export class Draft {
  constructor(name, defaultValue = "") {
    this.name = name;
    this.defaultValue = defaultValue;
  }

  get value() {
    const saved = parameter(this.name) ?? this.defaultValue;
    if (saved !== this.saved) this.edited = this.saved = saved;
    return this.edited;
  }

  attributes() {
    const onInput = ({ target }) => {
      this.edited = target.value;
      redraw();
    };
    const onChange = () => navigate({ [this.name]: this.edited === this.defaultValue ? null : this.edited });
    return { value: this.value, onInput, onChange };
  }
}
