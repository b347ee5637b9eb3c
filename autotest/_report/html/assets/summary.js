// The tiles at the top. Each leads to the list that it counts.

function activeTile(look, number, text, action) {
  const element = make("div", { class: look, role: "button", tabindex: 0 }, make("b", {}, number), text);
  element.addEventListener("click", action);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  });
  return element;
}

/** `list` is the id of what it shows. */
function tile(number, text, list, look = "") {
  return activeTile(look, number, text, () => {
    for (const id of FIELDS) byId(id).value = "";
    if (byId(list)?.open === false) opened.set(list, true);
    draw();
    byId(list)?.scrollIntoView({ block: "start" });
    (byId(list)?.querySelector("summary") ?? byId(list))?.focus({ preventScroll: true });
  });
}

/** It sets one of the filters, and looks pressed for as long as that has its value. */
function filterTile(look, number, text, filter, value) {
  const element = activeTile(look, number, text, () => {
    const wasSet = byId(filter).value === value;
    for (const id of FIELDS) byId(id).value = "";
    if (!wasSet) byId(filter).value = value;
    draw();
    byId("matrix-title").scrollIntoView({ block: "nearest" });
  });
  Object.assign(element.dataset, { filter, value });
  return element;
}

function markFilters() {
  for (const element of byId("summary").querySelectorAll("[data-filter]")) {
    element.setAttribute("aria-pressed", byId(element.dataset.filter).value === element.dataset.value);
  }
  for (const id of FIELDS) byId(id).classList.toggle("active", byId(id).value !== "");
}

function findingsTile() {
  const findings = data.groups.flatMap((group) => group.findings);
  const known = findings.filter((finding) => finding.known).length;
  const fresh = findings.length - known;
  return tile(count(fresh), `new ${fresh === 1 ? "finding" : "findings"}, ${count(known)} known`, "findings-title");
}

/** One for each result that a test can have. */
function resultTiles(noun) {
  const counts = resultsOf(data.tests);
  return Object.entries(view.results).map(([result, { sign, name }]) => {
    const tests = counts[result] ?? 0;
    return filterTile(tests ? result : "", `${sign} ${count(tests)}`, `${noun}${tests === 1 ? "" : "s"} ${name}`, "result", result);
  });
}
