// The matrix. What its rows, columns and cells are is up to the view.

const UNRUN = "·";
const HIDDEN = { sign: "…", name: "hidden by the filters" };

let selection = null; // the cell that was picked: { row, column }, with no column for the whole row
let shown = { rows: [], columns: [] };

const resultsIn = (counts) => Object.keys(view.results).filter((result) => result in counts);
const inSigns = (counts) => resultsIn(counts).map((result) => view.results[result].sign + (counts[result] || "")).join(" ");

function inWords(counts) {
  const words = resultsIn(counts).map((result) => `${counts[result] || "a finding:"} ${view.results[result].name}`);
  return words.join(", ") || view.matrix.unrun;
}

function matrixCell(look, about, ...content) {
  return make("td", { class: look, title: about, "aria-label": about }, ...content);
}

/** A cell without counts. One that the filters have emptied must not look as if nothing had run. */
function emptyCell(name, isHidden) {
  if (isHidden) return matrixCell("filtered", `${name}: ${HIDDEN.name}`, HIDDEN.sign);
  return matrixCell("unrun", `${name}: ${view.matrix.unrun}`, UNRUN);
}

function drawMatrix(now, groups, tests) {
  const { rows, columns, total } = view.matrix.layOut(now, groups, tests);
  shown = { rows, columns };
  const heads = columns.map((column) => make("th", { scope: "col" }, view.matrix.columnHead(column)));
  byId("matrix").replaceChildren(
    make("thead", {}, make("tr", {}, make("th", { scope: "col" }, view.matrix.corner), heads)),
    make("tbody", {}));
  byId("matrix").parentNode.scrollTop = 0;
  extendMatrix();
  byId("matrix").querySelector("tbody th")?.setAttribute("tabindex", 0);
  byId("row-count").textContent = total === undefined ? "" : share(rows.length, total);
}

/** Rows are added as they come near, since laying out a whole sweep would stall each keystroke. */
function extendMatrix() {
  const body = byId("matrix").tBodies[0];
  const rows = shown.rows.slice(body.rows.length, body.rows.length + AT_ONCE);
  body.append(...rows.map((row) => make("tr", {},
    make("th", { scope: "row" }, view.matrix.rowHead(row)), shown.columns.map((column) => view.matrix.cell(row, column)))));
}

/** The matrix is one stop for the tab key, at the cell that was last used. */
function focusCell(cell) {
  byId("matrix").querySelector("[tabindex]")?.removeAttribute("tabindex");
  cell.tabIndex = 0;
  cell.focus({ preventScroll: true });
  // The first column and the heads stay in place, and would cover it.
  const { style } = byId("matrix").parentNode;
  style.scrollPaddingLeft = `${cell.cellIndex && cell.parentNode.cells[0].offsetWidth}px`;
  style.scrollPaddingTop = `${byId("matrix").tHead.offsetHeight}px`;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function selectByName(cell) {
  const [down, across] = [shown.rows.findIndex((row) => row.name === cell?.row), shown.columns.indexOf(cell?.column)];
  selection = down < 0 ? null : { row: shown.rows[down], column: shown.columns[across] };
  if (!selection) return;
  const { rows } = byId("matrix").tBodies[0];
  while (rows.length <= down) extendMatrix();
  rows[down].cells[across + 1].setAttribute("aria-selected", true);
  byId("matrix").parentNode.scrollTop = rows[down].offsetTop - byId("matrix").tHead.offsetHeight;
}

function pick(cell) {
  const again = !cell || cell.hasAttribute("aria-selected");
  byId("matrix").querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  selection = null;
  if (!again) {
    cell.setAttribute("aria-selected", true);
    selection = { row: shown.rows[cell.parentNode.sectionRowIndex], column: shown.columns[cell.cellIndex - 1] };
  }
  drawLists(filters());
  saveView();
  if (!selection) return;
  // Where the findings lie below the matrix, the focus goes along, or it would be left off screen.
  byId("selection").scrollIntoView({ block: "nearest" });
  const { top, bottom } = cell.getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("selection").querySelector("button").focus();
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

function drawSelection() {
  byId("selection").hidden = !selection;
  if (!selection) return;
  const { row, column } = selection;
  const [words, ...more] = view.matrix.describe(selection);
  const showAll = button("Show all", () => {
    pick(null);
    byId("findings-title").focus();
  });
  const name = column && column !== row.name ? `, ${column}` : "";
  byId("selection").replaceChildren(make("code", {}, row.name), `${name}: ${words} `, showAll, ...more);
}

function startMatrix() {
  const { title, hint, unrun, legend = [] } = view.matrix;
  const keys = [...Object.entries(view.results), ["unrun", { sign: UNRUN, name: unrun }], ["filtered", HIDDEN], ...legend];
  byId("matrix-title").prepend(title);
  byId("matrix-hint").prepend(hint);
  byId("legend").append(...keys.map(([look, { sign, name }]) => make("li", {}, badge(look, sign), ` ${name}`)));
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
}

// A matrix whose cells count tests. Each test names its cells.

const testsAt = (tests, row, column) =>
  tests.filter((test) => test.cells.some((cell) => cell[0] === row && (!column || cell[1] === column)));

const severity = (test) => Object.keys(view.results).indexOf(test.result);
const worstFirst = (tests) => tests.toSorted((a, b) => severity(a) - severity(b));

function resultsOf(tests) {
  return Object.fromEntries([...grouped(tests, (test) => test.result)].map(([result, own]) => [result, own.length]));
}

/** A row for each name, with `all` its tests and those that the filters have `kept`. */
function rowsOfTests(names, tests) {
  const [rows, kept] = [new Map(names.map((name) => [name, new Set()])), new Set(tests)];
  for (const test of data.tests) for (const [name] of test.cells) rows.get(name)?.add(test);
  return [...rows].map(([name, all]) => ({ name, all: [...all], kept: [...all].filter((test) => kept.has(test)) }));
}

const selectedTests = ({ row, column }) => testsAt(row.kept, row.name, column);

function narrowToTests(picked, groups) {
  const tests = selectedTests(picked);
  const ids = new Set(tests.map((test) => test.id));
  return [groups.filter((group) => group.tests.some((id) => ids.has(id))), tests];
}

function selectionInWords(picked) {
  const [tests, { row, column }] = [selectedTests(picked), picked];
  return !tests.length && testsAt(row.all, row.name, column).length ? HIDDEN.name : inWords(resultsOf(tests));
}
