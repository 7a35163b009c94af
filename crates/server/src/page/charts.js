// The charts. `least` is the lowest top of the axis, and `sparse` marks figures that only requests produce.

const CHARTS = [
  { title: "Generation throughput", series: { generation: "tokens/s" }, least: 10 },
  { title: "Prompt throughput", series: { prompt: "tokens/s" }, least: 10 },
  { title: "Queue", series: { running: "running", waiting: "waiting" }, least: 2 },
  { title: "KV cache use", series: { cacheUsage: "%" }, least: 1 },
  { title: "Time to first token", series: { firstToken: "ms, mean" }, least: 10, sparse: true },
  { title: "Time between tokens", series: { tokenGap: "ms, mean" }, least: 1, sparse: true },
  { title: "Prefix cache hit rate", series: { hitRate: "%" }, least: 100, sparse: true },
];
const MARGIN = { left: 32, top: 5, bottom: 18 };

// A round number whose half is round too.
function axisTop(highest) {
  const power = 10 ** Math.floor(Math.log10(highest));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= highest * (1 - 1e-9));
}

// Stretches of points that have this figure.
function stretches(points, name) {
  const found = [[]];
  for (const point of points) {
    if (Number.isFinite(point[name])) found.at(-1).push(point);
    else found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

class Chart {
  #view = { points: [], from: 0, to: 1 };
  // Where the pointer is, in pixels from the left.
  #pointer = null;

  constructor(options) {
    this.options = options;
    this.names = Object.keys(options.series);
    this.values = this.names.map((name) => element("b", { "data-figure": name }));
    this.moment = element("span", {});
    this.plot = shape("svg", { role: "img", "aria-label": `${options.title} over time` });
    const reading = (name, at) => element(
      "span", { class: `reading series-${at}` }, this.values[at], element("span", { class: "quiet" }, options.series[name]),
    );
    this.node = element(
      "figure", { class: "card" },
      element("figcaption", {}, options.title, this.moment),
      element("div", { class: "readings" }, ...this.names.map(reading)),
      this.plot,
    );
    this.plot.onpointermove = (event) => this.#point(event.clientX - this.plot.getBoundingClientRect().left);
    this.plot.onpointerleave = () => this.#point(null);
    new ResizeObserver(() => this.#draw()).observe(this.node);
  }

  show(view) {
    this.#view = view;
    this.#draw();
  }

  #point(pointer) {
    this.#pointer = pointer;
    this.#draw();
  }

  #draw() {
    const { points, from, to } = this.#view;
    const { width, height } = this.plot.getBoundingClientRect();
    const measured = points.filter((point) => Number.isFinite(point[this.names[0]]));
    const top = axisTop(Math.max(this.options.least, ...measured.flatMap((p) => this.names.map((name) => p[name]))));
    const x = (time) => MARGIN.left + ((width - MARGIN.left) * (time - from)) / (to - from);
    const y = (value) => MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (1 - value / top);
    const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);

    const parts = [0, top / 2, top].flatMap((value) => [
      shape("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
      label(value.toLocaleString("en", { notation: "compact" }), MARGIN.left - 6, y(value) + 3, "end"),
    ]);
    parts.push(label(`${Math.round((to - from) / 60_000)} min ago`, MARGIN.left, height - 3, "start"));
    parts.push(label("now", width, height - 3, "end"));
    // The first series lies on top.
    for (const [at, name] of [...this.names.entries()].reverse()) {
      const all = stretches(points, name);
      const trace = (stretch) => stretch.map((point) => `${x(point.time).toFixed(1)},${y(point[name]).toFixed(1)}`).join("L");
      const path = (kind, some, write) => shape("path", { class: `${kind} series-${at}`, d: some.map(write).join("") });
      parts.push(
        path("area", all, (s) => `M${x(s[0].time)},${y(0)}L${trace(s)}V${y(0)}Z`),
        path("curve", all, (s) => `M${trace(s)}`),
        path("dots", all.filter((s) => s.length === 1), (s) => `M${trace(s)}h0`),
      );
    }

    const distance = (point) => Math.abs(x(point.time) - this.#pointer);
    const isPointing = this.#pointer !== null && measured.length > 0;
    const shown = isPointing
      ? measured.reduce((best, point) => (distance(point) < distance(best) ? point : best))
      : (this.options.sparse ? measured : points).at(-1);
    if (isPointing) parts.push(shape("line", { class: "cursor", x1: x(shown.time), x2: x(shown.time), y1: y(top), y2: y(0) }));
    this.plot.replaceChildren(...parts);
    this.moment.textContent = shown && shown !== points.at(-1) ? timeOfDay(shown.time) : "";
    for (const [at, name] of this.names.entries()) {
      this.values[at].textContent = Number.isFinite(shown?.[name]) ? number(shown[name]) : "–";
    }
  }
}

