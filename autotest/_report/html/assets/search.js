// The view for a search: a matrix of settings against settings, whose cells count combinations.

const NEEDED = { sign: "◆", name: "a finding needs these settings" };
const SEARCH_RESULTS = {
  failed: { sign: RESULTS.silent.sign, name: "failed" },
  ...(data.tests.some((test) => test.result === "known") && { known: { sign: "○", name: "with a known finding" } }),
  ...(data.tests.some((test) => test.result === "unjudged") && { unjudged: { sign: "?", name: "not compared" } }),
  right: { sign: RESULTS.right.sign, name: "passed" },
  unsupported: { sign: RESULTS.unsupported.sign, name: "refused" },
};

const settingsInWords = (settings) => Object.entries(settings).map((pair) => pair.join("="));
// By `NAME=value`, which is the name of a row and of a column.
const settingValues = new Map((data.search?.settings ?? []).flatMap(({ name, values }) =>
  values.map((value, at) => [`${name}=${value}`, { name, value, isFirst: !at }])));

/** A finding that needs one setting is marked on the diagonal, and any other at each pair of its settings. */
function isNeeded(row, column) {
  return data.groups.flatMap((group) => group.findings).some(({ settings }) => {
    const needed = settingsInWords(settings ?? {});
    return needed.includes(row) && needed.includes(column) && (row !== column || needed.length === 1);
  });
}

function settingsCell(row, column) {
  const [down, across] = [settingValues.get(row.name), settingValues.get(column)];
  const name = down === across ? column : `${row.name}, ${column}`;
  const counts = resultsOf(testsAt(row.kept, row.name, column));
  let cell;
  if (down !== across && down.name === across.name) {
    cell = make("td", { class: "void", "aria-label": "values of one setting" });
  } else if (!inSigns(counts)) {
    cell = emptyCell(name, testsAt(row.all, row.name, column).length > 0);
  } else {
    // A pair that passes in some combination is not at fault by itself.
    const look = counts.failed && counts.right ? "mixed" : resultsIn(counts)[0];
    const needed = isNeeded(row.name, column);
    const about = `${name}: ${inWords(counts)}${needed ? `; ${NEEDED.name}` : ""}`;
    cell = matrixCell(look, about, needed && `${NEEDED.sign} `, inSigns(counts));
  }
  cell.classList.toggle("left-edge", across.isFirst);
  cell.classList.toggle("top-edge", down.isFirst);
  return cell;
}

function drawCombinations(now, tests) {
  const { settings } = data.search;
  const heads = [...settings.map(({ name, is_for_both: both }) => (both ? `${name}\n(both runs)` : name)), "result", "steps", "notes"];

  function row(test) {
    const { sign, name } = SEARCH_RESULTS[test.result];
    const findings = data.groups.filter((group) => group.findings[0].test === test.id)
      .map((group) => `${group.known ? "known " : ""}${headline(group.findings[0])}`);
    const notes = [...findings, ...test.why, ...test.undecided.map((note) => `undecided: ${note}`)];
    return make("tr", {},
      settings.map((setting) => make("td", { class: "value" }, test.settings[setting.name])),
      make("td", { class: test.result }, `${sign}\u00a0${name}`), make("td", {}, test.cases.checked),
      make("td", { class: "why" }, notes.join("\n")));
  }

  const heading = make("h2", {}, "Combinations ", make("span", {}, share(tests.length, data.tests.length)));
  const forced = [...new Set(tests.flatMap((test) => test.forced))];
  byId("tests").replaceChildren(folded({ id: "all" }, heading, () => table(heads, worstFirst(tests).map(row)), true),
    ...noteList("forced", "Forced in some combinations, to line the runs up", forced));
}

const searchView = {
  results: SEARCH_RESULTS,
  resultOf: (group) => (group.known ? "known" : "failed"),
  filters: ["result", "kind"],
  searches: "settings, weights and messages",
  tiles: () => [
    ...resultTiles("combination"),
    findingsTile(),
    data.search.pairs > 0 && tile(`${count(data.search.covered_pairs)} of ${count(data.search.pairs)}`, "pairs of values covered", "matrix-title"),
    tile(`${count(data.search.tried)} of ${count(data.search.combinations)}`, "combinations tried", "all"),
  ],
  matrix: {
    title: "Settings against settings ",
    hint: "Numbers count the combinations that have both values; the diagonal has all with one value. ",
    corner: "setting",
    unrun: "not tried",
    legend: [["mixed", { sign: "✕ ✓", name: "failed in some combinations only" }], ["", NEEDED]],
    layOut(now, groups, tests) {
      const names = [...settingValues.keys()];
      return { rows: rowsOfTests(names, tests), columns: names };
    },
    columnHead: (column) => [make("span", { class: "dim" }, settingValues.get(column).name), `\n${settingValues.get(column).value}`],
    rowHead: (row) => row.name,
    cell: settingsCell,
    narrow: narrowToTests,
    describe: (picked) => [selectionInWords(picked)],
  },
  drawDetails: drawCombinations,
};
