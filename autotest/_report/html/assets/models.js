// The view for models: a matrix of architectures by plan and task, whose cells count tests.

const TABLES_OPEN = 3;
const TESTS_NAMED = 30; // of a picked cell

const testKeys = new Map(data.tests.map((test, number) => [test.id, `test${number}`]));
const modelTests = new Set(data.tests.filter((test) => test.models.length).map((test) => test.id));
const MODEL_RESULTS = {
  silent: RESULTS.silent,
  loud: { sign: RESULTS.loud.sign, name: "with a loud error" },
  ...(data.tests.some((test) => test.result === "failed") && { failed: { sign: "!", name: "failed without a finding" } }),
  ...(data.tests.some((test) => test.result === "known") && { known: { sign: "○", name: "expected to fail" } }),
  right: { sign: RESULTS.right.sign, name: "passed" },
  unsupported: { sign: RESULTS.unsupported.sign, name: "not checked" },
};

const resultBadge = ({ result }) => badge(result, `${MODEL_RESULTS[result].sign} ${MODEL_RESULTS[result].name}`);

/** The rows, with a mark wherever right ones were left out of the report. An older report does not say where. */
function withGaps({ layers, left_out: leftOut }) {
  const gap = (rows) => (rows > 0 ? [`${count(rows)} right ${rows === 1 ? "row is" : "rows are"} left out of the report`] : []);
  if (!layers.every((layer) => "row" in layer)) return [...layers, ...gap(leftOut)];
  const after = (at) => (layers[at]?.row ?? -1) + 1;
  return [
    ...layers.flatMap((layer, at) => [...gap(layer.row - after(at - 1)), layer]),
    ...gap(layers.length + leftOut - after(layers.length - 1)),
  ];
}

function tensorsInWords({ statuses }) {
  const { "not compared": unseen = 0, ...compared } = statuses;
  const total = Object.values(compared).reduce((sum, rows) => sum + rows, 0);
  const parts = [`${plural(total, "tensor")} compared`, statusesInWords(compared)].filter(Boolean).join(": ");
  return unseen ? `${parts}; ${count(unseen)} not compared` : parts;
}

/** A search for a layer's name leaves only its rows. */
function layerTable(test, model, { found }) {
  const names = `${test.id}\n${model.title}`.toLowerCase();
  const fitting = model.layers.filter((layer) => found(`${names}\n${layer.name.toLowerCase()}`));
  const rows = found(names) || !fitting.length ? withGaps(model) : fitting;
  const blamed = data.groups.flatMap((group) => group.findings).find((finding) => finding.test === test.id && finding.is_first);
  const wrong = model.layers.filter((layer) => layer.status === "wrong");
  // A wrong entry of a cache is blamed on the layer that wrote it, whose own output is only a consequence.
  const blamedBy = (field) => blamed && wrong.find((layer) => layer[field] === blamed.op);
  return tensorTable(rows, blamedBy("written_by") ?? blamedBy("name") ?? wrong[0]);
}

function modelTestPart(test, now, open) {
  const aboutModel = (model) => [model.title, tensorsInWords(model), model.coverage].filter(Boolean).join(" · ");
  const about = [...test.models.map(aboutModel), ...test.why].map((text) => make("span", { class: "about" }, text));
  const summary = [resultBadge(test), make("b", {}, test.id), ...about];
  const tables = () => test.models.flatMap((model) =>
    [test.models.length > 1 && make("h3", {}, model.title), layerTable(test, model, now)]);
  if (test.models.length) return folded({ class: "model" }, summary, tables, open, testKeys.get(test.id));
  return make("div", { class: "model", "data-key": testKeys.get(test.id) }, summary);
}

/** The tests among `all` that the filters keep, worst first. */
function drawModels(now, tests, all, title) {
  if (!all.length) return;
  const listed = new Set(all);
  const own = worstFirst(tests.filter((test) => listed.has(test)));
  const toOpen = own.filter((test) => test.models.some((model) => model.statuses.wrong)).slice(0, TABLES_OPEN);
  const list = make("div", {});
  fillList(list, own, (test) => modelTestPart(test, now, toOpen.includes(test)), (test) => [testKeys.get(test.id)]);
  byId("models").replaceChildren(
    make("div", { class: "title" }, make("h2", {}, `${title} `, make("span", {}, share(own.length, all.length)))), list);
}

function modelGradientsTile() {
  const tests = data.tests.filter((test) => test.models.some((model) => model.has_gradients)).length;
  return tile(count(tests), `${tests === 1 ? "test" : "tests"} with a model's gradients compared`, "models");
}

function modelColumns() {
  const place = (column) => [...data.plans, column.split(" ")[0]].indexOf(column.split(" ")[0]);
  const columns = [...new Set(data.tests.flatMap((test) => test.cells.map(([, column]) => column)))];
  return columns.sort((a, b) => place(a) - place(b) || a.endsWith(" generate") - b.endsWith(" generate"));
}

const architectures = [...new Set(data.tests.flatMap((test) => test.cells.map(([name]) => name)))];

const modelsView = {
  results: MODEL_RESULTS,
  filters: ["result", "kind"],
  searches: "architectures, options, layers, causes and messages",
  tiles: () => [...resultTiles("test"), findingsTile(), modelGradientsTile()],
  matrix: {
    title: "Architectures by plan and task ",
    hint: "Numbers count tests: the model as it is, and with each option that was varied. ",
    corner: "architecture",
    unrun: "not run",
    layOut(now, groups, tests) {
      const worstIn = (row) => Math.min(...row.all.map(severity));
      const rows = rowsOfTests(architectures, tests).filter((row) => row.kept.length);
      rows.sort((a, b) => worstIn(a) - worstIn(b) || a.name.localeCompare(b.name, "en"));
      return { rows, columns: modelColumns(), total: architectures.length };
    },
    columnHead: (column) => column.replaceAll(" ", "\n"),
    rowHead: (row) => row.name,
    cell(row, column) {
      const counts = resultsOf(testsAt(row.kept, row.name, column));
      if (!inSigns(counts)) return emptyCell(column, testsAt(row.all, row.name, column).length > 0);
      return matrixCell(resultsIn(counts)[0], `${column}: ${inWords(counts)}`, inSigns(counts));
    },
    narrow: narrowToTests,
    describe(picked) {
      const tests = worstFirst(selectedTests(picked));
      const line = (test) => make("li", {}, resultBadge(test), " ", button(test.id, () => reveal(testKeys.get(test.id))));
      const more = tests.length > TESTS_NAMED && make("li", {}, `and ${count(tests.length - TESTS_NAMED)} more, below`);
      return [selectionInWords(picked), make("ul", {}, tests.slice(0, TESTS_NAMED).map(line), more)];
    },
  },
  drawDetails: (now, tests) => drawModels(now, tests, data.tests, "Tests, layer by layer"),
};
