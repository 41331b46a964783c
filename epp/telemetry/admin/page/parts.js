// What the sections are built from.

import { h } from "./dom.js";
import { count, percent, UNKNOWN } from "./words.js";

const FIRST_ROWS = 12;

/** What the reader has opened or closed, by name. A click on an element with `data-toggle` changes it. */
export const opened = new Map();

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const quiet = (...text) => h("p.quiet", text);
export const heading = (level, title, about) => h(level, title, about && [" ", h("small", about)]);
export const explainButton = (id, label) => h("button.link", { "data-explain": id }, label);

export function toggle(name, isOpen, ...label) {
  return h("button.link", { "data-toggle": name, "aria-expanded": isOpen }, label);
}

export function bar(share, label = percent(share), tone = "plain") {
  if (share == null) return label;
  return [h(`progress.${tone}`, { value: share.toFixed(3), "aria-hidden": true }), label];
}

/** The first of `items`, with a button that shows the rest. */
export function firstOf(name, items, most = FIRST_ROWS) {
  const isOpen = opened.get(name) ?? false;
  const label = isOpen ? "Show fewer" : `Show all ${count(items.length)}`;
  return {
    shown: isOpen ? items : items.slice(0, most),
    button: items.length > most && h("p.more", toggle(name, isOpen, label)),
  };
}

/** `columns` are pairs of a heading and the function that gives an item's cell. A heading with # is set right. */
export function table(name, columns, items, keyOf, most) {
  const cell = (tag, title, content) => h(title.startsWith("#") ? `${tag}.number` : tag, content ?? UNKNOWN);
  const row = (item) => h("tr", { "data-key": keyOf(item) }, columns.map(([title, of]) => cell("td", title, of(item))));
  const headings = h("tr", columns.map(([title]) => cell("th", title, title.replace(/^#/, ""))));
  const { shown, button } = firstOf(name, items, most);
  const scroller = { "data-key": name, tabindex: 0, role: "group", "aria-label": name };
  return [h("div.scroller", scroller, h("table", h("thead", headings), h("tbody", shown.map(row)))), button];
}
