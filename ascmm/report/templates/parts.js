// What the page is built from. Strings go in as text nodes, so that a user's name is never markup.

function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) Object.assign(element, part);
    else if (part) element.append(part);
  }
  return element;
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
const tag = (text, style = "") => h(`span.tag.${style}`, text);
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
function table(columns, rows, first = rows.slice(0, PAGE_ROWS)) {
  columns = columns.filter(Boolean);
  const body = h("tbody"), more = h("button.link", { onclick: showMore });
  const headings = columns.map(([heading, classes, , key], place) =>
    h(`th.${classes}`, { scope: "col" }, key ? h("button", { onclick: () => sort(headings[place], key) }, heading) : heading));

  function draw(shown) {
    body.replaceChildren(...shown.map((row) => h("tr", columns.map(([, classes, cell]) => h(`td.${classes}`, cell(row))))));
    more.hidden = shown.length === rows.length;
    more.textContent = `Show more (${number(shown.length)} of ${number(rows.length)})`;
  }

  function showMore() {
    const shown = body.rows.length;
    draw(rows.slice(0, shown + MORE_ROWS));
    Object.assign(body.rows[shown], { tabIndex: -1 }).focus(); // the button may be gone, and Tab goes on from here
  }

  function sort(heading, key) {
    const direction = heading.ariaSort === "descending" || (!heading.ariaSort && !heading.matches(".n")) ? 1 : -1;
    for (const each of headings) each.ariaSort = each !== heading ? null : direction > 0 ? "ascending" : "descending";
    const compare = heading.matches(".n") ? (a, b) => a - b : collator.compare;
    const keyed = rows.map((row) => [key(row), row]);
    keyed.sort(([a], [b]) => !a - !b || direction * compare(a, b)); // empty cells go last both ways
    rows = keyed.map(([, row]) => row);
    draw(rows.slice(0, body.rows.length));
  }

  draw(first);
  return h("div", h("div.scroll", h("table", h("thead", h("tr", headings)), body)), more);
}

// Every word must match. Sizes match whole: m=16 is not M = 160, nor 1x6144x4096 part of 11x6144x4096.
function matcher(query) {
  const tidy = query.toLowerCase().replace(/(\d),(?=\d{3}\b)/g, "$1").replace(/(\d)\s*[x×*]\s*(?=\d)/g, "$1x").replace(/\s*=\s*/g, "=");
  const tests = tidy.split(/[\s,]+/).filter(Boolean).map((word) => {
    const [, name, value] = word.match(/^(\w+)=(\d+)$/) ?? [];
    if (name) return (shape) => shape.sizes[name] === Number(value) || shape.form.split(" ").includes(word);
    if (/^\d+(x\d+)*x?$/.test(word)) {
      const whole = `x${word.replace(/x?$/, "x")}`, inName = new RegExp(`(?<!\\d)${word}(?!\\d)`);
      return (shape) => `x${Object.values(shape.sizes).join("x")}x`.includes(whole) || shape.uses.some((use) => inName.test(use.name));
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
    place.replaceChildren(found.length ? table(columns, found) : "");
  }
  input.oninput = () => (draw(), remember({ [name]: input.value }));
  draw();
  return [h("div.controls", h("label", "Filter", input), count), place];
}

// What the reader chose is kept in the address, so that Back, a reload and a shared link show the same.
let state = {};

function remember(changes) {
  state = Object.fromEntries(Object.entries({ ...state, ...changes }).filter(([, value]) => value));
  history.replaceState(null, "", `#${new URLSearchParams(state)}`);
}
