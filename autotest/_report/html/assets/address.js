// The view as the fragment of the page's address, so that a reload, Back and a shared link all show it again.

const FIELDS = ["search", "result", "kind", "layout"];
const BOXES = ["new", "exact"];

function saveView() {
  const pairs = [
    ...FIELDS.map((id) => [id, byId(id).value]),
    ...BOXES.map((id) => [id, byId(id).checked ? "1" : ""]),
    ["worst", worst], ["op", selection?.row.op], ["column", selection?.column],
    ...[...opened].map(([key, isOpen]) => [isOpen ? "open" : "closed", key]),
  ];
  const fragment = `${new URLSearchParams(pairs.filter(([, value]) => value))}`;
  if (fragment !== location.hash.slice(1)) history.replaceState(null, "", `#${fragment}`);
}

function loadView() {
  const view = new URLSearchParams(location.hash.slice(1));
  for (const id of FIELDS) byId(id).value = view.get(id) ?? "";
  for (const id of BOXES) byId(id).checked = view.has(id);
  worst = view.get("worst") ?? "";
  opened.clear();
  for (const state of ["open", "closed"]) for (const key of view.getAll(state)) opened.set(key, state === "open");
  draw({ op: view.get("op"), column: view.get("column") });
}
