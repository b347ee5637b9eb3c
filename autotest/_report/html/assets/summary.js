// The tiles at the top. Each leads to the list that it counts.

function worstOf(row) {
  const [forward, backward] = [countsIn(row.cells), countsIn(row.backward)];
  const result = resultsIn({ ...forward, ...backward })[0];
  return result === "right" && resultsIn(backward)[0] === "unsupported" ? "forward" : result;
}

/** `list` is the id of what it shows. With `result`, that is the ops whose worst result it is. */
function tile(look, number, text, list, result = "") {
  const element = make("div", { class: look, role: "button", tabindex: 0, "data-worst": result }, make("b", {}, number), text);

  function show() {
    worst = worst === result ? "" : result;
    for (const id of FIELDS) byId(id).value = "";
    if (byId(list)?.open === false) opened.set(list, true);
    draw();
    byId(list)?.scrollIntoView({ block: result ? "nearest" : "start" });
    if (!result) (byId(list)?.querySelector("summary") ?? byId(list))?.focus({ preventScroll: true });
  }

  element.addEventListener("click", show);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    show();
  });
  return element;
}

function markTile() {
  for (const each of byId("summary").children) {
    if (each.dataset.worst) each.setAttribute("aria-pressed", each.dataset.worst === worst);
  }
}

function opTiles() {
  const all = data.ops.map(worstOf);
  const names = {
    silent: "silently wrong", loud: "with loud errors only", right: "right wherever compared",
    forward: "forward right, backward unsupported", unsupported: "never supported",
  };
  return Object.entries(names).flatMap(([result, name]) => {
    const ops = all.filter((each) => each === result).length;
    const sign = RESULTS[result]?.sign ?? `${RESULTS.right.sign} ${BACK} ${RESULTS.unsupported.sign}`;
    const look = !ops ? "" : result === "forward" ? "unsupported" : result;
    const isShown = ops || (data.counted && result !== "forward");
    return isShown ? [tile(look, `${sign} ${count(ops)}`, `${ops === 1 ? "op" : "ops"} ${name}`, "ops-title", result)] : [];
  });
}

function drawSummary() {
  const { checked: gradients, ...others } = data.backward ?? {};
  const backwardText = ["cases with gradients compared", backwardInWords(others)].filter(Boolean).join(", ");
  const findings = data.groups.flatMap((group) => group.findings);
  const known = findings.filter((each) => each.known).length;
  const failed = data.tests.filter((test) => test.outcome === "failed").length;
  const { checked, rejected, unsupported } = data.cases;
  byId("summary").append(...opTiles(),
    tile("", count(findings.length - known), `new findings, ${count(known)} known`, "findings-title"),
    tile("", share(failed, data.tests.length), "tests failed", failed ? "failing" : "all"),
    ...(data.rules ? [tile("", share(data.rules.exercised, data.rules.registered), "rules exercised", "skipped")] : []),
    tile("", count(checked), `cases checked, ${count(unsupported)} unsupported, ${count(rejected)} rejected`, "all"),
    ...(data.backward ? [tile("", count(gradients), backwardText, "all")] : []),
    ...Object.entries(data.compiled).map(([backend, cases]) => tile("", count(cases), `cases compiled with ${backend}`, "all")));
}
