"use strict";
// The report's data, and the small parts that all of the page is made of.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const share = (part, whole) => (part === whole ? count(whole) : `${count(part)} of ${count(whole)}`);

// Worst first. Each has a sign, so that nothing rests on colour.
const RESULTS = {
  silent: { sign: "✕", name: "silently wrong" },
  loud: { sign: "▲", name: "loud error" },
  right: { sign: "✓", name: "right" },
  unsupported: { sign: "⊘", name: "unsupported" },
};
const AT_ONCE = 100; // entries of a long list

const opened = new Map(); // by key, whether the reader has opened or closed a folded part; the latest is last

/** Strings among the children become text nodes. Nothing on this page is ever parsed as markup. */
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

function button(text, action) {
  const element = make("button", { type: "button" }, text);
  element.addEventListener("click", () => action(element));
  return element;
}

/** Its content is built when it is first opened, which keeps a long list quick. With a `key`, the address
 * remembers what the reader has done with it. */
function folded(attributes, summary, content, open = false, key = attributes.id) {
  const details = make("details", attributes, make("summary", {}, summary));
  if (key) details.dataset.key = key;
  const fill = () => details.open && details.children.length === 1 && details.append(make("div", {}, content()));
  let wasOpen = opened.get(key) ?? open;
  details.addEventListener("toggle", () => {
    fill();
    if (!key || details.open === wasOpen) return;
    opened.delete(key);
    opened.set(key, wasOpen = details.open);
    saveView();
  });
  details.open = wasOpen;
  fill();
  return details;
}

/** Where the browser grants no clipboard, `holder` shows the text, selected. */
function copyButton(label, text, holder) {
  return button(label, async (element) => {
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    element.textContent = copied ? "Copied" : "Selected";
    holder.hidden &&= copied;
    getSelection().selectAllChildren(holder);
  });
}

function copyable(text, ...buttons) {
  const code = make("pre", { tabindex: 0 }, text);
  return [make("p", { class: "buttons" }, copyButton("Copy", text, code), buttons), code];
}

function definitions(pairs) {
  return pairs.filter(([, value]) => value).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value)));
}

const badge = (look, text) => make("span", { class: `badge ${look}` }, text);
const tag = (text) => make("span", { class: "tag" }, text);

function table(heads, rows) {
  return make("div", { class: "scroller", tabindex: 0 }, make("table", {},
    make("thead", {}, make("tr", {}, heads.map((head) => make("th", { scope: "col" }, head)))),
    make("tbody", {}, rows)));
}

/** Fills `list` with the first entries, and with as many more as it takes to reach those that the reader has opened. */
function fillList(list, entries, partsOf, keysOf) {
  function extend(start, least = 0) {
    const stop = Math.max(start + AT_ONCE, least);
    const parts = entries.slice(start, stop).flatMap((entry, at) => partsOf(entry, start + at)).filter(Boolean);
    list.append(...parts);
    if (start) parts.find((part) => part.matches("details"))?.firstChild.focus();
    if (stop >= entries.length) return;
    list.append(button(`Show more (${count(entries.length - stop)} left)`, (element) => {
      element.remove();
      extend(stop);
    }));
  }

  list.replaceChildren();
  extend(0, entries.findLastIndex((entry) => keysOf(entry).some((key) => opened.get(key))) + 1);
}

/** With the namespace dimmed, and a chance to wrap after each dot. */
function opName(op) {
  const cut = op.lastIndexOf(".") + 1;
  const spaces = op.slice(0, cut).split(/(?<=\.)/).flatMap((part) => [part, make("wbr", {})]);
  return [make("span", { class: "dim" }, spaces), op.slice(cut)];
}
