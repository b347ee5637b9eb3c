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
  cell.focus({ preventScroll: true });
  // The first column and the heads stay in place, and would cover it.
  const { style } = byId("matrix").parentNode;
  style.scrollPaddingLeft = `${cell.cellIndex && cell.parentNode.cells[0].offsetWidth}px`;
  style.scrollPaddingTop = `${byId("matrix").tHead.offsetHeight}px`;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function selectByName(cell) {
  const [down, across] = [shown.rows.findIndex((row) => row.op === cell?.op), shown.columns.indexOf(cell?.column)];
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
  drawFindings(matchingGroups(filters()));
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
