// Plots. All positions are percentages of the frame, so a plot fits any width while its text keeps its size.

const SVG = "http://www.w3.org/2000/svg";

function shape(name, attributes, ...children) {
  const element = document.createElementNS(SVG, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children.flat(2).filter(Boolean));
  return element;
}

const percent = (number) => `${number.toFixed(3)}%`;
const extent = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

function shortNumber(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e6) ? rounded.toExponential() : String(rounded);
}

/** About five round numbers from `low` to `high`, no closer together than `least`. */
function roundNumbers(low, high, least = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(least, [1, 2, 5, 10].map((times) => times * power).find((size) => (high - low) / size <= 6));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, at) => (first + at) * gap);
}

// A scale has `at`, which maps a value to a position from 0 to 100, and `ticks`, which are pairs of a value and its label.

function linearScale(values) {
  const [least, most] = values.length ? extent(values) : [0, 1];
  // A flat curve, such as a clipped norm, must not be stretched until its rounding shows.
  const margin = Math.max((most - least) / 20, Math.abs(most) / 200) || 1;
  const [low, high] = [least - margin, most + margin];
  const ticks = roundNumbers(low, high).map((value) => [value, shortNumber(value, 8)]);
  return { at: (value) => (100 * (value - low)) / (high - low), ticks };
}

/** With `hasEnds`, zero and infinity have places of their own below and above all else. */
function logScale(values, hasEnds = false) {
  const powers = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const [least, most] = powers.length ? extent(powers) : [0, 0];
  const [low, high] = [Math.ceil(least) - 1, Math.floor(most) + 1];
  const [bottom, top] = hasEnds ? [16, values.includes(Infinity) ? 84 : 97] : [0, 100];
  const ticks = roundNumbers(low, high, 1).map((power) => [10 ** power, power ? `1e${power}` : "1"]);
  const ends = hasEnds ? [[0, "0"], ...(values.includes(Infinity) ? [[Infinity, "inf"]] : [])] : [];
  const within = (value) => bottom + ((top - bottom) * (Math.log10(value) - low)) / (high - low);
  return { at: (value) => (value === 0 ? 4 : value === Infinity ? 96 : within(value)), ticks: [...ticks, ...ends] };
}

function stepScale(steps) {
  const [first, last] = extent(steps);
  const margin = Math.max(0.5, (last - first) / 50);
  const [low, high] = [first - margin, last + margin];
  const ticks = roundNumbers(low, high, 1).filter((step) => step >= first && step <= last).map((step) => [step, count(step)]);
  return { at: (step) => (100 * (step - low)) / (high - low), ticks };
}

/** A series has a `look` and `points`, which are joined by a line if it `isLine`. A value of null breaks the line.
 * `marks` are vertical lines, each with its place `at`, a `look` and a `label`.
 * `stops` are the places that the pointer can be at. `describe` gives the text for one, and `onPick` takes a click. */
function plot({ title, x, y, series, marks = [], legend = [], stops, describe, onPick, hint = "" }) {
  const [across, down] = [(value) => percent(x.at(value)), (value) => percent(100 - y.at(value))];
  const place = ([at, value]) => `${x.at(at).toFixed(3)} ${(100 - y.at(value)).toFixed(3)}`;
  const upright = (look, at) => shape("line", { class: look, x1: across(at), x2: across(at), y1: 0, y2: "100%" });

  function path({ look, points, isLine }) {
    const isJoined = (at) => isLine && at > 0 && points[at - 1][1] !== null;
    const moves = points.map((point, at) => (point[1] === null ? "" : isJoined(at) ? `L${place(point)}` : `M${place(point)}h0`));
    return shape("path", { class: `${isLine ? "curve" : "dots"} ${look}`, d: moves.join("") });
  }

  function mark({ at, look, label }) {
    const [anchor, dx] = x.at(at) > 60 ? ["end", -4] : ["start", 4];
    const text = label && shape("text", { class: look, x: across(at), dx, y: 0, dy: -5, "text-anchor": anchor }, label);
    return [upright(`mark ${look}`, at), text];
  }

  const cursor = shape("line", { class: "cursor", y1: 0, y2: "100%", visibility: "hidden" });
  const frame = shape("svg", { class: onPick ? "frame picks" : "frame", role: "img", "aria-label": title },
    y.ticks.map(([value, label]) => [
      shape("line", { class: "rule", x1: 0, x2: "100%", y1: down(value), y2: down(value) }),
      shape("text", { x: -6, y: down(value), dy: 4, "text-anchor": "end" }, label),
    ]),
    x.ticks.map(([value, label]) => shape("text", { x: across(value), y: "100%", dy: 15, "text-anchor": "middle" }, label)),
    marks.map(mark),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", width: "100%", height: "100%" }, series.map(path)),
    cursor);
  const readout = make("p", { class: "hint readout" }, hint);

  function nearest(event) {
    const { left, width } = frame.getBoundingClientRect();
    const distance = (stop) => Math.abs(x.at(stop) - (100 * (event.clientX - left)) / width);
    return stops.reduce((best, stop) => (distance(stop) < distance(best) ? stop : best));
  }

  frame.addEventListener("pointermove", (event) => {
    const stop = nearest(event);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, across(stop));
    cursor.setAttribute("visibility", "visible");
    readout.textContent = describe(stop);
  });
  frame.addEventListener("pointerleave", () => {
    cursor.setAttribute("visibility", "hidden");
    readout.textContent = hint;
  });
  if (onPick) frame.addEventListener("click", (event) => onPick(nearest(event)));
  const keys = legend.map(([look, name]) => make("li", {}, look && make("i", { class: look }), name));
  return make("figure", { class: "plot" },
    make("figcaption", {}, make("b", {}, title), make("ul", { class: "keys" }, keys)), make("div", {}, frame), readout);
}
