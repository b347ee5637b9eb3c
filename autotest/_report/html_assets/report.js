// The page: summary, matrix, findings and tests, all narrowed by one set of filters.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// Worst first. Each has a sign, so that nothing rests on colour.
const RESULTS = {
  silent: { sign: "✕", name: "silently wrong" },
  loud: { sign: "▲", name: "loud error" },
  right: { sign: "✓", name: "right" },
  unsupported: { sign: "⊘", name: "unsupported" },
};
const BACK = "←"; // before the counts of backward passes
const UNRUN = { sign: "·", name: data.counted ? "not run" : "not recorded" };
const GROUPS_AT_ONCE = 100;
const ROWS_AT_ONCE = 100;

let selection = null; // the cell that was picked: { row, column }, with no column for the whole row
let shown = { rows: [], columns: [] };

for (const group of data.groups) {
  const texts = group.findings.flatMap((each) => [each.test, each.message, each.call, each.reason]);
  group.text = [group.op, group.kind, ...group.seen_in, ...texts].join("\n").toLowerCase();
}

// Filters

function filters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  return {
    found: (text) => words.every((word) => text.includes(word)),
    result: byId("result").value,
    kind: byId("kind").value,
    layout: byId("layout").value,
    onlyNew: byId("new").checked,
  };
}

/** Nearly every mixture has a broadcast input, so that kind stands only for itself. */
const isOfKind = (layout, kind) => layout === kind || (kind !== "broadcast" && layout.split("+").includes(kind));
const inColumn = (layout, column) => (byId("exact").checked ? layout === column : isOfKind(layout, column));

function matchingGroups({ found, result, kind, layout, onlyNew }) {
  return data.groups.filter((group) =>
    found(group.text) && (!result || group.result === result) && (!kind || group.kind === kind) &&
    !(onlyNew && group.known) && (!layout || group.seen_in.some((each) => isOfKind(each, layout))));
}

function matchingRows({ found, result, kind, layout, onlyNew }, groups) {
  const withFindings = new Set(groups.map((group) => group.op));
  const fits = ([name, cell]) => (!layout || isOfKind(name, layout)) && (!result || result in cell);
  const needsFinding = kind || (onlyNew && (result === "silent" || result === "loud"));
  return data.ops.filter((row) => withFindings.has(row.op) ||
    (!needsFinding && found(row.op.toLowerCase()) && [row.cells, row.backward].flatMap(Object.entries).some(fits)));
}

// The matrix

function columnsOf(rows) {
  const layouts = new Set(rows.flatMap((row) => Object.keys({ ...row.cells, ...row.backward })));
  if (!byId("exact").checked) return [...data.layouts, ...(layouts.has("none") ? ["none"] : [])];
  const order = (layout) => layout.split("+").map((key) => [...data.layouts, "none"].indexOf(key)).join("");
  return [...layouts].sort((a, b) => order(a).length - order(b).length || order(a) - order(b));
}

function countsIn(cells, column) {
  const total = {};
  for (const [layout, cell] of Object.entries(cells)) {
    if (column && !inColumn(layout, column)) continue;
    for (const [result, calls] of Object.entries(cell)) total[result] = (total[result] ?? 0) + calls;
  }
  return total;
}

const resultsIn = (counts) => Object.keys(RESULTS).filter((result) => result in counts);

function inWords(counts) {
  const words = resultsIn(counts).map((result) => `${counts[result] || "a finding:"} ${RESULTS[result].name}`);
  return words.join(", ") || UNRUN.name;
}

function bothInWords(forward, backward) {
  if (!resultsIn(backward).length) return resultsIn(forward).length ? `forward ${inWords(forward)}` : UNRUN.name;
  return `forward ${inWords(forward)}; backward ${inWords(backward)}`;
}

const inSigns = (counts) => resultsIn(counts).map((result) => RESULTS[result].sign + (counts[result] || "")).join(" ");

/** Backward has a line of its own. The cell has the colour of the worst result in either pass. */
function matrixCell(row, column) {
  const [forward, backward] = [countsIn(row.cells, column), countsIn(row.backward, column)];
  const about = `${column}: ${bothInWords(forward, backward)}`;
  const look = resultsIn({ ...forward, ...backward })[0] ?? "unrun";
  const declined = look === "right" && resultsIn(backward)[0] === "unsupported";
  const below = inSigns(backward) && make("small", { class: declined ? "unsupported" : "" }, `${BACK} ${inSigns(backward)}`);
  return make("td", { class: look, title: about, "aria-label": about }, inSigns(forward) || UNRUN.sign, below || []);
}

/** With the namespace dimmed, and a chance to wrap after each dot. */
function opName(op) {
  const cut = op.lastIndexOf(".") + 1;
  const spaces = op.slice(0, cut).split(/(?<=\.)/).flatMap((part) => [part, make("wbr", {})]);
  return [make("span", { class: "dim" }, spaces), op.slice(cut)];
}

function drawMatrix(rows) {
  const columns = columnsOf(rows);
  shown = { rows, columns };
  const heads = columns.map((column) => make("th", { scope: "col" }, column.replaceAll("+", "\n+")));
  byId("matrix").replaceChildren(
    make("thead", {}, make("tr", {}, make("th", { scope: "col" }, "op"), heads)),
    make("tbody", {}));
  byId("matrix").parentNode.scrollTop = 0;
  extendMatrix();
  byId("matrix").querySelector("tbody th")?.setAttribute("tabindex", 0);
  byId("op-count").textContent = share(rows.length, data.ops.length);
  byId("mixtures").hidden = byId("exact").checked;
}

/** Rows are added as they come near, since laying out a whole sweep would stall each keystroke. */
function extendMatrix() {
  const body = byId("matrix").tBodies[0];
  const rows = shown.rows.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE);
  body.append(...rows.map((row) => make("tr", {},
    make("th", { scope: "row" }, opName(row.op)), shown.columns.map((column) => matrixCell(row, column)))));
}

const share = (part, whole) => (part === whole ? count(whole) : `${count(part)} of ${count(whole)}`);

/** The matrix is one stop for the tab key, at the cell that was last used. */
function focusCell(cell) {
  byId("matrix").querySelector("[tabindex]")?.removeAttribute("tabindex");
  cell.tabIndex = 0;
  cell.focus();
}

function pick(cell) {
  const again = !cell || cell.hasAttribute("aria-selected");
  byId("matrix").querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  selection = null;
  if (!again) {
    cell.setAttribute("aria-selected", true);
    selection = { row: shown.rows[cell.parentNode.sectionRowIndex], column: shown.columns[cell.cellIndex - 1] };
  }
  drawFindings(matchingGroups(filters()));
  if (selection) byId("selection").scrollIntoView({ block: "nearest" });
}

function onMatrixKey(event) {
  const cell = event.target.closest("tbody :is(td, th)");
  if (!cell) return;
  const rows = byId("matrix").tBodies[0].rows;
  const [down, across] = [cell.parentNode.sectionRowIndex, cell.cellIndex];
  const next = {
    ArrowUp: [down - 1, across], ArrowDown: [down + 1, across],
    ArrowLeft: [down, across - 1], ArrowRight: [down, across + 1],
    PageUp: [Math.max(down - 10, 0), across], PageDown: [Math.min(down + 10, rows.length - 1), across],
    Home: [down, 0], End: [down, shown.columns.length],
  }[event.key];
  if (next) focusCell(rows[next[0]]?.cells[next[1]] ?? cell);
  else if (event.key === "Enter" || event.key === " ") pick(cell);
  else if (event.key === "Escape") pick(null);
  else return;
  event.preventDefault();
}

// Findings

function button(text, action) {
  const element = make("button", { type: "button" }, text);
  element.addEventListener("click", () => action(element));
  return element;
}

/** Its content is built when it is first opened, which keeps a long list quick. */
function folded(attributes, summary, content, open = false) {
  const details = make("details", attributes, make("summary", {}, summary));
  const fill = () => details.open && details.children.length === 1 && details.append(make("div", {}, content()));
  details.addEventListener("toggle", fill);
  details.open = open;
  fill();
  return details;
}

function scriptPart(finding) {
  if (finding.script === undefined) {
    const why = finding.script_note ?? (finding.no_repro_because && `No script: ${finding.no_repro_because}.`);
    return why && make("p", { class: "hint" }, why);
  }
  const name = finding.repro.split(/[\\/]/).at(-1);
  return folded({ class: "script" }, `Script: ${name}`, () => {
    const code = make("pre", { tabindex: 0 }, finding.script);
    const copy = button("Copy", async (element) => {
      getSelection().selectAllChildren(code);
      const copied = await navigator.clipboard?.writeText(finding.script).then(() => true, () => false);
      element.textContent = copied ? "Copied" : "Selected";
    });
    const address = URL.createObjectURL(new Blob([finding.script], { type: "text/x-python" }));
    const save = button("Save", () => make("a", { href: address, download: name }).click());
    return [make("p", {}, copy, " ", save), code];
  });
}

function definitions(pairs) {
  return pairs.filter(([, value]) => value).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value)));
}

function findingPart(finding) {
  const facts = definitions([
    ["call", finding.call],
    ["test", finding.test],
    ["ranks", finding.ranks?.join(", ")],
    ["seen in", finding.seen_in?.join(", ")],
    ["known", finding.known && (finding.reason || "yes")],
    ["note", finding.reproduces === false && "it did not fail when its case ran again, so it is not shrunk"],
    ["run", finding.repro && `torchrun --nproc_per_node ${data.ranks} ${finding.repro}`],
  ]);
  const name = { gradient: "Gradient" }[finding.kind] ?? "Result";
  return make("article", {},
    make("pre", { class: "message" }, finding.message),
    finding.picture && figure(name, finding.picture),
    make("div", { class: "inputs" }, finding.inputs.map((each, at) => figure(`Input ${at}`, each))),
    make("dl", {}, facts),
    scriptPart(finding),
    finding.replay && folded({}, "Replay token", () => make("pre", { class: "message" }, finding.replay)));
}

function groupPart(group, open) {
  const summary = [
    make("span", { class: `badge ${group.result}` }, `${RESULTS[group.result].sign} ${group.kind}`),
    make("code", {}, opName(group.op)),
    make("span", { class: "tag" }, group.layout),
    group.findings.every((each) => each.in_backward) && make("span", { class: "tag" }, "backward"),
    group.known && make("span", { class: "tag" }, "known"),
    group.findings.length > 1 && make("span", { class: "dim" }, plural(group.findings.length, "finding")),
  ];
  return folded({ class: "group" }, summary, () => group.findings.map(findingPart), open);
}

function drawSelection() {
  byId("selection").hidden = !selection;
  if (!selection) return;
  const { row, column } = selection;
  const words = bothInWords(countsIn(row.cells, column), countsIn(row.backward, column));
  byId("selection").replaceChildren(make("code", {}, row.op), `${column ? `, ${column}` : ""}: ${words} `,
    button("Show all", () => {
      pick(null);
      byId("findings-title").focus();
    }));
}

function drawFindings(matching) {
  const groups = matching.filter((group) => !selection || (group.op === selection.row.op &&
    (!selection.column || group.seen_in.some((layout) => inColumn(layout, selection.column)))));
  const list = byId("groups");

  function extend(start) {
    const stop = start + GROUPS_AT_ONCE;
    const parts = groups.slice(start, stop).map((group, at) => groupPart(group, start + at === 0));
    list.append(...parts);
    if (start) parts[0].firstChild.focus();
    if (stop >= groups.length) return;
    list.append(button(`Show more (${count(groups.length - stop)} left)`, (element) => {
      element.remove();
      extend(stop);
    }));
  }

  list.replaceChildren();
  extend(0);
  if (!groups.length) list.append(make("p", { class: "hint" }, data.groups.length ? "None here." : "None."));
  byId("finding-count").textContent = share(findingsIn(groups), findingsIn(data.groups));
  drawSelection();
}

const findingsIn = (groups) => groups.reduce((total, group) => total + group.findings.length, 0);

// Where torch stood in for NumPy

function referenceTable(ops) {
  const heads = ["op", "calls judged against NumPy", "against torch because"];
  const row = ({ op, judged, why }) => make("tr", {},
    make("th", { scope: "row" }, op), make("td", {}, judged), make("td", { class: "why" }, why.join("\n")));
  return make("div", { class: "scroller", tabindex: 0 }, make("table", {},
    make("thead", {}, make("tr", {}, heads.map((head) => make("th", { scope: "col" }, head)))),
    make("tbody", {}, ops.map(row))));
}

function drawReferences({ found }) {
  const [id, all] = ["without-numpy", data.without_numpy];
  const ops = all.filter(({ op, why }) => found([op, ...why].join("\n").toLowerCase()));
  const heading = make("h2", {}, "Judged against torch instead of NumPy ", make("span", {}, share(ops.length, all.length)));
  const open = byId(id)?.open ?? all.length <= 20;
  byId("references").replaceChildren(...(all.length ? [folded({ id }, heading, () => referenceTable(ops), open)] : []));
}

// Tests

const backwardInWords = (counts) => Object.entries(counts).filter(([, cases]) => cases)
  .map(([state, cases]) => `${count(cases)} ${state.replace("_", " ")}`).join(", ");

function testTable(tests) {
  const ifCompiled = (cell) => (Object.keys(data.compiled).length ? [cell] : []);
  const ifBackward = (cell) => (data.backward ? [cell] : []);
  const heads = ["test", "outcome", "checked", "rejected", "unsupported", ...ifBackward("backward"),
    ...ifCompiled("compiled"), "findings", "not checked because"];
  const row = ({ id, outcome, cases, backward, compiled, findings, why }) => make("tr", {},
    make("th", { scope: "row" }, id),
    [outcome, cases.checked, cases.rejected, cases.unsupported, ...ifBackward(backwardInWords(backward)),
      ...ifCompiled(compiled), findings]
      .map((each) => make("td", {}, each)),
    make("td", { class: "why" }, why.join("\n")));
  return make("div", { class: "scroller", tabindex: 0 }, make("table", {},
    make("thead", {}, make("tr", {}, heads.map((head) => make("th", { scope: "col" }, head)))),
    make("tbody", {}, tests.map(row))));
}

function drawTests({ found }) {
  const tests = data.tests.filter((test) => found([test.id, ...test.why].join("\n").toLowerCase()));
  const lists = [
    ["failed", "Tests that failed without a finding", (test) => test.outcome === "failed" && !test.findings],
    ["no-gradient", "Tests in which no gradient was compared", (test) => test.without_gradient],
    ["skipped", "Skipped tests", (test) => test.outcome === "skipped"],
    ["all", "All tests", () => true],
  ];
  byId("tests").replaceChildren(...lists.flatMap(([id, title, fits]) => {
    const [chosen, all] = [tests.filter(fits), data.tests.filter(fits)];
    const heading = make("h2", {}, `${title} `, make("span", {}, share(chosen.length, all.length)));
    const open = byId(id)?.open ?? (id !== "all" && all.length <= 20);
    return all.length ? [folded({ id }, heading, () => testTable(chosen), open)] : [];
  }));
}

// The whole page

function drawSummary() {
  const worst = data.ops.map((row) => {
    const [forward, backward] = [countsIn(row.cells), countsIn(row.backward)];
    const result = resultsIn({ ...forward, ...backward })[0];
    return result === "right" && resultsIn(backward)[0] === "unsupported" ? "forward" : result;
  });
  const names = { silent: "silently wrong", loud: "with loud errors only", right: "right wherever compared" };
  const tile = (look, number, text) => make("div", { class: look }, make("b", {}, number), text);
  const tiles = Object.entries(RESULTS).filter(([result]) => data.counted || worst.includes(result))
    .map(([result, { sign }]) => {
      const ops = worst.filter((each) => each === result).length;
      const text = `${ops === 1 ? "op" : "ops"} ${names[result] ?? "never supported"}`;
      return tile(ops ? result : "", `${sign} ${count(ops)}`, text);
    });
  const forwardOnly = worst.filter((each) => each === "forward").length;
  const noun = forwardOnly === 1 ? "op" : "ops";
  if (forwardOnly) {
    const signs = `${RESULTS.right.sign} ${BACK} ${RESULTS.unsupported.sign}`;
    tiles.splice(-1, 0, tile("unsupported", `${signs} ${count(forwardOnly)}`, `${noun} forward right, backward unsupported`));
  }
  const { checked: gradients, ...others } = data.backward ?? {};
  const backwardText = ["cases with gradients compared", backwardInWords(others)].filter(Boolean).join(", ");
  const findings = data.groups.flatMap((group) => group.findings);
  const known = findings.filter((each) => each.known).length;
  const failed = data.tests.filter((test) => test.outcome === "failed").length;
  const { checked, rejected, unsupported } = data.cases;
  byId("summary").append(...tiles,
    tile("", count(findings.length - known), `new findings, ${count(known)} known`),
    tile("", share(failed, data.tests.length), "tests failed"),
    tile("", count(checked), `cases checked, ${count(unsupported)} unsupported, ${count(rejected)} rejected`),
    ...(data.backward ? [tile("", count(gradients), backwardText)] : []),
    ...Object.entries(data.compiled).map(([backend, cases]) => tile("", count(cases), `cases compiled with ${backend}`)));
}

function draw() {
  const now = filters();
  const groups = matchingGroups(now);
  selection = null;
  drawMatrix(matchingRows(now, groups));
  drawFindings(groups);
  drawModels(now);
  drawReferences(now);
  drawTests(now);
}

function start() {
  const option = (value, text = value) => make("option", { value }, text);
  byId("facts").append(...definitions(data.facts));
  byId("incomplete").hidden = data.complete;
  byId("uncounted").hidden = data.counted;
  byId("new-label").hidden = !data.groups.some((group) => group.known);
  byId("result").append(...Object.entries(RESULTS).map(([result, { name }]) => option(result, name)));
  byId("kind").append(...[...new Set(data.groups.map((group) => group.kind))].map((kind) => option(kind)));
  byId("layout").append(...data.layouts.map((layout) => option(layout)));
  byId("legend").append(...Object.entries({ ...RESULTS, unrun: UNRUN }).map(([result, { sign, name }]) =>
    make("li", {}, make("span", { class: `badge ${result}` }, sign), ` ${name}`)),
    make("li", {}, make("span", { class: "badge" }, BACK), " backward"));

  let typing;
  const drawSoon = () => {
    clearTimeout(typing);
    typing = setTimeout(draw, 80);
  };
  for (const type of ["input", "change", "reset"]) {
    // A text field's "change" comes when it loses the focus, and would undo the click that took it.
    byId("filters").addEventListener(type, (event) => (type === "change" && event.target.id === "search") || drawSoon());
  }
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("exact").addEventListener("change", draw);
  byId("matrix").parentNode.addEventListener("scroll", ({ target }) => {
    if (target.scrollTop + 2 * target.clientHeight >= target.scrollHeight) extendMatrix();
  });
  byId("matrix").addEventListener("keydown", onMatrixKey);
  byId("matrix").addEventListener("click", (event) => {
    const cell = event.target.closest("tbody :is(td, th)");
    if (!cell) return;
    focusCell(cell);
    pick(cell);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
  drawSummary();
  draw();
}

start();
