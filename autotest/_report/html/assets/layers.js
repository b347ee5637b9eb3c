// The error of a parallel model, layer by layer

const LOOKS = { wrong: "silent", pending: "loud", right: "right", "not compared": "unsupported" };

/** On a logarithmic scale from a hundredth of what is allowed to a hundred times it, which is at the middle. */
function errorBar({ error, allowed }) {
  if (error === null) return "";
  const ratio = error === "inf" ? Infinity : error && error / allowed;
  const value = Math.max(-2, Math.min(2, Math.log10(ratio)));
  return make("meter", { min: -2, max: 2, low: 0, high: 0, optimum: -2, value, "aria-label": "error against allowed" });
}

function layerTable(layers) {
  const heads = ["layer", "tensor", "step", "result", "against allowed", "error", "allowed", "read as", "note"];
  const number = (value) => (typeof value === "number" ? value.toExponential(1) : value ?? "");
  const row = (layer) => make("tr", {},
    make("th", { scope: "row" }, layer.name), make("td", {}, layer.what), make("td", {}, String(layer.step)),
    make("td", { class: LOOKS[layer.status] ?? "" }, layer.status), make("td", {}, errorBar(layer)),
    [number(layer.error), number(layer.allowed), layer.layout].map((each) => make("td", {}, each)),
    make("td", { class: "why" }, layer.note));
  return make("div", { class: "scroller", tabindex: 0 }, make("table", {},
    make("thead", {}, make("tr", {}, heads.map((head) => make("th", { scope: "col" }, head)))),
    make("tbody", {}, layers.map(row))));
}

function drawModels({ found }) {
  let unfolded = 0;
  byId("models").replaceChildren(...data.models.flatMap(({ test, model, mesh, layers, coverage }, number) => {
    const shown = layers.filter((layer) => found(`${test}\n${model}\n${layer.name}\n${layer.status}`.toLowerCase()));
    const counts = ["wrong", "not compared"].map((status) => [layers.filter((each) => each.status === status).length, status]);
    const about = [test, plural(layers.length, "tensor"), ...counts.filter(([n]) => n).map((pair) => pair.join(" "))];
    if (coverage) about.push(coverage);
    const axes = Object.entries(mesh).map((pair) => pair.join("=")).join(", ");
    const heading = make("h2", {}, `${model} on ${axes}, layer by layer `, make("span", {}, about.join(" · ")));
    const id = `model${number}`;
    const open = counts[0][0] > 0 && unfolded++ < 3;
    return shown.length ? [folded({ id }, heading, () => layerTable(shown), open)] : [];
  }));
}
