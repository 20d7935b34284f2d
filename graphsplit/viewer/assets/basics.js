// The data, what is selected, and small helpers. Strings from a dump only ever become text nodes.

const content = JSON.parse(document.getElementById("content").textContent);
const files = new Map(content.files);

// `step` and `entry` are positions, or null. `code` is the language of a piece's listing.
// `target` is a place to scroll to. It holds only numbers and words, so that an address can too.
const state = { graph: null, tab: null, tape: null, step: null, entry: null, code: "fx", target: null };

const string = (position) => (position === null ? null : content.strings[position]);

// element("button.chip", { title: "..." }, children...). Keys that start with "on" are listeners.
function element(description, attributes = {}, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== null) made.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) made.append(child);
  return made;
}

// A heading that starts with ">" has numbers under it.
function table(headings, rows) {
  const cell = (tag, column, child) =>
    element(headings[column].startsWith(">") ? `${tag}.number` : tag, {}, child);
  const head = headings.map((heading, column) => cell("th", column, heading.replace(">", "")));
  const body = rows.map((row) => element("tr", {}, row.map((child, at) => cell("td", at, child))));
  return element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, body));
}

const nothing = (words) => element("p.nothing", {}, words);

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function micros(us) {
  if (us === null) return "";
  if (us >= 1e6) return `${(us / 1e6).toFixed(1)} s`;
  if (us >= 1e3) return `${(us / 1e3).toFixed(us < 1e4 ? 2 : us < 1e5 ? 1 : 0)} ms`;
  return `${us.toFixed(us < 10 ? 1 : 0)} \u00b5s`;
}

const seconds = (value) => micros(value * 1e6);
const mebibytes = (bytes) => (bytes === null ? "" : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const short = (source) => (source ?? "").split(/[/\\]/).pop();

function pathAndLine(source) {
  const match = /^(.*):(\d{1,9})$/s.exec(source);
  return match ? [match[1], Number(match[2])] : [source, null];
}

const stepName = (step) => (step.kind === "piece" ? `piece ${step.code}` : step.op);

function areTwins(step, other) {
  if (step.kind !== other.kind) return false;
  return step.kind === "piece" ? step.code === other.code : step.op === other.op && step.source === other.source;
}

function entryAt(tape, position) {
  const [kind, name, group, steps] = tape.entries[position];
  return { kind, name: string(name), group: string(group), steps };
}

const tapeSize = (tape) => (tape.tokens === null ? tape.inputs : count(tape.tokens, "token"));

function entryTimes(tape, position) {
  const lanes = [["host", tape.host], ["GPU", tape.gpu]].filter(([, times]) => times);
  return lanes.map(([name, times]) => `${name} ${micros(times[position])}`);
}

// Calls `fill` once, when `placeholder` is about to scroll into view.
function whenVisible(placeholder, fill) {
  const observer = new IntersectionObserver((changes) => {
    if (!changes.some((change) => change.isIntersecting)) return;
    observer.disconnect();
    fill();
  }, { rootMargin: "200px" });
  observer.observe(placeholder);
}
