//! vLLM's flags that have nothing to act on here. Those that cannot change a result are accepted, and the rest refused.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction};

use crate::values::Object;

/// Switches for what is always on.
const ALWAYS_ON: [&str; 4] =
    ["enable-chunked-prefill", "enable-auto-tool-choice", "enable-reasoning", "enable-server-load-tracking"];

const IDLE_SWITCHES: [&str; 17] = [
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
    "enforce-eager",
    "language-model-only",
    "skip-mm-profiling",
    "trust-remote-code",
    "trust-request-mm-kwargs",
    "use-tqdm-on-load",
    "use-v2-block-manager",
];

const IDLE_VALUES: [&str; 27] = [
    "api-server-count",
    "attention-backend",
    "attention-config",
    "code-revision",
    "compilation-config",
    "config-format",
    "cpu-offload-gb",
    "cuda-graph-sizes",
    "cudagraph-capture-sizes",
    "data-parallel-size",
    "distributed-executor-backend",
    "guided-decoding-backend",
    "limit-mm-per-prompt",
    "long-prefill-token-threshold",
    "lora-dtype",
    "max-cpu-loras",
    "max-cudagraph-capture-size",
    "max-parallel-loading-workers",
    "max-seq-len-to-capture",
    "mm-processor-cache-gb",
    "num-scheduler-steps",
    "optimization-level",
    "otlp-traces-endpoint",
    "pipeline-parallel-size",
    "prefix-caching-hash-algo",
    "swap-space",
    "tokenizer-mode",
];

/// Each with the reason.
const REFUSED: [(&str, &str); 4] = [
    ("kv-transfer-config", "the KV cache stays in this process"),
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
    switches.chain(idle).chain(REFUSED.map(|(name, _)| valued(name)))
}

/// Says in one line which of the `given` flags do nothing.
pub fn account_for(given: &Object) -> Result<()> {
    let value = |name: &str| given.get(&name.replace('-', "_"));
    for (name, advice) in REFUSED {
        if let Some(value) = value(name) {
            bail!("--{name} {value} is not supported: {advice}");
        }
    }
    let idle = IDLE_SWITCHES.into_iter().chain(IDLE_VALUES).filter(|name| value(name).is_some());
    let idle: Vec<_> = idle.map(|name| format!("--{name}")).collect();
    if !idle.is_empty() {
        tracing::warn!("These flags do nothing here: {}.", idle.join(", "));
    }
    Ok(())
}
