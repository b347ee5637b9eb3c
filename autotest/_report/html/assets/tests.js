// Where torch stood in for NumPy

function referenceTable(ops) {
  const row = ({ op, judged, why }) => make("tr", {},
    make("th", { scope: "row" }, op), make("td", {}, judged), make("td", { class: "why" }, why.join("\n")));
  return table(["op", "calls judged against NumPy", "against torch because"], ops.map(row));
}

function drawReferences({ found, result, kind, layout, worst }) {
  const [id, all] = ["without-numpy", data.without_numpy];
  const kept = new Set(shown.rows.map((row) => row.name));
  const isNarrowed = result || kind || layout || worst;
  const ops = all.filter(({ op, why }) => kept.has(op) || (!isNarrowed && found(op.toLowerCase(), why.join("\n").toLowerCase())));
  const heading = make("h2", {}, "Judged against torch instead of NumPy ", make("span", {}, share(ops.length, all.length)));
  const open = all.length <= 20;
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
  return table(heads, tests.map(row));
}

function drawTests(tests) {
  const lists = [
    ["failed", "Tests that failed without a finding", (test) => test.outcome === "failed" && !test.findings],
    ["failing", "Tests that failed", (test) => test.outcome === "failed"],
    ["no-gradient", "Tests in which no gradient was compared", (test) => test.without_gradient],
    ["skipped", "Skipped tests", (test) => test.outcome === "skipped"],
    ["all", "All tests", () => true],
  ];
  byId("tests").replaceChildren(...lists.flatMap(([id, title, fits]) => {
    const [chosen, all] = [tests.filter(fits), data.tests.filter(fits)];
    const heading = make("h2", {}, `${title} `, make("span", {}, share(chosen.length, all.length)));
    const open = id !== "all" && id !== "failing" && all.length <= 20;
    return all.length ? [folded({ id }, heading, () => testTable(chosen), open)] : [];
  }));
}
