// The view for one run of a user's script, which was watched or compared with another.

const COLOURS = 6;
const CURVES_NAMED = 8;
const FEW_POINTS = 60; // up to which each has a dot
const LOGARITHMIC = 1000; // times the least value, from which the greatest makes a curve's scale so

const tensors = data.run?.tensors ?? [];
const tensorsByStep = grouped(tensors, (tensor) => tensor.step);
const runFindings = data.view === "run" ? data.groups.flatMap((group) => group.findings) : [];
const firstFinding = runFindings.find((finding) => !finding.known) ?? runFindings[0];

const statusesOf = (rows) => Object.fromEntries([...grouped(rows, (row) => row.status)].map(([status, own]) => [status, own.length]));

/** The tensor that the first finding blames. Failing that, the first wrong one of its step, or of all. */
function firstDivergence() {
  const wrong = tensors.filter((tensor) => tensor.status === "wrong");
  const inStep = wrong.filter((tensor) => tensor.step === firstFinding?.step);
  return inStep.find((tensor) => tensor.name === firstFinding.op) ?? inStep[0] ?? wrong[0];
}

function noteList(id, title, notes) {
  const heading = make("h2", {}, `${title} `, make("span", {}, count(notes.length)));
  const list = () => make("ul", { class: "notes" }, notes.map((note) => make("li", {}, note)));
  return notes.length ? [folded({ id }, heading, list, notes.length <= 20)] : [];
}

/** Only the first has a label, since those of others would cover it. */
function findingMarks() {
  return runFindings.filter(({ step }) => Number.isInteger(step)).map((finding) => ({
    at: finding.step,
    look: finding.known ? "known-finding" : "finding",
    label: finding === firstFinding && `${finding.known ? "known " : ""}${finding.kind} finding, step ${count(finding.step)}`,
  }));
}

// Curves

/** Ranks with the same numbers share a curve, or all but one of them would be covered. */
function distinctCurves(byRank) {
  const alike = grouped(Object.entries(byRank).filter(([, points]) => points.length), ([, points]) => JSON.stringify(points));
  return [...alike.values()].map((own, at) => {
    const [numbers, others] = [true, false].map((isRank) => own.map(([key]) => key).filter((key) => /^\d+$/.test(key) === isRank));
    const name = [numbers.length > 0 && ranksInWords(numbers.map(Number)), ...others].filter(Boolean).join(" and ");
    return { name, points: own[0][1], look: `colour${at % COLOURS}` };
  });
}

function curvePlot(quantity, curves) {
  const points = curves.flatMap((curve) => curve.points);
  const values = points.map(([, value]) => value).filter((value) => value !== null);
  const [least, most] = extent(values);
  const steps = [...new Set(points.map(([step]) => step))];
  const broken = [...new Set(points.filter(([, value]) => value === null).map(([step]) => step))];
  const marks = [...broken.map((at) => ({ at, look: "not-finite" })), ...findingMarks()];
  const valueAt = (step) => ({ name, points: own }) => own.filter(([at]) => at === step)
    .map(([, value]) => `${name}: ${value === null ? "not finite" : shortNumber(value, 6)}`);
  return plot({
    title: `${quantity[0].toUpperCase()}${quantity.slice(1).replaceAll("_", " ")} by step`,
    x: stepScale([...steps, ...marks.map((mark) => mark.at)]),
    y: least > 0 && most > LOGARITHMIC * least ? logScale(values) : linearScale(values),
    series: curves.flatMap((curve) => [{ ...curve, isLine: true }, ...(steps.length <= FEW_POINTS ? [curve] : [])]),
    marks,
    legend: [
      ...curves.slice(0, CURVES_NAMED).map(({ look, name }) => [look, name]),
      ...(curves.length > CURVES_NAMED ? [["", `and ${count(curves.length - CURVES_NAMED)} more`]] : []),
      ...(broken.length ? [["not-finite", `not finite, first in step ${count(extent(broken)[0])}`]] : []),
    ],
    stops: steps,
    describe: (step) => [`step ${count(step)}`, ...curves.slice(0, CURVES_NAMED).flatMap(valueAt(step))].join(" · "),
  });
}

function drawCurves() {
  const plots = Object.entries(data.run?.curves ?? {}).flatMap(([quantity, byRank]) => {
    const curves = distinctCurves(byRank);
    return curves.length ? [curvePlot(quantity, curves)] : [];
  });
  byId("curves").hidden = false;
  byId("curves").append(...(plots.length ? plots : [make("p", { class: "hint" }, "No loss or gradient norm was seen.")]));
}

// Tensors

const STATUS_KEYS = [["is-right", "right"], ["is-wrong", "wrong"], ["threshold", "allowed"]];
const lookOfTensor = (tensor) => (tensor.status === "wrong" ? "is-wrong" : "is-right");
const errorOf = ({ error }) => (error === "inf" ? Infinity : error);

function showStep(step) {
  byId("step").value = step;
  draw();
}

function stepPlot(current) {
  const worst = [...tensorsByStep].map(([step, own]) => {
    const ratios = own.filter((tensor) => isMeasured(tensor) && tensor.status !== "not compared").map(ratioOf);
    const isWrong = own.some((tensor) => tensor.status === "wrong");
    return { step, isWrong, point: [step, ratios.length ? extent(ratios)[1] : null] };
  });
  const [steps, points] = [[...tensorsByStep.keys()], worst.map(({ point }) => point)];
  const dots = (look, isWrong) => ({ look, points: worst.filter((own) => own.isWrong === isWrong).map(({ point }) => point) });
  const [first, last] = extent(steps);
  return plot({
    title: "Worst error ÷ allowed",
    x: stepScale(steps),
    y: logScale([1, ...points.map(([, ratio]) => ratio)], true),
    series: [{ look: "threshold", isLine: true, points: [[first - 0.5, 1], [last + 0.5, 1]] }, dots("is-right", false), dots("is-wrong", true)],
    marks: [{ at: current, look: "current" }, ...findingMarks()],
    legend: STATUS_KEYS,
    stops: steps,
    describe: (step) => `step ${count(step)}: ${statusesInWords(statusesOf(tensorsByStep.get(step)))}`,
    onPick: showStep,
    hint: "A click shows a step.",
  });
}

/** Each run of rows of one `what` is a band, which has a label if it is wide enough. */
function tensorPlot(step, rows, first, onPick) {
  const compared = rows.map((tensor, at) => ({ tensor, at })).filter(({ tensor }) => tensor.status !== "not compared");
  const pointsOf = (own, valueOf) => own.map(({ tensor, at }) => [at, valueOf(tensor) ?? null]);
  const allowed = pointsOf(compared, (tensor) => tensor.allowed);
  const errors = (look) => ({ look, points: pointsOf(compared.filter(({ tensor }) => lookOfTensor(tensor) === look), errorOf) });
  const series = [{ look: "threshold", points: allowed }, errors("is-right"), errors("is-wrong")];
  const starts = rows.flatMap((tensor, at) => (tensor.what === rows[at - 1]?.what ? [] : [at]));
  const bands = starts.map((start, at) => [start, starts[at + 1] ?? rows.length])
    .filter(([start, stop]) => stop - start >= rows.length / 20);
  const label = ([start, stop]) => {
    const [name, room] = [rows[start].what.replace("optimizer's ", ""), Math.floor((90 * (stop - start)) / rows.length)];
    return [(start + stop - 1) / 2, name.length > room ? `${name.slice(0, room - 1)}…` : name];
  };
  return plot({
    title: `Relative error of each tensor in step ${count(step)}, in the model's order`,
    x: { at: (at) => (100 * (at + 0.5)) / rows.length, ticks: bands.map(label) },
    y: logScale(series.flatMap(({ points }) => points.map(([, value]) => value)), true),
    series,
    marks: [
      ...[...new Set(bands.flat())].map((edge) => ({ at: edge - 0.5, look: "band" })),
      ...(rows.includes(first) ? [{ at: rows.indexOf(first), look: "finding", label: "first divergence" }] : []),
    ],
    legend: STATUS_KEYS,
    stops: rows.map((_, at) => at),
    describe(at) {
      const { name, what, status, error, allowed: limit } = rows[at];
      return `${what} of ${name}: ${status}${isMeasured(rows[at]) ? `, error ${scientific(error)}, allowed ${scientific(limit)}` : ""}`;
    },
    onPick: (at) => onPick(rows[at]),
    hint: "A click shows a tensor's row.",
  });
}

const openingStep = () => firstDivergence()?.step ?? (tensorsByStep.has(firstFinding?.step) ? firstFinding.step : tensors[0].step);

function drawTensors() {
  if (!tensors.length) return;
  const step = Number(byId("step").value || openingStep());
  const words = byId("tensor").value.toLowerCase().split(/\s+/).filter(Boolean);
  const all = tensorsByStep.get(step);
  const rows = all.filter(({ name, what, status }) => words.every((word) => `${name}\n${what}\n${status}`.toLowerCase().includes(word)));
  const first = firstDivergence();
  const showRow = (row) => byId("tensor-table").replaceChildren(tensorTable(rows, first, row));
  if (byId("step").selectedIndex < 0) byId("step").value = "";
  byId("tensor-count").textContent = `${share(rows.length, all.length)} in step ${count(step)}`;
  byId("tensor-plots").replaceChildren(stepPlot(step), ...(rows.length ? [tensorPlot(step, rows, first, showRow)] : []));
  showRow(rows.includes(first) ? first : rows.find((tensor) => tensor.status === "wrong"));
}

function startTensors() {
  // The tensors say more than the curves, so they come first.
  byId("overview").append(byId("notes"));
  byId("tensors").after(byId("curves"));
  byId("tensors").hidden = false;
  byId("step").append(...[...tensorsByStep].map(([step, own]) =>
    option(step === openingStep() ? "" : step, `${count(step)}: ${statusesInWords(statusesOf(own))}`)));
}

// The whole view

function verdict() {
  const [test] = data.tests;
  if (!test) return ["unsupported", "There is no result."];
  if (test.outcome === "skipped") return ["loud", `No verdict: ${test.why.join("\n")}`];
  if (test.outcome === "failed" && (!firstFinding || firstFinding.known)) return ["loud", `Failed: ${test.why.join("\n")}`];
  if (test.outcome === "failed") return [data.groups.find((group) => !group.known).result, `Failed: ${headline(firstFinding)}`];
  const steps = plural(data.run.steps, "step");
  if (!data.complete) return ["unsupported", `No new finding in the first ${steps}.`];
  return test.outcome === "xfailed" ? ["unsupported", `Only known findings in ${steps}.`] : ["right", `Passed: no finding in ${steps}.`];
}

function runTiles() {
  if (!data.run) return [];
  const { steps, undecided } = data.run;
  const { right = 0, wrong = 0, "not compared": unseen = 0 } = statusesOf(tensors);
  return [
    findingsTile(),
    tile(count(steps), `${steps === 1 ? "step" : "steps"} checked`, "curves"),
    tensors.length > 0 && tile(count(right + wrong), `tensors compared: ${count(wrong)} wrong; ${count(unseen)} not compared`, "tensors"),
    tile(count(undecided.length), "left undecided", "undecided", undecided.length ? "loud" : ""),
  ];
}

const runView = {
  results: RESULTS,
  tiles: runTiles,
  start() {
    const [look, text] = verdict();
    Object.assign(byId("verdict"), { className: `notice ${look}`, textContent: text, hidden: false });
    drawCurves();
    if (tensors.length) startTensors();
  },
  drawDetails() {
    const { layout = [], forced = [], undecided = [] } = data.run ?? {};
    byId("notes").replaceChildren(
      ...noteList("undecided", "Left undecided", undecided),
      ...noteList("forced", "Forced, to line the runs up", forced),
      ...noteList("ranks", "Layout of the ranks", layout));
    drawTensors();
  },
};
