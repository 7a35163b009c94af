//! The layers as plain data, and their loading.

use anyhow::{Result, ensure};
use tokenmill_backend::{HeadShape, LayerNorm, Linear, MAX_ENCODER_HEAD_SIZE, Norm, Storage};

use super::{AnyNorm, Layer, Norms, Projection};
use crate::config::MAX_LAYERS;
use crate::loading::PlainLoader;
use crate::weights::RowMap;

#[derive(Clone, Debug, PartialEq)]
pub struct TransformerSpec {
    pub width: usize,
    pub intermediate_size: usize,
    pub heads: HeadShape,
    /// Multiplies each score.
    pub scale: f32,
    pub nonlinearity: Nonlinearity,
    pub norm: NormKind,
    pub eps: f32,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    /// Whether each linear layer stores bounds for its inputs and its outputs.
    pub is_clamped: bool,
    pub normalizes_values: bool,
    /// The parts of a head that are rotated each on their own.
    pub rotation_groups: usize,
    pub layers: Vec<LayerSpec>,
    pub names: LayerNames,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSpec {
    /// As in [`tokenmill_backend::Scoring`].
    pub radius: Option<usize>,
    /// Which of the model's rotary embeddings it has.
    pub rope: Option<usize>,
    /// False where the embeddings' norm stands in for its attention's.
    pub has_input_norm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonlinearity {
    Gelu,
    GeluTanh,
    Silu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Layer {
        bias: bool,
    },
    /// `offset` is added to the stored weights.
    Rms {
        offset: f32,
    },
}

/// Where a layer's parts are. Parts of one name are the rows of one matrix, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNames {
    /// What precedes a layer's number.
    pub list: &'static str,
    pub query_key_value: [&'static str; 3],
    pub output: &'static str,
    /// Of each query head and key head.
    pub head_norms: Option<[&'static str; 2]>,
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
    /// The attention's and the MLP's.
    pub norms: [NormNames; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormNames {
    /// Of the block's input.
    Before(&'static str),
    /// Of the residual, once the block has added to it.
    After(&'static str),
    /// Of the block's input, and of its result. They are RMS norms.
    Around(&'static str, &'static str),
}

impl LayerSpec {
    pub const PLAIN: Self = Self { radius: None, rope: None, has_input_norm: true };
}

impl Nonlinearity {
    pub fn named(name: &str) -> Result<Self> {
        match name {
            "gelu" => Ok(Self::Gelu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Self::GeluTanh),
            "silu" | "swish" | "swiglu" => Ok(Self::Silu),
            _ => anyhow::bail!("the activation `{name}` is not supported; gelu, gelu_pytorch_tanh and silu are"),
        }
    }
}

impl NormKind {
    pub fn load<B: Storage>(self, loader: &mut PlainLoader<B>, name: &str, len: usize, eps: f32) -> Result<AnyNorm<B>> {
        match self {
            Self::Layer { bias: true } => loader.layer_norm(name, len, eps).map(AnyNorm::Layer),
            Self::Layer { bias: false } => {
                let weights = [self.weights(loader, name, len)?, vec![0.0; len]];
                let [weight, bias] = weights.map(|values| loader.storage.load_vector(&values));
                Ok(AnyNorm::Layer(LayerNorm { weight, bias, eps }))
            }
            Self::Rms { .. } => self.load_rms(loader, name, (1, len), eps).map(|norm| AnyNorm::Rms(norm, len)),
        }
    }

    /// For `groups` that share `len` weights.
    fn load_rms<B: Storage>(
        self,
        loader: &mut PlainLoader<B>,
        name: &str,
        (groups, len): (usize, usize),
        eps: f32,
    ) -> Result<Norm<B>> {
        let weights = self.weights(loader, name, len)?.repeat(groups);
        Ok(Norm { weight: loader.storage.load_vector(&weights), eps })
    }

    fn weights<B: Storage>(self, loader: &PlainLoader<B>, name: &str, len: usize) -> Result<Vec<f32>> {
        let mut weights = loader.vector(&format!("{name}.weight"), len)?;
        if let (Self::Rms { offset }, false) = (self, loader.weights.norms_are_final()) {
            weights.iter_mut().for_each(|weight| *weight += offset);
        }
        Ok(weights)
    }
}

impl TransformerSpec {
    /// Layers with LayerNorm, biases, the exact GELU and no positions of their own.
    pub fn new([width, intermediate_size, heads, layers]: [usize; 4], eps: f32, names: LayerNames) -> Result<Self> {
        ensure!(layers <= MAX_LAYERS, "it has {layers} layers, and may have at most {MAX_LAYERS}");
        let head_size = width / heads;
        Ok(Self {
            width,
            intermediate_size,
            heads: HeadShape { query_heads: heads, kv_heads: heads, head_size },
            scale: (head_size as f32).powf(-0.5),
            nonlinearity: Nonlinearity::Gelu,
            norm: NormKind::Layer { bias: true },
            eps,
            attention_bias: true,
            mlp_bias: true,
            is_clamped: false,
            normalizes_values: false,
            rotation_groups: 1,
            layers: vec![LayerSpec::PLAIN; layers],
            names,
        })
    }

    pub fn check(&self) -> Result<()> {
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        let largest = MAX_ENCODER_HEAD_SIZE;
        ensure!(
            self.layers.is_empty() || (1..=largest).contains(&head_size),
            "a width of {} does not make {query_heads} heads of at most {largest}",
            self.width
        );
        ensure!(query_heads.is_multiple_of(kv_heads), "{query_heads} attention heads cannot share {kv_heads} KV heads");
        let is_usable = self.names.gate.is_some() || self.nonlinearity != Nonlinearity::Silu;
        ensure!(is_usable, "silu is not supported in an MLP without a gate");
        Ok(())
    }

    /// Multiply-adds for one row in one layer, if it sees so many keys.
    pub fn row_multiplies(&self, keys: usize) -> f64 {
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        let mlp = (2 + usize::from(self.names.gate.is_some())) * self.intermediate_size;
        let projections = self.width as f64 * (2 * (query_heads + kv_heads) * head_size + mlp) as f64;
        projections + 2.0 * keys as f64 * (query_heads * head_size) as f64
    }

    /// Every tensor's name starts with `prefix`.
    pub fn load<B: Storage>(&self, loader: &mut PlainLoader<B>, prefix: &str) -> Result<Vec<Layer<B>>> {
        let layers = self.layers.iter().enumerate();
        layers.map(|(index, spec)| self.layer(loader, &format!("{prefix}{}.{index}", self.names.list), *spec)).collect()
    }

    fn layer<B: Storage>(&self, loader: &mut PlainLoader<B>, layer: &str, spec: LayerSpec) -> Result<Layer<B>> {
        let Self { width, intermediate_size: wide, names, eps, .. } = *self;
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        let heads = [query_heads, kv_heads, kv_heads];
        let mut projections =
            |parts: &[(&str, usize)], inputs, bias| self.projections(loader, layer, parts, inputs, bias);
        let query_key_value = Vec::from_iter(names.query_key_value.into_iter().zip(heads.map(|n| n * head_size)));
        let query_key_value = projections(&query_key_value, width, self.attention_bias)?;
        let output = projections(&[(names.output, width)], query_heads * head_size, self.attention_bias)?.remove(0);
        let gate_up = Vec::from_iter(names.gate.into_iter().chain([names.up]).map(|name| (name, wide)));
        let gate_up = projections(&gate_up, width, self.mlp_bias)?;
        let down = projections(&[(names.down, width)], wide, self.mlp_bias)?.remove(0);

        let mut head_norms = [None, None, None];
        for (index, name) in names.head_norms.into_iter().flatten().enumerate() {
            let name = format!("{layer}.{name}");
            head_norms[index] = Some(self.norm.load_rms(loader, &name, (heads[index], head_size), eps)?);
        }
        if self.normalizes_values {
            head_norms[2] = Some(Norm { weight: loader.storage.load_vector(&vec![1.0; kv_heads * head_size]), eps });
        }
        Ok(Layer {
            attention_norms: match spec.has_input_norm {
                true => self.norms(loader, layer, names.norms[0])?,
                false => Norms { input: None, result: None, residual: None },
            },
            mlp_norms: self.norms(loader, layer, names.norms[1])?,
            query_key_value,
            head_norms,
            output,
            gate_up,
            down,
            spec,
        })
    }

    fn norms<B: Storage>(&self, loader: &mut PlainLoader<B>, layer: &str, names: NormNames) -> Result<Norms<B>> {
        let (input, result, residual) = match names {
            NormNames::Before(input) => (Some(input), None, None),
            NormNames::After(residual) => (None, None, Some(residual)),
            NormNames::Around(input, result) => (Some(input), Some(result), None),
        };
        let mut any = |name| self.norm.load(loader, &format!("{layer}.{name}"), self.width, self.eps);
        let input = input.map(&mut any).transpose()?;
        let residual = residual.map(&mut any).transpose()?;
        let rms = |name| self.norm.load_rms(loader, &format!("{layer}.{name}"), (1, self.width), self.eps);
        Ok(Norms { input, result: result.map(rms).transpose()?, residual })
    }

    /// Each of `parts` is a name and a number of outputs.
    fn projections<B: Storage>(
        &self,
        loader: &mut PlainLoader<B>,
        layer: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Result<Vec<Projection<B>>> {
        let mut projections = Vec::new();
        for (index, &(part, outputs)) in parts.iter().enumerate() {
            let height = |parts: &[(&str, usize)]| parts.iter().filter(|other| other.0 == part).map(|own| own.1).sum();
            let (name, start, height): (_, usize, usize) =
                (format!("{layer}.{part}"), height(&parts[..index]), height(parts));
            let source = RowMap::range(start..start + outputs).of(loader.weights.matrix(&name, (height, inputs))?);
            let bias = has_bias.then(|| loader.vector(&format!("{name}.bias"), height)).transpose()?;
            let bias = bias.map(|bias| loader.storage.load_vector(&bias[start..][..outputs]));
            let bounds = self
                .is_clamped
                .then(|| anyhow::Ok([bounds(loader, &name, "input")?, bounds(loader, &name, "output")?]));
            let linear = Linear { id: 0, matrix: loader.pack(&name, &source)?, bias };
            projections.push(Projection { linear, bounds: bounds.transpose()? });
        }
        Ok(projections)
    }
}

/// They may be infinite.
fn bounds<B: Storage>(loader: &PlainLoader<B>, module: &str, side: &str) -> Result<[f32; 2]> {
    let read = |end| loader.weights.vector(&format!("{module}.{side}_{end}"), 1);
    match (&read("min")?[..], &read("max")?[..]) {
        (&[least], &[most]) if least <= most => Ok([least, most]),
        _ => anyhow::bail!("`{module}` has no valid bounds for its {side}"),
    }
}
