// The whole page. A view says what one kind of report shows:
//   results      the results that it tells apart, worst first
//   filters      the ids of its selects, and `searches` what its search finds; without them it has no filters
//   tiles()      the summary
//   matrix       its rows, columns and cells, if it has one
//   start()      draws what no filter changes
//   drawDetails  draws what follows the findings

const view = { ops: opsView, models: modelsView, search: searchView, run: runView }[data.view];

/** `cell` has the names of the row and the column to pick, if any. */
function draw(cell = null) {
  const now = filters();
  if (view.matrix) {
    const groups = matchingGroups(now);
    drawMatrix(now, groups, matchingTests(now, groups));
    selectByName(cell);
  }
  drawLists(now);
  markFilters();
  saveView();
}

/** All that the picked cell narrows too. */
function drawLists(now) {
  let groups = matchingGroups(now);
  let tests = matchingTests(now, groups);
  if (selection) [groups, tests] = view.matrix.narrow(selection, groups, tests);
  drawFindings(groups);
  drawSelection();
  view.drawDetails(now, tests);
}

const option = (value, text = value) => make("option", { value }, text);

function startFilters() {
  byId("filters").hidden = false;
  for (const id of view.filters) byId(id).parentNode.hidden = false;
  byId("search").placeholder = `Search ${view.searches} (press /)`;
  byId("new-label").hidden = !data.groups.some((group) => group.known);
  byId("result").append(...Object.entries(view.results).map(([result, { name }]) => option(result, name)));
  byId("kind").append(...[...new Set(data.groups.map((group) => group.kind))].map((kind) => option(kind)));
  byId("layout").append(...data.layouts.map((layout) => option(layout)));
  byId("worst").append(...Object.entries(WORST).map(([worst, name]) => option(worst, name)));
  byId("exact").addEventListener("change", () => draw());
}

/** Redraws the page when a field of the form changes. */
function listenTo(form) {
  let typing;
  for (const type of ["input", "change", "reset"]) {
    form.addEventListener(type, (event) => {
      // A text field's "change" comes when it loses the focus, and would undo the click that took it.
      if (type === "change" && event.target.type === "search") return;
      clearTimeout(typing);
      typing = setTimeout(() => draw(), 80);
    });
  }
  form.addEventListener("submit", (event) => event.preventDefault());
}

function start() {
  document.body.dataset.view = data.view;
  byId("facts").append(...definitions(data.facts));
  byId("incomplete").hidden = data.complete;
  Object.assign(byId("unsplit"), { textContent: data.unsplit, hidden: !data.unsplit });
  byId("uncounted").hidden = data.counted;
  byId("grid").hidden = !view.matrix;
  if (view.matrix) startMatrix();
  if (view.filters) startFilters();
  view.start?.();
  byId("summary").append(...view.tiles().filter(Boolean));
  for (const form of document.forms) listenTo(form);
  document.addEventListener("keydown", (event) => {
    const field = byId(view.filters ? "search" : "tensor");
    if (event.key !== "/" || event.target === field) return;
    event.preventDefault();
    field.focus();
  });
  // A browser fills in the form by itself after Back, later than this script runs.
  for (const type of ["hashchange", "pageshow"]) addEventListener(type, loadView);
  loadView();
}

start();
