// Findings, by their causes

const NAMED_AT_ONCE = 6;
const isOfScript = data.view === "run" || data.view === "search";

/** "ranks 0, 1", and "ranks 0 to 63" for a long run of them. */
function ranksInWords(ranks) {
  const isRange = ranks.length > 4 && ranks.every((rank, at) => rank === ranks[0] + at);
  return `${ranks.length > 1 ? "ranks" : "rank"} ${isRange ? `${ranks[0]} to ${ranks.at(-1)}` : ranks.join(", ")}`;
}

function headline({ kind, op, step }) {
  return `${kind} finding${op ? ` in ${op}` : ""}${Number.isInteger(step) ? `, step ${count(step)}` : ""}`;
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
function issueText(finding) {
  const { message, cause, script, command, repro_ranks: ranks } = finding;

  function fenced(text, language = "text") {
    const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((run) => run.length)) + 1);
    return `${fence}${language}\n${text.trimEnd()}\n${fence}`;
  }
  const where = cause && [cause.summary, strategyOf(cause), cause.source].filter(Boolean).join("\n");
  const runs = data.facts.filter(([name]) => data.run && ["run", "reference"].includes(name)).map((fact) => fact.join(": "));
  return [
    "### What goes wrong",
    fenced(`${headline(finding)}\n${message.replace(/\S*[/\\](site|dist)-packages[/\\]/g, "")}`),
    ...(where ? ["### Cause", fenced(where)] : []),
    ...(script ? ["### Script", `Run it with \`torchrun --nproc_per_node ${ranks ?? data.ranks} repro.py\`.`, fenced(script, "python")] : []),
    ...(command || runs.length ? ["### How to see it", fenced(command ?? runs.join("\n"))] : []),
    "### Versions",
    fenced(data.versions.join("\n")),
  ].join("\n\n");
}

const strategyOf = (cause) => [cause.op, cause.strategy].filter(Boolean).join(" ");

function findingPart(finding) {
  const facts = definitions([
    ["call", finding.call],
    [data.search ? "found in" : "test", !data.run && finding.test],
    ["on", finding.ranks?.length && ranksInWords(finding.ranks)],
    ["factor", finding.factor && `the wrong tensor is ${shortNumber(finding.factor, 6)} times the right one`],
    ["strategy", finding.cause && strategyOf(finding.cause)],
    ["source", finding.cause?.source],
    ["seen in", !isOfScript && !finding.of_model && finding.seen_in?.join(", ")],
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
    finding.command && make("div", { class: "command" }, make("h5", {}, "This command shows it alone"), copyable(finding.command)),
    scriptPart(finding),
    folded({ class: "issue" }, "Issue text", () => copyable(issueText(finding))),
    finding.replay && folded({}, "Replay token", () => make("pre", { class: "message" }, finding.replay)));
}

function groupButtons(group) {
  const address = linkTo(group.cause, group.key);
  const holder = make("code", { hidden: "" }, address);
  const [{ test, step }] = group.findings;
  const showTensors = () => {
    showStep(step === openingStep() ? "" : step);
    byId("tensors").scrollIntoView();
  };
  return make("p", { class: "buttons" }, copyButton("Copy link", address, holder),
    !group.layout && modelTests.has(test) && button("Show its layers", () => reveal(testKeys.get(test))),
    tensorsByStep.has(step) && button("Show its step's tensors", showTensors), holder);
}

/** An op's group has the layout class that it was shrunk to, and may be listed for another that it was first seen in. */
function layoutTags(group) {
  const { layout } = filters();
  const isWanted = (name) => (!layout || isOfKind(name, layout)) && (!selection?.column || inColumn(name, selection.column));
  const others = isWanted(group.layout) ? [] : group.seen_in.filter(isWanted);
  const isBackward = group.findings.every((finding) => finding.in_backward);
  return [group.layout, others.length > 0 && `also seen in ${others.join(", ")}`, isBackward && "backward"];
}

function placeTags({ of_model: ofModel, test, step, settings }) {
  const needed = settings ? settingsInWords(settings) : [];
  return [ofModel && test, ...needed, settings && !needed.length && "with the first values", Number.isInteger(step) && `step ${count(step)}`];
}

function groupPart(group, open) {
  const tags = [...(group.layout ? layoutTags(group) : placeTags(group.findings[0])), group.known && "known"];
  const summary = [
    badge(group.result, `${RESULTS[group.result].sign} ${group.kind}`),
    group.op && make("code", {}, opName(group.op)),
    ...tags.filter(Boolean).map(tag),
    group.findings.length > 1 && make("span", { class: "dim" }, plural(group.findings.length, "finding")),
  ];
  return folded({ class: "group" }, summary, () => [...group.findings.map(findingPart), groupButtons(group)], open, group.key);
}

const findingsIn = (groups) => groups.reduce((total, group) => total + group.findings.length, 0);
const reachOf = (groups) => [...new Set(groups.flatMap((group) => group.findings.map((finding) => finding.place)))];

/** Pairs of "silent" or "loud" and how many findings are so. */
function countsByResult(groups) {
  const counts = ["silent", "loud"].map((result) => [result, findingsIn(groups.filter((group) => group.result === result))]);
  return counts.filter(([, findings]) => findings);
}

function causePart(groups, open) {
  const [{ cause }, reach] = [groups[0].findings[0], reachOf(groups)];
  const more = reach.length > NAMED_AT_ONCE ? ` and ${reach.length - NAMED_AT_ONCE} more` : "";
  const summary = [
    ...countsByResult(groups).map(([result, findings]) => badge(result, `${RESULTS[result].sign} ${count(findings)} ${result}`)),
    make("b", {}, cause.summary ?? strategyOf(cause)),
    groups.every((group) => group.known) && tag("known"),
    make("code", { class: "dim" }, [cause.id, cause.source].filter(Boolean).join("  ")),
    make("code", {}, reach.slice(0, NAMED_AT_ONCE).join(", ") + more),
  ];
  return folded({ class: "cause" }, summary, () => groups.map((group, at) => groupPart(group, !at)), open, cause.id);
}

const SECTIONS = ["Silently wrong", "Loud", "Known"];

function sectionOf(groups) {
  const fresh = groups.filter((group) => !group.known);
  return SECTIONS[!fresh.length ? 2 : fresh.some((group) => group.result === "silent") ? 0 : 1];
}

/** Lists of groups, one for each cause or for a group without any. A script's stay in the order of cause and effect. */
function byCause(groups) {
  const lists = [...grouped(groups, (group) => group.cause ?? group).values()];
  return isOfScript ? lists : lists.sort((a, b) => SECTIONS.indexOf(sectionOf(a)) - SECTIONS.indexOf(sectionOf(b)));
}

function findingsInWords(groups, entries) {
  const kinds = countsByResult(groups).map(([result, findings]) => `${count(findings)} ${result}`).join(", ");
  const causes = entries.filter(([group]) => group.cause).length;
  const without = findingsIn(groups.filter((group) => !group.cause));
  const total = share(findingsIn(groups), findingsIn(data.groups));
  return [
    kinds && groups.length < data.groups.length ? `${total}: ${kinds}` : kinds || total,
    causes > 0 && `; ${plural(causes, "cause")}`,
    causes > 0 && without > 0 && `, and ${plural(without, "finding")} without one`,
  ].filter(Boolean).join("");
}

function drawFindings(groups) {
  const entries = byCause(groups);
  const hasCauses = data.groups.some((group) => group.cause);

  function parts(own, at) {
    const [{ cause }, before] = [own[0], entries[at - 1]];
    const startsSection = !before || sectionOf(before) !== sectionOf(own);
    return [
      !isOfScript && startsSection && make("h3", {}, sectionOf(own)),
      hasCauses && !cause && (startsSection || before[0].cause) && make("h4", {}, "No cause is known for these"),
      cause ? causePart(own, entries.length === 1) : groupPart(own[0], at === 0),
    ];
  }

  fillList(byId("groups"), entries, parts, (own) => own.flatMap((group) => [group.cause, group.key]));
  if (!groups.length) byId("groups").append(make("p", { class: "hint" }, data.groups.length ? "No finding here." : "None."));
  byId("finding-count").textContent = findingsInWords(groups, entries);
}
