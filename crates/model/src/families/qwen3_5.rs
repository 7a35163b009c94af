//! Qwen3.5 and its successors: gated DeltaNet in most layers, and gated attention in the rest.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokenmill_backend::{Activation, ScanShape};

use super::{Builder, Family, gguf};
use crate::config::Rope;
use crate::mtp::MtpSpec;
use crate::weights::TensorNames;
use crate::{AttentionSpec, BlockSpec, DeltaNetSpec, KindSpec, ModelSpec, NormSpec, RecurrenceSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    has_text_config: true,
    rotates_partly: true,
    gguf: Some(gguf::qwen::QWEN3_5),
    ..Family::new(
        &[("Qwen3_5ForCausalLM", "qwen3_5_text"), ("Qwen3_5ForConditionalGeneration", "qwen3_5")],
        defaults,
        spec,
    )
};

pub(super) fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4, "mtp_num_hidden_layers": 1, "attn_output_gate": true,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    model(builder, false, |builder, _| Ok(KindSpec::Mlp(builder.mlp()?)))
}

/// `is_fused` is as in [`DeltaNetSpec`].
pub(super) fn model(
    mut builder: Builder,
    is_fused: bool,
    feed_forward: impl Fn(&Builder, usize) -> Result<KindSpec>,
) -> Result<ModelSpec> {
    builder.norm_offset = 1.0;
    builder.recurrent_types = &["linear_attention"];
    let delta_net = delta_net(&builder, is_fused)?;
    let attention = attention(&builder)?;
    let period = builder.config.size("full_attention_interval")?;
    let spec = builder.model(|layer| {
        let mut blocks = builder.layer(attention.clone(), "mlp", feed_forward(&builder, layer.index)?);
        if layer.is_listed_recurrent.unwrap_or(!(layer.index + 1).is_multiple_of(period)) {
            blocks[0] = builder.block("linear_attn", "input_layernorm", KindSpec::DeltaNet(delta_net));
        }
        Ok(blocks)
    })?;
    let has_head = builder.config.count("mtp_num_hidden_layers")? > 0;
    let mut mtp = None;
    if has_head && !builder.config.flag("mtp_use_dedicated_embeddings")? {
        mtp = Some(mtp_head(&builder, builder.layer(attention, "mlp", feed_forward(&builder, 0)?)));
    }
    Ok(ModelSpec { mtp, tensor_names: TensorNames { ignored: vec!["mtp.".into()], ..Default::default() }, ..spec })
}

fn mtp_head(builder: &Builder, blocks: Vec<BlockSpec>) -> MtpSpec {
    MtpSpec {
        name: "mtp".into(),
        layer: "mtp.layers.0".into(),
        embedding_norm: builder.norm("pre_fc_norm_embedding"),
        hidden_norm: builder.norm("pre_fc_norm_hidden"),
        join: "fc",
        blocks,
        output_norm: builder.norm("norm"),
        hides_first_embedding: false,
    }
}

fn attention(builder: &Builder) -> Result<AttentionSpec> {
    ensure!(builder.config.flag("attn_output_gate")?, "`attn_output_gate` must be true");
    let settings = Rope::settings(builder.config, "rope_theta", false, true)?;
    let rope = Rope::parse_multimodal(settings, [11, 10], |settings| builder.rope(settings))?;
    let attention = builder.attention_with(false, rope)?;
    Ok(AttentionSpec { norms: builder.head_norms(), is_gated: true, ..attention })
}

fn delta_net(builder: &Builder, is_fused: bool) -> Result<DeltaNetSpec> {
    let config = builder.config;
    let gate = super::builder::activation(config, "output_gate_type")?.unwrap_or(Activation::Silu);
    ensure!([gate, builder.activation] == [Activation::Silu; 2], "DeltaNet's activations must be silu");
    let shape = ScanShape {
        key_heads: config.size("linear_num_key_heads")?,
        value_heads: config.size("linear_num_value_heads")?,
        key_size: config.size("linear_key_head_dim")?,
        value_size: config.size("linear_value_head_dim")?,
    };
    Ok(DeltaNetSpec {
        recurrence: RecurrenceSpec::new(shape, config.size("linear_conv_kernel_dim")?)?,
        norm: NormSpec { offset: 0.0, ..builder.norm("norm") },
        is_fused,
    })
}
