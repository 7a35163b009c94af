//! From each family's Transformers config, and its processor's, to a [`TowerSpec`].

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokenmill_backend::{HeadShape, ImageMask};
use tokenmill_common::images::Filter;

use super::processor::{Processor, SOFT_TOKENS, Sizing};
use super::spec::{Head, Positions, Stage, TowerSpec};
use crate::ModelSpec;
use crate::config::Fields;
use crate::transformer::NormNames::{Around, Before};
use crate::transformer::{LayerNames, LayerSpec, Nonlinearity, NormKind, TransformerSpec};

/// No real tower's patch or square comes near this, and below it none of their products overflows.
const MAX_SIDE: usize = 256;

/// What a family reads.
#[derive(Clone, Copy)]
struct Configs<'a> {
    outer: Fields<'a>,
    /// With the family's defaults filled in.
    vision: Fields<'a>,
    processor: Fields<'a>,
    decoder: &'a ModelSpec,
    is_gguf: bool,
}

pub struct Family {
    model_types: &'static [&'static str],
    defaults: fn() -> Value,
    spec: fn(Configs) -> Result<TowerSpec>,
    /// Parts of the names in safetensors, each with its replacement. All are applied in turn.
    pub renames: &'static [(&'static str, &'static str)],
}

const FAMILIES: [Family; 5] = [
    Family {
        model_types: &["idefics3", "smolvlm"],
        defaults: idefics3_defaults,
        spec: idefics3,
        renames: SIGLIP_NAMES,
    },
    Family { model_types: &["gemma3"], defaults: siglip_defaults, spec: gemma3, renames: SIGLIP_NAMES },
    Family { model_types: &["gemma4"], defaults: gemma4_defaults, spec: gemma4, renames: GEMMA4_NAMES },
    Family {
        model_types: &["gemma4_unified"],
        defaults: unified_defaults,
        spec: gemma4_unified,
        renames: GEMMA4_NAMES,
    },
    Family {
        model_types: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
        defaults: qwen_defaults,
        spec: qwen,
        renames: QWEN_NAMES,
    },
];

const SIGLIP_NAMES: &[(&str, &str)] = &[
    ("vision_tower.vision_model.", "v."),
    ("vision_tower.", "v."),
    ("vision_model.", "v."),
    ("embeddings.patch_embedding", "patch_embd"),
    ("embeddings.position_embedding", "position_embd"),
    ("encoder.layers", "blk"),
    ("layer_norm", "ln"),
    ("self_attn.", "attn_"),
    ("_proj.", "."),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("post_layernorm", "post_ln"),
    ("connector.modality_projection.proj", "mm.model.fc"),
    ("multi_modal_projector.mm_", "mm."),
    ("projection_weight", "projection.weight"),
];

const GEMMA4_NAMES: &[(&str, &str)] = &[
    ("embed_vision.multimodal_embedder.", "embed_vision."),
    ("embed_vision.embedding_projection", "mm.input_projection"),
    ("embed_vision.", "v."),
    ("vision_embedder.", "v."),
    ("vision_tower.", "v."),
    ("patch_embedder.input_proj", "patch_embd"),
    ("patch_embedder.position_embedding_table", "position_embd.weight"),
    ("patch_dense", "patch_embd"),
    ("pos_embedding", "position_embd.weight"),
    ("patch_ln", "patch_norm."),
    ("pos_norm", "patch_norm.3"),
    ("encoder.layers", "blk"),
    ("input_layernorm", "ln1"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("pre_feedforward_layernorm", "ln2"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
    ("self_attn.o_proj", "attn_out"),
    ("self_attn.", "attn_"),
    ("mlp.", "ffn_"),
    ("_proj.", "."),
    (".linear.", "."),
];

const QWEN_NAMES: &[(&str, &str)] = &[
    ("visual.merger.norm", "v.post_ln"),
    ("visual.merger.linear_fc1", "mm.0"),
    ("visual.merger.linear_fc2", "mm.2"),
    ("visual.", "v."),
    ("patch_embed.proj", "patch_embd"),
    ("pos_embed", "position_embd"),
    ("blocks", "blk"),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("deepstack_merger_list", "deepstack"),
    ("linear_fc", "fc"),
];

const SIGLIP: LayerNames = LayerNames {
    list: "v.blk",
    query_key_value: ["attn_q", "attn_k", "attn_v"],
    output: "attn_out",
    head_norms: None,
    gate: None,
    up: "ffn_up",
    down: "ffn_down",
    norms: [Before("ln1"), Before("ln2")],
};

impl Family {
    pub fn of(config: Fields) -> Option<&'static Self> {
        let model_type = config.0.get("model_type")?.as_str()?;
        FAMILIES.iter().find(|family| family.model_types.contains(&model_type))
    }

    pub fn parse(&self, outer: Fields, processor: Fields, decoder: &ModelSpec, is_gguf: bool) -> Result<TowerSpec> {
        let Value::Object(mut vision) = (self.defaults)() else { unreachable!("the defaults are an object") };
        vision.extend(outer.required::<Map<String, Value>>("vision_config")?);
        let spec = (self.spec)(Configs { outer, vision: Fields(&vision), processor, decoder, is_gguf })?;
        spec.transformer.check()?;
        ensure!(spec.heads.len() <= decoder.layers.len(), "the decoder has too few layers for the tower's outputs");
        let processor = spec.processor.clone().configured(processor).context("in the image processor's config")?;
        Ok(TowerSpec { processor, ..spec })
    }
}

fn side(config: Fields, key: &str, usual: usize) -> Result<usize> {
    let side = config.optional_size(key)?.unwrap_or(usual);
    ensure!(side <= MAX_SIDE, "`{key}` must be at most {MAX_SIDE}");
    Ok(side)
}

impl Configs<'_> {
    fn transformer(self, [heads, layers, eps, activation]: [&str; 4], names: LayerNames) -> Result<TransformerSpec> {
        let [width, wide, heads, layers] =
            ["hidden_size", "intermediate_size", heads, layers].map(|key| self.vision.size(key));
        let eps = self.vision.positive(eps)?.unwrap_or(1e-6) as f32;
        let name = self.vision.get::<String>(activation)?;
        let nonlinearity = name.as_deref().map_or(Ok(Nonlinearity::GeluTanh), Nonlinearity::named)?;
        Ok(TransformerSpec { nonlinearity, ..TransformerSpec::new([width?, wide?, heads?, layers?], eps, names)? })
    }

    /// `is_usual` is whether the family normalises where its processor's config is silent.
    fn normalization(self, is_usual: bool) -> Result<[[f32; 2]; 3]> {
        let settings = self.processor;
        let rescales = settings.get("do_rescale")?.unwrap_or(true);
        let factor = if rescales { settings.positive("rescale_factor")?.unwrap_or(1.0 / 255.0) as f32 } else { 1.0 };
        if !settings.get("do_normalize")?.unwrap_or(is_usual) {
            return Ok([[factor, 0.0]; 3]);
        }
        let by_colour = |key: &str, usual: f32| match settings.0.get(key).and_then(Value::as_f64) {
            Some(all) => Ok([all as f32; 3]),
            None => settings.get(key).map(|each| each.unwrap_or([usual; 3])),
        };
        let means = by_colour("image_mean", if is_usual { 0.5 } else { 0.0 })?;
        let deviations = by_colour("image_std", if is_usual { 0.5 } else { 1.0 })?;
        ensure!(deviations.iter().all(|&deviation| deviation > 0.0), "`image_std` must be above zero");
        Ok([0, 1, 2].map(|colour| [factor / deviations[colour], -means[colour] / deviations[colour]]))
    }

    /// `merge` gives a token's side in patches from the image's, and `tail` follows the final norm.
    fn siglip(
        self,
        merge: impl FnOnce(usize) -> Result<usize>,
        processor: impl FnOnce(usize, usize) -> Processor,
        tail: impl FnOnce(f32) -> Vec<Stage>,
    ) -> Result<TowerSpec> {
        let keys = ["num_attention_heads", "num_hidden_layers", "layer_norm_eps", "hidden_act"];
        let transformer = self.transformer(keys, SIGLIP)?;
        let image = self.vision.size("image_size")?;
        let patch = side(self.vision, "patch_size", 16)?;
        let patches = image / patch;
        let merge = merge(image / patch)?;
        let fits = (1..=MAX_SIDE).contains(&patches) && patches.is_multiple_of(merge);
        ensure!(fits, "a side of {patches} patches does not make squares of {merge}");
        let stages = [vec![Stage::layer_norm("v.post_ln", transformer.eps)], tail(transformer.eps)].concat();
        Ok(TowerSpec {
            processor: processor(image, patch * merge),
            mask: ImageMask::Causal,
            patch,
            is_planar: true,
            normalization: self.normalization(true)?,
            positions: Positions::Grid(patches),
            rope_theta: None,
            stem: vec![Stage::Convolution { frames: 1, bias: true }, Stage::AddPositions],
            heads: vec![Head { depth: transformer.layers.len(), stages }],
            transformer,
        })
    }

    /// What both kinds of Gemma 4 share. Their stems differ, and so do their positions.
    fn gemma4(self, transformer: TransformerSpec, patch: usize, token_side: usize) -> Result<TowerSpec> {
        let key = "use_bidirectional_attention";
        let is_bidirectional = match self.outer.object("text_config")?.filter(|text| text.0.contains_key(key)) {
            Some(text) => text.is_set(key),
            None => self.outer.required::<String>("model_type")? == "gemma4_unified",
        };
        let projection = Stage::linear("mm.input_projection", self.decoder.hidden_size, false);
        Ok(TowerSpec {
            processor: Processor {
                marker: "<|image|>",
                frame: [""; 2],
                placeholder: "<|image|>",
                token_side,
                filter: Filter::Bicubic,
                sizing: Sizing::Tokens(SOFT_TOKENS[2]),
            },
            mask: if is_bidirectional { ImageMask::BidirectionalInWindows } else { ImageMask::Causal },
            patch,
            is_planar: self.is_gguf,
            normalization: self.normalization(false)?,
            positions: Positions::Grid(0),
            rope_theta: None,
            stem: Vec::new(),
            heads: vec![Head {
                depth: transformer.layers.len(),
                stages: vec![Stage::Normalize { eps: transformer.eps }, projection],
            }],
            transformer,
        })
    }
}

fn siglip_defaults() -> Value {
    json!({"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224})
}

fn idefics3_defaults() -> Value {
    json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32,
    })
}

fn idefics3(configs: Configs) -> Result<TowerSpec> {
    let processor = |side, token_side| Processor {
        marker: "<image>",
        frame: [""; 2],
        placeholder: "<image>",
        token_side,
        filter: Filter::Lanczos,
        sizing: Sizing::Tiles { side, longest_edge: 4 * side, splits: true },
    };
    let tail = |_| vec![Stage::Join, Stage::linear("mm.model.fc", configs.decoder.hidden_size, false)];
    configs.siglip(|_| side(configs.outer, "scale_factor", 2), processor, tail)
}

fn gemma3(configs: Configs) -> Result<TowerSpec> {
    let merge = |patches| Ok(patches / configs.outer.optional_size("mm_tokens_per_image")?.unwrap_or(256).isqrt());
    let processor = |side, token_side| Processor {
        marker: "<start_of_image>",
        frame: [""; 2],
        placeholder: "<image_soft_token>",
        token_side,
        filter: Filter::Bilinear,
        sizing: Sizing::Square { side, pans: false, min_crop: 256, max_crops: 4, min_ratio: 1.2 },
    };
    let tail = |eps| {
        let norm = Stage::Norm { name: "mm.soft_emb_norm".into(), kind: NormKind::Rms { offset: 1.0 }, eps };
        let outputs = configs.decoder.hidden_size;
        vec![Stage::Average(1.0), norm, Stage::TransposedLinear { name: "mm.input_projection".into(), outputs }]
    };
    Ok(TowerSpec { mask: ImageMask::Bidirectional, ..configs.siglip(merge, processor, tail)? })
}

fn gemma4_defaults() -> Value {
    json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "position_embedding_size": 10_240,
    })
}

fn rope_theta(vision: Fields, usual: f64) -> Result<Option<f32>> {
    let own = vision.object("rope_parameters")?.map(|rope| rope.positive("rope_theta")).transpose()?;
    Ok(Some(own.flatten().or(vision.positive("rope_theta")?).unwrap_or(usual) as f32))
}

fn rotating(transformer: TransformerSpec) -> Result<TransformerSpec> {
    let size = transformer.heads.head_size;
    ensure!(size.is_multiple_of(4), "a head of {size} cannot be rotated on two axes");
    let layers = vec![LayerSpec { rope: Some(0), ..LayerSpec::PLAIN }; transformer.layers.len()];
    Ok(TransformerSpec { layers, ..transformer })
}

fn gemma4(configs: Configs) -> Result<TowerSpec> {
    let vision = configs.vision;
    let names = LayerNames {
        head_norms: Some(["attn_q_norm", "attn_k_norm"]),
        gate: Some("ffn_gate"),
        norms: [Around("ln1", "attn_post_norm"), Around("ln2", "ffn_post_norm")],
        ..SIGLIP
    };
    let plain = configs
        .transformer(["num_attention_heads", "num_hidden_layers", "rms_norm_eps", "hidden_activation"], names)?;
    let width = plain.width;
    let transformer = rotating(TransformerSpec {
        heads: HeadShape {
            kv_heads: vision.size("num_key_value_heads")?,
            head_size: vision.size("head_dim")?,
            ..plain.heads
        },
        scale: 1.0,
        norm: NormKind::Rms { offset: 0.0 },
        attention_bias: false,
        mlp_bias: false,
        is_clamped: vision.flag("use_clipped_linears")?,
        normalizes_values: true,
        rotation_groups: 2,
        ..plain
    })?;
    let patch = side(vision, "patch_size", 16)?;
    let mut spec = configs.gemma4(transformer, patch, patch * side(vision, "pooling_kernel_size", 3)?)?;
    let pooling = [Stage::Average((width as f32).sqrt()), Stage::Standardize];
    spec.heads[0].stages.splice(..0, pooling.into_iter().take(1 + usize::from(vision.flag("standardize")?)));
    Ok(TowerSpec {
        normalization: spec.normalization.map(|[factor, offset]| [2.0 * factor, 2.0 * offset - 1.0]),
        positions: Positions::Axes { len: vision.size("position_embedding_size")?, take_turns: false },
        rope_theta: rope_theta(vision, 100.0)?,
        stem: vec![Stage::Convolution { frames: 1, bias: false }, Stage::AddPositions],
        ..spec
    })
}

fn unified_defaults() -> Value {
    json!({"mm_embed_dim": 3840, "mm_posemb_size": 1120})
}

/// It has no layers, and a patch is a token's whole square.
fn gemma4_unified(configs: Configs) -> Result<TowerSpec> {
    let vision = configs.vision;
    let width = vision.size("mm_embed_dim")?;
    let transformer =
        TransformerSpec::new([width, 0, 1, 0], vision.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32, SIGLIP)?;
    let patch = side(vision, "patch_size", 16)? * side(vision, "pooling_kernel_size", 3)?;
    let [first, second, third] = [1, 2, 3].map(|number| Stage::layer_norm(format!("v.patch_norm.{number}"), 1e-5));
    Ok(TowerSpec {
        positions: Positions::Axes { len: vision.size("mm_posemb_size")?, take_turns: !configs.is_gguf },
        stem: vec![first, Stage::linear("v.patch_embd", width, true), second, Stage::AddPositions, third],
        ..configs.gemma4(transformer, patch, patch)?
    })
}

fn qwen_defaults() -> Value {
    json!({"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304})
}

fn qwen(configs: Configs) -> Result<TowerSpec> {
    let vision = configs.vision;
    let names = LayerNames { query_key_value: ["attn_qkv"; 3], ..SIGLIP };
    let transformer = rotating(configs.transformer(["num_heads", "depth", "layer_norm_eps", "hidden_act"], names)?)?;
    let patch = side(vision, "patch_size", 16)?;
    let merge = side(vision, "spatial_merge_size", 2)?;
    let mlp = |[first, second]: [String; 2]| {
        let joined = transformer.width * merge * merge;
        vec![Stage::linear(first, joined, true), Stage::Gelu, Stage::linear(second, configs.decoder.hidden_size, true)]
    };
    let stages =
        [vec![Stage::layer_norm("v.post_ln", 1e-6), Stage::Join], mlp(["mm.0".into(), "mm.2".into()])].concat();
    let mut heads = vec![Head { depth: transformer.layers.len(), stages }];
    let has_deepstack = configs.outer.required::<String>("model_type")?.starts_with("qwen3_vl");
    let tapped: Vec<usize> = vision.get("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]);
    for (index, &layer) in tapped.iter().enumerate().filter(|_| has_deepstack) {
        ensure!(layer < transformer.layers.len(), "`deepstack_visual_indexes` has {layer}, which is no layer");
        let name = |part| format!("v.deepstack.{}.{part}", if configs.is_gguf { layer } else { index });
        let stages =
            [vec![Stage::Join, Stage::layer_norm(name("norm"), 1e-6)], mlp([name("fc1"), name("fc2")])].concat();
        heads.push(Head { depth: layer + 1, stages });
    }
    // The decoder's layers take them in the tower's order.
    heads[1..].sort_by_key(|head| head.depth);
    Ok(TowerSpec {
        processor: Processor {
            marker: "<|image_pad|>",
            frame: ["<|vision_start|>", "<|vision_end|>"],
            placeholder: "<|image_pad|>",
            token_side: patch * merge,
            filter: Filter::Bicubic,
            sizing: Sizing::Area([1 << 16, 1 << 24]),
        },
        mask: ImageMask::Causal,
        patch,
        is_planar: true,
        normalization: configs.normalization(true)?,
        positions: Positions::Grid(vision.size("num_position_embeddings")?.isqrt()),
        rope_theta: rope_theta(vision, 10_000.0)?,
        stem: vec![
            Stage::Convolution { frames: side(vision, "temporal_patch_size", 2)?, bias: true },
            Stage::AddPositions,
        ],
        transformer,
        heads,
    })
}
