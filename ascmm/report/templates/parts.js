// What the page is built from. Strings go in as text nodes, so that a user's name is never markup.

function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) Object.assign(element, part);
    else if (part) element.append(...breakable(part));
  }
  return element;
}

// A word never breaks, unless it is too long for a phone's column. Then it breaks at the best joint that it has.
const PIECE = /\S{1,16}(?:\s+|$)|\S{1,15}[./,]|\S{1,15}[_>=-]|\S{1,16}(?=[A-Z][a-z]|x\d)|\S{16}|\s+/gu;

function breakable(part) {
  if (typeof part !== "string" || !/\S{17}/.test(part)) return [part];
  return part.match(PIECE).flatMap((piece) => [piece, document.createElement("wbr")]);
}

const formats = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
const number = (value, digits = 0) => (value == null ? "" : formats[digits].format(value));
const some = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const ratio = (value) => (value ? `${number(value, 2)}×` : "");
const percent = (share) => (share == null ? "" : share > 0 && share < 0.01 ? "<1%" : `${number(100 * share)}%`);
const signed = (share) => (Math.abs(share) < 0.0005 ? "same" : `${share > 0 ? "+" : "−"}${number(Math.abs(100 * share), 1)}%`);
const tone = (speedUp) => (speedUp >= 1.005 ? "good" : speedUp && speedUp < 0.995 ? "bad" : "");
const speed = (before_us, now_us) => before_us && now_us && h(`b.${tone(before_us / now_us)}`, ratio(before_us / now_us));
const note = (...text) => h("p.note", text);
const tag = (text, style = "") => [" ", h(`span.tag.${style}`, text)]; // the space keeps a copy's words apart
const bar = (...shares) => h("span.bar", shares.map((share) => h("i", { style: `width:${100 * Math.min(share, 1)}%` })));

function duration(time_us) {
  if (!time_us) return "";
  return time_us >= 1e6 ? `${number(time_us / 1e6, 2)} s` : time_us >= 1e3 ? `${number(time_us / 1e3, 2)} ms` : `${number(time_us, 1)} µs`;
}

function select(label, options, chosen, choose) {
  const list = h("select", { onchange: () => choose(list.selectedIndex) }, options.map((text) => h("option", text)));
  list.selectedIndex = chosen;
  return h("label", label, list);
}

const PAGE_ROWS = 15, MORE_ROWS = 100;
const collator = new Intl.Collator("en", { numeric: true });

// A column is [heading, classes, cell, key]; one with a key sorts. `n` is a figure, and `wide` is left out on a phone.
// `first` are the rows to show before "Show more". The order of a table with a `name` is kept in the address.
function table(columns, rows, { first, name } = {}) {
  columns = columns.filter(Boolean);
  const body = h("tbody"), more = h("button.link", { onclick: showMore }), orderKey = `${name}-order`;
  const headings = columns.map(([heading, classes, , key], place) =>
    h(`th.${classes}`, { scope: "col" }, key ? h("button", { onclick: () => turn(place) }, heading) : heading));

  function draw(shown) {
    body.replaceChildren(...shown.map((row) => h("tr", columns.map(([, classes, cell]) => h(`td.${classes}`, cell(row))))));
    more.hidden = shown.length === rows.length;
    more.textContent = `Show more (${number(shown.length)} of ${number(rows.length)})`;
  }

  function showMore() {
    const shown = body.rows.length;
    draw(rows.slice(0, shown + MORE_ROWS));
    focusOn(body.rows[shown]);
  }

  function sort(place, direction) {
    headings.forEach((each, at) => (each.ariaSort = at !== place ? null : direction > 0 ? "ascending" : "descending"));
    const compare = headings[place].matches(".n") ? (a, b) => a - b : collator.compare;
    const isEmpty = (value) => !value && value !== 0;
    const keyed = rows.map((row) => [columns[place][3](row), row]);
    keyed.sort(([a], [b]) => isEmpty(a) - isEmpty(b) || direction * compare(a, b)); // empty cells go last both ways
    rows = keyed.map(([, row]) => row);
  }

  function turn(place) {
    const { ariaSort } = headings[place], isUp = ariaSort ? ariaSort === "descending" : !headings[place].matches(".n");
    sort(place, isUp ? 1 : -1);
    if (name) remember({ [orderKey]: (isUp ? "" : "-") + columns[place][0] });
    draw(rows.slice(0, body.rows.length));
  }

  const order = state[orderKey] ?? "", sorted = columns.findIndex(([heading, , , key]) => key && heading === order.replace(/^-/, ""));
  if (sorted >= 0) sort(sorted, order.startsWith("-") ? -1 : 1);
  draw(first ?? rows.slice(0, PAGE_ROWS));
  return h("div", h("div.scroll", h("table", h("thead", h("tr", headings)), body)), more);
}

// For the first of what a button has added. The button may be gone, and Tab goes on from here.
const focusOn = (element) => Object.assign(element, { tabIndex: -1 }).focus();

// Every word must match. Sizes match whole: m=16 is not M = 160, nor 1x6144x4096 part of 11x6144x4096.
function matcher(query) {
  const tidy = query.toLowerCase().replace(/(\d),(?=\d{3}\b)/g, "$1").replace(/(\d)\s*[x×*]\s*(?=\d)/g, "$1x").replace(/\s*=\s*/g, "=");
  const tests = tidy.split(/[\s,]+/).filter(Boolean).map((word) => {
    const [, name, value] = word.match(/^([^=]+)=(\d+)$/) ?? [], isShown = (shape) => ` ${shape.words} `.includes(` ${word} `);
    const isInStep = (shape) => name === "m" && shape.uses.some((use) => use.step.m === Number(value)); // experts have more rows
    if (name) return (shape) => shape.sizes[name] === Number(value) || isInStep(shape) || isShown(shape);
    if (/^\d+(x\d+)*x?$/.test(word)) {
      const whole = `x${word.replace(/x?$/, "x")}`, inName = new RegExp(`(?<!\\d)${word}(?!\\d)`);
      return (shape) => `x${Object.values(shape.sizes).join("x")}x`.includes(whole) || isShown(shape) || shape.uses.some((use) => inName.test(use.name));
    }
    return (shape) => shape.words.includes(word);
  });
  return (shape) => tests.every((test) => test(shape));
}

// A table of shapes under a filter, whose text is kept in `state[name]`.
function filtered(name, columns, shapes) {
  const place = h("div"), count = h("span.note", { role: "status" });
  const input = h("input", { type: "search", name, value: state[name] ?? "", autocomplete: "off", placeholder: "qkv m=16 bf16, or 1x6144x4096" });
  function draw() {
    const found = shapes.filter(matcher(input.value));
    count.textContent = found.length ? `${number(found.length)} of ${some(shapes.length, "shape")}` : `No shape matches “${input.value}”.`;
    place.replaceChildren(found.length ? table(columns, found, { name }) : "");
  }
  input.oninput = () => (draw(), remember({ [name]: input.value }));
  draw();
  return [h("div.controls", h("label", "Filter", input), count), place];
}

// What the reader chose is kept in the address, so that Back, a reload and a shared link show the same.
let state = {};

// With `isNewEntry`, Back undoes the change.
function remember(changes, isNewEntry = false) {
  state = Object.fromEntries(Object.entries({ ...state, ...changes }).filter(([, value]) => value));
  if (isNewEntry) history.pushState({ isOurs: true }, "", `#${new URLSearchParams(state)}`);
  else history.replaceState(history.state, "", `#${new URLSearchParams(state)}`);
}
