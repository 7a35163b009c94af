// Polls the server, and asks for its key.

const POLL_MS = 2000;

const history = new History();
const charts = CHARTS.map((options) => new Chart(options));
const modelList = new ModelList();
const chat = new Chat(refreshModels);
let isLocked = false;

// Like the time of day, but never set back.
const now = () => performance.timeOrigin + performance.now();

function drawCharts() {
  const [to, span] = [now(), 1000 * byId("span").value];
  const from = to - span;
  const points = history.points(byId("scope").value, from, span);
  for (const chart of charts) chart.show({ points, from, to });
}

async function refreshMetrics() {
  const page = await call("metrics").then((response) => response.text()).catch(() => null);
  if (page === null) {
    history.addGap(now());
  } else {
    const models = parseMetrics(page);
    history.add(now(), models);
    setOptions(byId("scope"), [["", "All models"], ...[...models.keys()].map((name) => [name, name])]);
    byId("scope").hidden = models.size < 2;
    byId("no-statistics").hidden = models.size > 0;
  }
  const state = page === null ? "Unreachable" : "Live";
  if (byId("status").dataset.state !== state) byId("status").textContent = byId("status").dataset.state = state;
  if (!document.hidden) drawCharts();
}

// It also asks while locked, since a server may come back without a key.
async function refreshModels() {
  const key = apiKey.value;
  try {
    const states = await callForJson("model_states");
    isLocked = false;
    byId("unlock").hidden = true;
    modelList.show(states);
    chat.offer(states.models);
  } catch (error) {
    if (key !== apiKey.value) return;
    if (error.status === 401) askForKey();
    else modelList.explain(explained(error));
  }
}

function askForKey() {
  if (isLocked) return;
  isLocked = true;
  byId("key-message").textContent = apiKey.value
    ? "The server refused that key."
    : "This server needs its API key to list models and to chat.";
  byId("key-message").classList.toggle("error", apiKey.value !== "");
  apiKey.save("");
  modelList.explain("Enter the API key to see the models.");
  chat.offer([]);
  byId("unlock").hidden = false;
  byId("key").focus();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey.save(byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  isLocked = false;
  refreshModels();
};

byId("span").onchange = byId("scope").onchange = document.onvisibilitychange = drawCharts;
byId("docs").href = routeUrl("docs");
byId("charts").append(...charts.map((chart) => chart.node));
chat.offer([]);
drawCharts();
callForJson("version").then(({ version }) => (byId("version").textContent = version.split("tokenmill.").at(-1)), () => {});

for (let round = 0; ; round++) {
  await Promise.all([refreshMetrics(), document.hidden || refreshModels()]);
  // A rate needs two samples, so the second comes early.
  await new Promise((resolve) => setTimeout(resolve, round ? POLL_MS : POLL_MS / 4));
}
