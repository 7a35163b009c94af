//! GGUF metadata as a Transformers config.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{FAMILIES, Family, GgufFamily};
use crate::config::Fields;
use crate::weights::{Gguf, end_tokens};
use crate::{KindSpec, ModelSpec};

/// Keys below the architecture's name, each with its Transformers name.
const RENAMED: [(&str, &str); 16] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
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
const HANDLED: [&str; 14] = [
    "vocab_size",
    "attention.value_length",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "rope.dimension_count",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.attn_factor",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scale_linear",
    "expert_weights_norm",
];

fn family(metadata: Fields) -> Result<(&'static Family, &'static GgufFamily)> {
    let architecture: String = metadata.required("general.architecture")?;
    let known = FAMILIES.iter().filter_map(|family| Some((family, family.gguf.as_ref()?)));
    known.clone().find(|(_, gguf)| gguf.architecture == architecture).with_context(|| {
        let names: Vec<_> = known.map(|(_, gguf)| gguf.architecture).collect();
        format!("the architecture `{architecture}` is not supported; these are: {}", names.join(", "))
    })
}

impl Gguf {
    /// `adjust` may change the translated config before it is parsed.
    pub fn spec(&mut self, metadata: Fields, adjust: impl FnOnce(&mut Map<String, Value>)) -> Result<ModelSpec> {
        let (family, gguf) = family(metadata)?;
        let architecture = gguf.architecture;
        self.interleaves_pairs = gguf.interleaves_pairs;
        let prefix = format!("{architecture}.");
        let own =
            metadata.0.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
        let own: Map<_, _> = own.collect();
        let renames = RENAMED.iter().chain(gguf.renamed_keys);
        let known = |key: &str| HANDLED.contains(&key) || renames.clone().any(|renamed| renamed.0 == key);
        if let Some(key) = own.keys().find(|key| !known(key)) {
            bail!("the key `{prefix}{key}` is not supported");
        }
        let own = Fields(&own);
        let experts = own.get::<usize>("expert_count")?.unwrap_or(0);

        let hidden = own.size("embedding_length")?;
        let heads = own.size("attention.head_count")?;
        let head_size = own.optional_size("attention.key_length")?.unwrap_or(hidden / heads);
        let rotated = own.optional_size("rope.dimension_count")?.unwrap_or(head_size);
        ensure!(
            rotated == head_size || family.rotates_partly,
            "`{architecture}` with partly rotated heads is not supported"
        );
        let window = own.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0);
        let Value::Object(mut json) = json!({
            "model_type": family.architectures[0].1,
            "vocab_size": self.vocab_size()?,
            "tie_word_embeddings": !self.has_tensor("output.weight"),
            "num_key_value_heads": heads,
            "head_dim": head_size,
            "sliding_window": window,
            "sliding_window_pattern": own.0.get("attention.sliding_window_pattern"),
            "norm_topk_prob": own.get("expert_weights_norm")?.unwrap_or(true),
            "partial_rotary_factor": (rotated as f64 + 0.5) / head_size as f64,
            "original_max_position_embeddings": own.0.get("rope.scaling.original_context_length"),
            "rope_scaling": self.rope_scaling(own)?,
            "eos_token_id": end_tokens(metadata)?,
        }) else {
            unreachable!("the config is an object")
        };
        json.extend(renames.filter_map(|&(key, name)| Some((name.to_owned(), own.0.get(key)?.clone()))));
        (gguf.complete)(&mut json)?;
        adjust(&mut json);

        let mut spec = ModelSpec::parse(Fields(&json))?;
        ensure!(experts == 0 || spec.has_experts(), "`{architecture}` with experts is not supported");
        let keeps_head_size = spec.attention_blocks().all(|block| block.heads.head_size == head_size);
        ensure!(
            keeps_head_size || !gguf.interleaves_pairs,
            "the head size of a `{architecture}` file cannot be overridden"
        );
        if self.has_tensor("rope_freqs.weight") {
            self.apply_frequency_factors(&mut spec)?;
        }
        Ok(spec)
    }

    /// Slows the model's first rotary embedding, as Llama 3's scaling does.
    fn apply_frequency_factors(&self, spec: &mut ModelSpec) -> Result<()> {
        let factors = self.floats("rope_freqs.weight")?;
        let first = spec.ropes()[0].clone();
        let valid = factors.len() == first.pairs() && factors.iter().all(|&factor| factor > 0.0);
        ensure!(valid, "`rope_freqs.weight` must be a positive factor for each rotated pair");
        for block in spec.layers.iter_mut().flatten() {
            if let KindSpec::Attention(attention) = &mut block.kind
                && attention.rope == first
            {
                attention.rope.divide_by(&factors);
            }
        }
        Ok(())
    }

    fn rope_scaling(&self, own: Fields) -> Result<Value> {
        let gain = own.0.get("rope.scaling.attn_factor");
        if self.has_tensor("rope_factors_long.weight") {
            let long = self.floats("rope_factors_long.weight")?;
            let short = self.floats("rope_factors_short.weight")?;
            return Ok(
                json!({"rope_type": "longrope", "long_factor": long, "short_factor": short, "attention_factor": gain}),
            );
        }
        ensure!(
            gain.is_none_or(|gain| gain.as_f64() == Some(1.0)),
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
                "beta_fast": own.0.get("rope.scaling.yarn_beta_fast"),
                "beta_slow": own.0.get("rope.scaling.yarn_beta_slow"),
            }),
        })
    }
}
