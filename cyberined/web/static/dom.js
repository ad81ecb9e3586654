// Making elements, and updating them in place.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Reads HTML that the server has made. Nothing else is ever parsed as HTML.
export function parsed(html) {
  return element("template", { innerHTML: html }).content;
}

export function withCode(words) {
  return words.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));
}

// Makes `old` look like `fresh`, but keeps its elements, and so the focus, the scroll positions and
// what has been typed. Elements that match `kept` stay as they are.
export function update(old, fresh, kept) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches(kept)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (["open", "style"].includes(name) || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const spare = new Map();
  const key = (node) => `${node.nodeName} ${node.id ?? ""}`;
  for (const child of old.childNodes) {
    if (!spare.has(key(child))) spare.set(key(child), []);
    spare.get(key(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(key(child))?.shift();
    if (match) update(match, child, kept);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  const focused = document.activeElement;
  let place = old.firstChild;
  for (const child of wanted) {
    if (child === place) place = place.nextSibling;
    else old.insertBefore(child, place);
  }
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}
