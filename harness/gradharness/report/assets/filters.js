// Filtering the matrix. `data.rows` and the table's rows are in the same order.

const form = byId("filters");
const controls = [...form.elements].filter((control) => control.name);
const rowElements = [...document.querySelectorAll("tr.case")];

const rows = data.rows.map((row, i) => {
  const results = row.cells.flat();
  const caught = results.filter((result) => result.outcome === "passed").flatMap((result) => result.findings);
  const checks = [...results.flatMap((result) => result.failed), ...caught.map(({ check }) => `caught:${check}`)];
  return { ...row, results, checks, element: rowElements[i] };
});

function searchable(row) {
  const { name, title, file, tags, source, description } = row.case;
  const ofResult = (r) => [r.name, r.outcome, r.reason, r.failed, r.findings.map((f) => f.message)];
  row.text ??= [name, title, file, tags, source, description, row.results.map(ofResult)].flat(3).join("\n").toLowerCase();
  return row.text;
}

function offerChoices() {
  const checks = unique(rows.flatMap((row) => row.checks)).sort();
  const group = (label, values) =>
    values.length > 0 && el("optgroup", { label }, values.map((value) => new Option(value.replace("caught:", ""), value)));
  const groups = [
    group("Failed", checks.filter((check) => !check.startsWith("caught:"))),
    group("Caught a bug", checks.filter((check) => check.startsWith("caught:"))),
  ];
  form.elements.check.append(...groups.filter(Boolean));
  for (const tag of unique(rows.flatMap((row) => row.case.tags)).sort()) form.elements.tag.append(new Option(tag, tag));
  form.hidden = false;
}

function readFilters() {
  const value = (control) => (control.type === "checkbox" ? (control.checked ? "1" : "") : control.value);
  return controls.map((control) => [control.name, value(control)]).filter(([, chosen]) => chosen);
}

function writeFilters(state) {
  for (const control of controls) {
    const value = state.get(control.name) ?? "";
    // A link from another run may name a check or tag that this run lacks.
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(new Option(value, value));
    }
    if (control.type === "checkbox") control.checked = Boolean(value);
    else control.value = value;
  }
}

function applyFilters() {
  const tests = {
    q: (row, query) => query.toLowerCase().split(/\s+/).every((word) => searchable(row).includes(word)),
    check: (row, check) => row.checks.includes(check),
    tag: (row, tag) => row.case.tags.includes(tag),
  };
  const filters = readFilters();
  const passes = (row) => filters.every(([name, value]) => tests[name]?.(row, value) ?? row.flags.includes(name));
  for (const row of rows) row.element.toggleAttribute("hidden", !passes(row));

  const shown = rows.filter((row) => !row.element.hidden);
  let folder;
  for (const body of byId("matrix").tBodies) {
    const count = body.querySelectorAll(".case:not([hidden])").length;
    if (body.matches(".folder")) folder = body;
    body.style.setProperty("--rows", count);
    body.hidden = count === 0;
    if (count > 0) folder.hidden = false;
  }
  byId("shown").value = `${filters.length ? `${shown.length.toLocaleString("en")} of ` : ""}${counted(rows.length, "case")}`;
  byId("nothing").hidden = shown.length > 0;
}
