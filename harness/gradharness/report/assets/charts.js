// Charts for a result: the error heat map, operation counts by size, and the guards' events.

const GUARDS = { scalar_index: "◆", host_read: "●", transfer: "⇄" };

const NAMED = 6; // wrong elements that a caption names

function times(error) {
  if (error >= 1e30) return "beyond measure";
  return `${error > 1e6 ? error.toExponential(1) : Number(error.toPrecision(3)).toLocaleString("en")} times the tolerance`;
}

function heatMap({ errors, origin }, leaf) {
  const worst = errors.flat().reduce((a, b) => Math.max(a, b ?? 0), 0);
  const scale = Math.log(Math.min(Math.max(worst, 10), 1e6));
  const indexOf = (row, column) =>
    origin.map((start, axis) => start + ([column, row][origin.length - 1 - axis] ?? 0));

  const square = (error, row, column) => {
    const kind = error === null ? "unjudged" : error > 1 ? "wrong" : "right";
    const size = error === null ? "not judged" : times(error);
    const title = `${leaf ?? ""}[${indexOf(row, column).join(", ")}]: ${size}`;
    const element = el(`span.${kind}`, { title }, kind === "wrong" && "✕");
    if (kind === "wrong") element.style.opacity = 0.5 + 0.5 * Math.min(Math.log(error) / scale, 1);
    return element;
  };
  const squares = errors.map((values, row) => values.map((e, column) => square(e, row, column)));
  const named = (row, column) => `${leaf ?? ""}[${indexOf(row, column).join(", ")}]`;
  const wrong = errors.flatMap((values, row) => values.flatMap((error, column) => (error > 1 ? [named(row, column)] : [])));
  const more = wrong.length > NAMED ? ` and ${wrong.length - NAMED} more` : "";
  const hatched = errors.flat().includes(null) ? " Hatched ones were not measured, and may be wrong too." : "";
  const caption =
    `Wrong: ${wrong.slice(0, NAMED).join(", ")}${more}; the worst is ${times(worst)}. ` +
    `The squares run from ${named(0, 0)} to ${named(errors.length - 1, errors[0]?.length - 1)}.${hatched}`;
  const grid = el("div.heat", { role: "img", ariaLabel: caption }, squares);
  grid.style.setProperty("--columns", errors[0]?.length ?? 1);
  return el("figure", {}, grid, el("figcaption", {}, caption));
}

function growthChart({ dim, sizes, operations }) {
  const most = Math.max(...operations, 1);
  const rows = sizes.map((size, i) => {
    const bar = el("span.bar");
    bar.style.width = `${(75 * operations[i]) / most}%`;
    return [el("span", {}, `${dim} = ${size}`), el("span", {}, bar, operations[i])];
  });
  return el("figure", {}, el("div.growth", {}, rows), el("figcaption", {}, `Operations against ${dim}.`));
}

function timeline(result) {
  const watched = Object.keys(GUARDS).some((guard) => ["passed", "failed"].includes(result.checks[guard]));
  if (!watched && !result.events.length) return null;

  const step = (event) => {
    const at = (finding) => finding.check === event.check && (!event.file || placeOf(finding) === placeOf(event));
    const accepted = result.findings.some(at) && result.findings.filter(at).every((finding) => finding.accepted);
    const blamed = !event.note && !accepted && result.checks[event.check] === "failed";
    const excuse = event.note ? "a note" : accepted ? "accepted" : !blamed && "allowed";
    const place = event.file && `${event.file}:${event.line}`;
    return el(
      blamed ? "li.blamed" : "li",
      {},
      el("b", {}, `${GUARDS[event.check]} ${event.check}`),
      " ",
      el("code", {}, event.operation),
      event.count > 1 && `, ${event.count.toLocaleString("en")} times`,
      el("small", {}, [place, excuse].filter(Boolean).join(" · ")),
    );
  };
  const lane = (phase) => {
    const events = result.events.filter((event) => event.phase === phase);
    const driver = result.audit?.[phase];
    return el(
      "div",
      {},
      el("h4", {}, phase),
      el("ol", {}, events.length ? events.map(step) : el("li.quiet", {}, "no read or transfer seen")),
      driver &&
        el("small", {}, `driver: ${counted(driver.kernels, "kernel")}, ${driver.device_to_host} to the host, ${driver.host_to_device} to the device`),
    );
  };
  return section("Timeline", el("div.timeline", {}, lane("forward"), lane("backward")));
}
