// Building nodes, wording numbers, and calling the server.

const byId = (id) => document.getElementById(id);

// Strings among the children become text, never markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves a list alone unless it has changed, since the user may have it open.
function setOptions(select, options) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) === JSON.stringify(options)) return;
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
const duration = (ms) => (ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);
const bytes = (count) => (count < 2 ** 30 ? `${number(count / 2 ** 20)} MiB` : `${number(count / 2 ** 30)} GiB`);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const timeOfDay = (ms) => new Date(ms).toLocaleTimeString("en-GB");

// Relative to the page, so that it works under a proxy's prefix.
const routeUrl = (route) => location.origin + location.pathname.replace(/\/?$/, "/") + route;

// What is kept lasts as long as the tab. A browser may allow no storage, or too little.
const tabStorage = {
  load(name) {
    try { return JSON.parse(sessionStorage.getItem(name)); } catch { return null; }
  },
  save(name, value) {
    try { sessionStorage.setItem(name, JSON.stringify(value)); } catch { return false; }
    return true;
  },
};

const apiKey = {
  value: tabStorage.load("api-key") ?? "",
  save(value) {
    tabStorage.save("api-key", (this.value = value));
  },
};

class Refusal extends Error {
  constructor(status, message) {
    super(message ?? `The server answered HTTP ${status}.`);
    this.status = status;
  }
}

async function call(route, { body, signal = AbortSignal.timeout(10_000) } = {}) {
  const headers = body ? { "content-type": "application/json" } : {};
  // A header is bytes, which `fetch` takes as Latin-1.
  if (apiKey.value) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  const method = body ? "POST" : "GET";
  const response = await fetch(routeUrl(route), { method, headers, signal, body: JSON.stringify(body), cache: "no-store" });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error?.message);
}

const callForJson = async (route) => (await call(route)).json();
const explained = (error) => (error instanceof TypeError ? "The connection to the server failed." : error.message);

