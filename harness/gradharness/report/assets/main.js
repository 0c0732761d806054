// Navigation. The filters and the open result are kept in the URL's fragment.

const panel = byId("detail");
const places = new Map(); // by address
for (const row of rows) {
  row.cells.forEach((cell, column) => {
    for (const result of cell) places.set(result.address, { result, cell, row, column });
  });
}
let opened = null;

const linkAt = (row, column) => row.element.cells[column + 1]?.firstElementChild;
const addressIn = (fragment) => new URLSearchParams(fragment.slice(1)).get("result");

function remember(method) {
  const state = new URLSearchParams([...readFilters(), ...(opened ? [["result", opened.result.address]] : [])]);
  try {
    history[method](null, "", `#${state}`);
  } catch {
    // A sandboxed frame has no history; the page works without.
  }
}

function show(address) {
  const previous = opened && linkAt(opened.row, opened.column);
  previous?.removeAttribute("aria-current");
  opened = places.get(address) ?? null;
  panel.hidden = !opened;
  document.body.classList.toggle("reading", Boolean(opened));
  if (!opened) return previous?.focus();
  panel.replaceChildren(el("div", {}, detailOf(opened.result, opened.cell, opened.row.case)));
  panel.scrollTop = 0;
  panel.focus({ preventScroll: true });
  const link = linkAt(opened.row, opened.column);
  link.ariaCurrent = "true";
  link.scrollIntoView({ block: "nearest" });
}

function go(address) {
  show(address);
  remember("pushState");
}

function restore() {
  writeFilters(new URLSearchParams(location.hash.slice(1)));
  applyFilters();
  show(addressIn(location.hash));
}

function nextFailure(step) {
  const failures = [...places.values()].filter(
    (place) => !place.row.element.hidden && (place === opened || place.result.fails_run),
  );
  const from = opened ? failures.indexOf(opened) : Math.min(-step, 0);
  const next = failures.at((from + step) % failures.length);
  if (next) go(next.result.address);
}

function moveFocus(link, down, right) {
  const visible = rows.filter((row) => !row.element.hidden);
  const start = places.get(addressIn(link.hash));
  let [y, x] = [visible.indexOf(start.row) + down, start.column + right];
  for (; visible[y]?.cells[x]; y += down, x += right) {
    if (linkAt(visible[y], x)) return linkAt(visible[y], x).focus();
  }
}

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const SHORTCUTS = { "/": () => form.elements.q.focus(), j: () => nextFailure(1), k: () => nextFailure(-1) };

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" && opened) go(null);
  else if (key in ARROWS && target.matches("a.cell")) moveFocus(target, ...ARROWS[key]);
  else if (key in SHORTCUTS && !target.matches("input[type=search], select")) SHORTCUTS[key]();
  else return;
  event.preventDefault();
});

addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#result="]');
  if (event.target.id === "close") go(null);
  else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(addressIn(link.hash));
  }
});

form.oninput = () => {
  applyFilters();
  remember("replaceState");
};
form.onsubmit = (event) => event.preventDefault();
addEventListener("hashchange", restore);

// Links scroll to these ids only in a page without scripts.
for (const entry of document.querySelectorAll(".result")) entry.removeAttribute("id");
if (addressIn(location.hash)) scrollTo(0, 0);
offerChoices();
restore();
