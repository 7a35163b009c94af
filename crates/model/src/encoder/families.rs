//! From each family's Transformers config to an [`EncoderConfig`].

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::config::{ClassifierSpec, EncoderConfig};
use crate::config::{Fields, Rope};
use crate::pooling::{Pooling, Squash};
use crate::transformer::NormNames::{After, Around, Before};
use crate::transformer::{LayerNames, LayerSpec, Nonlinearity, NormKind, TransformerSpec};
use crate::{KindSpec, ModelSpec};

type Family = fn(Fields) -> Result<EncoderConfig>;

const SIZES: [&str; 4] = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"];

const BERT: LayerNames = LayerNames {
    list: "encoder.layer",
    query_key_value: ["attention.self.query", "attention.self.key", "attention.self.value"],
    output: "attention.output.dense",
    head_norms: None,
    gate: None,
    up: "intermediate.dense",
    down: "output.dense",
    norms: [After("attention.output.LayerNorm"), After("output.LayerNorm")],
};

pub fn family(config: Fields) -> Option<Family> {
    Some(match config.0.get("model_type")?.as_str()? {
        "bert" => bert,
        "roberta" | "xlm-roberta" => roberta,
        "distilbert" => distilbert,
        "mpnet" => mpnet,
        "modernbert" => modernbert,
        "nomic_bert" => nomic,
        "gemma3_text" if config.is_set("use_bidirectional_attention") => embedding_gemma,
        _ => return None,
    })
}

impl EncoderConfig {
    pub(crate) fn parse(config: Fields) -> Result<Self> {
        let parsed = family(config).context("it is not an encoder")?(config)?;
        parsed.transformer.check().map(|()| parsed)
    }
}

fn sized(config: Fields, keys: [&str; 4], eps: f64, names: LayerNames) -> Result<TransformerSpec> {
    let [width, wide, heads, layers] = keys.map(|key| config.size(key));
    let sizes = [width?, wide?, heads?, layers?];
    ensure!(sizes[0].is_multiple_of(sizes[2]), "a width of {} does not make {} heads", sizes[0], sizes[2]);
    TransformerSpec::new(sizes, eps as f32, names)
}

fn nonlinearity(config: Fields, key: &str, usual: &str) -> Result<Nonlinearity> {
    Nonlinearity::named(config.get::<String>(key)?.as_deref().unwrap_or(usual)).with_context(|| format!("in `{key}`"))
}

fn with_position_table(config: Fields, transformer: TransformerSpec, activation: &str) -> Result<EncoderConfig> {
    let kind = config.get::<String>("position_embedding_type")?.unwrap_or("absolute".into());
    ensure!(kind == "absolute", "`position_embedding_type` is `{kind}`, and only `absolute` is supported");
    let transformer = TransformerSpec { nonlinearity: nonlinearity(config, activation, "gelu")?, ..transformer };
    let plain = EncoderConfig::new(config, transformer, 512)?;
    Ok(EncoderConfig { positions: Some(plain.max_tokens), ..plain })
}

fn tanh_head(dense: &'static str, output: &'static str) -> ClassifierSpec {
    ClassifierSpec { dense, bias: true, squash: Squash::Tanh, norm: None, output }
}

fn bert(config: Fields) -> Result<EncoderConfig> {
    let transformer = sized(config, SIZES, config.positive("layer_norm_eps")?.unwrap_or(1e-12), BERT)?;
    Ok(EncoderConfig {
        prefix: "bert.",
        token_types: Some(config.optional_size("type_vocab_size")?.unwrap_or(2)),
        head: Some(tanh_head("pooler.dense", "classifier")),
        ..with_position_table(config, transformer, "hidden_act")?
    })
}

/// With XLM-RoBERTa, which differs only in its tokenizer.
fn roberta(config: Fields) -> Result<EncoderConfig> {
    counting_after(EncoderConfig { prefix: "roberta.", ..bert(config)? }, config.get("pad_token_id")?.unwrap_or(1))
}

/// RoBERTa's positions and head.
fn counting_after(bert: EncoderConfig, padding: u32) -> Result<EncoderConfig> {
    let max_tokens = bert.max_tokens.saturating_sub(padding as usize + 1);
    ensure!(max_tokens > 0, "`pad_token_id` leaves none of the {} positions", bert.max_tokens);
    let head = Some(tanh_head("classifier.dense", "classifier.out_proj"));
    Ok(EncoderConfig { max_tokens, padding: Some(padding), head, ..bert })
}

fn distilbert(config: Fields) -> Result<EncoderConfig> {
    let names = LayerNames {
        list: "transformer.layer",
        query_key_value: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
        output: "attention.out_lin",
        up: "ffn.lin1",
        down: "ffn.lin2",
        norms: [After("sa_layer_norm"), After("output_layer_norm")],
        ..BERT
    };
    let transformer = sized(config, ["dim", "hidden_dim", "n_heads", "n_layers"], 1e-12, names)?;
    Ok(EncoderConfig {
        prefix: "distilbert.",
        head: Some(ClassifierSpec { squash: Squash::Relu, ..tanh_head("pre_classifier", "classifier") }),
        ..with_position_table(config, transformer, "activation")?
    })
}

fn mpnet(config: Fields) -> Result<EncoderConfig> {
    let mut own = EncoderConfig { prefix: "mpnet.", token_types: None, has_relative_bias: true, ..bert(config)? };
    own.transformer.names = LayerNames {
        query_key_value: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
        output: "attention.attn.o",
        norms: [After("attention.LayerNorm"), After("output.LayerNorm")],
        ..BERT
    };
    counting_after(own, 1)
}

fn rope(config: Fields, transformer: &TransformerSpec, (key, usual): (&str, f64), is_sliding: bool) -> Result<Rope> {
    let mut settings = Rope::settings(config, key, is_sliding, true)?;
    settings.entry("rope_theta").or_insert(usual.into());
    let mut context = Map::from_iter([("max_position_embeddings".to_owned(), json!(2048))]);
    context.extend(config.0.clone());
    Rope::parse(Fields(&settings), Fields(&context), transformer.heads.head_size, false)
}

fn modernbert(config: Fields) -> Result<EncoderConfig> {
    let names = LayerNames {
        list: "layers",
        query_key_value: ["attn.Wqkv"; 3],
        output: "attn.Wo",
        head_norms: None,
        gate: Some("mlp.Wi"),
        up: "mlp.Wi",
        down: "mlp.Wo",
        norms: [Before("attn_norm"), Before("mlp_norm")],
    };
    let mut transformer = TransformerSpec {
        nonlinearity: nonlinearity(config, "hidden_activation", "gelu")?,
        norm: NormKind::Layer { bias: config.flag("norm_bias")? },
        attention_bias: config.flag("attention_bias")?,
        mlp_bias: config.flag("mlp_bias")?,
        ..sized(config, SIZES, config.positive("norm_eps")?.unwrap_or(1e-5), names)?
    };
    let types: Option<Vec<String>> = config.get("layer_types")?;
    let period = config.optional_size("global_attn_every_n_layers")?.unwrap_or(3);
    let window = config.optional_size("local_attention")?.unwrap_or(128);
    let radius = config.optional_size("sliding_window")?.unwrap_or(window / 2);
    for (index, layer) in transformer.layers.iter_mut().enumerate() {
        let is_sliding = match types.as_ref().map(|types| types.get(index).map(String::as_str)) {
            None => !index.is_multiple_of(period),
            Some(Some(kind @ ("sliding_attention" | "full_attention"))) => kind == "sliding_attention",
            Some(_) => bail!("`layer_types` must have sliding_attention or full_attention for layer {index}"),
        };
        *layer = LayerSpec {
            radius: is_sliding.then_some(radius),
            rope: Some(is_sliding.into()),
            has_input_norm: index > 0,
        };
    }
    let squash = match nonlinearity(config, "classifier_activation", "gelu")? {
        Nonlinearity::Gelu => Squash::Gelu,
        Nonlinearity::Silu => Squash::Silu,
        Nonlinearity::GeluTanh => bail!("`classifier_activation` must be gelu or silu"),
    };
    let bias = config.flag("classifier_bias")?;
    Ok(EncoderConfig {
        prefix: "model.",
        words: "embeddings.tok_embeddings",
        ropes: vec![
            rope(config, &transformer, ("global_rope_theta", 160_000.0), false)?,
            rope(config, &transformer, ("local_rope_theta", 10_000.0), true)?,
        ],
        embedding_norm: Some("embeddings.norm"),
        final_norm: Some("final_norm"),
        head: Some(ClassifierSpec { dense: "head.dense", bias, squash, norm: Some("head.norm"), output: "classifier" }),
        ..EncoderConfig::new(config, transformer, 8192)?
    })
}

/// Published configs have GPT-2's keys, for the model's own code, and newer ones also those of Transformers.
fn nomic(config: Fields) -> Result<EncoderConfig> {
    let fixed = ["prenorm", "parallel_block", "rotary_emb_interleaved", "rotary_emb_scale_base", "use_rms_norm"];
    let others = ["moe_every_n_layers", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"];
    if let Some(key) = fixed.iter().chain(&others).find(|key| config.is_set(key)) {
        bail!("`{key}` is not supported; to run without it, set it to null with --hf-overrides");
    }
    ensure!(
        config.get::<f64>("rotary_emb_fraction")?.is_none_or(|share| share == 1.0),
        "`rotary_emb_fraction` must be 1"
    );
    let names = LayerNames {
        list: "encoder.layers",
        query_key_value: ["attn.Wqkv"; 3],
        output: "attn.out_proj",
        head_norms: None,
        gate: Some("mlp.fc12"),
        up: "mlp.fc11",
        down: "mlp.fc2",
        norms: [After("norm1"), After("norm2")],
    };
    let old_keys = ["n_embd", "n_inner", "n_head", "n_layer"];
    let keys = std::array::from_fn(|index| config.first_of(&[SIZES[index], old_keys[index]]));
    let eps = config.positive(config.first_of(&["layer_norm_eps", "layer_norm_epsilon"]))?.unwrap_or(1e-12);
    let mut transformer = TransformerSpec {
        nonlinearity: nonlinearity(config, config.first_of(&["hidden_act", "activation_function"]), "silu")?,
        attention_bias: false,
        mlp_bias: false,
        ..sized(config, keys, eps, names)?
    };
    transformer.layers.fill(LayerSpec { rope: Some(0), ..LayerSpec::PLAIN });
    // Dynamic NTK scaling changes nothing up to the trained length, which then is the limit.
    let mut unscaled = config.0.clone();
    let kind = unscaled.get_mut("rope_parameters").and_then(|rope| rope.get_mut("rope_type"));
    let was_dynamic = kind.filter(|kind| *kind == "dynamic").map(|kind| *kind = "default".into()).is_some();
    if was_dynamic || config.is_set("rotary_scaling_factor") {
        let trained = config.optional_size("max_trained_positions")?.unwrap_or(2048);
        let stated = config.optional_size("max_position_embeddings")?.unwrap_or(trained);
        unscaled.insert("max_position_embeddings".into(), stated.min(trained).into());
    }
    let config = Fields(&unscaled);
    Ok(EncoderConfig {
        prefix: "nomic_bert.",
        token_types: Some(config.optional_size("type_vocab_size")?.unwrap_or(2)),
        ropes: vec![rope(config, &transformer, (config.first_of(&["rope_theta", "rotary_emb_base"]), 1000.0), false)?],
        embedding_norm: Some("emb_ln"),
        pooling: Pooling::Mean,
        ..EncoderConfig::new(config, transformer, 2048)?
    })
}

/// Gemma 3's decoder, with no causal mask.
fn embedding_gemma(config: Fields) -> Result<EncoderConfig> {
    let mut causal = config.0.clone();
    causal
        .extend(["architectures", "use_bidirectional_attention", "is_causal"].map(|key| (key.to_owned(), Value::Null)));
    let decoder = ModelSpec::parse(Fields(&causal))?;
    let attention = decoder.attention_blocks().next().context("it has no attention")?;
    let KindSpec::Mlp(mlp) = &decoder.layers[0][1].kind else { bail!("it has no MLP") };
    let ropes = decoder.ropes();
    let layers = decoder.attention_blocks().map(|block| LayerSpec {
        radius: block.window.map(|span| span / 2),
        rope: ropes.iter().position(|rope| **rope == block.rope),
        has_input_norm: true,
    });
    let names = LayerNames {
        list: "layers",
        query_key_value: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        output: "self_attn.o_proj",
        head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
        gate: Some("mlp.gate_proj"),
        up: "mlp.up_proj",
        down: "mlp.down_proj",
        norms: [
            Around("input_layernorm", "post_attention_layernorm"),
            Around("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ],
    };
    let transformer = TransformerSpec {
        heads: attention.heads,
        scale: attention.scale,
        nonlinearity: nonlinearity(config, "hidden_activation", "gelu_pytorch_tanh")?,
        norm: NormKind::Rms { offset: 1.0 },
        attention_bias: attention.input_bias,
        mlp_bias: false,
        layers: layers.collect(),
        ..TransformerSpec::new([decoder.hidden_size, mlp.width, 1, 0], decoder.final_norm.eps, names)?
    };
    Ok(EncoderConfig {
        prefix: "model.",
        words: "embed_tokens",
        embedding_scale: decoder.embedding_scale,
        ropes: ropes.into_iter().cloned().collect(),
        embedding_norm: None,
        final_norm: Some("norm"),
        pooling: Pooling::Mean,
        ..EncoderConfig::new(config, transformer, decoder.max_positions)?
    })
}
