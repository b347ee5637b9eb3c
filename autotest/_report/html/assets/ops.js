// The view for ops: a matrix of ops by layouts, whose cells count calls.

const BACK = "←"; // before the counts of backward passes
const WORST = {
  silent: "silently wrong", loud: "with loud errors only", right: "right wherever compared",
  forward: "forward right, backward unsupported", unsupported: "never supported",
};

const groupsOf = grouped(data.groups.filter((group) => group.layout), (group) => group.op);
const inColumn = (layout, column) => (byId("exact").checked ? layout === column : isOfKind(layout, column));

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

function worstOf(row) {
  const [forward, backward] = [countsIn(row.cells), countsIn(row.backward)];
  const result = resultsIn({ ...forward, ...backward })[0];
  return result === "right" && resultsIn(backward)[0] === "unsupported" ? "forward" : result;
}

/** The rows with only the counts that the filters keep. Calls are not counted by finding, so a count that
 * kept and dropped findings share becomes a sign without a number. */
function matchingRows({ found, result, kind, layout, worst }, groups) {
  const kept = new Set(groups);
  return data.ops.filter((row) => !worst || worstOf(row) === worst).flatMap((row) => {
    const own = groupsOf.get(row.name) ?? [];
    const isFound = !kind && (found(row.name.toLowerCase()) || own.some((group) => kept.has(group)));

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
    return Object.keys({ ...cells, ...backward }).length ? [{ ...row, cells, backward, whole: row }] : [];
  });
}

const passesAt = (row, column) => [countsIn(row.cells, column), countsIn(row.backward, column)];
const hasCounts = (...passes) => passes.some((counts) => resultsIn(counts).length > 0);

function passesInWords(row, column) {
  const [passes, whole] = [passesAt(row, column), passesAt(row.whole, column)];
  const words = passes.map((counts, at) => (hasCounts(whole[at]) && !hasCounts(counts) ? HIDDEN.name : inWords(counts)));
  if (!hasCounts(...passes)) return hasCounts(...whole) ? HIDDEN.name : view.matrix.unrun;
  return hasCounts(whole[1]) ? `forward ${words[0]}; backward ${words[1]}` : `forward ${words[0]}`;
}

/** Backward has a line of its own. The cell has the colour of the worst result in either pass. */
function opCell(row, column) {
  const [[forward, backward], whole] = [passesAt(row, column), passesAt(row.whole, column)];
  if (!hasCounts(forward, backward)) return emptyCell(column, hasCounts(...whole));
  const look = resultsIn({ ...forward, ...backward })[0];
  const declined = look === "right" && resultsIn(backward)[0] === "unsupported";
  const above = inSigns(forward) || (hasCounts(whole[0]) ? HIDDEN.sign : UNRUN);
  const below = hasCounts(whole[1]) &&
    make("small", { class: declined ? "unsupported" : "" }, `${BACK} ${inSigns(backward) || HIDDEN.sign}`);
  return matrixCell(look, `${column}: ${passesInWords(row, column)}`, above, below);
}

function opTiles() {
  const all = data.ops.map(worstOf);
  return Object.entries(WORST).flatMap(([worst, name]) => {
    const ops = all.filter((result) => result === worst).length;
    const sign = RESULTS[worst]?.sign ?? `${RESULTS.right.sign} ${BACK} ${RESULTS.unsupported.sign}`;
    const look = !ops ? "" : worst === "forward" ? "unsupported" : worst;
    const isShown = ops || (data.counted && worst !== "forward");
    return isShown ? [filterTile(look, `${sign} ${count(ops)}`, `${ops === 1 ? "op" : "ops"} ${name}`, "worst", worst)] : [];
  });
}

function caseTiles() {
  const { checked: gradients, ...others } = data.backward ?? {};
  const backwardText = ["cases with gradients compared", backwardInWords(others)].filter(Boolean).join(", ");
  const failed = data.tests.filter((test) => test.outcome === "failed").length;
  const { checked, rejected, unsupported } = data.cases;
  return [
    tile(share(failed, data.tests.length), "tests failed", failed ? "failing" : "all"),
    data.rules && tile(share(data.rules.exercised, data.rules.registered), "rules exercised", "skipped"),
    tile(count(checked), `cases checked, ${count(unsupported)} unsupported, ${count(rejected)} rejected`, "all"),
    data.backward && tile(count(gradients), backwardText, "all"),
    data.tests.some((test) => test.models.length) && modelGradientsTile(),
    ...Object.entries(data.compiled).map(([backend, cases]) => tile(count(cases), `cases compiled with ${backend}`, "all")),
  ];
}

const opsView = {
  results: RESULTS,
  filters: ["result", "kind", "layout", "worst"],
  searches: "ops, tests, causes and messages",
  tiles: () => [...opTiles(), findingsTile(), ...caseTiles()],
  matrix: {
    title: "Ops by layout ",
    hint: "Numbers count calls: forward above, and backward after the arrow. ",
    corner: "op",
    unrun: data.counted ? "not run" : "not recorded",
    legend: [["", { sign: BACK, name: "backward" }]],
    layOut(now, groups) {
      const rows = matchingRows(now, groups);
      byId("mixtures").hidden = byId("exact").checked;
      return { rows, columns: columnsOf(rows), total: data.ops.length };
    },
    columnHead: (column) => column.replaceAll("+", "\n+"),
    rowHead: (row) => opName(row.name),
    cell: opCell,
    narrow: ({ row, column }, groups, tests) => [
      groups.filter((group) => group.op === row.name && group.seen_in.some((layout) => !column || inColumn(layout, column))),
      tests,
    ],
    describe({ row, column }) {
      const isDeclined = passesAt(row, column).some((counts) => "unsupported" in counts);
      return [passesInWords(row, column), ...(isDeclined ? row.why.map((why) => make("span", { class: "why" }, why)) : [])];
    },
  },
  start: () => { byId("exact-label").hidden = false; },
  drawDetails(now, tests) {
    drawModels(now, tests, data.tests.filter((test) => test.models.length), "Models, layer by layer");
    drawReferences(now, tests);
    drawTests(tests);
  },
};
