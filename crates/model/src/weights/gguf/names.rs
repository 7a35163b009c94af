//! What GGUF files call Transformers' modules and tensors.

use super::Gguf;
use crate::weights::split_expert;

const OUTSIDE_LAYERS: [(&str, &str); 8] = [
    ("model.embed_tokens", "token_embd"),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("model.norm", "output_norm"),
    ("model.norm_f", "output_norm"),
    ("model.embedding_norm", "token_embd_norm"),
    ("lm_head", "output"),
];

/// Qwen's modules around its head for multi-token prediction, each with DeepSeek's name within that head's layer.
const QWEN_MTP: [(&str, &str); 4] = [
    ("mtp.fc", "eh_proj"),
    ("mtp.pre_fc_norm_embedding", "enorm"),
    ("mtp.pre_fc_norm_hidden", "hnorm"),
    ("mtp.norm", "shared_head.norm"),
];

/// Modules by their whole name within a layer.
const IN_LAYER: [(&str, &str); 22] = [
    ("input_layernorm", "attn_norm"),
    ("operator_norm", "attn_norm"),
    ("norm", "attn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("router.proj", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("embed_tokens", "nextn.embed_tokens"),
    ("shared_head.norm", "nextn.shared_head_norm"),
    ("shared_head.head", "nextn.shared_head_head"),
];

/// Modules by their name within a block, whatever the family calls that block.
const IN_BLOCK: [(&str, &str); 33] = [
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qkv_proj", "attn_qkv"),
    ("o_proj", "attn_output"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("q_layernorm", "attn_q_norm"),
    ("k_layernorm", "attn_k_norm"),
    ("q_a_proj", "attn_q_a"),
    ("q_a_layernorm", "attn_q_a_norm"),
    ("q_b_proj", "attn_q_b"),
    ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("kv_a_layernorm", "attn_kv_a_norm"),
    ("kv_b_proj", "attn_kv_b"),
    ("in_proj", "ssm_in"),
    ("in_proj_qkvz", "ssm_in"),
    ("in_proj_qkv", "attn_qkv"),
    ("in_proj_z", "attn_gate"),
    ("in_proj_ba", "ssm_ba"),
    ("in_proj_b", "ssm_beta"),
    ("in_proj_a", "ssm_alpha"),
    ("conv1d", "ssm_conv1d"),
    ("norm", "ssm_norm"),
    ("out_proj", "ssm_out"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("gate_up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("gate", "ffn_gate_inp"),
    ("router", "ffn_gate_inp"),
    ("fc1_latent_proj", "ffn_latent_down"),
    ("fc2_latent_proj", "ffn_latent_up"),
];

/// Tensors that are neither a weight nor a bias, by the last part of their names.
const LONE_TENSORS: [(&str, &str); 9] = [
    ("A_log", "ssm_a"),
    ("D", "ssm_d"),
    ("dt_bias", "ssm_dt.bias"),
    ("sinks", "attn_sinks.weight"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("e_score_correction_bias", "exp_probs_b.bias"),
    ("expert_bias", "exp_probs_b.bias"),
    ("scale", "ffn_gate_inp.scale"),
    ("per_expert_scale", "ffn_down_exps.scale"),
];

fn find(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|names| names.0 == name).map(|names| names.1)
}

pub fn last_part(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |parts| parts.1)
}

impl Gguf {
    /// The file's layer that holds a module or tensor, and the rest of its name.
    pub(super) fn split_layer<'a>(&self, name: &'a str) -> Option<(usize, &'a str)> {
        if let Some(part) = find(&QWEN_MTP, name) {
            return Some((self.layout.layers, part));
        }
        let in_mtp = name.strip_prefix("mtp.layers.").map(|rest| (self.layout.layers, rest));
        let (first, rest) = in_mtp.or(name.strip_prefix("model.layers.").map(|rest| (0, rest)))?;
        let (layer, part) = rest.split_once('.')?;
        Some((first + layer.parse::<usize>().ok()?, part))
    }

    pub(super) fn has_in_layer(&self, layer: usize, module: &str) -> bool {
        self.tensors.has(&format!("blk.{layer}.{module}.weight"))
    }

    /// The GGUF name of a Transformers module, or that name itself if there is none.
    pub(super) fn module_name(&self, module: &str) -> String {
        let Some((layer, part)) = self.split_layer(module) else {
            return find(&OUTSIDE_LAYERS, module).unwrap_or(module).to_owned();
        };
        let name = match part {
            "post_attention_layernorm" => {
                let is_named_so =
                    ["post_attention_norm", "post_ffw_norm"].iter().any(|norm| self.has_in_layer(layer, norm));
                if is_named_so { "post_attention_norm" } else { "ffn_norm" }
            }
            _ => find(&IN_LAYER, part).or(find(&IN_BLOCK, last_part(part))).unwrap_or(part),
        };
        // Granite calls its MLP shared even where there are no experts.
        let is_shared = part.contains("shared_") && part.ends_with("_proj") && self.has_in_layer(layer, "ffn_gate_inp");
        let kind = match split_expert(module) {
            Some(_) => "_exps",
            None if is_shared => "_shexp",
            None => "",
        };
        format!("blk.{layer}.{name}{kind}")
    }

    pub(super) fn tensor_name(&self, name: &str) -> String {
        match (self.split_layer(name), find(&LONE_TENSORS, last_part(name)), name.rsplit_once('.')) {
            (Some((layer, _)), Some(own), _) => format!("blk.{layer}.{own}"),
            (_, _, Some((module, leaf))) => format!("{}.{leaf}", self.module_name(module)),
            _ => name.to_owned(),
        }
    }
}
