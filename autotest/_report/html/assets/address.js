// The view as the fragment of the page's address, so that a reload, Back and a shared link all show it again.

const FIELDS = ["search", "result", "kind", "layout", "worst", "step", "tensor"];
const BOXES = ["new", "exact"];

function saveView() {
  const pairs = [
    ...FIELDS.map((id) => [id, byId(id).value]),
    ...BOXES.map((id) => [id, byId(id).checked ? "1" : ""]),
    ["row", selection?.row.name], ["column", selection?.column],
    ...[...opened].map(([key, isOpen]) => [isOpen ? "open" : "closed", key]),
  ];
  const fragment = `${new URLSearchParams(pairs.filter(([, value]) => value))}`;
  if (fragment !== location.hash.slice(1)) history.replaceState(null, "", `#${fragment}`);
}

function loadView() {
  const saved = new URLSearchParams(location.hash.slice(1));
  for (const id of FIELDS) byId(id).value = saved.get(id) ?? "";
  for (const id of BOXES) byId(id).checked = saved.has(id);
  opened.clear();
  for (const [state, key] of saved) if (state === "open" || state === "closed") opened.set(key, state === "open");
  draw({ row: saved.get("row"), column: saved.get("column") });
  scrollToOpened();
}

/** To the part that the reader opened last. */
function scrollToOpened() {
  const parts = new Map([...document.querySelectorAll("[data-key]")].map((part) => [part.dataset.key, part]));
  const [key] = [...opened].findLast(([key, isOpen]) => isOpen && parts.has(key)) ?? [];
  parts.get(key)?.scrollIntoView({ block: "start" });
}

/** An address without filters, at which these folded parts are open. Each lies within the one before. */
function linkTo(...keys) {
  return `${location.href.split("#")[0]}#${new URLSearchParams(keys.filter(Boolean).map((key) => ["open", key]))}`;
}

/** Opens a folded part that the filters keep, and goes there. */
function reveal(key) {
  opened.delete(key);
  opened.set(key, true);
  drawLists(filters());
  saveView();
  scrollToOpened();
  document.querySelector(`[data-key="${key}"] > summary`)?.focus({ preventScroll: true });
}
