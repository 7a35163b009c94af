//! The config keys and the blocks that most families share with Llama. A family changes what differs.

use anyhow::{Result, bail, ensure};
use tokenmill_backend::{Activation, HeadShape, ScanShape};

use crate::blocks::{
    AttentionSpec, BlockSpec, GateLayout, KindSpec, MambaSpec, MlpSpec, QueryKeyNorms, RecurrenceSpec, Values,
};
use crate::config::{Fields, MAX_LAYERS, MAX_SIZE, Rope};
use crate::{ModelSpec, NormSpec};

pub struct Builder<'a> {
    /// With the family's defaults filled in.
    pub config: Fields<'a>,
    pub hidden_size: usize,
    pub heads: HeadShape,
    pub activation: Activation,
    pub norm_eps: f32,
    /// What is added to each norm's stored weights.
    pub norm_offset: f32,
    /// What `layer_types` may call a recurrent layer.
    pub recurrent_types: &'static [&'static str],
    rotates_partly: bool,
}

/// One layer, as the config lists it.
#[derive(Clone, Copy)]
pub struct Layer {
    pub index: usize,
    /// Whether `layer_types` calls it `sliding_attention`, if the config has that key.
    pub is_listed_sliding: Option<bool>,
    /// The same for one of [`Builder::recurrent_types`].
    pub is_listed_recurrent: Option<bool>,
}

impl<'a> Builder<'a> {
    pub fn new(config: Fields<'a>, rotates_partly: bool) -> Result<Self> {
        let hidden_size = config.size("hidden_size")?;
        let query_heads = config.size("num_attention_heads")?;
        let kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(query_heads);
        let head_size = config.optional_size("head_dim")?.unwrap_or(hidden_size / query_heads);
        Ok(Self {
            config,
            hidden_size,
            heads: head_shape(query_heads, kv_heads, head_size)?,
            activation: activation(config, "hidden_act")?.unwrap_or(Activation::Silu),
            norm_eps: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            norm_offset: 0.0,
            recurrent_types: &[],
            rotates_partly,
        })
    }

    pub fn norm(&self, name: &'static str) -> NormSpec {
        NormSpec { name, eps: self.norm_eps, offset: self.norm_offset }
    }

    pub fn head_norms(&self) -> QueryKeyNorms {
        QueryKeyNorms::EachHead([self.norm("q_norm"), self.norm("k_norm")])
    }

    /// A rotary embedding from [`Rope::settings`].
    pub fn rope(&self, settings: Fields) -> Result<Rope> {
        Rope::parse(settings, self.config, self.heads.head_size, self.rotates_partly)
    }

    pub fn attention(&self, is_sliding: bool) -> Result<AttentionSpec> {
        let settings = Rope::settings(self.config, "rope_theta", is_sliding, true)?;
        self.attention_with(is_sliding, self.rope(Fields(&settings))?)
    }

    pub fn attention_with(&self, is_sliding: bool, rope: Rope) -> Result<AttentionSpec> {
        let bias = self.config.flag("attention_bias")?;
        Ok(AttentionSpec {
            heads: self.heads,
            window: if is_sliding { self.config.optional_size("sliding_window")? } else { None },
            rope,
            scale: (self.heads.head_size as f64).powf(-0.5) as f32,
            score_cap: None,
            norms: QueryKeyNorms::None,
            values: Values::Plain,
            is_gated: false,
            has_sinks: false,
            shares_layer: None,
            query_growth: None,
            input_bias: bias,
            output_bias: bias,
            fused: None,
        })
    }

    pub fn mlp(&self) -> Result<MlpSpec> {
        self.mlp_of_width("intermediate_size")
    }

    pub fn mlp_of_width(&self, key: &str) -> Result<MlpSpec> {
        let bias = self.config.flag("mlp_bias")?;
        Ok(MlpSpec { width: self.config.size(key)?, activation: self.activation, bias, gate: GateLayout::Separate })
    }

    /// A Mamba2 block without biases on its projections.
    pub fn mamba(&self, shape: ScanShape, taps: usize, convolution_bias: bool) -> Result<MambaSpec> {
        // JSON has no infinity, so Transformers writes an object for it.
        let limits =
            self.config.get::<[serde_json::Value; 2]>(self.config.first_of(&["mamba_dt_limit", "time_step_limit"]))?;
        let limit = |end: usize| limits.as_ref().and_then(|limits| limits[end].as_f64()).map(|limit| limit as f32);
        let time_limits = [limit(0).unwrap_or(0.0), limit(1).unwrap_or(f32::INFINITY)];
        ensure!(time_limits[0] <= time_limits[1], "`time_step_limit` must ascend");
        Ok(MambaSpec {
            recurrence: RecurrenceSpec::new(shape, taps)?,
            norm: self.norm("norm"),
            time_limits,
            projection_bias: false,
            convolution_bias,
        })
    }

    /// A block with a norm on its input alone.
    pub fn block(&self, name: &'static str, input_norm: &'static str, kind: KindSpec) -> BlockSpec {
        BlockSpec { name, input_norm: Some(self.norm(input_norm)), output_norm: None, residual_scale: None, kind }
    }

    /// A block with a norm on its input and one on its result.
    pub fn sandwich(&self, name: &'static str, [input, output]: [&'static str; 2], kind: KindSpec) -> BlockSpec {
        BlockSpec { output_norm: Some(self.norm(output)), ..self.block(name, input, kind) }
    }

    /// A block with a norm on its result alone.
    pub fn post_normed(&self, name: &'static str, output_norm: &'static str, kind: KindSpec) -> BlockSpec {
        BlockSpec { name, input_norm: None, output_norm: Some(self.norm(output_norm)), residual_scale: None, kind }
    }

    /// Attention and then an MLP.
    pub fn dense_layer(&self, attention: AttentionSpec, mlp: MlpSpec) -> Vec<BlockSpec> {
        self.layer(attention, "mlp", KindSpec::Mlp(mlp))
    }

    /// Attention and then the block `name`.
    pub fn layer(&self, attention: AttentionSpec, name: &'static str, kind: KindSpec) -> Vec<BlockSpec> {
        vec![
            self.block("self_attn", "input_layernorm", KindSpec::Attention(attention)),
            self.block(name, "post_attention_layernorm", kind),
        ]
    }

    /// The model whose layers have the blocks that `blocks_of` gives.
    pub fn model(&self, blocks_of: impl Fn(Layer) -> Result<Vec<BlockSpec>>) -> Result<ModelSpec> {
        let config = self.config;
        let mut spec = ModelSpec {
            vocab_size: config.size("vocab_size")?,
            hidden_size: self.hidden_size,
            max_positions: config.size("max_position_embeddings")?,
            eos_token_ids: config.token_ids("eos_token_id")?,
            embedding_scale: 1.0,
            tied_embeddings: config.flag("tie_word_embeddings")?,
            nested_as: None,
            layers: self.layers()?.into_iter().map(blocks_of).collect::<Result<_>>()?,
            final_norm: self.norm("norm"),
            logit_scale: 1.0,
            logit_cap: None,
            layer_embedding: None,
            mtp: None,
            uses_mtp: false,
            tensor_names: Default::default(),
        };
        for experts in spec.blocks().filter_map(BlockSpec::experts) {
            experts.check()?;
        }
        ensure!(spec.blocks().any(|block| block.cache().is_some()), "a model without any attention is not supported");
        let stretched = spec.blocks().filter_map(|block| block.cache()?.rope.context);
        spec.max_positions = stretched.fold(spec.max_positions, usize::max).min(MAX_SIZE);
        Ok(spec)
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let count = self.config.size("num_hidden_layers")?;
        ensure!(count <= MAX_LAYERS, "`num_hidden_layers` must be at most {MAX_LAYERS}");
        let types: Option<Vec<String>> = self.config.get("layer_types")?;
        let layer = |index: usize| {
            let Some(types) = &types else {
                return Ok(Layer { index, is_listed_sliding: None, is_listed_recurrent: None });
            };
            let (is_sliding, is_recurrent) = match types.get(index).map(String::as_str) {
                Some("sliding_attention") => (true, false),
                Some("full_attention" | "attention") => (false, false),
                Some(other) if self.recurrent_types.contains(&other) => (false, true),
                Some(other) => bail!("the layer type `{other}` is not supported"),
                None => bail!("`layer_types` has fewer than {count} entries"),
            };
            Ok(Layer { index, is_listed_sliding: Some(is_sliding), is_listed_recurrent: Some(is_recurrent) })
        };
        (0..count).map(layer).collect()
    }
}

pub fn head_shape(query_heads: usize, kv_heads: usize, head_size: usize) -> Result<HeadShape> {
    ensure!(query_heads.is_multiple_of(kv_heads), "{query_heads} attention heads cannot share {kv_heads} KV heads");
    let largest = HeadShape::MAX_SIZE;
    ensure!((2..=largest).contains(&head_size), "the head size is {head_size}, and must be from 2 to {largest}");
    Ok(HeadShape { query_heads, kv_heads, head_size })
}

pub fn activation(config: Fields, key: &str) -> Result<Option<Activation>> {
    Ok(match config.get::<String>(key)?.as_deref() {
        None => None,
        Some("silu" | "swish") => Some(Activation::Silu),
        Some("gelu_pytorch_tanh" | "gelu_new") => Some(Activation::GeluTanh),
        Some(other) => bail!("the activation `{other}` is not supported; silu and gelu_pytorch_tanh are"),
    })
}
