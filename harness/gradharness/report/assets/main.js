// Navigation. The filters and the open result are kept in the URL's fragment.

const panel = byId("detail");
let opened = null;
let opener = null; // the link outside the matrix that opened the panel

function remember(method) {
  const others = [["view", form.elements.view.value === "lines" && "lines"], ["result", opened?.result.address]];
  const state = new URLSearchParams([...readFilters(), ...others.filter(([, value]) => value)]);
  try {
    history[method](null, "", `#${state}`);
  } catch {
    // A sandboxed frame has no history; the page works without.
  }
}

// Returns the same item on another device, or else another item of its case.
function nearest(address) {
  const name = address.replace(/(@[^@\]]*){1,2}$/, "");
  const tests = [({ result }) => result.name === name, ({ row }) => [name, name.replace(/(\[.*| #\d+)$/, "")].includes(row.case.name)];
  return tests.map((test) => [...places.values()].find(test)).find(Boolean);
}

function show(address) {
  const previous = opened && linkAt(opened.row, opened.column);
  previous?.removeAttribute("aria-current");
  const missing = address && !places.has(address) && `This run has no result ${address}.`;
  opened = places.get(address) ?? (missing ? nearest(address) : null) ?? null;
  byId("missing").hidden = !missing || Boolean(opened);
  byId("missing").textContent = missing || "";
  panel.hidden = !opened;
  document.body.classList.toggle("reading", Boolean(opened));
  if (!opened) {
    (opener ?? previous)?.focus();
    opener = null;
    return;
  }
  const warning = missing && el("p.reason", { role: "alert" }, `${missing} This is the nearest.`);
  panel.replaceChildren(el("div", {}, closeButton(), warning, detailOf(opened.result, opened.cell, opened.row.case)));
  panel.scrollTop = 0;
  panel.focus({ preventScroll: true });
  const link = linkAt(opened.row, opened.column);
  link.ariaCurrent = "true";
  if (!opener) link.scrollIntoView({ block: "nearest" });
}

function go(address) {
  show(address);
  remember("pushState");
}

function follow(link) {
  let address = addressIn(link.hash);
  if (link.matches(".cell")) {
    const { result, cell } = places.get(address);
    address = ([result, ...cell].find(({ matches }) => matches) ?? result).address;
    opener = null;
  } else if (!panel.contains(link)) opener = link;
  go(address);
}

function restore() {
  writeFilters(new URLSearchParams(location.hash.slice(1)));
  applyFilters();
  show(addressIn(location.hash));
}

function nextFailure(step) {
  const failures = [...places.values()].filter(
    (place) => place === opened || (place.result.matches && place.result.fails_run),
  );
  const from = opened ? failures.indexOf(opened) : Math.min(-step, 0);
  const next = failures.at((from + step) % failures.length);
  opener = null;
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
    follow(link);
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
