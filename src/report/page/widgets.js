// Elements, the spelling of figures, and the sortable table. Text only ever enters the page as text nodes.

const ABSENT = "\u2013";
// Above this, in dB, two tensors differ only by the order of their float sums.
const FLOAT_NOISE = 110;

/** Attributes that are false or absent are left out, as are such children. `style` maps custom properties. */
function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.entries(value).forEach(([name, x]) => element.style.setProperty(name, x));
    else element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== undefined && child !== null && child !== false) element.append(child);
  }
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const isAbsent = (value) => value === undefined || value === null;
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Makes `spell`, which takes a finite number, take anything. */
const anyNumber = (spell) => (value) => {
  if (isAbsent(value)) return ABSENT;
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "\u221e" : "\u2212\u221e";
  return spell(value).replace(/^-/, "\u2212");
};

function significant(value, digits = 3) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e7)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  return String(Number(value.toPrecision(digits)));
}

/** `units` are [size, name], the largest first. */
const inUnits = (units) =>
  anyNumber((value) => {
    const rounded = Math.abs(Number(value.toPrecision(3)));
    const [size, name] = units.find(([each]) => rounded >= each) ?? units.at(-1);
    return `${significant(value / size)}${name}`;
  });

const spell = {
  number: anyNumber((value) => significant(value)),
  exactly: anyNumber((value) => significant(value, 9)),
  fixed: (places) => anyNumber((value) => value.toFixed(places)),
  percent: anyNumber((value) => `${significant(100 * value)}%`),
  bytes: inUnits([[1e9, " GB"], [1e6, " MB"], [1e3, " kB"], [1, " B"]]),
  seconds: inUnits([[1, " s"], [1e-3, " ms"], [1e-6, " \u00b5s"]]),
  count: inUnits([[1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]]),
  counted: (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`,
  decibels(value) {
    if (value === Infinity) return "exact";
    return value === -Infinity ? "\u2212\u221e dB" : anyNumber((x) => `${x.toFixed(1)} dB`)(value);
  },
  /** Enough places to show two digits of the distance from 1. */
  nearOne: anyNumber((value) =>
    value >= 1 ? significant(value) : value.toFixed(clamp(Math.ceil(-Math.log10(1 - value)) + 2, 3, 12))),
};

/** A row of buttons, of which one is pressed. `choose` is called with the first at once. */
function choices(labels, choose) {
  const press = (chosen) => {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    choose(chosen);
  };
  const buttons = labels.map((label, i) => html("button", { type: "button", onclick: () => press(i) }, label));
  press(0);
  return html("span", { class: "choices", hidden: labels.length < 2 }, buttons);
}

/** NaN sorts as the worst of errors, below every number. */
const sortKey = (value) => (Number.isNaN(value) ? -Infinity : value);
const naturalOrder = new Intl.Collator("en", { numeric: true });

/**
 * A column is {title, value(row)}, and may have: `spell(value)`, which makes it a column of numbers;
 * `content(row)`, to show in place of the value; `attributes(row)`, for its cells; `help`; and `descends`, if
 * a first click puts the largest first. Rows with no value come last either way.
 */
class SortableTable {
  constructor(columns, rows, { limit = Infinity } = {}) {
    this.columns = columns;
    this.entries = rows.map((row, position) => ({ row, position }));
    this.limit = limit;
    this.accepts = () => true;
    this.headings = columns.map((column, i) =>
      html("th", { scope: "col", class: column.spell && "number", title: column.help, onclick: () => this.toggle(i) },
        html("button", { type: "button" }, column.title)));
    this.body = html("tbody");
    this.status = html("span", { class: "faint", role: "status" });
    this.more = html("button", { type: "button", onclick: () => this.showAll() }, "Show all");
    this.element = html("div", { class: "scroll" },
      html("table", {}, html("thead", {}, html("tr", {}, this.headings)), this.body));
    this.draw();
  }

  toggle(i) {
    const present = this.headings[i].getAttribute("aria-sort");
    this.sort(i, present ? present === "ascending" : Boolean(this.columns[i].descends));
  }

  sort(i, descends) {
    this.headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    this.headings[i].setAttribute("aria-sort", descends ? "descending" : "ascending");
    const column = this.columns[i];
    const order = column.spell ? (a, b) => (a > b) - (a < b) : naturalOrder.compare;
    for (const entry of this.entries) entry.key = sortKey(column.value(entry.row));
    this.entries.sort((a, b) => {
      if (isAbsent(a.key) || isAbsent(b.key)) return isAbsent(a.key) - isAbsent(b.key) || a.position - b.position;
      return (descends ? -1 : 1) * order(a.key, b.key) || a.position - b.position;
    });
    this.element.scrollTop = 0;
    this.draw();
  }

  showAll() {
    this.limit = Infinity;
    this.draw();
  }

  /** A search box over `textOf(row)`, with the count of rows shown. */
  controls(textOf) {
    const filter = (event) => {
      const words = event.target.value.toLowerCase().split(/\s+/);
      this.accepts = (row) => words.every((word) => textOf(row).toLowerCase().includes(word));
      this.draw();
    };
    const label = "Filter layers";
    return [html("input", { type: "search", placeholder: label, "aria-label": label, oninput: filter }),
      this.status, this.more];
  }

  /** After the columns' functions have changed what they give. */
  refresh() {
    for (const entry of this.entries) entry.element = undefined;
    const sorted = this.headings.findIndex((heading) => heading.hasAttribute("aria-sort"));
    if (sorted < 0) this.draw();
    else this.sort(sorted, this.headings[sorted].getAttribute("aria-sort") === "descending");
  }

  draw() {
    const accepted = this.entries.filter((entry) => this.accepts(entry.row));
    const shown = accepted.slice(0, this.limit);
    const rows = shown.map((entry) => (entry.element ??= html("tr", {}, this.cells(entry.row))));
    this.body.replaceChildren();
    fill(this.body, {}, rows);
    const all = spell.counted(this.entries.length, "layer");
    this.status.textContent = shown.length < this.entries.length ? `${shown.length} of ${all}` : all;
    this.more.hidden = shown.length === accepted.length;
  }

  cells(row) {
    return this.columns.map((column) => {
      const value = column.value(row);
      const attributes = column.attributes?.(row) ?? {};
      const classes = [column.spell && "number", attributes.class].filter(Boolean).join(" ");
      const content = column.content?.(row) ?? column.spell?.(value) ?? value ?? ABSENT;
      return html("td", { ...attributes, class: classes || null }, content);
    });
  }
}
