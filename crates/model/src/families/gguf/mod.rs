//! GGUF metadata as a Transformers config.

mod config;
pub(super) mod deepseek;
pub(super) mod gemma;
pub(super) mod hybrids;
pub(super) mod llama;
pub(super) mod qwen;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use self::config::Translation;
use super::{FAMILIES, Family};
use crate::config::{Fields, MAX_LAYERS};
use crate::weights::{Gguf, GgufLayout, end_tokens};
use crate::{BlockSpec, KindSpec, ModelSpec};

/// Keys below the architecture's name, each with its name in the config, as [`Translation::set`] takes it.
type RenamedKeys = &'static [(&'static str, &'static str)];

const RENAMED: RenamedKeys = &[
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];
/// Keys that are read below, or that repeat what others say.
const HANDLED: [&str; 17] = [
    "block_count",
    "vocab_size",
    "expert_gating_func",
    "attention.value_length",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "rope.dimension_count",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.attn_factor",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "rope.scale_linear",
];
/// Such keys say that the weights are stored in a rotated basis.
const ROTATED_WEIGHTS: &str = "prism.hadamard.";
/// A frequency factor above this stands for a pair that never turns.
const STILL: f32 = 1e20;

pub(crate) struct GgufFamily {
    /// As `general.architecture` has it.
    pub architecture: &'static str,
    /// What some sizes have there instead.
    pub alias: Option<&'static str>,
    /// Whether queries and keys have each rotated pair side by side, rather than half a head apart.
    interleaves_pairs: bool,
    /// Whether DeltaNet's value heads take the key heads in turn, rather than one after another.
    tiles_value_heads: bool,
    /// Its own keys, which replace those of [`RENAMED`].
    renamed_keys: &'static [RenamedKeys],
    /// Completes the config once the keys are renamed.
    complete: fn(&mut Translation) -> Result<()>,
}

impl GgufFamily {
    pub(super) const fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            alias: None,
            interleaves_pairs: false,
            tiles_value_heads: false,
            renamed_keys: &[],
            complete: |_| Ok(()),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.architecture].into_iter().chain(self.alias)
    }

    fn own_keys(&self) -> impl Iterator<Item = &(&'static str, &'static str)> {
        self.renamed_keys.iter().copied().flatten()
    }

    fn renames(&self, key: &str) -> bool {
        self.own_keys().any(|own| own.0 == key)
    }

    /// The metadata below the architecture's name. Any key there that is not known may change the result.
    fn settings(&self, metadata: Fields, architecture: &str) -> Result<Map<String, Value>> {
        let prefix = format!("{architecture}.");
        let mut own = Map::new();
        for (whole, value) in metadata.0 {
            ensure!(!whole.starts_with(ROTATED_WEIGHTS), "the key `{whole}` is not supported");
            let Some(key) = whole.strip_prefix(&prefix) else { continue };
            let is_known = HANDLED.contains(&key) || RENAMED.iter().any(|common| common.0 == key) || self.renames(key);
            ensure!(is_known, "the key `{whole}` is not supported");
            own.insert(key.to_owned(), value.clone());
        }
        Ok(own)
    }
}

/// The first family with this architecture. Its `complete` may choose another.
fn family(architecture: &str) -> Result<(&'static Family, &'static GgufFamily)> {
    let known = FAMILIES.iter().filter_map(|family| Some((family, family.gguf.as_ref()?)));
    known.clone().find(|(_, gguf)| gguf.names().any(|name| name == architecture)).with_context(|| {
        let mut names: Vec<_> = known.flat_map(|(_, gguf)| gguf.names()).collect();
        names.sort_unstable();
        names.dedup();
        format!("the architecture `{architecture}` is not supported; these are: {}", names.join(", "))
    })
}

impl Gguf {
    /// `adjust` may change the translated config before it is parsed.
    pub fn spec(&mut self, metadata: Fields, adjust: impl FnOnce(&mut Map<String, Value>)) -> Result<ModelSpec> {
        let architecture: String = metadata.required("general.architecture")?;
        let (family, gguf) = family(&architecture)?;
        let own = gguf.settings(metadata, &architecture)?;
        let own = Fields(&own);
        let mut config = self.translate(own, family, gguf)?;
        config.set("eos_token_id", end_tokens(metadata)?);
        (gguf.complete)(&mut config)?;
        ensure!(
            family.rotates_partly || !config.fields().is_set("partial_rotary_factor"),
            "`{architecture}` with partly rotated heads is not supported"
        );
        let head_size = config.fields().size("head_dim")?;
        let Translation { mut json, layers, .. } = config;
        adjust(&mut json);

        let mut spec = ModelSpec::parse(Fields(&json))?;
        ensure!(!own.is_set("expert_count") || spec.has_experts(), "`{architecture}` with experts is not supported");
        require_gating(own, &spec)?;
        let keeps_head_size = spec.attention_blocks().all(|block| block.heads.head_size == head_size);
        ensure!(
            keeps_head_size || !gguf.interleaves_pairs,
            "the head size of a `{architecture}` file cannot be overridden"
        );
        if self.has_tensor("rope_freqs.weight") {
            self.apply_frequency_factors(&mut spec)?;
        }
        self.layout = self.layout_for(&spec, gguf, layers..own.size("block_count")?);
        Ok(spec)
    }

    fn translate(&self, own: Fields, family: &Family, gguf: &GgufFamily) -> Result<Translation<'_>> {
        let stored_layers = own.size("block_count")?;
        ensure!(stored_layers <= MAX_LAYERS, "`block_count` must be at most {MAX_LAYERS}");
        let layers = stored_layers.saturating_sub(own.count("nextn_predict_layers")?);
        ensure!(layers > 0, "`nextn_predict_layers` leaves the model no layers");
        let heads = own.size("attention.head_count")?;
        let head_size = own.optional_size("attention.key_length")?.unwrap_or(own.size("embedding_length")? / heads);
        let Value::Object(json) = json!({
            "model_type": family.architectures[0].1,
            "num_hidden_layers": layers,
            "vocab_size": self.vocab_size()?,
            "tie_word_embeddings": !self.has_tensor("output.weight"),
            "num_key_value_heads": heads,
            "head_dim": head_size,
            "sliding_window": own.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0),
            "original_max_position_embeddings": own.0.get("rope.scaling.original_context_length"),
            "rope_scaling": self.rope_scaling(own, gguf)?,
        }) else {
            unreachable!("the config is an object")
        };
        let mut config = Translation { json, file: self, layers };
        if let Some(rotated) = own.optional_size("rope.dimension_count")?.filter(|&rotated| rotated != head_size) {
            // The half keeps the product from rounding down.
            config.set("partial_rotary_factor", (rotated as f64 + 0.5) / head_size as f64);
        }
        let pattern = "attention.sliding_window_pattern";
        if own.0.get(pattern).is_some_and(Value::is_array) {
            config.set_layer_types(own.required::<Vec<bool>>(pattern)?, "sliding_attention");
        } else if let Some(period) = own.optional_size(pattern)? {
            config.set_layer_types((1usize..).map(|count| !count.is_multiple_of(period)), "sliding_attention");
        }
        for (key, name) in RENAMED.iter().filter(|common| !gguf.renames(common.0)).chain(gguf.own_keys()) {
            if let Some(value) = own.0.get(*key) {
                config.set(name, value.clone());
            }
        }
        Ok(config)
    }

    /// `mtp_layers` are the file's layers of a head for multi-token prediction.
    fn layout_for(&self, spec: &ModelSpec, gguf: &GgufFamily, mtp_layers: std::ops::Range<usize>) -> GgufLayout {
        let mut layout =
            GgufLayout { layers: mtp_layers.start, interleaves_pairs: gguf.interleaves_pairs, ..Default::default() };
        layout.ignored.extend(mtp_layers.map(|layer| format!("blk.{layer}.")));
        for (layer, blocks) in spec.layers.iter().enumerate() {
            let named = |start: &str| format!("blk.{layer}.{start}");
            for block in blocks {
                match &block.kind {
                    KindSpec::DeltaNet(block) => layout.delta_net = Some(block.recurrence.shape),
                    KindSpec::Attention(block) if block.shares_layer.is_some() => {
                        layout.ignored.extend(["attn_k.", "attn_k_norm.", "attn_v."].map(named));
                    }
                    // Some files have this matrix both whole and in parts.
                    KindSpec::Mla(_) if self.has_tensor(&named("attn_kv_b.weight")) => {
                        layout.ignored.extend(["attn_k_b.", "attn_v_b."].map(named));
                    }
                    _ => {}
                }
            }
        }
        layout.tiled_heads = layout.delta_net.filter(|_| gguf.tiles_value_heads);
        layout
    }

    /// Slows the rotary embedding, as Llama 3's scaling does. Where only some layers have a window, those are left alone.
    fn apply_frequency_factors(&self, spec: &mut ModelSpec) -> Result<()> {
        let mut factors = self.floats("rope_freqs.weight")?;
        factors.iter_mut().filter(|factor| **factor > STILL).for_each(|factor| *factor = f32::INFINITY);
        let has_global = spec.attention_blocks().any(|block| block.window.is_none());
        for block in spec.layers.iter_mut().flatten() {
            match &mut block.kind {
                KindSpec::Attention(attention) if attention.window.is_none() || !has_global => {
                    let valid = factors.len() == attention.rope.pairs() && factors.iter().all(|&factor| factor > 0.0);
                    ensure!(valid, "`rope_freqs.weight` must be a positive factor for each rotated pair");
                    attention.rope.divide_by(&factors);
                }
                KindSpec::Mla(_) => bail!("`rope_freqs.weight` is not supported with latent attention"),
                _ => {}
            }
        }
        Ok(())
    }

    fn rope_scaling(&self, own: Fields, gguf: &GgufFamily) -> Result<Value> {
        let gain = own.0.get("rope.scaling.attn_factor");
        if self.has_tensor("rope_factors_long.weight") {
            let long = self.floats("rope_factors_long.weight")?;
            let short = self.floats("rope_factors_short.weight")?;
            return Ok(
                json!({"rope_type": "longrope", "long_factor": long, "short_factor": short, "attention_factor": gain}),
            );
        }
        ensure!(
            gain.is_none_or(|gain| gain.as_f64() == Some(1.0)) || gguf.renames("rope.scaling.attn_factor"),
            "`rope.scaling.attn_factor` is only supported with longrope"
        );
        let factor = own.positive("rope.scaling.factor")?.or(own.positive("rope.scale_linear")?);
        Ok(match own.get::<String>("rope.scaling.type")?.as_deref() {
            Some("none") => Value::Null,
            None if factor.is_none() => Value::Null,
            kind => json!({
                "rope_type": kind.unwrap_or("linear"),
                "factor": factor,
                "original_max_position_embeddings": own.0.get("rope.scaling.original_context_length"),
                "attention_factor": own.0.get("rope.scaling.yarn_attn_factor"),
                "beta_fast": own.0.get("rope.scaling.yarn_beta_fast"),
                "beta_slow": own.0.get("rope.scaling.yarn_beta_slow"),
                "truncate": own.0.get("rope.scaling.yarn_truncate"),
            }),
        })
    }
}

/// A family fixes how its experts are scored, and the file must not say otherwise.
fn require_gating(own: Fields, spec: &ModelSpec) -> Result<()> {
    let function = own.count("expert_gating_func")?;
    let mut experts = spec.blocks().filter_map(BlockSpec::experts);
    let agrees = function == 0 || experts.all(|experts| function == if experts.sigmoid.is_some() { 2 } else { 1 });
    ensure!(agrees, "`expert_gating_func` {function} is not supported in this architecture");
    Ok(())
}
