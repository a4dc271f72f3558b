// The page's address holds all that is being looked at, as in #/runs/ID?step=3&group=9, so it can be shared.

import { redraw } from "./elements.js";

export function currentAddress() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { path, query: new URLSearchParams(query) };
}

export const parameter = (name) => currentAddress().query.get(name);

export const pathOf = (id) => `/runs/${encodeURIComponent(id)}`;

/**
 * Writes parameters into the address, without updating the page or adding to the browser's history.
 * An array becomes a repeated parameter, and null removes one.
 */
export function writeAddress(parameters) {
  const { path, query } = currentAddress();
  for (const [name, value] of Object.entries(parameters)) {
    query.delete(name);
    for (const each of [value ?? []].flat()) query.append(name, each);
  }
  history.replaceState({ isWrittenByPage: true }, "", `#${path}${query.size ? "?" : ""}${query}`);
}

/** Writes parameters into the address, and updates the page to match. */
export function navigate(parameters) {
  writeAddress(parameters);
  dispatchEvent(new Event("hashchange"));
}

/** Whether this parameter came with a link that the user followed, and was not written by the page itself. */
export const isLinkTo = (name) => parameter(name) !== null && !history.state?.isWrittenByPage;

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
