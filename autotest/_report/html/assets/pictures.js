// Pictures of tensors: which rank holds what, and which elements are wrong.

const TINTS = 6;
const tuple = (numbers) => `(${numbers.join(", ")}${numbers.length === 1 ? "," : ""})`;
const span = ([start, stop]) => Array.from({ length: stop - start }, (_, at) => start + at);
const product = (lists) =>
  lists.reduce((heads, list) => heads.flatMap((head) => list.map((last) => [...head, last])), [[]]);
const isPartial = (picture) => picture.sbp.some((each) => each.startsWith("P("));

function holders(picture, index) {
  const holds = (rank) => rank.holds && index.every((at, dim) => rank.holds[dim].includes(at));
  return picture.ranks.filter(holds).map((each) => each.rank);
}

function tint(picture, ranks) {
  const shared = ranks.length > 1 && ranks.length === picture.ranks.length;
  return shared || !ranks.length ? "shared" : `tint${ranks[0] % TINTS}`;
}

function ownerLabel(picture, ranks) {
  const reduction = picture.sbp.find((each) => each.startsWith("P("))?.slice(2, -1);
  if (ranks.length > 1 && ranks.length === picture.ranks.length) return reduction === "sum" ? "Σ" : reduction ?? "all";
  return ranks.length > 3 ? `r${ranks[0]}…` : `r${ranks.join(reduction === "sum" ? "+" : ",")}`;
}

/** One table for each slice of the last two dimensions. With `only`, it is that rank's own copy. */
function grids(picture, title, values, { marked = false, only = null } = {}) {
  const spans = picture.window.map(span);
  const [rows, columns] = [spans.at(-2) ?? [null], spans.at(-1) ?? [null]];
  const wrong = new Set(marked ? picture.wrong : []);
  let number = 0;

  function cell(index) {
    const value = values?.[number];
    // Of replicas that disagree, one may well be right.
    const isWrong = wrong.has(number) && (only === null || isPartial(picture) || value !== picture.expected?.[number]);
    number += 1;
    if (only !== null && value === null) return make("td", { class: "absent" });
    const ranks = only === null ? holders(picture, index) : [only];
    const owner = make("small", {}, ownerLabel(picture, ranks));
    const about = `[${index.join(", ")}] on rank ${ranks.join(", ")}${isWrong ? ", wrong" : ""}`;
    const mark = isWrong && make("b", { "aria-label": "wrong" }, "✕");
    return make("td", { class: `${tint(picture, ranks)}${isWrong ? " wrong" : ""}`, title: about },
      owner, mark, value);
  }

  const tables = product(spans.slice(0, -2)).map((slice) => make("table", { class: values ? "values" : "" },
    slice.length > 0 && make("caption", {}, `[${slice.join(", ")}, :, :]`),
    spans.length > 0 && make("tr", {}, spans.length > 1 && make("th", {}),
      columns.map((column) => make("th", { scope: "col" }, column))),
    rows.map((row) => make("tr", {}, row !== null && make("th", { scope: "row" }, row),
      columns.map((column) => cell([...slice, row, column].filter((at) => at !== null)))))));
  return make("div", { class: "grids" }, title && make("h5", {}, title), tables);
}

function rankList(picture) {
  return make("ul", { class: "ranks" }, picture.ranks.map((each) => {
    const due = each.due_shape ? tuple(each.due_shape) : "nothing";
    const actual = each.actual_shape === undefined ? due : each.actual_shape ? tuple(each.actual_shape) : "nothing";
    const text = actual !== due ? `✕ holds ${actual}, due ${due}` : each.due_shape?.includes(0) ? `${due}, empty` : due;
    return make("li", { class: `tint${each.rank % TINTS}${actual === due ? "" : " wrong"}` },
      `rank ${each.rank}: ${text}`);
  }));
}

function remarks(picture) {
  const cut = picture.window.some(([start, stop], dim) => stop - start < picture.shape[dim]);
  const declared = picture.declared_shape && tuple(picture.declared_shape);
  const total = picture.shape.reduce((count, size) => count * size, 1);
  return [
    declared && declared !== tuple(picture.shape) && `✕ The target declares shape ${declared}.`,
    picture.wrong_count && `Wrong elements: ${picture.wrong_count} of ${total}.`,
    cut && `Shown: [${picture.window.map((each) => each.join(":")).join(", ")}].`,
    isPartial(picture) && "Ranks hold terms that are yet to be reduced.",
  ].filter(Boolean).join(" ");
}

/** An input has no values, only a layout; without `ranks` not even that is known. */
function figure(name, picture) {
  const mesh = picture.placement ? ` on ranks ${JSON.stringify(picture.placement).replaceAll(",", ", ")}` : "";
  const about = `${picture.dtype} ${tuple(picture.shape)} [${picture.sbp.join(", ")}]${mesh}`;
  const caption = make("figcaption", {}, make("b", {}, name), " ", make("code", {}, about));
  if (!picture.ranks) return make("figure", {}, caption);
  const copies = picture.ranks.filter((each) => each.values);
  const panels = [
    picture.expected && grids(picture, "Expected", picture.expected),
    picture.actual && !(copies.length && !isPartial(picture)) &&
      grids(picture, "Actual", picture.actual, { marked: true }),
    ...copies.map((each) => grids(picture, `${isPartial(picture) ? "Term" : "Actual"} on rank ${each.rank}`,
      each.values, { marked: !(picture.actual && isPartial(picture)), only: each.rank })),
  ].filter(Boolean);
  const drawable = !picture.shape.includes(0) && picture.ranks[0].holds;
  const shown = panels.length ? panels : grids(picture, picture.declared_shape ? "Due" : "", null);
  return make("figure", {}, caption, rankList(picture),
    drawable && make("div", { class: "panels" }, shown), make("p", { class: "hint" }, remarks(picture)));
}
