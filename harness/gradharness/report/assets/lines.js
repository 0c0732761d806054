// The view of findings by source line.

const MOST_LINES = 500;

// Shows the lines that the filters leave, and returns their number.
function showLines() {
  const check = form.elements.check.value;
  const lines = data.lines
    .map((line) => {
      const met = line.met.map(([address, number, isNew]) => {
        const { result, row } = places.get(address);
        return { result, row, finding: result.findings[number], isNew };
      });
      const wanted = ({ result, finding, isNew }) =>
        result.matches && [finding.check, ""].includes(check) && (isNew || !form.elements.failing.checked);
      return { ...line, met: met.filter(wanted) };
    })
    .filter(({ met }) => met.length > 0);
  const more = lines.length - MOST_LINES;
  byId("lines").replaceChildren(...lines.slice(0, MOST_LINES).map(lineOf), more > 0 ? el("li", {}, `and ${more} more`) : "");
  return lines.length;
}

function lineOf({ location, text, met }) {
  const outcomeOf = (some) => (some.some(({ isNew }) => isNew) ? "failed" : "known");
  const checks = unique(met.map(({ finding }) => finding.check));
  const summary = el(
    "summary",
    {},
    el("b.tests", {}, counted(unique(met.map(({ row }) => row)).length, "test")),
    el(
      "div",
      {},
      el("b", {}, location),
      checks.map((check) => [" ", badge(outcomeOf(met.filter(({ finding }) => finding.check === check)), check)]),
      text && el("code", {}, text),
    ),
  );
  const entry = ({ result, finding, isNew }) =>
    el(
      "li",
      {},
      el("a", { href: `#result=${encodeURIComponent(result.address)}` }, result.name),
      el("small", {}, `on ${result.device}${isNew ? "" : ", accepted"}: ${finding.message.split("\n")[0]}`),
    );
  const details = el("details", {}, summary);
  details.addEventListener("toggle", () => details.append(el("ul", {}, met.map(entry))), { once: true });
  return el(`li.${outcomeOf(met)}`, {}, details);
}
