// The panel with the details of one result.

const CONTEXT = 2; // lines shown on each side of a blamed line
const BODY = 6; // lines shown after a blamed def or decorator
const STATUS_MARKS = { ...data.marks, not_applicable: "–" };

const badge = (status, text = status) => el(`span.badge.${status}`, {}, `${STATUS_MARKS[status]} ${text}`);

const isCall = ({ kind }) => !["example", "fuzz", "bug"].includes(kind);

const closeButton = () => el("button", { id: "close", ariaLabel: "Close", title: "Close (Esc)" }, "✕");

function detailOf(result, cell, info) {
  const newFirst = result.findings.toSorted((a, b) => Boolean(a.accepted) - Boolean(b.accepted));
  const shownFindings = newFirst.map((finding, i, all) =>
    findingOf(finding, info, result, all[i + 1]?.check !== finding.check || all[i + 1].fault !== finding.fault),
  );
  return [
    heading(result, cell, info),
    result.reason && el("p.reason", {}, linkOrText(result.reason)),
    shownFindings,
    result.rerun && section("Rerun", copyable(result.rerun, "the command")),
    result.change?.kind === "regressed" && bisectHint(result),
    checksOf(result),
    result.leaves.length > 0 && leavesOf(result),
    timeline(result),
    result.fuzz && fuzzOf(result.fuzz),
    caseOf(info, result),
  ];
}

function heading(result, cell, info) {
  const tab = (other) =>
    el(
      `a.badge.${other.outcome}`,
      { href: `#result=${encodeURIComponent(other.address)}`, ariaCurrent: String(other === result) },
      `${data.marks[other.outcome]} ${other.kind}${other.bug ? ` ${other.bug}` : ""}${isCall(other) ? other.name.slice(info.name.length) : ""}`,
    );
  const { change } = result;
  const facts = [
    result.device !== "none" && `on ${result.device === "sim" ? "a simulated device" : result.device}`,
    result.seconds > 0 && `${result.seconds} s`,
    change?.was && `was ${change.was}`,
  ];
  return el(
    "header",
    {},
    el("h2", {}, result.name),
    el("p", {}, info.title),
    el(
      "p",
      {},
      badge(result.outcome),
      change && el(`span.flag.is-${change.kind}`, {}, change.kind),
      el("small", {}, facts.filter(Boolean).join(" · ")),
      info.text && el("button.jump", { onclick: () => byId("source").scrollIntoView() }, "Source"),
    ),
    cell.length > 1 && el("nav", { ariaLabel: "Items of this cell" }, cell.map(tab)),
  );
}

function findingOf(finding, info, result, lastOfItsCheck) {
  const expected = result.outcome === "passed";
  const ours = finding.fault === "harness";
  const advice = data.advice[ours ? "harness" : finding.check];
  const where = [`${finding.phase} pass`, finding.leaf && `leaf ${finding.leaf}`, finding.accepted && `accepted: ${finding.accepted}`];
  const isNew = result.change?.findings.includes(result.findings.indexOf(finding));
  const { related } = finding;
  return el(
    finding.accepted ? "article.known" : expected ? "article.expected" : "article",
    {},
    el("h3", {}, ours ? "a fault in gradharness" : finding.check, el("small", {}, where.filter(Boolean).join(" · ")), isNew && [" ", el("span.flag.is-regressed", {}, "new")]),
    el("p.message", {}, finding.message),
    !ours && finding.file && el("small", {}, placeOf(finding)),
    !ours && excerpt(finding, info),
    !ours && related && [el("small", {}, `${related.role} ${placeOf(related)}`), excerpt(related, info)],
    finding.error_map && heatMap(finding.error_map, finding.leaf),
    finding.growth && growthChart(finding.growth),
    lastOfItsCheck && facts({ "Usual cause": inlineCode(advice.cause), "Way out": inlineCode(advice[result.kind]) }),
  );
}

const inlineCode = (text) => text.split("`").map((part, i) => (i % 2 ? el("code", {}, part) : part));

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value?.length !== 0 && value);
  return el("dl", {}, known.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

const linesOf = (info) => (info.text ? info.text.trimEnd().split(/\r?\n/) : []);

function excerpt(finding, info) {
  const lines = linesOf(info);
  const at = finding.line - info.line;
  if (finding.file !== info.file || lines[at] === undefined) {
    return finding.text && listing([finding.text], finding.line, [finding.line]);
  }
  const start = Math.max(at - CONTEXT, 0);
  const after = /^\s*(@|def )/.test(lines[at]) ? BODY : CONTEXT;
  return listing(lines.slice(start, at + after + 1), info.line + start, [finding.line]);
}

function listing(lines, firstNumber, blamed) {
  const indent = Math.min(...lines.filter((line) => line.trim()).map((line) => line.search(/\S/)));
  const rows = lines.map((line, i) => {
    const row = el(blamed.includes(firstNumber + i) ? "mark" : "span", {}, `${line.slice(indent)}\n`);
    row.dataset.line = firstNumber + i;
    return row;
  });
  return el("pre.listing", {}, el("code", {}, rows));
}

function checksOf({ checks, remarks }) {
  const statuses = Object.entries(checks);
  if (!statuses.length) return null;
  const order = Object.keys(STATUS_MARKS);
  const groups = unique(Object.values(checks)).sort((a, b) => order.indexOf(a) - order.indexOf(b));
  const named = (status) => statuses.filter(([, s]) => s === status).map(([check]) => badge(status, check));
  const remark = (message) => {
    const concerned = remarks.filter((other) => other.message === message).map((other) => other.check);
    return el("li", {}, el("b", {}, unique(concerned).join(", ")), `: ${message}`);
  };
  return section(
    "Checks",
    facts(Object.fromEntries(groups.map((status) => [status.replace("_", " "), named(status)]))),
    el("ul.remarks", {}, unique(remarks.map(({ message }) => message)).map(remark)),
  );
}

function leavesOf({ leaves, findings }) {
  const aspects = ({ device, dtype, shape }) => [device ?? "no device", dtype, `[${shape.join(", ")}]`];
  const blamed = findings.map((finding) => finding.leaf);
  const row = ({ path, input, gradient, verdict }) => {
    const given = aspects(input);
    const compared = (aspect, i) => (aspect === given[i] ? `${aspect} ` : [el("mark", {}, `≠ ${aspect}`), " "]);
    return el(
      "tr",
      {},
      el("td", {}, blamed.includes(path) ? el("mark", {}, path) : path),
      el("td", {}, given.join(" ")),
      el("td", {}, gradient ? aspects(gradient).map(compared) : "none"),
      el("td", {}, verdict && verdict !== "right" ? el("mark", {}, verdict) : (verdict ?? "")),
    );
  };
  return section("Leaves", table(["leaf", "input", "gradient", "numbers"], leaves.map(row)));
}

function fuzzOf(fuzz) {
  const sizes = Object.entries(fuzz.sizes).map(([dim, drawn]) => [`dim ${dim}`, drawn.join(", ")]);
  const draws = `${fuzz.draws}${fuzz.undecided ? `, of which ${fuzz.undecided} undecided` : ""}`;
  return section(
    "Fuzzing",
    facts({ draws, ...Object.fromEntries(sizes), layouts: fuzz.layouts.join(", "), dtypes: fuzz.dtypes.join(", ") }),
    fuzz.shrunk_case && [
      el("h4", {}, "Smallest failing draw ", el("small", {}, fuzz.shrunk_file)),
      copyable(fuzz.shrunk_case, "the shrunk case"),
    ],
  );
}

function bisectHint(result) {
  if (isCall(result)) {
    const command = `git bisect start HEAD GOOD_COMMIT && git bisect run ${result.rerun}`;
    return result.rerun && section("Find the cause", copyable(command, "the bisect command"));
  }
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const upgrade = data.upgrades.find(({ name }) => name.startsWith(result.backend));
  const range = upgrade
    ? ["--package", upgrade.name, "--good", upgrade.before, "--bad", upgrade.after]
    : ["--good", "GOOD_COMMIT", "--bad", "HEAD"];
  const fuzzing = result.fuzz ? ["--grad-fuzz", `${result.fuzz.draws}`] : [];
  const seed = data.seed ? ["--grad-seed", `${data.seed}`] : [];
  const words = ["gradharness", "bisect", result.change.target, "--grad-backend", result.backend, ...range, ...fuzzing, ...seed];
  return result.kind !== "bug" && section("Find the cause", copyable(words.map(quoted).join(" "), "the bisect command"));
}

function caseOf(info, result) {
  const lines = result.findings.filter(({ fault }) => fault !== "harness").flatMap((finding) => [finding, finding.related]);
  const blamed = lines.filter((line) => line?.file === info.file).map(({ line }) => line);
  const whole = section(
    isCall(result) ? "Test" : "Case",
    info.description && el("p.message", {}, info.description.trim()),
    facts({ file: info.file, source: info.source && linkOrText(info.source), tags: info.tags.join(", ") }),
    info.text && listing(linesOf(info), info.line, blamed),
  );
  return Object.assign(whole, { id: "source" });
}
