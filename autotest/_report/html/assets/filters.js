// One set of filters narrows every part of the page.

for (const group of data.groups) {
  const causes = group.findings.flatMap(({ cause }) => (cause ? [cause.id, cause.op, cause.source] : []));
  const texts = group.findings.flatMap(({ message, call, reason, cause }) => [message, call, reason, cause?.summary]);
  group.names = [group.op, group.kind, ...group.seen_in, ...causes].join("\n").toLowerCase();
  group.text = texts.join("\n").toLowerCase();
}

for (const test of data.tests) {
  const layers = test.models.flatMap(({ title, layers }) => [title, ...layers.map((layer) => layer.name)]);
  test.names = [test.id, ...test.ops, ...new Set(layers)].join("\n").toLowerCase();
  test.text = [...test.why, ...test.undecided].join("\n").toLowerCase();
}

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
    worst: byId("worst").value,
    onlyNew: byId("new").checked,
  };
}

/** Nearly every mixture has a broadcast input, so that kind stands only for itself. */
const isOfKind = (layout, kind) => layout === kind || (kind !== "broadcast" && layout.split("+").includes(kind));

const testsFound = (group, found) => group.tests.filter((id) => found(`${group.names}\n${id.toLowerCase()}`, group.text));
const opsWithWorst = (worst) => new Set(data.ops.filter((row) => worstOf(row) === worst).map((row) => row.name));

function matchingGroups({ found, result, kind, layout, worst, onlyNew }) {
  const ops = worst && opsWithWorst(worst);
  const resultOf = view.resultOf ?? ((group) => group.result);
  return data.groups.filter((group) =>
    testsFound(group, found).length > 0 && (!result || resultOf(group) === result) && (!kind || group.kind === kind) &&
    !(onlyNew && group.known) && (!layout || group.seen_in.some((name) => isOfKind(name, layout))) &&
    (!ops || ops.has(group.op)));
}

/** The tests of the findings that the filters keep, and those that fit the filters themselves. */
function matchingTests({ found, result, kind, layout, worst, onlyNew }, groups) {
  const withFindings = new Set(groups.flatMap((group) => testsFound(group, found)));
  const ops = worst && opsWithWorst(worst);

  function hasResult(test) {
    if (!layout && (!result || test.result === result)) return true;
    return Object.entries(test.layouts).some(([name, results]) =>
      (!layout || isOfKind(name, layout)) && (!result || results.includes(result)));
  }

  return data.tests.filter((test) => withFindings.has(test.id) || (
    !kind && found(test.names, test.text) && hasResult(test) && !(onlyNew && test.outcome === "xfailed") &&
    (!ops || test.ops.some((op) => ops.has(op)))));
}
