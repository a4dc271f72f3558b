// Building the page. A string only ever becomes a text node, so nothing from the server is read as markup.

// By element: what is set as a property, since an attribute could not hold it or would not change it.
const properties = new WeakMap();
const isProperty = (name) => name.startsWith("on") || ["checked", "value"].includes(name);

function fill(element, attributes, children) {
  const own = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isProperty(name)) own[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  properties.set(element, own);
  return Object.assign(element, own);
}

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Gives an element these children by changing only what differs. Focus, selected text, scroll positions and
 * opened details therefore outlast an update. A child with `data-key` is matched by that, wherever it moves.
 */
export function show(parent, ...children) {
  const old = Map.groupBy(parent.childNodes, identity);
  const wanted = nodes(children).map((node) => {
    const match = old.get(identity(node))?.shift();
    return match ? update(match, node) : node;
  });
  for (const unused of old.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.className ?? ""}`;

function update(old, fresh) {
  if (old === fresh) return old;
  if (old instanceof Text) return old.data === fresh.data ? old : Object.assign(old, { data: fresh.data });
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    // The page's security policy allows styles only through this property.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  show(old, [...fresh.childNodes]);
  return Object.assign(old, properties.get(fresh));
}

export const section = (title, ...children) => html("section", {}, html("h2", {}, title), children);

export const quiet = (...text) => html("span", { class: "quiet" }, text);

export const badge = (state) => html("span", { class: `badge ${state}` }, state);

export const notice = (tone, ...text) => html("p", { class: `notice ${tone}` }, text);

export const facts = (...texts) => quiet(texts.flat().filter(Boolean).join(" · "));

export const button = (text, onclick, attributes = {}) => html("button", { onclick, ...attributes }, text);

/** A heading may be a whole `th`, and a cell a whole `td`. Each row is its key and its cells. */
export function table(headings, rows) {
  const cells = (tag, contents) =>
    contents.map((each) => (each?.localName === tag ? each : html(tag, {}, each)));
  const body = rows.map(([key, contents]) => html("tr", { "data-key": key }, cells("td", contents)));
  return html(
    "div",
    { class: "table" },
    html("table", {}, html("thead", {}, html("tr", {}, cells("th", headings))), html("tbody", {}, body)),
  );
}
