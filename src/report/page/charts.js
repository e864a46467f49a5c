// The charts, as SVG drawn at the width that they are given.

// Taken from the parser, so that the file holds nothing that looks like an address.
const SVG = new DOMParser().parseFromString("<svg></svg>", "text/html").body.firstChild.namespaceURI;
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
const tooltip = (text) => svg("title", {}, text);
const polyline = (points, classes) =>
  svg("polyline", { class: classes, points: points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ") });
const CHARACTER_WIDTH = 6.6;

const redraws = [];
const redrawCharts = () => redraws.forEach((redraw) => redraw());

/** A box that holds `draw(width)`, and draws it again when its width changes or `redraw(true)` is called. */
function chart(description, height, draw) {
  const box = html("div");
  let drawnWidth = 0;
  box.redraw = (always = false) => {
    const width = box.clientWidth;
    if (width === 0 || (width === drawnWidth && !always)) return;
    drawnWidth = width;
    const attributes = { viewBox: `0 0 ${width} ${height}`, width: "100%", role: "img", "aria-label": description };
    box.replaceChildren(svg("svg", attributes, draw(width)));
  };
  redraws.push(box.redraw);
  return box;
}

/** Each entry is [a mark around the point (7, 7), its meaning]. */
const legend = (entries) =>
  html("div", { class: "legend" }, entries.filter(Boolean).map(([mark, meaning]) =>
    html("span", {}, svg("svg", { width: 14, height: 14, "aria-hidden": true }, mark), meaning)));

function evenTicks(low, high, count) {
  const rough = (high - low) / Math.max(count, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, 50) || 0;
  return Array.from({ length }, (_, i) => (first + i) * step);
}

/** Round values between two positive ones, as many as fit. */
function logTicks(low, high, count) {
  if (high / low < 2.5) return evenTicks(low, high, count);
  const powers = [];
  for (let e = Math.floor(Math.log10(low)); e <= Math.log10(high); ++e) powers.push(10 ** e);
  const within = (factors) =>
    powers.flatMap((power) => factors.map((factor) => factor * power)).filter((x) => x >= low && x <= high);
  const ticks = [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3]].map(within).find((each) => each.length <= count + 1);
  return ticks ?? within([1]).filter((_, i) => i % Math.ceil(powers.length / count) === 0);
}

// A scale places values along an axis, on which higher is better or dearer. Its ticks take places and give
// values. A place of Infinity is a perfect figure, and one of -Infinity or NaN a broken one.
const scales = {
  linear: { place: (value) => value, ticks: evenTicks },
  decibels: { place: (value) => (value > FLOAT_NOISE ? Infinity : value), ticks: evenTicks },
  log: { place: Math.log10, ticks: (low, high, count) => logTicks(10 ** low, 10 ** high, count) },
  nearZero: {
    place: (value) => (value < 1e-11 ? Infinity : -Math.log10(value)),
    ticks: (low, high, count) => logTicks(10 ** -high, 10 ** -low, count),
  },
  nearOne: {
    place: (value) => scales.nearZero.place(1 - value),
    ticks: (low, high, count) => scales.nearZero.ticks(low, high, count).map((distance) => 1 - distance),
  },
};

function paddedRange(places) {
  const finite = places.filter(Number.isFinite);
  const [low, high] = finite.length > 0 ? [least(finite), greatest(finite)] : [0, 1];
  const margin = 0.07 * (high - low) || 0.1 * Math.abs(low) || 1;
  return [low - margin, high + margin];
}

/**
 * Axes and a grid. An axis is {scale, values, spell, title}. Figures that have no place on the vertical one
 * get a band above or below it.
 */
function plotFrame(width, height, across, up) {
  const BAND = 26;
  const places = up.values.map(up.scale.place);
  const [low, high] = paddedRange(places);
  const hasPerfect = places.includes(Infinity);
  const hasBroken = places.some((place) => !(place > -Infinity));
  const ticks = places.some(Number.isFinite) ? up.scale.ticks(low, high, Math.floor(height / 50)) : [];
  const left = 14 + CHARACTER_WIDTH * greatest([6, ...ticks.map((tick) => up.spell(tick).length)]);
  const [right, ceiling, floor] = [width - 4, 22, height - 40];
  const top = ceiling + (hasPerfect ? BAND : 0);
  const bottom = floor - (hasBroken ? BAND : 0);
  const [first, last] = across.range ?? paddedRange(across.values.map(across.scale.place));

  const x = (value) => left + ((across.scale.place(value) - first) / (last - first)) * (right - left);
  const y = (value) => {
    const place = up.scale.place(value);
    if (Number.isFinite(place)) return bottom - ((place - low) / (high - low)) * (bottom - top);
    return place > 0 ? top - BAND / 2 : bottom + BAND / 2;
  };
  const leftLabel = (at, text) => svg("text", { x: left - 7, y: at + 4, "text-anchor": "end" }, text);
  const band = (at, text) => [
    svg("rect", { class: "band", x: left, y: at + 2, width: right - left, height: BAND - 4, rx: 4 }),
    leftLabel(at + BAND / 2, text)];
  const acrossTicks = across.scale.ticks(first, last, Math.max(Math.floor((right - left) / 85), 2));
  const marks = [
    hasPerfect && band(ceiling, "exact"),
    hasBroken && band(bottom, "broken"),
    ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      leftLabel(y(tick), up.spell(tick))]),
    acrossTicks.filter((tick) => across.spell(tick) !== "" && x(tick) < right - 20).map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      svg("text", { x: x(tick), y: floor + 16, "text-anchor": "middle" }, across.spell(tick))]),
    svg("text", { x: 0, y: 12 }, up.title),
    svg("text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, across.title),
  ];
  return { x, y, left, right, ceiling, floor, marks };
}

const pointMarks = {
  tried: (x, y) => svg("circle", { class: "dot", cx: x, cy: y, r: 3.5 }),
  missed: (x, y) => svg("circle", { class: "hollow", cx: x, cy: y, r: 3 }),
  fixed: (x, y) => svg("path", { class: "fixed", d: `M${x} ${y - 6}l6 6l-6 6l-6-6z` }),
  chosen: (x, y) => svg("circle", { class: "chosen", cx: x, cy: y, r: 6.5 }),
};

/** Puts each label in the first place around its point that is free. One with none keeps only its tooltip. */
function pointLabels(points, frame) {
  const taken = points.map(({ x, y }) => ({ x: x - 6, y: y - 6, width: 12, height: 12 }));
  const overlap = (a, b) =>
    a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
  const labelled = points.filter((point) => point.label).sort((a, b) => (b.kind === "chosen") - (a.kind === "chosen"));
  return labelled.map(({ x, y, label, kind }) => {
    const text = label.length > 30 ? `${label.slice(0, 29)}\u2026` : label;
    const width = text.length * CHARACTER_WIDTH * (kind === "chosen" ? 1.1 : 1);
    const offsets = [[13, -7], [-13 - width, -7], [-width / 2, -26], [-width / 2, 12], [8, -22], [8, 8],
      [-8 - width, -22], [-8 - width, 8]];
    const inside = offsets.map(([dx, dy]) => ({ x: x + dx, y: y + dy, width, height: 14 })).filter((box) =>
      box.x >= frame.left && box.x + width <= frame.right && box.y >= frame.ceiling && box.y + 14 <= frame.floor);
    const box = inside.find((each) => !taken.some((other) => overlap(each, other))) ?? (kind === "chosen" && inside[0]);
    if (!box) return null;
    taken.push(box);
    const before = box.x + width < x;
    return svg("text", { class: kind === "chosen" ? "label strong" : "label", x: before ? box.x + width : box.x,
      y: box.y + 11, "text-anchor": before ? "end" : "start" }, text);
  });
}

/** The points that nothing cheaper beats, by cost. */
function frontier(points) {
  let best = Infinity;
  return [...points].sort((a, b) => a.x - b.x || a.y - b.y).filter((point) => {
    const improves = point.y < best;
    best = Math.min(best, point.y);
    return improves;
  });
}

/** `curve` is {points, cost, metric, budget}. A point is {cost, value, kind, label}, of a kind of pointMarks. */
function drawCurve(width, height, { points: given, cost, metric, budget }) {
  const drawable = given.filter((point) => Number.isFinite(point.cost));
  const costs = drawable.map((point) => point.cost);
  const isLog = least(costs) > 0 && greatest(costs) / least(costs) > 3;
  const frame = plotFrame(width, height,
    { scale: isLog ? scales.log : scales.linear, values: costs, spell: cost.spell,
      title: isLog ? `${cost.title} (log scale)` : cost.title },
    { scale: metric.scale, spell: metric.tick, title: `${metric.title}, better upwards`,
      values: [...drawable.map((point) => point.value), ...(isAbsent(budget) ? [] : [budget])] });
  const points = drawable.map((point) => ({ ...point, x: frame.x(point.cost), y: frame.y(point.value) }));
  const marks = [frame.marks];
  if (!isAbsent(budget)) {
    const [x1, x2, y] = [frame.left, frame.right, frame.y(budget)];
    marks.push(
      svg("rect", { class: "missing", x: x1, y, width: x2 - x1, height: frame.floor - y }),
      svg("line", { class: "budget", x1, x2, y1: y, y2: y }),
      svg("text", { x: x2 - 6, y: y + 15, "text-anchor": "end" }, `budget ${metric.tick(budget)}`),
      polyline(frontier(points.filter((point) => point.kind !== "fixed")).map((at) => [at.x, at.y]), "trace"));
  }
  for (const kind of ["missed", "tried", "fixed", "chosen"]) {
    for (const { x, y, ...point } of points.filter((each) => each.kind === kind)) {
      marks.push(svg("g", { "data-kind": kind },
        tooltip(`${point.label || "tried"}: ${metric.spell(point.value)} at ${cost.spell(point.cost)}`),
        kind === "chosen" && svg("circle", { class: "halo", cx: x, cy: y, r: 12 }),
        pointMarks[kind](x, y)));
    }
  }
  return [marks, pointLabels(points, frame)];
}

/** Each layer's own error as a dot, and the error so far as a line, in the model's order. */
function drawErrors(width, height, layers) {
  const own = layers.filter((layer) => !isAbsent(layer.own));
  const total = layers.filter((layer) => !isAbsent(layer.total));
  const frame = plotFrame(width, height,
    { scale: scales.linear, range: [0.5, layers.length + 0.5], title: "layer, in the model's order",
      spell: (number) => (Number.isInteger(number) ? String(number) : "") },
    { scale: scales.decibels, values: [...own.map((layer) => layer.own), ...total.map((layer) => layer.total)],
      spell: (value) => `${spell.number(value)} dB`, title: "SQNR at the layer's result, better upwards" });
  const radius = clamp(width / layers.length / 2.5, 1.3, 4);
  return [
    frame.marks,
    polyline(total.map((layer) => [frame.x(layer.number), frame.y(layer.total)]), "trace second"),
    own.map((layer) => svg("circle", { class: "dot", cx: frame.x(layer.number), cy: frame.y(layer.own), r: radius },
      tooltip(`${layer.name}: ${spell.decibels(layer.own)}`))),
  ];
}

/** Each series' counts in the same bins, no more than `most` of them. Widths are powers of two. */
function commonBins(series, most) {
  const low = least(series.map((each) => each.low));
  const high = greatest(series.map((each) => each.high));
  let width = low === high && low === 0 ? 1 : greatest(series.map((each) => each.width));
  while ((high - low) / width > most) width *= 2;
  const first = Math.floor(low / width);
  const counts = series.map((each) => {
    const merged = new Array(Math.floor(high / width) - first + 1).fill(0);
    each.counts.forEach((count, i) => (merged[Math.floor(((each.first + i) * each.width) / width) - first] += count));
    return merged;
  });
  return { low: first * width, high: (first + counts[0].length) * width, counts };
}

/** The first series is filled and a second outlined. Counts are on a log scale, so that one outlier shows. */
function drawHistogram(width, height, series) {
  const drawn = series.filter((each) => each.counts.length > 0);
  if (drawn.length === 0) return svg("text", { x: 0, y: height / 2 }, "no finite values");
  const { low, high, counts } = commonBins(drawn, clamp(width / 4, 32, 96));
  const floor = height - 20;
  const peak = Math.log(2 * greatest(counts.flat()));
  const x = (value) => 1 + ((value - low) / (high - low)) * (width - 2);
  const outline = (bins) => {
    const edge = (i) => 1 + (i / bins.length) * (width - 2);
    const y = (count) => (count === 0 ? floor : floor - (Math.log(2 * count) / peak) * (floor - 4));
    const tops = bins.flatMap((count, i) => [[edge(i), y(count)], [edge(i + 1), y(count)]]);
    return [[edge(0), floor], ...tops, [edge(bins.length), floor]];
  };
  const ticks = evenTicks(low, high, width / 60).filter((tick) => x(tick) > 14 && x(tick) < width - 14);
  return [
    ticks.map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: 4, y2: floor + 3 }),
      svg("text", { x: x(tick), y: floor + 15, "text-anchor": "middle" }, spell.number(tick))]),
    svg("line", { class: "grid", x1: 0, x2: width, y1: floor, y2: floor }),
    counts.map((bins, i) => polyline(outline(bins), drawn[i] === series[0] ? "area" : "trace second")),
  ];
}
