//! What gated DeltaNet and Mamba2 share: a convolution of queries, keys and values, and then a scan.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::{Backend, Convolution, Scan, ScanInput, ScanRule, ScanShape, Storage, convolution_state};

use super::pass::{Context, Part};
use crate::Role;
use crate::loading::Loader;

const MAX_TAPS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrenceSpec {
    pub shape: ScanShape,
    pub taps: usize,
}

pub struct Recurrence<B: Storage> {
    /// Of the queries, the keys and the values.
    pub convolutions: [Convolution<B>; 3],
    pub scan: Scan<B>,
}

/// A depthwise `Conv1d` as it is stored: by channel and then by tap.
pub(super) struct Conv1d {
    weights: Vec<f32>,
    bias: Option<Vec<f32>>,
    taps: usize,
}

impl Conv1d {
    pub fn read<B: Storage>(
        loader: &mut Loader<B>,
        name: &str,
        channels: usize,
        taps: usize,
        bias: bool,
    ) -> Result<Self> {
        ensure!(taps <= MAX_TAPS, "`{name}` has {taps} taps, and at most {MAX_TAPS} are supported");
        let weights = loader.values(&format!("{name}.weight"), channels * taps)?;
        Ok(Self { weights, bias: loader.bias(name, channels, bias, Role::Mixer)?, taps })
    }

    pub fn load<B: Storage>(&self, loader: &mut Loader<B>, channels: Range<usize>, silu: bool) -> Convolution<B> {
        let tap = |tap: usize| Vec::from_iter(channels.clone().map(|channel| self.weights[channel * self.taps + tap]));
        Convolution {
            offset: loader.take_state(convolution_state(channels.len(), self.taps)),
            taps: (0..self.taps).map(|index| loader.vector_of(&tap(index))).collect(),
            bias: self.bias.as_ref().map(|bias| loader.vector_of(&bias[channels.clone()])),
            silu,
        }
    }
}

impl RecurrenceSpec {
    pub(crate) fn new(shape: ScanShape, taps: usize) -> Result<Self> {
        let ScanShape { key_heads, value_heads, key_size, .. } = shape;
        ensure!(value_heads.is_multiple_of(key_heads), "{value_heads} recurrent heads cannot share {key_heads} keys");
        let largest = ScanShape::MAX_KEY_SIZE;
        ensure!(key_size <= largest, "a recurrent head's keys have {key_size} dimensions, and may have {largest}");
        let widest = shape.value_width().max(shape.key_width());
        ensure!(widest <= crate::config::MAX_SIZE, "a recurrent layer cannot be {widest} wide");
        Ok(Self { shape, taps })
    }

    pub(super) fn widths(self) -> [usize; 3] {
        [self.shape.key_width(), self.shape.key_width(), self.shape.value_width()]
    }

    pub(super) fn state_values(self) -> usize {
        self.shape.state() + self.widths().iter().map(|&width| convolution_state(width, self.taps)).sum::<usize>()
    }

    /// With the projections to the queries, keys, values and gate, and from the result.
    pub(super) fn token_multiplies(self, hidden_size: usize) -> f64 {
        let outputs = 2 * self.shape.key_width() + 3 * self.shape.value_width();
        outputs as f64 * hidden_size as f64
    }

    /// `channels` are those of the queries, the keys and the values in the block's `conv1d`.
    pub(super) fn load<B: Storage>(
        self,
        loader: &mut Loader<B>,
        name: &str,
        channels: [Range<usize>; 3],
        bias: bool,
        rule: ScanRule<B>,
    ) -> Result<Recurrence<B>> {
        let stored = Conv1d::read(loader, &format!("{name}.conv1d"), self.widths().iter().sum(), self.taps, bias)?;
        let convolutions = channels.map(|channels| stored.load(loader, channels, true));
        let log_rates = loader.values(&format!("{name}.A_log"), self.shape.value_heads)?;
        let time_bias = loader.values(&format!("{name}.dt_bias"), self.shape.value_heads)?;
        let scan = Scan {
            offset: loader.take_state(self.shape.state()),
            shape: self.shape,
            rates: loader.vector_of(&Vec::from_iter(log_rates.into_iter().map(f32::exp))),
            time_bias: loader.vector_of(&time_bias),
            rule,
        };
        Ok(Recurrence { convolutions, scan })
    }
}

impl<B: Storage> Recurrence<B> {
    pub(super) fn parts(&self) -> impl Iterator<Item = Part<'_, B>> {
        self.convolutions.iter().map(Part::Convolution).chain([Part::Scan(&self.scan)])
    }
}

impl<B: Backend> Recurrence<B> {
    /// `input` has the queries, keys and values before their convolution.
    pub(super) fn run(
        &self,
        backend: &mut B,
        context: &mut Context<B>,
        input: ScanInput<B>,
        mut convolved: [&mut B::Rows; 3],
        out: &mut B::Rows,
    ) {
        for ((layer, rows), out) in self.convolutions.iter().zip(input.query_key_value).zip(&mut convolved) {
            backend.convolve(layer, &context.plan, rows, context.cache, out);
        }
        let input = ScanInput { query_key_value: convolved.map(|rows| &*rows), ..input };
        backend.scan(&self.scan, &context.plan, input, context.cache, out);
    }
}
