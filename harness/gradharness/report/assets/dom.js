// Building elements. A string always becomes a text node, never markup.

function el(selector, properties, ...children) {
  const [name, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const byId = (id) => document.getElementById(id);

const unique = (values) => [...new Set(values)];

const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

const placeOf = ({ file, line }) => [file, line].filter(Boolean).join(":");

const section = (title, ...children) => el("section", {}, el("h3", {}, title), children);

function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)));
  return el("div.scroller", {}, el("table.plain", {}, head, rows));
}

function linkOrText(text) {
  if (!/^https?:\/\/\S+$/i.test(text)) return text;
  return el("a", { href: text, rel: "noreferrer", target: "_blank" }, text);
}

function copyable(text, what) {
  // Each word gets an element, so that a line cannot break within an --option.
  const code = el("pre", {}, text.split(/(\s+)/).map((part) => (part.trim() ? el("span", {}, part) : part)));
  const button = el("button", { ariaLabel: `Copy ${what}` }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // A page served over plain http has no clipboard.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  return el("div.copyable", {}, code, button);
}

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

const data = await unpack(byId("data").textContent);
