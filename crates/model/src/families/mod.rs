//! Model families. Each is one file that turns a Transformers config into a [`ModelSpec`].

mod builder;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod gguf;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod granite_moe;
mod idefics3;
mod lfm2;
mod lfm2_moe;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod smollm3;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use self::builder::Builder;
pub(crate) use self::gguf::GgufFamily;
use crate::ModelSpec;
use crate::config::Fields;

pub(crate) const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    ministral3::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_vl::FAMILY,
    qwen3_vl::WITH_EXPERTS,
    qwen3_next::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4_unified::FAMILY,
    gpt_oss::FAMILY,
    deepseek_v3::FAMILY,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    minimax_m2::FAMILY,
    phi3::FAMILY,
    smollm3::FAMILY,
    idefics3::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    granite_hybrid::FAMILY,
    lfm2::FAMILY,
    lfm2_moe::FAMILY,
    nemotron_h::FAMILY,
    olmo2::FAMILY,
    olmo3::FAMILY,
];

/// Keys that change the result in some architecture. They are refused unless the family lists them as its own.
const SPECIAL_KEYS: [&str; 14] = [
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "rope_interleaved",
    "clip_qkv",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "shared_expert_intermediate_size",
    "no_rope_layers",
    "per_layer_config",
    "llama_4_scaling",
    "use_mrope",
    "compression_config",
    "lm_head_bias",
];

pub(crate) struct Family {
    /// Each Transformers class, with its `model_type`.
    pub architectures: &'static [(&'static str, &'static str)],
    /// The values that Transformers gives to absent keys, as a JSON object.
    defaults: fn() -> Value,
    /// Respells keys before the [`Builder`] reads them.
    prepare: fn(&mut Map<String, Value>) -> Result<()>,
    spec: fn(Builder) -> Result<ModelSpec>,
    /// Keys that the [`Builder`] would read, and that Transformers ignores in this family.
    ignored_keys: &'static [&'static str],
    /// The [`SPECIAL_KEYS`] that it reads.
    special_keys: &'static [&'static str],
    /// Whether a config may nest the decoder's under `text_config`.
    has_text_config: bool,
    /// Whether `partial_rotary_factor` counts.
    pub rotates_partly: bool,
    pub gguf: Option<GgufFamily>,
}

impl Family {
    const fn new(
        architectures: &'static [(&'static str, &'static str)],
        defaults: fn() -> Value,
        spec: fn(Builder) -> Result<ModelSpec>,
    ) -> Self {
        Self {
            architectures,
            defaults,
            prepare: |_| Ok(()),
            spec,
            ignored_keys: &[],
            special_keys: &[],
            has_text_config: false,
            rotates_partly: false,
            gguf: None,
        }
    }

    /// By a Transformers class or a `model_type`.
    pub fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.architectures.iter().any(|known| known.0 == name || known.1 == name))
    }

    fn of(config: Fields) -> Result<&'static Self> {
        let architecture = config.get::<Vec<String>>("architectures")?.and_then(|names| names.into_iter().next());
        let name = architecture.or(config.get("model_type")?).context("it names no architecture")?;
        Self::named(&name).with_context(|| {
            let mut classes =
                Vec::from_iter(FAMILIES.iter().flat_map(|family| family.architectures).map(|pair| pair.0));
            classes.dedup();
            format!(
                "the architecture `{name}` is not supported; these are: {}, and the encoders BERT, RoBERTa, \
                 XLM-RoBERTa, DistilBERT, MPNet, ModernBERT, nomic and EmbeddingGemma",
                classes.join(", ")
            )
        })
    }
}

/// Another family's defaults, with some of them replaced.
fn merged(mut defaults: Value, own: Value) -> Value {
    if let (Value::Object(defaults), Value::Object(own)) = (&mut defaults, own) {
        defaults.extend(own);
    }
    defaults
}

impl ModelSpec {
    pub(crate) fn parse(outer: Fields) -> Result<Self> {
        let family = Family::of(outer)?;
        let Value::Object(mut merged) = (family.defaults)() else { unreachable!("the defaults are an object") };
        let text_config = outer.object("text_config")?.filter(|_| family.has_text_config);
        let own = text_config.unwrap_or(outer).0.clone();
        let counts = |(key, value): &(String, Value)| {
            !(family.ignored_keys.contains(&key.as_str()) || key == "rope_parameters" && value.is_null())
        };
        merged.extend(own.into_iter().filter(counts));
        for key in ["eos_token_id", "tie_word_embeddings"] {
            if let Some(value) = outer.get::<Value>(key)? {
                merged.insert(key.to_owned(), value);
            }
        }
        (family.prepare)(&mut merged)?;
        let config = Fields(&merged);
        if let Some(key) = SPECIAL_KEYS.iter().find(|key| config.is_set(key) && !family.special_keys.contains(key)) {
            bail!("`{key}` is not supported; to run without it, set it to null with --hf-overrides");
        }
        ensure!(config.get("is_causal")?.unwrap_or(true), "`is_causal` must be true");
        let spec = (family.spec)(Builder::new(config, family.rotates_partly)?)?;
        Ok(Self { nested_as: spec.nested_as.or(text_config.map(|_| "language_model")), ..spec })
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use serde_json::json;

    use super::*;

    #[test]
    fn no_scaling_stretches_the_context_past_any_other_size() {
        for kind in ["linear", "yarn"] {
            let config = json!({
                "model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
                "num_hidden_layers": 1, "num_attention_heads": 1, "rope_scaling": {"type": kind, "factor": 1e300},
            });
            let spec = ModelSpec::parse(Fields(config.as_object().unwrap())).unwrap();
            assert_eq!(spec.max_positions, crate::config::MAX_SIZE);
        }
    }

    #[test]
    fn other_spellings_of_a_config_give_the_same_spec() {
        let parse = |model_type: &str, own: Value| {
            let sizes = json!({
                "model_type": model_type, "vocab_size": 8, "hidden_size": 64, "intermediate_size": 8,
                "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4,
            });
            ModelSpec::parse(Fields(merged(sizes, own).as_object().unwrap()))
        };
        let kinds = ["mamba", "attention", "mamba", "mamba"];
        for (model_type, usual, other) in [
            ("olmo3", json!({"rope_theta": 99}), json!({"rope_parameters": {"rope_theta": 99}})),
            ("gemma4_text", json!({}), json!({"rope_parameters": null})),
            ("granitemoehybrid", json!({"layer_types": kinds}), json!({"layers_block_type": kinds})),
        ] {
            assert!(parse(model_type, usual).unwrap() == parse(model_type, other).unwrap(), "{model_type}");
        }
        let refusal = parse("gemma4_text", json!({"partial_rotary_factor": 0.5})).unwrap_err();
        assert!(format!("{refusal:#}").contains("no `partial_rotary_factor`"), "{refusal:#}");
    }

    /// `TOKENMILL_WRITE_DOCS=1` rewrites the table.
    #[test]
    fn the_manual_has_the_table_of_families() {
        let mut table = String::from("| Architecture | `model_type` | GGUF architecture |\n|---|---|---|\n");
        for family in FAMILIES {
            let names = family.gguf.iter().flat_map(GgufFamily::names);
            let gguf = Vec::from_iter(names.map(|name| format!("`{name}`"))).join(", ");
            for (class, model_type) in family.architectures {
                writeln!(table, "| `{class}` | `{model_type}` | {gguf} |").unwrap();
            }
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/families.md");
        let page = std::fs::read_to_string(path).unwrap();
        let start = page.find("| Architecture |").unwrap();
        let end = start + page[start..].find("\n\n").unwrap() + 1;
        if std::env::var_os("TOKENMILL_WRITE_DOCS").is_some() {
            std::fs::write(path, [&page[..start], &table, &page[end..]].concat()).unwrap();
        } else {
            assert_eq!(page[start..end], table, "run this test with TOKENMILL_WRITE_DOCS=1");
        }
    }
}
