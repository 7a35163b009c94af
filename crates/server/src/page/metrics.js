// From successive /metrics pages to the figures that are charted.

const SERIES = {
  generation_tokens_total: "generated",
  // Unlike prompt_tokens_total, it grows during a prefill.
  iteration_tokens_total_sum: "computed",
  prefix_cache_queries_total: "queries",
  prefix_cache_hits_total: "hits",
  time_to_first_token_seconds_sum: "firstSeconds",
  time_to_first_token_seconds_count: "firsts",
  inter_token_latency_seconds_sum: "gapSeconds",
  inter_token_latency_seconds_count: "gaps",
  num_requests_running: "running",
  num_requests_waiting: "waiting",
  kv_cache_usage_perc: "cacheUsage",
};
const GAUGES = ["running", "waiting", "cacheUsage"];

// A map from each model's name to its series, over all of its engines.
function parseMetrics(page) {
  const models = new Map();
  for (const line of page.split("\n")) {
    const [, name, labels, value] = /^vllm:(\w+)\{(.*)\} (\S+)$/s.exec(line) ?? [];
    if (!Object.hasOwn(SERIES, name)) continue;
    const quoted = /model_name="((?:[^"\\]|\\.)*)"/.exec(labels)?.[1] ?? "";
    const model = quoted.replace(/\\(.)/g, (_, escaped) => (escaped === "n" ? "\n" : escaped));
    const [series, before] = [SERIES[name], models.get(model)?.[SERIES[name]] ?? 0];
    const joined = series === "cacheUsage" ? Math.max(before, Number(value)) : before + Number(value);
    models.set(model, { ...models.get(model), [series]: joined });
  }
  return models;
}

// Counters become their growth. One that fell has started again from zero.
function growth(before = {}, now) {
  const counters = Object.keys(now).filter((name) => !GAUGES.includes(name));
  const base = counters.some((name) => now[name] < before[name]) ? {} : before;
  return { ...now, ...Object.fromEntries(counters.map((name) => [name, now[name] - (base[name] ?? 0)])) };
}

const KEPT_MS = 3_600_000;
const FINE_MS = 180_000;
const STEPS = 60;

class History {
  // Each has a time, its length in seconds, and each model's growth. One without models is a gap.
  samples = [];
  #last = null;

  add(time, models) {
    if (this.#last) {
      const grown = [...models].map(([name, now]) => [name, growth(this.#last.models.get(name), now)]);
      this.samples.push({ time, seconds: (time - this.#last.time) / 1000, models: new Map(grown) });
    }
    this.#last = { time, models };
    while (this.samples[0]?.time < time - KEPT_MS) this.samples.shift();
  }

  addGap(time) {
    if (this.#last) this.samples.push({ time, seconds: 0, models: new Map() });
    this.#last = null;
  }

  // For one model, or with "" for all. A long time is cut into steps, each one point. What was not measured is NaN.
  points(model, from, span) {
    const step = span > FINE_MS ? span / STEPS : 1;
    const steps = new Map();
    for (const sample of this.samples.filter(({ time }) => time >= from)) {
      const at = Math.floor(sample.time / step);
      steps.set(at, [...(steps.get(at) ?? []), sample]);
    }
    return [...steps.values()].map((samples) => pointOf(samples, model));
  }
}

function pointOf(samples, model) {
  const total = (values) => (values.length ? values.reduce((a, b) => a + b) : NaN);
  const highest = (values) => (values.length ? Math.max(...values) : NaN);
  const chosen = samples
    .map(({ models }) => [...models].filter(([name]) => !model || name === model).map(([, series]) => series))
    .filter((models) => models.length);
  // First over the models, and then over time.
  const combine = (name, ofModels, ofTime) => ofTime(chosen.map((all) => ofModels(all.map((one) => one[name] ?? 0))));
  const sum = (name) => combine(name, total, total);
  const seconds = total(samples.map((sample) => sample.seconds));
  return {
    time: samples.at(-1).time,
    generation: sum("generated") / seconds,
    prompt: Math.max(0, sum("computed") - sum("generated")) / seconds,
    running: combine("running", total, highest),
    waiting: combine("waiting", total, highest),
    // A mean would hide a full cache behind the parked models' empty ones.
    cacheUsage: 100 * combine("cacheUsage", highest, highest),
    hitRate: (100 * sum("hits")) / sum("queries"),
    firstToken: (1000 * sum("firstSeconds")) / sum("firsts"),
    tokenGap: (1000 * sum("gapSeconds")) / sum("gaps"),
  };
}

