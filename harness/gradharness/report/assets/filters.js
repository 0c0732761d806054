// Filtering results, in the matrix and in the side list. `data.rows` is in the table's order.

const form = byId("filters");
const controls = [...form.elements].filter((control) => control.name && control.name !== "view");
const rowElements = [...document.querySelectorAll("tr.case")];
const rows = data.rows.map((row, i) => ({ ...row, results: row.cells.flat(), element: rowElements[i] }));

const places = new Map(); // by address
for (const row of rows) {
  row.cells.forEach((cell, column) => {
    for (const result of cell) places.set(result.address, { result, cell, row, column });
  });
}
const linkAt = (row, column) => row.element.cells[column + 1]?.firstElementChild;
const addressIn = (fragment) => new URLSearchParams(fragment.slice(1)).get("result");

const checksIn = ({ outcome, findings, failed }) =>
  outcome === "passed" ? findings.map(({ check }) => `caught:${check}`) : failed;

function searchable(result, row) {
  const { name, title, file, line, tags, source, description } = row.case;
  const ofFinding = (f) => [f.check, f.message, placeOf(f), f.text, f.leaf, f.related && placeOf(f.related)];
  const own = [result.name, result.backend, result.outcome, result.reason, result.change?.kind, result.findings.map(ofFinding)];
  result.words ??= [name, title, `${file}:${line}`, tags, source, description, own].flat(4).join("\n").toLowerCase();
  return result.words;
}

const TESTS = {
  q: (result, query, row) => query.toLowerCase().split(/\s+/).every((word) => searchable(result, row).includes(word)),
  backend: (result, backend) => result.backend === backend,
  outcome: (result, outcome) => result.outcome === outcome,
  check: (result, check) => checksIn(result).includes(check),
  tag: (_, tag, row) => row.case.tags.includes(tag),
  failing: (result) => result.fails_run,
  changed: (result) => Boolean(result.change),
};

function offerChoices() {
  const results = rows.flatMap((row) => row.results);
  const options = (values) => unique(values).sort().map((value) => new Option(value.replace("caught:", ""), value));
  const group = (label, values) => values.length > 0 && el("optgroup", { label }, options(values));
  const checks = results.flatMap(checksIn);
  const groups = [
    group("Failed", checks.filter((check) => !check.startsWith("caught:"))),
    group("Caught a bug", checks.filter((check) => check.startsWith("caught:"))),
  ];
  form.elements.check.append(...groups.filter(Boolean));
  form.elements.backend.append(...options(results.map(({ backend }) => backend)));
  form.elements.outcome.append(...options(results.map(({ outcome }) => outcome)));
  form.elements.tag.append(...options(rows.flatMap((row) => row.case.tags)));
  form.hidden = false;
}

function readFilters() {
  const value = (control) => (control.type === "checkbox" ? (control.checked ? "1" : "") : control.value);
  return controls.map((control) => [control.name, value(control)]).filter(([, chosen]) => chosen);
}

function writeFilters(state) {
  form.elements.view.value = state.get("view") === "lines" ? "lines" : "matrix";
  for (const control of controls) {
    const value = state.get(control.name) ?? "";
    // A link from another run may name a check or tag that this run lacks.
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(new Option(value, value));
    }
    if (control.type === "checkbox") control.checked = !["", "0", "false", "no", "off"].includes(value);
    else control.value = value;
    if (control.options) control.hidden = control.options.length < 2;
  }
}

// One result has to pass every filter, so that "jax" and "known" mean JAX's known failures.
function applyFilters() {
  const filters = readFilters();
  for (const { result, row } of places.values()) {
    result.matches = filters.every(([name, value]) => TESTS[name]?.(result, value, row) ?? row.flags.includes(name));
  }
  const byLine = form.elements.view.value === "lines";
  const [shownRows, shownLines] = [filterMatrix(), byLine ? showLines() : 0];
  const [shown, all, noun] = byLine ? [shownLines, data.lines.length, "line"] : [shownRows, rows.length, "row"];
  filterOverview(filters.length > 0);
  byId("matrix").hidden = byLine;
  byId("lines").hidden = !byLine;
  byId("shown").value = `${filters.length ? `${shown.toLocaleString("en")} of ` : ""}${counted(all, noun)}`;
  byId("nothing").hidden = shown > 0;
}

const anyMatch = (results) => results.some((result) => result.matches);

function filterMatrix() {
  for (const row of rows) {
    row.element.toggleAttribute("hidden", !anyMatch(row.results));
    if (!row.element.hidden) row.cells.forEach((cell, i) => linkAt(row, i)?.classList.toggle("faint", !anyMatch(cell)));
  }
  let folder;
  for (const body of byId("matrix").tBodies) {
    const count = body.querySelectorAll(".case:not([hidden])").length;
    if (body.matches(".folder")) folder = body;
    body.style.setProperty("--rows", count);
    body.hidden = count === 0;
    if (count > 0) folder.hidden = false;
  }
  return rows.filter((row) => !row.element.hidden).length;
}

function filterOverview(filtering) {
  const linked = (element) => [...element.querySelectorAll('a[href^="#result="]')].map((a) => places.get(addressIn(a.hash))?.result ?? {});
  for (const element of byId("overview").querySelectorAll("section, li, li details, .result")) {
    const results = linked(element);
    if (results.length === 0) continue;
    element.hidden = filtering && !anyMatch(results);
    const fold = element.matches("section") ? element.firstElementChild : element;
    if (filtering && fold.matches("details")) fold.open = true;
  }
  for (const count of byId("overview").querySelectorAll("h2 small")) {
    const results = linked(count.closest("section"));
    count.dataset.all ??= count.textContent;
    const part = filtering && results.length > 0 ? `${results.filter(({ matches }) => matches).length} of ` : "";
    count.textContent = part + count.dataset.all;
  }
}
