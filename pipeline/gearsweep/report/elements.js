// Building elements and showing values. A string child is always a text node, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child != null && child !== false && child !== "") element.append(child);
  }
  return element;
}

const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const numbers = new Intl.NumberFormat("en");
const number = (value) => (value == null ? "" : numbers.format(value));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");
const arrows = (text) => text.replaceAll(" -> ", " → ");
// So that "cafe" finds "Café", however its accent is encoded.
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const rounded = (value) => Number(value.toPrecision(3));

function scaled(value, units) {
  if (value == null) return "";
  let step = 0;
  while (value >= 999.5 && step < units.length - 1) [value, step] = [value / 1000, step + 1];
  return `${rounded(value)} ${units[step]}`.trim();
}

const bytes = (value) => scaled(value, ["B", "kB", "MB", "GB", "TB"]);
const operations = (value) => scaled(value, ["", "k", "M", "G", "T", "P"]);

function duration(seconds) {
  if (seconds == null) return "";
  if (seconds === 0) return "0";
  if (seconds < 0.9995)
    return `${seconds < 0.01 ? +(seconds * 1000).toFixed(1) : Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

const TONES = {
  ok: "good",
  passed: "good",
  failed: "bad",
  mismatch: "bad",
  missing: "bad",
  inconclusive: "warn",
  fixed: "good",
};
const badge = (text, tone = TONES[text] ?? "plain") => h("span", { class: `badge ${tone}` }, text);
const changeBadge = ({ kind, regression }) => badge(words(kind), regression ? "bad" : TONES[kind]);

const paragraphs = (tone, texts) =>
  texts.filter(Boolean).map((text) => h("p", { class: tone }, text));

const COPIED_MILLISECONDS = 1500;

function command(text) {
  if (!text) return null;
  const code = h("code", {}, text);
  const copy = async (event) => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(text);
      event.target.textContent = "Copied";
    } catch {
      event.target.textContent = "Selected"; // The browser may keep a page from the clipboard.
    }
    setTimeout(() => (event.target.textContent = "Copy"), COPIED_MILLISECONDS);
  };
  return h("div", { class: "command" }, code, h("button", { onclick: copy, "aria-live": "polite" }, "Copy"));
}

const section = (id, title, note, ...children) =>
  h("section", { id }, h("h2", {}, title, note && h("small", {}, note)), ...children);

// Draws a long list a page at a time, so that the page's size does not follow the zoo's.
function pager(container, pageSize, draw) {
  let items = [];
  let shown = 0;
  const onclick = () => {
    const before = container.children.length;
    grow(pageSize * 5);
    container.children[before].querySelector("summary, button").focus();
  };
  const button = h("button", { class: "more", onclick });
  function grow(count) {
    fill(container, {}, items.slice(shown, shown + count).map(draw));
    shown = Math.min(items.length, shown + count);
    button.hidden = shown === items.length;
    button.textContent = `Show more (${number(items.length - shown)} left)`;
  }
  function show(list, atLeast = 0) {
    [items, shown] = [list, 0];
    container.replaceChildren();
    grow(Math.max(pageSize, atLeast));
    return button;
  }
  return { button, show };
}
