//! vLLM's flags that have nothing to act on here. Those that cannot change a result are accepted, and the rest refused.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction};

use crate::values::Object;

/// Switches for what is always on.
const ALWAYS_ON: [&str; 4] =
    ["enable-chunked-prefill", "enable-auto-tool-choice", "enable-reasoning", "enable-server-load-tracking"];

const IDLE_SWITCHES: [&str; 14] = [
    "aggregate-engine-logging",
    "async-scheduling",
    "calculate-kv-scales",
    "disable-async-output-proc",
    "disable-cascade-attn",
    "disable-custom-all-reduce",
    "disable-fastapi-docs",
    "disable-frontend-multiprocessing",
    "disable-hybrid-kv-cache-manager",
    "enable-expert-parallel",
    "skip-mm-profiling",
    "trust-remote-code",
    "use-tqdm-on-load",
    "use-v2-block-manager",
];

const IDLE_VALUES: [&str; 24] = [
    "api-server-count",
    "attention-backend",
    "attention-config",
    "code-revision",
    "collect-detailed-traces",
    "compilation-config",
    "cpu-offload-gb",
    "cuda-graph-sizes",
    "cudagraph-capture-sizes",
    "distributed-executor-backend",
    "guided-decoding-backend",
    "long-prefill-token-threshold",
    "lora-dtype",
    "max-cpu-loras",
    "max-cudagraph-capture-size",
    "max-parallel-loading-workers",
    "max-seq-len-to-capture",
    "mm-encoder-tp-mode",
    "mm-processor-cache-gb",
    "mm-processor-cache-type",
    "num-scheduler-steps",
    "optimization-level",
    "prefix-caching-hash-algo",
    "swap-space",
];

/// Each with the values that do nothing, and the reason why any other is refused.
const IDLE_UNLESS_CHANGED: [(&str, &[&str], &str); 3] = [
    ("config-format", &["auto", "hf"], "only config.json and GGUF files are read"),
    ("pipeline-parallel-size", &["1"], "--tensor-parallel-size splits a model"),
    ("tokenizer-mode", &["auto", "hf", "slow"], "the model's Transformers tokenizer and chat template are used"),
];

/// Each with the reason.
const REFUSED: [(&str, &str); 3] = [
    ("logits-processors", "Python plug-ins cannot run here"),
    ("tool-parser-plugin", "Python plug-ins cannot run here"),
    ("middleware", "Python plug-ins cannot run here"),
];

pub fn flags() -> impl Iterator<Item = Arg> {
    let flag = |name: &'static str| Arg::new(name).long(name).hide(true);
    let is_list = |name: &str| ["sizes", "processors"].iter().any(|ending| name.ends_with(ending));
    let valued = move |name| if is_list(name) { flag(name).num_args(1..) } else { flag(name) };
    let switches = ALWAYS_ON.into_iter().chain(IDLE_SWITCHES).map(move |name| flag(name).action(ArgAction::SetTrue));
    let idle = IDLE_VALUES.map(|name| valued(name).short((name == "optimization-level").then_some('O')));
    let checked = IDLE_UNLESS_CHANGED.map(|(name, ..)| flag(name));
    switches.chain(idle).chain(checked).chain(REFUSED.map(|(name, _)| valued(name)))
}

/// Says in one line which of the `given` flags do nothing.
pub fn account_for(given: &Object) -> Result<()> {
    let value = |name: &str| given.get(&name.replace('-', "_"));
    for (name, advice) in REFUSED {
        if let Some(value) = value(name) {
            bail!("--{name} {value} is not supported: {advice}");
        }
    }
    let word = |name| value(name).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    for (name, idle, advice) in IDLE_UNLESS_CHANGED {
        if let Some(word) = word(name).filter(|word| !idle.contains(&word.as_str())) {
            bail!("--{name} {word} is not supported: {advice}");
        }
    }
    if value("calculate-kv-scales").is_some() && word("kv-cache-dtype").is_some_and(|dtype| dtype.starts_with("fp8")) {
        bail!("--calculate-kv-scales is not supported: results would depend on the first requests");
    }
    let checked = IDLE_UNLESS_CHANGED.map(|(name, ..)| name);
    let idle = IDLE_SWITCHES.into_iter().chain(IDLE_VALUES).chain(checked).filter(|name| value(name).is_some());
    let idle: Vec<_> = idle.map(|name| format!("--{name}")).collect();
    if !idle.is_empty() {
        tracing::warn!("These flags do nothing here: {}.", idle.join(", "));
    }
    Ok(())
}
