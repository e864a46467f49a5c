// The sections of the page, from the figures that page.cc writes.

const figures = JSON.parse(document.getElementById("figures").textContent, (key, value) =>
  typeof value?.number === "string" ? Number(value.number) : value);
const { search, reference, measured, card } = figures;
// Below this, in dB, an output keeps little of the reference's.
const POOR_SQNR = 10;

const layers = figures.layers.map((layer, i) => ({
  ...layer, ...measured.layers[i], number: i + 1, reference: reference.layers[i],
}));
for (const { name, cycles } of card?.layers ?? []) {
  const layer = layers.find((each) => each.name === name && isAbsent(each.cycles));
  if (layer) layer.cycles = cycles;
}

const nameText = (text) => html("span", { class: "name" }, text);
const explanation = (...text) => html("p", { class: "faint" }, text);
const worstOutput = (outputs) => outputs.reduce((a, b) => (sortKey(b.sqnr) < sortKey(a.sqnr) ? b : a), outputs[0]);
const studied = spell.counted(figures.studiedSamples, "sample");

function show(id, ...children) {
  fill(document.getElementById(id), {}, children).hidden = false;
}

function metricNamed(metric) {
  const nearOne = { scale: scales.nearOne, spell: spell.nearOne, tick: anyNumber((x) => significant(x, 13)) };
  const known = new Map([
    ["sqnr", { title: "SQNR", scale: scales.decibels, spell: spell.decibels, tick: (x) => `${spell.exactly(x)} dB` }],
    ["cosine", { title: "cosine", ...nearOne }],
    ["pcc", { title: "PCC", ...nearOne }],
    ["top1", { title: "top-1 agreement", scale: scales.linear, spell: spell.percent, tick: spell.percent }],
    ["kl", { title: "KL divergence", scale: scales.nearZero, spell: spell.number, tick: spell.exactly, falls: true }],
  ]);
  const own = anyNumber((x) => significant(x, 5));
  return known.get(metric) ?? { title: metric || "score", scale: scales.linear, spell: own, tick: spell.exactly };
}

// A user's function is better when higher, whatever it is called.
const metricOf = (verdict) =>
  verdict.output === "" ? { ...metricNamed(""), title: verdict.metric || "score" } : metricNamed(verdict.metric);
const verdictTitle = (verdict) => metricOf(verdict).title + (verdict.output && ` of ${verdict.output}`);

function searchCost() {
  const title = search.minimize === "size" ? "size" : `latency on ${search.target}`;
  const spellings = new Map([
    ["bytes", spell.bytes],
    ["seconds", spell.seconds],
    ["ms", (x) => spell.seconds(isAbsent(x) ? x : x / 1000)],
  ]);
  const known = spellings.get(search.costUnit);
  return known ? { title, spell: known } : { title: `${title}, in ${search.costUnit}`, spell: spell.count };
}

// The verdict

function searchHeadline() {
  const missed = search.verdicts.find((verdict) => !verdict.met);
  const unsure = search.verdicts.find((verdict) => !verdict.certain);
  const verdict = missed ?? unsure ?? search.verdicts[0];
  const metric = metricOf(verdict);
  const figure = `${metric.title} ${metric.spell(verdict.value)}`;
  const against = `${figure}, for a budget of ${metric.tick(verdict.budget)}`;
  if (missed) return ["bad", `Budget not met: ${against}`];
  return unsure ? ["warn", `Budget met, but not with certainty: ${against}`] : ["good", `Budget met: ${against}`];
}

function measuredHeadline() {
  const worst = worstOutput(figures.outputs);
  const size = `${spell.fixed(2)(measured.bytes / reference.bytes)} of the size`;
  if (!worst) return ["warn", `Written at ${size}, but not measured`];
  if (worst.sqnr === Infinity) return ["good", `The same outputs, at ${size}`];
  if (!Number.isFinite(worst.sqnr)) return ["bad", `An output is broken, at ${size}`];
  const figure = `${spell.decibels(worst.sqnr)} SQNR, at ${size}`;
  if (worst.sqnr < POOR_SQNR) return ["bad", `Little accuracy is left: ${figure}`];
  return ["plain", `${figure}${figures.measuredOn === "made-up inputs" ? ", on made-up inputs" : ""}`];
}

function verdictBasis() {
  const samples = spell.counted(figures.samples, "sample");
  if (figures.isComparison) return `Both models were run on ${samples}, with the first as the truth.`;
  if (search) {
    const attempts = search.attempts > 1 ? ` It is the last of ${search.attempts} files that were judged.` : "";
    return `The written file was run on ${samples} that neither calibration nor selection saw.${attempts}`;
  }
  if (figures.outputs.length === 0) return "Give evaluation samples to measure it.";
  if (figures.measuredOn === "evaluation samples") return `The written file was run on ${samples} for evaluation.`;
  return `The written file was run on ${figures.measuredOn} (${figures.samples}). ` +
    "Give evaluation samples for a figure on real, unseen data.";
}

function tiles() {
  const tile = (title, figure, detail) =>
    html("div", {}, html("dt", {}, title), html("dd", { class: "figure" }, figure), html("dd", {}, detail));
  const from = (before, after, spelling) => `${spell.fixed(2)(after / before)} of ${spelling(before)}`;
  const worst = worstOutput(figures.outputs);
  const weighted = layers.filter((layer) => layer.weightCount > 0);
  const quantized = weighted.filter((layer) => layer.weights && layer.weights !== "f32");
  const cost = search?.minimize === "latency" && searchCost();
  return html("dl", { class: "tiles" },
    worst && tile(figures.outputs.length > 1 ? "Worst SQNR" : "SQNR", spell.decibels(worst.sqnr),
      `cosine ${spell.nearOne(worst.cosine)}`),
    tile("Size", spell.bytes(measured.bytes), from(reference.bytes, measured.bytes, spell.bytes)),
    cost && tile(`Predicted ${cost.title}`, cost.spell(search.cost), from(search.floatCost, search.cost, cost.spell)),
    measured.seconds > 0 && tile(card ? "Time, emulated here" : "Best time on this CPU", spell.seconds(measured.seconds),
      from(reference.seconds, measured.seconds, spell.seconds)),
    card && tile("Estimated cycles", spell.count(card.cycles), `on ${card.name}`),
    tile("Quantized", `${quantized.length} of ${weighted.length}`, "layers with weights"));
}

function verdictTable() {
  const ofMetric = (title, key, how) => ({ title, value: (verdict) => verdict[key], spell: spell.number,
    content: (verdict) => metricOf(verdict)[how](verdict[key]) });
  const outcome = (verdict) => (!verdict.met ? "not met" : verdict.certain ? "met" : "met, but not by the whole interval");
  return new SortableTable([
    { title: "Budget", value: verdictTitle, attributes: () => ({ class: "name" }) },
    { ...ofMetric("Wanted", "budget"), content: (verdict) =>
      `${metricOf(verdict).falls ? "\u2264" : "\u2265"} ${metricOf(verdict).tick(verdict.budget)}` },
    ofMetric("Measured", "value", "spell"),
    { ...ofMetric("95% interval", "low"), content: (verdict) =>
      [verdict.low, verdict.high].map(metricOf(verdict).spell).join(" to ") },
    { title: "Verdict", value: outcome,
      attributes: (verdict) => ({ class: `toned ${!verdict.met ? "bad" : verdict.certain ? "good" : "warn"}` }) },
  ], search.verdicts).element;
}

function outputTable() {
  const column = (title, key, spelling, help) => ({ title, value: (output) => output[key], spell: spelling, help });
  return new SortableTable([
    { title: "Output", value: (output) => output.name, attributes: () => ({ class: "name" }) },
    column("SQNR", "sqnr", spell.decibels, "Signal over error; 6 dB is a bit"),
    column("Cosine", "cosine", spell.nearOne),
    column("PCC", "pcc", spell.nearOne, "Pearson's correlation"),
    column("Gain", "gain", spell.fixed(4), "The multiple of the reference that fits best"),
    column("Max error", "maxError", spell.number),
    figures.outputs.some((output) => !isAbsent(output.top1)) && column("Same top-1", "top1", spell.percent),
  ].filter(Boolean), figures.outputs).element;
}

function showVerdict() {
  const [tone, headline] = search?.verdicts.length > 0 ? searchHeadline() : measuredHeadline();
  const how = search ? `, searched for the least ${searchCost().title}` : figures.plan && `, with the plan ${figures.plan}`;
  const messages = [
    ...figures.warnings.map((message) => html("li", { class: "warn" }, message)),
    ...[...figures.notes, ...(card?.notes ?? [])].map((message) => html("li", { class: "plain faint" }, message)),
  ];
  document.title = `${measured.name}: bitwright report`;
  document.getElementById("verdict").className = tone;
  show("verdict",
    html("h1", {}, headline),
    explanation(nameText(measured.name), figures.isComparison ? " against " : " from ", nameText(reference.name), how, ". ",
      verdictBasis()),
    tiles(),
    search && verdictTable(),
    figures.outputs.length > 0 && outputTable(),
    messages.length > 0 && html("ul", { class: "messages" }, messages));
}

// Accuracy against cost

function searchCurves() {
  const kindOf = (point) => (point.chosen ? "chosen" : point.name ? "fixed" : point.meets ? "tried" : "missed");
  const labelOf = (point) => (point.chosen ? `chosen${point.name && `: ${point.name}`}` : point.name);
  return search.verdicts.map((verdict, i) => ({
    title: verdictTitle(verdict),
    cost: searchCost(),
    metric: metricOf(verdict),
    budget: verdict.budget,
    points: search.curve.map((point) =>
      ({ cost: point.cost, value: point.values[i], kind: kindOf(point), label: labelOf(point), samples: point.samples })),
  }));
}

// A built-in plan that gave this very file would only hide its point.
const otherPlans = figures.fixedPlans.filter((plan) => plan.bytes !== measured.bytes ||
  worstOutput(plan.outputs)?.sqnr !== worstOutput(measured.outputs)?.sqnr);
const ownLabel = figures.isComparison ? measured.name : "this file";

function measuredCurves() {
  if (measured.outputs.length === 0) return [];
  const curve = (key, cost) => {
    const point = (model, kind, label) => ({ cost: model[key], kind, label, samples: figures.studiedSamples,
      value: model === reference ? Infinity : worstOutput(model.outputs).sqnr });
    return { title: cost.title, cost, metric: { ...metricNamed("sqnr"), title: "SQNR of the worst output" },
      points: [point(reference, "fixed", "original"), ...otherPlans.map((plan) => point(plan, "fixed", plan.name)),
        point(measured, "chosen", ownLabel)] };
  };
  return [curve("bytes", { title: "size", spell: spell.bytes }),
    curve("seconds", { title: "time on this CPU", spell: spell.seconds })];
}

const pointTable = ({ points, cost, metric }) => new SortableTable([
  { title: "Plan", value: (point) => point.label || (point.kind === "tried" ? "tried" : "tried, and missed") },
  { title: cost.title, value: (point) => point.cost, spell: cost.spell },
  { title: metric.title, value: (point) => point.value, spell: metric.spell },
  { title: "Samples", value: (point) => point.samples, spell: spell.exactly },
], points).element;

function showCurve() {
  const HEIGHT = 340;
  const curves = search ? searchCurves() : measuredCurves();
  if (curves.length === 0 || curves[0].points.length === 0) return;
  let curve;
  const box = chart("Accuracy against cost", HEIGHT, (width) => drawCurve(width, HEIGHT, curve));
  const table = html("div");
  const buttons = choices(curves.map((each) => each.title), (i) => {
    curve = curves[i];
    box.redraw(true);
    table.replaceChildren(pointTable(curve));
  });
  const key = (kind, meaning) =>
    curve.points.some((point) => point.kind === kind) && [pointMarks[kind](7, 7), meaning];
  show("curve",
    explanation(search
      ? `Each point is a whole plan, run on up to ${spell.counted(search.selectionSamples, "sample")} that were ` +
        "kept for selection. A plan must clear the budget by the margin that fresh data needs."
      : `Each point is a written file, run on ${studied}. The built-in plans were applied without calibration. ` +
        "Give quantize a budget to search between them."),
    html("div", { class: "controls", hidden: curves.length < 2 }, buttons),
    box,
    legend([key("chosen", search ? "chosen" : ownLabel), key("fixed", "fixed plan"),
      key("tried", "tried, and meets the budget"), key("missed", "tried, and missed")]),
    html("details", {}, html("summary", {}, "The points as a table"), table));
}

// Layers

const errorHeat = (sqnr) => ({ "--level": isAbsent(sqnr) ? 0 : 0.85 * clamp((55 - sortKey(sqnr)) / 45, 0, 1) ** 2 });
const numberColumn = { title: "#", help: "The model's order", value: (layer) => layer.number, spell: String };
const nameColumn = { title: "Layer", value: (layer) => layer.name, attributes: () => ({ class: "name" }) };

function errorColumn(title, help, value) {
  return { title, help, value, spell: spell.decibels,
    attributes: (layer) => ({ class: "heat", style: errorHeat(value(layer)) }) };
}

function formatOf(layer) {
  const weights = layer.weightCount > 0 || figures.isComparison ? layer.weights : "";
  const operands = [weights, layer.activations].filter(Boolean).join(" \u00d7 ");
  return (layer.outputs && layer.outputs !== "f32" ? `${operands} \u2192 ${layer.outputs}` : operands) || null;
}

function costColumn(title, help, key, spelling) {
  const largest = greatest(layers.map((layer) => layer[key] ?? 0));
  return { title, help, value: (layer) => layer[key], spell: spelling, descends: true,
    attributes: (layer) => ({
      class: "share",
      style: { "--level": `${(100 * (layer[key] ?? 0)) / (largest || 1)}%` },
      title: isAbsent(layer.reference[key]) ? null : `${spelling(layer.reference[key])} in ${reference.name}`,
    }) };
}

function showLayers() {
  const HEIGHT = 230;
  if (layers.length === 0) return show("layers", explanation("The model has no layers with weights."));
  const table = new SortableTable([
    numberColumn,
    { ...nameColumn, content: (layer) => [layer.name, layer.reason ? html("small", {}, layer.reason) : null] },
    { title: "Kind", value: (layer) => layer.pattern },
    { title: "Format", help: "Weights \u00d7 activations \u2192 result", value: formatOf },
    errorColumn("Own error", "SQNR when the layers before it are exact", (layer) => layer.own),
    errorColumn("Error so far", "SQNR with the error of the layers before it", (layer) => layer.total),
    costColumn("Time", "With what was fused into it", "seconds", spell.seconds),
    card && costColumn("Cycles", `Estimated for ${card.name}`, "cycles", spell.count),
    costColumn("Size", "Codes, scales and bias; a shared weight counts in each of its layers", "bytes", spell.bytes),
  ].filter(Boolean), layers);
  const isMeasured = layers.some((layer) => !isAbsent(layer.own ?? layer.total));
  const elsewhere = measured.seconds - layers.reduce((sum, layer) => sum + (layer.seconds ?? 0), 0);
  show("layers",
    isMeasured && [
      explanation("A layer's own error is what it adds when every layer before it is exact, so the lowest are to ",
        `blame. It is measured on ${studied}.`,
        elsewhere > 1e-9 ? ` Steps outside these layers take ${spell.seconds(elsewhere)}.` : ""),
      chart("Error by layer", HEIGHT, (width) => drawErrors(width, HEIGHT, layers)),
      legend([[pointMarks.tried(7, 7), "own error"], [polyline([[0, 7], [14, 7]], "trace second"), "error so far"]])],
    html("div", { class: "controls" }, table.controls((layer) => `${layer.name} ${layer.pattern} ${formatOf(layer) ?? ""}`)),
    table.element);
}

// Sensitivity

const MOST_SENSITIVITY_ROWS = 300;

const plainFormat = (effect) => effect.format.split("+")[0];
const algorithmsOf = (effect) => effect.format.split("+").slice(1).join(", ");

/** One effect for each format: the chosen one, or else that of its best set of algorithms. */
function effectsByFormat(layer) {
  const effects = new Map();
  for (const effect of layer.formats) {
    if (!(effects.get(plainFormat(effect))?.share <= effect.share)) effects.set(plainFormat(effect), effect);
  }
  const chosen = layer.formats[layer.chosen];
  return chosen ? effects.set(plainFormat(chosen), chosen) : effects;
}

function showSearchedSensitivity() {
  const cost = searchCost();
  const rows = search.layers.map((layer, i) => ({ ...layer, number: i + 1, effects: effectsByFormat(layer) }));
  const share = (value) => (value > 0 && value < 1e-4 ? "<0.01%" : anyNumber((x) => `${significant(100 * x, 2)}%`)(value));
  const views = [
    { title: "share of the budget", key: "share", spell: share },
    { title: "SQNR at the outputs", key: "sqnr", spell: spell.decibels },
    { title: "SQNR at the layer", key: "layerSqnr", spell: spell.decibels },
    { title: cost.title, key: "cost", spell: cost.spell },
  ];
  let view = views[0];
  const heat = (used) => (Number.isNaN(used) ? 0.85 : 0.85 * clamp(1 + Math.log10(Math.max(used, 0)) / 3, 0, 1) ** 2);
  const cell = (row, effect) => effect && {
    class: `heat${effect === row.formats[row.chosen] ? " picked" : ""}${effect.measured ? "" : " scaled"}` +
      (algorithmsOf(effect) && " tuned"),
    style: { "--level": heat(effect.share) },
    title: [effect.format, ...views.map((each) => `${each.title}: ${each.spell(effect[each.key])}`)].join("\n"),
  };
  const formats = [...new Set(rows.flatMap((row) => [...row.effects.keys()]))];
  const columns = formats.map((format) => ({
    title: format,
    value: (row) => row.effects.get(format)?.[view.key],
    spell: (value) => view.spell(value),
    attributes: (row) => cell(row, row.effects.get(format)),
    get descends() { return view.spell !== spell.decibels; },
  }));
  const chosen = { title: "Chosen", value: (row) => row.formats[row.chosen]?.format,
    content: (row) => [row.formats[row.chosen]].filter(Boolean).map((effect) =>
      [plainFormat(effect), html("small", {}, algorithmsOf(effect))]) };
  const table = new SortableTable([numberColumn, nameColumn, chosen, ...columns], rows, { limit: MOST_SENSITIVITY_ROWS });
  const buttons = choices(views.map((each) => each.title), (i) => {
    view = views[i];
    table.refresh();
  });
  show("sensitivity",
    explanation("What each layer does to the model's outputs in each format, with every other layer in float. ",
      "The chosen format is outlined. A figure in italics was scaled from another format's, and one ",
      "with a * is with accuracy algorithms."),
    html("div", { class: "controls" }, buttons, table.controls((row) => row.name)),
    table.element);
}

function showMeasuredSensitivity() {
  const column = (title, model) => errorColumn(title, undefined, (layer) => model.layers[layer.number - 1].own);
  const rows = layers.filter((layer) => !isAbsent(layer.own));
  if (rows.length === 0 || otherPlans.length === 0) return;
  const table = new SortableTable(
    [numberColumn, nameColumn, column(ownLabel, measured), ...otherPlans.map((plan) => column(plan.name, plan))],
    rows, { limit: MOST_SENSITIVITY_ROWS });
  show("sensitivity",
    explanation("Each layer's own error, at its own result, under each plan. A search with a budget measures ",
      "the effect on the model's outputs instead."),
    html("div", { class: "controls" }, table.controls((layer) => layer.name)),
    table.element);
}

// Histograms

function histogramPanel(title, ...given) {
  const HEIGHT = 110;
  if (!given[0]) return null;
  const series = given.filter(Boolean);
  const range = (each) => (each.counts.length > 0 ? `${spell.number(each.low)} to ${spell.number(each.high)}` : "") +
    (each.notFinite > 0 ? ` (${spell.count(each.notFinite)} infinite or NaN)` : "");
  const second = series[1]?.notFinite > series[0].notFinite ? `; then ${range(series[1])}` : "";
  return html("figure", {},
    html("figcaption", {}, `${title}: ${range(series[0])}${second}`),
    chart(`Histogram of the ${title.toLowerCase()}`, HEIGHT, (width) => drawHistogram(width, HEIGHT, series)));
}

function showHistograms() {
  if (figures.distributions.length === 0) return;
  show("histograms",
    explanation("The layers with the largest own error. Counts are on a log scale: a long, thin tail is what ",
      "stretches a format's range and leaves few codes for the rest."),
    legend([[svg("rect", { class: "area", x: 1, y: 2, width: 12, height: 10 }), "original"],
      [polyline([[0, 7], [14, 7]], "trace second"), ownLabel]]),
    figures.distributions.map(({ layer: position, weights, input, result, otherResult }) => {
      const layer = layers[position];
      const detail = [formatOf(layer), spell.decibels(layer.own ?? layer.total)].filter(Boolean).join(", ");
      return html("div", { class: "worst" },
        html("h3", {}, nameText(layer.name), " ", html("small", {}, detail)),
        html("div", { class: "panels" }, histogramPanel("Weights", weights), histogramPanel("Input", input),
          histogramPanel("Result", result, otherResult)));
    }));
}

showVerdict();
showCurve();
showLayers();
if (!search) showMeasuredSensitivity();
else if (search.layers.length > 0) showSearchedSensitivity();
showHistograms();
if (search?.plan) show("plan", html("pre", {}, search.plan));
show("footer", `Made by bitwright ${figures.version}. Times are of ${search ? "a batch of middle size" : "the first batch"}, on `,
  `${spell.counted(figures.threads, "thread")} with ${figures.instructionSet} kernels.`);
redrawCharts();
new ResizeObserver(() => requestAnimationFrame(redrawCharts)).observe(document.body);
