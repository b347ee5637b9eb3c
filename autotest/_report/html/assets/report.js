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
let worst = ""; // the tile that was picked: only the ops whose worst result is this
const opened = new Map(); // by key, whether the reader has opened or closed a folded part

for (const group of data.groups) {
  const causes = group.findings.flatMap(({ cause }) => (cause ? [cause.id, cause.op, cause.source] : []));
  const texts = group.findings.flatMap((each) => [each.message, each.call, each.reason, each.cause?.summary]);
  group.names = [group.op, group.kind, ...group.seen_in, ...causes, ...group.findings.map((each) => each.test)]
    .join("\n").toLowerCase();
  group.text = texts.join("\n").toLowerCase();
}

const groupsOf = grouped(data.groups, (group) => group.op);

// Filters

/** Any part of a name is found, but only whole words of a message: `conv` must not find "convert". */
function filters() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const escaped = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const whole = words.map((word) => new RegExp(`(?<![a-z])${escaped(word)}(?![a-z])`));
  return {
    found: (names, text = "") => words.every((word, at) => names.includes(word) || whole[at].test(text)),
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
  const ops = worst && new Set(data.ops.filter((row) => worstOf(row) === worst).map((row) => row.op));
  return data.groups.filter((group) =>
    found(group.names, group.text) && (!result || group.result === result) && (!kind || group.kind === kind) &&
    !(onlyNew && group.known) && (!layout || group.seen_in.some((each) => isOfKind(each, layout))) &&
    (!ops || ops.has(group.op)));
}

/** The rows with only the counts that the filters keep. Calls are not counted by finding, so a count that
 * kept and dropped findings share becomes a sign without a number. */
function matchingRows({ found, result, kind, layout }, groups) {
  const kept = new Set(groups);
  return data.ops.filter((row) => !worst || worstOf(row) === worst).flatMap((row) => {
    const own = groupsOf.get(row.op) ?? [];
    const isFound = !kind && (found(row.op.toLowerCase()) || own.some((group) => kept.has(group)));

    function narrowed(cells, inBackward) {
      const inPass = own.filter((group) => !row.counts_apart || group.findings.some((each) => each.in_backward === inBackward));
      const rows = Object.entries(cells).filter(([name]) => !layout || isOfKind(name, layout)).map(([name, cell]) => {
        const counts = Object.entries(cell).filter(([each]) => !result || each === result).flatMap(([each, calls]) => {
          const behind = inPass.filter((group) => group.result === each && group.seen_in.includes(name));
          if (!behind.length) return isFound ? [[each, calls]] : [];
          const left = behind.filter((group) => kept.has(group)).length;
          return left ? [[each, left === behind.length ? calls : 0]] : [];
        });
        return [name, Object.fromEntries(counts)];
      });
      return Object.fromEntries(rows.filter(([, cell]) => resultsIn(cell).length));
    }

    const [cells, backward] = [narrowed(row.cells, false), narrowed(row.backward, true)];
    return Object.keys({ ...cells, ...backward }).length ? [{ ...row, cells, backward }] : [];
  });
}

// The whole page

/** `cell` is the op and the column to pick, if any. */
function draw(cell = null) {
  const now = filters();
  const groups = matchingGroups(now);
  drawMatrix(matchingRows(now, groups));
  selectByName(cell);
  drawFindings(groups);
  drawModels(now);
  drawReferences(now);
  drawTests(now);
  markTile();
  saveView();
}

function start() {
  const option = (value, text = value) => make("option", { value }, text);
  byId("facts").append(...definitions(data.facts));
  byId("incomplete").hidden = data.complete;
  Object.assign(byId("unsplit"), { textContent: data.unsplit, hidden: !data.unsplit });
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
    typing = setTimeout(() => draw(), 80);
  };
  for (const type of ["input", "change", "reset"]) {
    // A text field's "change" comes when it loses the focus, and would undo the click that took it.
    byId("filters").addEventListener(type, (event) => (type === "change" && event.target.id === "search") || drawSoon());
  }
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("filters").addEventListener("reset", () => { worst = ""; });
  byId("exact").addEventListener("change", () => draw());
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
  // A browser fills in the form by itself after Back, later than this script runs.
  for (const type of ["hashchange", "pageshow"]) addEventListener(type, loadView);
  loadView();
}

start();
