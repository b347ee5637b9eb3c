// A table of tensors, each with its error against what is allowed

const LOOKS = { wrong: "silent", pending: "loud", right: "right", "not compared": "unsupported" };
const ROWS_AROUND = 150; // that are drawn on either side of the one that a table opens at

const ratioOf = ({ error, allowed }) => (error === "inf" ? Infinity : error && error / allowed);
const isMeasured = ({ error, allowed }) => error === "inf" || (typeof error === "number" && typeof allowed === "number");
const scientific = (value) => (typeof value === "number" && value ? value.toExponential(1) : String(value ?? ""));

/** On a logarithmic scale from a hundredth of what is allowed to a hundred times it, which is at the middle. */
function errorBar(tensor) {
  if (!isMeasured(tensor)) return "";
  const value = Math.max(-2, Math.min(2, Math.log10(ratioOf(tensor))));
  return make("meter", { min: -2, max: 2, low: 0, high: 0, optimum: -2, value, "aria-label": "error against allowed" });
}

function stepInWords({ step, decoding_step: decoded }) {
  if (decoded === undefined) return String(step);
  return `${decoded ? `decoding ${decoded}` : "prefill"}${step > 1 ? `, batch ${step}` : ""}`;
}

function statusesInWords(statuses) {
  return Object.keys(LOOKS).filter((status) => statuses[status]).map((status) => `${count(statuses[status])} ${status}`).join(", ");
}

/** It opens at the row `at`, and marks the row `first` as the first divergence. A row that is a text stands for rows
 * that the report lacks. */
function tensorTable(rows, first, at = first) {
  const hasLayouts = rows.some((row) => row.layout);
  const heads = ["name", "tensor", "step", "result", "against allowed", "error", "allowed", ...(hasLayouts ? ["read as"] : [])];
  const across = (look, content) => make("tr", { class: look }, make("td", { colspan: heads.length }, make("div", {}, content)));
  const scroller = table(heads, []);
  const body = scroller.querySelector("tbody");

  // A note has a line of its own, where it is in view however wide the names are.
  function lines(row) {
    if (typeof row === "string") return [across("gap", row)];
    const note = [row === first && badge("silent", "first divergence"), row.note].filter(Boolean);
    const line = make("tr", { class: note.length ? "noted" : "" },
      make("th", { scope: "row" }, row.name),
      make("td", {}, row.what), make("td", {}, stepInWords(row)),
      make("td", { class: LOOKS[row.status] ?? "" }, row.status), make("td", {}, errorBar(row)),
      [scientific(row.error), scientific(row.allowed), ...(hasLayouts ? [row.layout] : [])].map((text) => make("td", {}, text)));
    if (row === at) line.setAttribute("aria-current", true);
    return note.length ? [line, across("note", note)] : [line];
  }

  function rest(start, stop, isAbove) {
    if (start >= stop) return [];
    const line = across("gap", button(`Show ${isAbove ? "earlier" : "later"} rows (${count(stop - start)} left)`, () => {
      const [from, to] = isAbove ? [Math.max(start, stop - 2 * ROWS_AROUND), stop] : [start, Math.min(stop, start + 2 * ROWS_AROUND)];
      line.replaceWith(...rest(start, from, true), ...rows.slice(from, to).flatMap(lines), ...rest(to, stop, false));
      scroller.focus({ preventScroll: true });
    }));
    return [line];
  }

  const start = Math.max(rows.indexOf(at) - ROWS_AROUND, 0);
  const stop = Math.min(start + 2 * ROWS_AROUND, rows.length);
  body.append(...rest(0, start, true), ...rows.slice(start, stop).flatMap(lines), ...rest(stop, rows.length, false));
  scroller.classList.add("tensors");
  // It has no height to scroll in until it is on the page.
  queueMicrotask(() => {
    const line = body.querySelector("[aria-current]");
    if (line) scroller.scrollTop = line.offsetTop - 3 * line.offsetHeight;
  });
  return scroller;
}
