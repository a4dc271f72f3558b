// The page's address holds all that is being looked at, as in #/runs/ID?step=3&group=9, so it can be shared.

export function here() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { path, query: new URLSearchParams(query) };
}

export const pathOf = (id) => `/runs/${encodeURIComponent(id)}`;

/** This address with some values changed. A list is a repeated key, and null removes one. */
function changed(values) {
  const { path, query } = here();
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const each of [value ?? []].flat()) query.append(name, each);
  }
  return `#${path}${query.size ? "?" : ""}${query}`;
}

/** Changes the address without an entry in the history, and without telling the page. */
export const note = (values) => history.replaceState({ isOwn: true }, "", changed(values));

/** The same, and the page follows. */
export function change(values) {
  note(values);
  dispatchEvent(new Event("hashchange"));
}

/** Whether the reader has come by a link to just this, and not to a view that then chose for itself. */
export const isLinkTo = (name) => here().query.has(name) && !history.state?.isOwn;
