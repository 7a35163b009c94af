//! vLLM's flags that have nothing to act on here. Those that cannot change a result are accepted, and the rest refused.
//!
//! In these lists a switch is a bare name, a flag with a value ends in `=`, and one with several in `+`.

use clap::{Arg, ArgAction};

use crate::values::Object;

/// Switches for what is always on.
const ALWAYS_ON: &str = "enable-auto-tool-choice enable-chunked-prefill enable-offline-docs enable-reasoning \
    enable-server-load-tracking interleave-mm-strings";

const IDLE: [&str; 7] = [
    // Kernels and compilation.
    "attention-backend= attention-config= calculate-kv-scales compilation-config= cuda-graph-sizes+ \
    cudagraph-capture-sizes+ disable-cascade-attn enable-batch-sharded-sampling enable-flash-late-interaction \
    enable-flashinfer-autotune gdn-prefill-backend= guided-decoding-backend= ir-op-priority= jit-monitor-mode= \
    jit-monitor-verbose kda-decode-backend= kda-prefill-backend= kernel-config= kv-sharing-fast-prefill \
    linear-backend= max-cudagraph-capture-size= max-seq-len-to-capture= model-impl= moe-backend= monokernel \
    optimization-level= performance-mode= sparse-indexer-topk-backend= use-fp64-gumbel",
    // Scheduling and caches.
    "async-scheduling async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window= \
    disable-async-output-proc disable-hybrid-kv-cache-manager enable-extensible-kv-cache \
    enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint enable-prefill-hold \
    long-prefill-token-threshold= long-prefill-token-threshold-adaptive mamba-backend= mamba-block-size= \
    mamba-cache-dtype= mamba-cache-mode= mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssm-cache-dtype= \
    mamba-ssu-algorithm= max-async-kv-loads-per-step= max-num-inflight-kv-loads= num-scheduler-steps= \
    prefill-hold-max-wait= prefill-hold-ttft-weight= prefill-schedule-interval= prefix-cache-retention-interval= \
    prefix-caching-hash-algo= prefix-match-unit= replayssm-buffer-len= scheduler-reserve-full-isl \
    swa-bounded-replay swap-space= use-replayssm use-v2-block-manager watermark=",
    // Processes and what passes between them.
    "all2all-backend= all2all-timeout-seconds= api-server-count= cp-kv-cache-interleave-size= \
    cpu-distributed-timeout-seconds= data-parallel-backend= data-parallel-coordinator-startup-timeout-seconds= \
    data-parallel-rpc-port= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dcp-comm-backend= \
    dcp-kv-cache-interleave-size= dcp-q-replicate decode-context-parallel-size= disable-custom-all-reduce \
    disable-frontend-multiprocessing disable-nccl-for-dp-synchronization distributed-executor-backend= \
    distributed-timeout-seconds= dp-sync-interval= enable-dbo enable-ep-weight-filter enable-eplb \
    enable-expert-parallel enable-hc-sp enable-nccl-comm-suspend enable-shm-tensor-arena eplb-config= \
    expert-placement-strategy= master-addr= master-port= numa-bind pp-microbatch-min-tokens= ray-workers-use-nsight \
    renderer-num-workers= ubatch-size= watchdog-config=",
    // Loading, offloading and sleep.
    "allow-deprecated-quantization code-revision= cpu-offload-gb= cpu-offload-params+ enable-cumem-allocator \
    fail-on-environ-validation ignore-patterns+ max-parallel-loading-workers= model-loader-extra-config= \
    offload-backend= offload-group-size= offload-num-in-group= offload-params+ offload-prefetch-step= \
    pt-load-map-location= release-weight-page-cache safetensors-load-strategy= safetensors-prefetch-block-size= \
    safetensors-prefetch-num-threads= shuffle-safetensors-files sleep-mode-backend= sleep-mode-offload-cudagraph \
    sleep-preserve-parameter-names+ trust-remote-code use-tqdm-on-load",
    // Adapters.
    "enable-mixed-moe-lora-format enable-moe-shared-loras fully-sharded-loras lora-dtype= lora-split-k-reduction= \
    max-cpu-loras= max-expert-lora-rank= max-lora-cls-labels= specialize-active-lora",
    // Images, and the video that is refused in requests.
    "disable-chunked-mm-input encoder-cache-size= media-io-kwargs= mm-device-do-normalize= mm-encoder-attn-backend= \
    mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-tp-mode= mm-hasher-algorithm= \
    mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= \
    mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc= skip-mm-profiling \
    video-pruning-method= video-pruning-rate=",
    // Logs and metrics.
    "aggregate-engine-logging collect-detailed-traces+ cudagraph-metrics custom-histogram-buckets= \
    enable-layerwise-nvtx-tracing enable-log-deltas enable-logging-iteration-details \
    enable-mfu-metrics kv-cache-metrics kv-cache-metrics-sample= log-error-stack profiler-config= \
    show-hidden-metrics-for-version=",
];

/// Each with the values that do nothing, and the reason why any other is refused.
const IDLE_UNLESS_CHANGED: [(&str, &[&str], &str); 6] = [
    ("anthropic-disabled-thinking-effort=", &["auto", "none"], "use --reasoning-effort-map, as in {\"none\": \"low\"}"),
    ("config-format=", &["auto", "hf"], "a folder's config.json or a GGUF file's own is read; leave it out"),
    ("nnodes=", &["1"], ACROSS_HOSTS),
    ("node-rank=", &["0"], ACROSS_HOSTS),
    ("pipeline-parallel-size= prefill-context-parallel-size=", &["1"], "--tensor-parallel-size splits a model"),
    (
        "tokenizer-mode=",
        &["auto", "hf", "slow"],
        "the model's Transformers tokenizer and chat template are used; leave it out",
    ),
];
const ACROSS_HOSTS: &str = "to span hosts, start the server with mpirun, as docs/guide/tensor-parallelism.md shows";

/// With the reason.
const REFUSED: [(&str, &str); 13] = [
    (
        "endpoint-plugin-stop-timeout= io-processor-plugin= logits-processors+ middleware= model-class-overrides= \
        scheduler-cls= worker-cls= worker-extension-cls=",
        "Python plug-ins cannot run here; leave it out",
    ),
    (
        "reasoning-config= reasoning-parser-plugin= tool-parser-plugin=",
        "parsers are built in, and detected from the chat template; leave it out",
    ),
    (
        "data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb \
        data-parallel-rank= data-parallel-size-local= data-parallel-start-rank= elastic-ep-max-dp-size= \
        enable-elastic-ep headless",
        "engines do not span hosts; run a server on each, behind a router, as docs/guide/replicas.md shows",
    ),
    ("kv-offloading-backend= kv-offloading-size=", "--kv-cache-dir keeps what the cache evicts"),
    ("device-ids+ numa-bind-cpus+ numa-bind-nodes+", "use CUDA_VISIBLE_DEVICES, --device or taskset"),
    ("tool-server=", "the server runs no tools; have the client run them"),
    ("enable-lora-embedding-modules enable-tower-connector-lora", "merge such an adapter into its model"),
    ("default-mm-loras=", "use --lora-modules, and name the adapter in requests"),
    ("enable-mm-embeds enable-prompt-embeds mm-encoder-only", "requests bring text and images, and no tensors"),
    ("disable-sliding-window hf-config-path=", "change the config with --hf-overrides"),
    ("enable-ssl-refresh ssl-ciphers=", "end TLS at a proxy, or restart for a new certificate"),
    ("log-config-file= logging-config=", "use --log-format and --log-level"),
    (
        "additional-config= enable-fault-tolerance enable-prompt-token-ids grpc kv-cache-dtype-skip-layers+ \
        quantization-config= return-sampling-mask watermark-config= weight-transfer-config=",
        "there is no such feature; leave it out",
    ),
];

fn name_of(entry: &str) -> &str {
    entry.trim_end_matches(['=', '+'])
}

pub fn flags() -> impl Iterator<Item = Arg> {
    let lists =
        [ALWAYS_ON].into_iter().chain(IDLE).chain(IDLE_UNLESS_CHANGED.map(|row| row.0)).chain(REFUSED.map(|row| row.0));
    lists.flat_map(str::split_whitespace).map(|entry| {
        let name = name_of(entry);
        let flag = Arg::new(name).long(name).hide(true).short((name == "optimization-level").then_some('O'));
        match &entry[name.len()..] {
            "" => flag.action(ArgAction::SetTrue),
            "+" => flag.num_args(1..),
            _ => flag,
        }
    })
}

/// The flags of a list that were given, with their values as they were typed.
fn given_of<'a>(list: &'a str, given: &'a Object) -> impl Iterator<Item = (&'a str, String)> {
    list.split_whitespace().map(name_of).filter_map(|name| {
        let value = given.get(&name.replace('-', "_"))?;
        Some((name, value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
    })
}

pub(super) fn refusals(given: &Object) -> Vec<String> {
    let mut causes = Vec::new();
    for (list, idle, advice) in IDLE_UNLESS_CHANGED {
        let changed = given_of(list, given).filter(|(_, value)| !idle.contains(&value.as_str()));
        causes.extend(changed.map(|(name, value)| format!("--{name} {value} is not supported: {advice}")));
    }
    for (list, advice) in REFUSED {
        causes.extend(given_of(list, given).map(|(name, _)| format!("--{name} is not supported: {advice}")));
    }
    if given.get("media_io_kwargs").is_some_and(|settings| settings.get("image").is_some()) {
        causes.push("`image` in --media-io-kwargs is not supported: what is transparent is always white".into());
    }
    let has_fp8_cache = given_of("kv-cache-dtype", given).any(|(_, dtype)| dtype.starts_with("fp8"));
    if has_fp8_cache && given.contains_key("calculate_kv_scales") {
        causes.push("--calculate-kv-scales is not supported: results would depend on the first requests".into());
    }
    causes
}

/// Says in one line which of the `given` flags do nothing.
pub fn warn_of_idle(given: &Object) {
    let lists = IDLE.into_iter().chain(IDLE_UNLESS_CHANGED.map(|row| row.0));
    let mut idle = Vec::from_iter(lists.flat_map(|list| given_of(list, given)).map(|(name, _)| format!("--{name}")));
    idle.sort();
    if !idle.is_empty() {
        tracing::warn!("These flags do nothing here: {}.", idle.join(", "));
    }
}
