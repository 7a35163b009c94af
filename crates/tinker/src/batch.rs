//! A training batch, from either wire.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokenmill_train::{Example, Loss};

use crate::proto;

/// In all of a batch's tensors. A sparse one can name any size in a few bytes.
const MAX_VALUES: usize = 1 << 25;
const TEXT_ONLY: &str = "this server takes `encoded_text` chunks only, and no images or audio";

#[derive(Deserialize, JsonSchema)]
pub struct ModelInput {
    chunks: Vec<Chunk>,
}

#[derive(Deserialize, JsonSchema)]
struct Chunk {
    #[serde(rename = "type")]
    kind: Option<String>,
    tokens: Option<Vec<u32>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct RawBatch {
    data: Vec<Datum>,
    loss_fn: String,
    #[serde(default)]
    loss_fn_config: HashMap<String, f64>,
}

#[derive(Deserialize, JsonSchema)]
struct Datum {
    model_input: ModelInput,
    loss_fn_inputs: HashMap<String, Tensor>,
}

#[derive(Deserialize, JsonSchema)]
struct Tensor {
    data: Vec<f64>,
    shape: Option<Vec<usize>>,
    sparse_crow_indices: Option<Vec<usize>>,
    sparse_col_indices: Option<Vec<usize>>,
}

pub struct Batch {
    pub examples: Vec<Example>,
    /// For each example, how many targets a position has if they came as a matrix.
    pub widths: Vec<Option<usize>>,
    pub loss: Loss,
}

impl ModelInput {
    pub fn tokens(self) -> Result<Vec<u32>> {
        let text = |chunk: Chunk| chunk.tokens.filter(|_| chunk.kind.is_none_or(|kind| kind == "encoded_text"));
        Ok(self.chunks.into_iter().map(text).collect::<Option<Vec<_>>>().context(TEXT_ONLY)?.concat())
    }
}

fn numbers(bytes: &[u8], dtype: i32) -> Result<Vec<f64>> {
    fn read<const N: usize>(bytes: &[u8], value: fn([u8; N]) -> f64) -> Result<Vec<f64>> {
        let (whole, rest) = bytes.as_chunks();
        ensure!(rest.is_empty(), "its {} bytes are not a whole number of values", bytes.len());
        Ok(whole.iter().copied().map(value).collect())
    }
    match dtype {
        proto::FLOAT32 => read(bytes, |value| f32::from_le_bytes(value).into()),
        proto::INT64 => read(bytes, |value| i64::from_le_bytes(value) as f64),
        proto::INT32 => read(bytes, |value| i32::from_le_bytes(value).into()),
        proto::BFLOAT16 => read(bytes, |[low, high]| f32::from_le_bytes([0, 0, low, high]).into()),
        other => bail!("its type {other} is unknown"),
    }
}

fn whole<T: TryFrom<u32>>(values: Vec<f64>) -> Result<Vec<T>> {
    let convert = |value: f64| T::try_from(value as u32).ok().filter(|_| f64::from(value as u32) == value);
    values
        .into_iter()
        .map(|value| convert(value).with_context(|| format!("{value} is not a valid id or index")))
        .collect()
}

impl Tensor {
    fn from_protobuf(tensor: proto::Tensor) -> Result<Self> {
        let sparse = tensor.sparse_csr.as_ref();
        let indices = |bytes: Option<&Vec<u8>>| bytes.map(|bytes| whole(numbers(bytes, proto::INT64)?)).transpose();
        Ok(Self {
            data: numbers(sparse.map_or(&tensor.dense, |sparse| &sparse.values), tensor.dtype)?,
            shape: Some(whole(tensor.shape.iter().map(|&size| size as f64).collect())?),
            sparse_crow_indices: indices(sparse.map(|sparse| &sparse.crow_indices))?,
            sparse_col_indices: indices(sparse.map(|sparse| &sparse.col_indices))?,
        })
    }

    /// Its values, row by row, and its width if it is a matrix. It takes their number from `values_left`.
    fn dense(self, positions: usize, values_left: &mut usize) -> Result<(Vec<f64>, Option<usize>)> {
        let shape = self.shape.filter(|shape| !shape.is_empty()).unwrap_or_else(|| vec![self.data.len()]);
        let width = match shape[..] {
            [rows] if rows == positions => None,
            [rows, width] if rows == positions && width > 0 => Some(width),
            _ => bail!("its shape is {shape:?}, and the input has {positions} tokens"),
        };
        let len = positions.saturating_mul(width.unwrap_or(1));
        *values_left =
            values_left.checked_sub(len).with_context(|| format!("a request may have at most {MAX_VALUES} values"))?;
        let (Some(starts), Some(columns), Some(k)) = (self.sparse_crow_indices, self.sparse_col_indices, width) else {
            ensure!(self.data.len() == len, "it has {} values, and its shape is {shape:?}", self.data.len());
            return Ok((self.data, width));
        };
        let rows_fit =
            starts.len() == positions + 1 && starts[0] == 0 && starts.is_sorted() && starts[positions] == columns.len();
        let columns_fit = columns.len() == self.data.len() && columns.iter().all(|&column| column < k);
        ensure!(rows_fit && columns_fit, "its sparse indices do not fit its shape {shape:?}");
        let mut values = vec![0.0; len];
        for (row, cells) in starts.windows(2).enumerate() {
            for cell in cells[0]..cells[1] {
                values[row * k + columns[cell]] = self.data[cell];
            }
        }
        Ok((values, width))
    }
}

impl Datum {
    fn from_protobuf(datum: proto::Datum) -> Result<Self> {
        let chunk = |chunk: proto::Chunk| {
            let tokens = whole(numbers(&chunk.encoded_text.context(TEXT_ONLY)?.tokens, proto::INT32)?)?;
            Ok(Chunk { kind: None, tokens: Some(tokens) })
        };
        let input =
            |(name, tensor)| Tensor::from_protobuf(tensor).with_context(|| format!("in `{name}`")).map(|t| (name, t));
        Ok(Self {
            model_input: ModelInput { chunks: datum.model_input.into_iter().map(chunk).collect::<Result<_>>()? },
            loss_fn_inputs: datum.loss_fn_inputs.into_iter().map(input).collect::<Result<_>>()?,
        })
    }

    fn example(mut self, values_left: &mut usize) -> Result<(Example, Option<usize>)> {
        let tokens = self.model_input.tokens()?;
        let mut take = |name: &str| {
            let tensor = self.loss_fn_inputs.remove(name).map(|tensor| tensor.dense(tokens.len(), values_left));
            tensor.transpose().with_context(|| format!("in `{name}`"))
        };
        let (targets, width) = take("target_tokens")?.context("it has no `target_tokens`")?;
        let mut floats =
            |name| anyhow::Ok(take(name)?.map(|tensor| tensor.0.into_iter().map(|value| value as f32).collect()));
        let weights = floats("weights")?;
        let advantages = floats("advantages")?;
        let sampled_logprobs = floats("logprobs")?;
        if let Some(name) = self.loss_fn_inputs.keys().next() {
            bail!("no loss here reads the input `{name}`");
        }
        let targets = whole(targets).context("in `target_tokens`")?;
        Ok((Example { tokens, targets, weights, advantages, sampled_logprobs }, width))
    }
}

impl RawBatch {
    pub fn from_protobuf(request: proto::ForwardBackwardRequest) -> Result<Self> {
        let datum = |(index, datum)| Datum::from_protobuf(datum).with_context(|| format!("in example {index}"));
        let data = request.data.into_iter().enumerate().map(datum).collect::<Result<_>>()?;
        let mut loss_fn_config = request.loss_fn_config;
        for (key, setting) in request.loss_fn_config_v2 {
            let number = setting.number.with_context(|| format!("`{key}` in loss_fn_config must be a number"))?;
            loss_fn_config.insert(key, number);
        }
        Ok(Self { data, loss_fn: request.loss_fn, loss_fn_config })
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let indices = |list: &Option<Vec<usize>>| list.as_ref().map_or(0, Vec::len);
        let tensor =
            |t: &Tensor| 256 + 8 * (t.data.len() + indices(&t.sparse_crow_indices) + indices(&t.sparse_col_indices));
        let chunk = |chunk: &Chunk| size_of::<Chunk>() + 4 * chunk.tokens.as_ref().map_or(0, Vec::len);
        let datum = |datum: &Datum| {
            let inputs = datum.loss_fn_inputs.values().map(tensor);
            let chunks = datum.model_input.chunks.iter().map(chunk);
            size_of::<Datum>() + inputs.chain(chunks).sum::<usize>()
        };
        self.data.iter().map(datum).sum()
    }

    /// The most that [`Self::check`] takes besides. A sparse tensor is far larger once it is dense.
    pub fn expanded_bytes(&self) -> usize {
        let values = |tensor: &Tensor| {
            let shaped = tensor.shape.iter().flatten().fold(1, |product: usize, &size| product.saturating_mul(size));
            shaped.max(tensor.data.len()).min(MAX_VALUES)
        };
        let all: usize = self.data.iter().flat_map(|datum| datum.loss_fn_inputs.values()).map(values).sum();
        all.min(MAX_VALUES) * (size_of::<f64>() + size_of::<f32>())
    }

    pub fn check(mut self) -> Result<Batch> {
        let mut bounds = |low, high| {
            let mut setting = |key: &str, usual: f64| self.loss_fn_config.remove(key).unwrap_or(usual);
            (setting("clip_low_threshold", low), setting("clip_high_threshold", high))
        };
        let loss = match self.loss_fn.as_str() {
            "cross_entropy" => Loss::CrossEntropy,
            "importance_sampling" => Loss::ImportanceSampling,
            "ppo" => {
                let (low, high) = bounds(0.8, 1.2);
                Loss::Ppo { low, high }
            }
            "cispo" => {
                let (low, high) = bounds(0.0, 4.0);
                Loss::Cispo { low, high }
            }
            other => {
                bail!("the loss `{other}` is not supported; cross_entropy, importance_sampling, ppo and cispo are")
            }
        };
        if let Some(key) = self.loss_fn_config.keys().next() {
            bail!("the loss `{}` has no setting `{key}`", self.loss_fn);
        }
        let mut values_left = MAX_VALUES;
        let example = |(index, datum): (usize, Datum)| {
            let read = datum.example(&mut values_left).with_context(|| format!("in example {index}"))?;
            ensure!(
                loss == Loss::CrossEntropy || !masks_by_weights(&read.0),
                "example {index} has an advantage where its weight is 0, and this loss reads no weights; set that \
                 advantage to 0"
            );
            Ok(read)
        };
        let (examples, widths) = self.data.into_iter().enumerate().map(example).collect::<Result<_>>()?;
        Ok(Batch { examples, widths, loss })
    }
}

/// Whether its weights are meant to mask some advantage.
fn masks_by_weights(example: &Example) -> bool {
    let mut pairs = example.weights.iter().flatten().zip(example.advantages.iter().flatten());
    pairs.any(|(&weight, &advantage)| weight == 0.0 && advantage != 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_sparse_tensor_is_expanded_or_refused() {
        let (mut rng, mut expanded) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut list = |len: usize| std::iter::repeat_with(|| rng.usize(..3)).take(len).collect::<Vec<_>>();
            let lens = list(3);
            let (starts, columns, shape) = (list(lens[0] + 1), list(lens[1]), list(lens[2]));
            let tensor = Tensor {
                data: vec![1.0; columns.len()],
                shape: Some(shape),
                sparse_crow_indices: Some(starts),
                sparse_col_indices: Some(columns),
            };
            if let Ok((values, Some(width))) = tensor.dense(2, &mut 100) {
                assert_eq!(values.len(), 2 * width);
                expanded += 1;
            }
        }
        assert!(expanded > 0);
    }

    #[test]
    fn a_sparse_tensor_cannot_ask_for_any_amount_of_memory() {
        let (starts, shape) = (Some(vec![0, 0]), Some(vec![1, usize::MAX / 2]));
        let tensor =
            Tensor { data: Vec::new(), shape, sparse_crow_indices: starts, sparse_col_indices: Some(Vec::new()) };
        assert!(tensor.dense(1, &mut MAX_VALUES.clone()).unwrap_err().to_string().contains("at most"));
    }
}
