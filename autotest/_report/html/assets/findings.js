// Findings, by their causes

const NAMED_AT_ONCE = 6;

function button(text, action) {
  const element = make("button", { type: "button" }, text);
  element.addEventListener("click", () => action(element));
  return element;
}

/** Its content is built when it is first opened, which keeps a long list quick. With a `key`, the address
 * remembers what the reader has done with it. */
function folded(attributes, summary, content, open = false, key = attributes.id) {
  const details = make("details", attributes, make("summary", {}, summary));
  const fill = () => details.open && details.children.length === 1 && details.append(make("div", {}, content()));
  let wasOpen = opened.get(key) ?? open;
  details.addEventListener("toggle", () => {
    fill();
    if (!key || details.open === wasOpen) return;
    opened.set(key, wasOpen = details.open);
    saveView();
  });
  details.open = wasOpen;
  fill();
  return details;
}

function copyable(text, ...buttons) {
  const code = make("pre", { tabindex: 0 }, text);
  const copy = button("Copy", async (element) => {
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    element.textContent = copied ? "Copied" : "Selected";
  });
  return [make("p", {}, copy, buttons.flatMap((each) => [" ", each])), code];
}

function scriptPart(finding) {
  if (finding.script === undefined) {
    const why = finding.script_note ?? (finding.no_repro_because && `No script: ${finding.no_repro_because}.`);
    return why && make("p", { class: "hint" }, why);
  }
  const name = finding.repro.split(/[\\/]/).at(-1);
  return folded({ class: "script" }, `Script: ${name}`, () => {
    const address = URL.createObjectURL(new Blob([finding.script], { type: "text/x-python" }));
    return copyable(finding.script, button("Save", () => make("a", { href: address, download: name }).click()));
  }, false, name);
}

/** In Markdown. A fence is longer than any run of backticks within it, so that text stays text. */
function issueText({ kind, op, message, cause, script, repro_ranks: ranks }) {
  function fenced(text, language = "text") {
    const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((run) => run.length)) + 1);
    return `${fence}${language}\n${text.trimEnd()}\n${fence}`;
  }
  const where = cause && [cause.summary, strategyOf(cause), cause.source].filter(Boolean).join("\n");
  return [
    "### What goes wrong",
    fenced(`${kind} finding in ${op}\n${message.replace(/\S*[/\\](site|dist)-packages[/\\]/g, "")}`),
    ...(where ? ["### Cause", fenced(where)] : []),
    ...(script ? ["### Script", `Run it with \`torchrun --nproc_per_node ${ranks ?? data.ranks} repro.py\`.`, fenced(script, "python")] : []),
    "### Versions",
    fenced(data.versions.join("\n")),
  ].join("\n\n");
}

const strategyOf = (cause) => [cause.op, cause.strategy].filter(Boolean).join(" ");

function definitions(pairs) {
  return pairs.filter(([, value]) => value).map(([name, value]) =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value)));
}

function findingPart(finding) {
  const facts = definitions([
    ["call", finding.call],
    ["test", finding.test],
    ["on", finding.ranks?.length && `${finding.ranks.length > 1 ? "ranks" : "rank"} ${finding.ranks.join(", ")}`],
    ["strategy", finding.cause && strategyOf(finding.cause)],
    ["source", finding.cause?.source],
    ["seen in", finding.seen_in?.join(", ")],
    ["known", finding.known && (finding.reason || "yes")],
    ["note", finding.reproduces === false && "it did not fail when its case ran again, so it is not shrunk"],
    ["run", finding.repro && `torchrun --nproc_per_node ${finding.repro_ranks ?? data.ranks} ${finding.repro}`],
  ]);
  const title = finding.picture?.title ?? { gradient: "a gradient" }[finding.kind] ?? "the wrong tensor";
  const name = title.replace(/^(a|the) /, (article) => article[0].toUpperCase() + article.slice(1));
  return make("article", {},
    make("pre", { class: "message" }, finding.message),
    finding.picture && figure(name, finding.picture),
    make("div", { class: "inputs" }, finding.inputs.map((each, at) => figure(`Input ${finding.input_names?.[at] ?? at}`, each))),
    make("dl", {}, facts),
    scriptPart(finding),
    folded({ class: "issue" }, "Issue text", () => copyable(issueText(finding))),
    finding.replay && folded({}, "Replay token", () => make("pre", { class: "message" }, finding.replay)));
}

/** It has the layout class that it was shrunk to, and may be listed for another that it was first seen in. */
function groupPart(group, open) {
  const { layout } = filters();
  const isWanted = (each) => (!layout || isOfKind(each, layout)) && (!selection?.column || inColumn(each, selection.column));
  const others = isWanted(group.layout) ? [] : group.seen_in.filter(isWanted);
  const summary = [
    make("span", { class: `badge ${group.result}` }, `${RESULTS[group.result].sign} ${group.kind}`),
    make("code", {}, opName(group.op)),
    make("span", { class: "tag" }, group.layout),
    others.length > 0 && make("span", { class: "tag" }, `also seen in ${others.join(", ")}`),
    group.findings.every((each) => each.in_backward) && make("span", { class: "tag" }, "backward"),
    group.known && make("span", { class: "tag" }, "known"),
    group.findings.length > 1 && make("span", { class: "dim" }, plural(group.findings.length, "finding")),
  ];
  return folded({ class: "group" }, summary, () => group.findings.map(findingPart), open, group.key);
}

const reachOf = (groups) => [...new Set(groups.flatMap((group) => group.findings.map((each) => each.place)))];

function causePart(groups, open) {
  const [{ cause }, reach] = [groups[0].findings[0], reachOf(groups)];
  const more = reach.length > NAMED_AT_ONCE ? ` and ${reach.length - NAMED_AT_ONCE} more` : "";
  const summary = [
    make("span", { class: `badge ${groups[0].result}` }, `${RESULTS[groups[0].result].sign} ${plural(findingsIn(groups), "finding")}`),
    make("b", {}, cause.summary ?? strategyOf(cause)),
    groups.every((group) => group.known) && make("span", { class: "tag" }, "known"),
    make("code", { class: "dim" }, [cause.id, cause.source].filter(Boolean).join("  ")),
    make("code", {}, reach.slice(0, NAMED_AT_ONCE).join(", ") + more),
  ];
  return folded({ class: "cause" }, summary, () => groups.map((group, at) => groupPart(group, !at)), open, cause.id);
}

/** Lists of groups, one for each cause or for a group without any. Silent and new first, then by reach. */
function byCause(groups) {
  const lists = [...grouped(groups, (group) => group.cause ?? group).values()];
  const order = ([first, ...rest]) =>
    [first.result !== "silent", first.known, !first.cause, first.cause ? -reachOf([first, ...rest]).length : 0];
  const keys = new Map(lists.map((list) => [list, order(list)]));
  return lists.sort((a, b) => keys.get(a).map((key, at) => key - keys.get(b)[at]).find(Boolean) ?? 0);
}

function drawSelection() {
  byId("selection").hidden = !selection;
  if (!selection) return;
  const { row, column } = selection;
  const counts = [countsIn(row.cells, column), countsIn(row.backward, column)];
  const [words, isDeclined] = [bothInWords(...counts), counts.some((each) => "unsupported" in each)];
  byId("selection").replaceChildren(make("code", {}, row.op), `${column ? `, ${column}` : ""}: ${words} `,
    button("Show all", () => {
      pick(null);
      byId("findings-title").focus();
    }), ...(isDeclined ? row.why.map((why) => make("span", { class: "why" }, why)) : []));
}

function drawFindings(matching) {
  const groups = matching.filter((group) => !selection || (group.op === selection.row.op &&
    (!selection.column || group.seen_in.some((layout) => inColumn(layout, selection.column)))));
  const [list, entries] = [byId("groups"), byCause(groups)];
  const isOnlyOne = entries.length === 1;
  const entryPart = (own, isFirst) => (own[0].cause ? causePart(own, isOnlyOne) : groupPart(own[0], isFirst));

  function extend(start) {
    const stop = start + GROUPS_AT_ONCE;
    const parts = entries.slice(start, stop).map((own, at) => entryPart(own, start + at === 0));
    list.append(...parts);
    if (start) parts[0].firstChild.focus();
    if (stop >= entries.length) return;
    list.append(button(`Show more (${count(entries.length - stop)} left)`, (element) => {
      element.remove();
      extend(stop);
    }));
  }

  list.replaceChildren();
  extend(0);
  if (!groups.length) list.append(make("p", { class: "hint" }, data.groups.length ? "No finding here." : "None."));
  const causes = entries.filter((own) => own[0].cause).length;
  byId("finding-count").textContent = share(findingsIn(groups), findingsIn(data.groups)) +
    (causes ? `, with ${plural(causes, "cause")}` : "");
  drawSelection();
}

const findingsIn = (groups) => groups.reduce((total, group) => total + group.findings.length, 0);
