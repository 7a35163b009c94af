//! A case for the layers that carry a state.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::{
    Backend, CacheFormat, CacheLayout, ChunkStates, Convolution, Encoding, Float, Scan, ScanInput, ScanRule, ScanShape,
    StateLayout, Step, convolution_state,
};
use tokenmill_cpu::Precision;

use crate::cases::{Case, Maker, SINGLE, batches, collect, values};

/// So small that most layers' values lie in several blocks.
const BLOCK_BYTES: usize = 4 * 5 * StateLayout::UNIT;
/// Each of two sequences takes turns with two states, and the last is a snapshot.
const STATES: u32 = 5;
const SNAPSHOT: u32 = STATES - 1;

/// Convolutions and a scan on two sequences together. The first then runs again alone, from a snapshot in its middle.
#[derive(Debug)]
pub struct RecurrentCase {
    pub shape: ScanShape,
    /// Otherwise the rule is Mamba2's.
    pub is_delta: bool,
    pub taps: usize,
    /// Of the first sequence. The second has half as many.
    pub rows: usize,
}

struct Layers<B: Backend> {
    convolutions: [Convolution<B>; 3],
    scan: Scan<B>,
    cache: B::Cache,
    state_blocks: u32,
    /// Of queries, keys, values, time steps and betas.
    widths: [usize; 5],
    /// Those five for each sequence.
    inputs: [[Vec<f32>; 5]; 2],
}

struct Piece {
    sequence: usize,
    positions: Range<usize>,
    initial: u32,
    /// After how many tokens each state is stored.
    outputs: Vec<(usize, u32)>,
}

impl<B: Backend> Layers<B> {
    fn new(case: &RecurrentCase, backend: &mut B) -> Result<Self> {
        let RecurrentCase { shape, is_delta, taps, rows } = *case;
        let heads = shape.value_heads;
        let widths = [shape.key_width(), shape.key_width(), shape.value_width(), heads, heads];
        let rates = backend.load_vector(&Vec::from_iter((0..heads).map(|head| 0.05 + 0.3 * (head % 3) as f32)));
        let mut maker = Maker::new(backend, Encoding::Dense(Float::F32));
        let start = |part: usize| widths[..part].iter().map(|&width| convolution_state(width, taps)).sum();
        let convolutions = [0, 1, 2].map(|part| Convolution {
            offset: start(part),
            taps: (0..taps).map(|_| maker.vector(widths[part], 1.0)).collect(),
            bias: (part > 0).then(|| maker.vector(widths[part], 0.5)),
            silu: part < 2,
        });
        let rule = match is_delta {
            true => ScanRule::Delta,
            false => ScanRule::Mamba { skip: maker.vector(heads, 2.0), time_limits: [0.3, 1.5] },
        };
        let scan = Scan { offset: start(3), shape, rates, time_bias: maker.vector(heads, 1.0), rule };
        let inputs = [(); 2].map(|()| widths.map(|width| values(&mut maker.rng, rows * width, 2.0)));
        let state = StateLayout::new(scan.offset + shape.state(), BLOCK_BYTES);
        let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups: Vec::new(), state };
        let cache = backend.new_cache(&layout, STATES as usize * state.blocks)?;
        Ok(Self { convolutions, scan, cache, state_blocks: state.blocks as u32, widths, inputs })
    }

    /// Returns two rows for each token: its convolved values, and the scan's result.
    fn step(&mut self, backend: &mut B, pieces: &[Piece]) -> Vec<Vec<f32>> {
        let blocks = |state: u32| Vec::from_iter((0..self.state_blocks).rev().map(|block| block * STATES + state));
        let mut step = Step::default();
        for Piece { positions, initial, outputs, .. } in pieces {
            step.push(&vec![0; positions.len()], positions.start, &[]);
            let initial = if positions.start == 0 { Vec::new() } else { blocks(*initial) };
            let outputs = outputs.iter().map(|&(end, state)| (end, blocks(state))).collect();
            step.set_states(ChunkStates { initial, outputs });
        }
        let mut inputs = <[B::Rows; 5]>::default();
        for (part, (rows, width)) in inputs.iter_mut().zip(self.widths).enumerate() {
            let values = pieces.iter().map(|Piece { sequence, positions, .. }| {
                &self.inputs[*sequence][part][positions.start * width..positions.end * width]
            });
            backend.write(&Vec::from_iter(values).concat(), width, rows);
        }

        let plan = backend.plan(&self.cache, &step);
        let mut convolved = <[B::Rows; 3]>::default();
        let mut out = B::Rows::default();
        for ((layer, rows), out) in self.convolutions.iter().zip(&inputs).zip(&mut convolved) {
            backend.convolve(layer, &plan, rows, &mut self.cache, out);
        }
        let betas = matches!(self.scan.rule, ScanRule::Delta).then_some(&inputs[4]);
        let input = ScanInput { query_key_value: convolved.each_ref(), time_steps: &inputs[3], betas };
        backend.scan(&self.scan, &plan, input, &mut self.cache, &mut out);
        let mut results = Vec::new();
        collect(backend, &[&convolved[2], &out], &mut results);
        results
    }
}

impl Case for RecurrentCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let mut layers = Layers::new(self, backend)?;
        // An odd count never ends a small batch, so the snapshot lies within a chunk.
        let middle = self.rows / 4 * 2 + 1;
        let mut results = [Vec::new(), Vec::new()];
        for (turn, rows) in (0..).zip(batches(self.rows, batch)) {
            let mut pieces = Vec::new();
            for (sequence, len) in [self.rows, self.rows / 2].into_iter().enumerate() {
                let positions = rows.start..rows.end.min(len);
                let state = |turn: u32| 2 * sequence as u32 + turn % 2;
                let mut outputs = vec![(positions.end, state(turn + 1))];
                if sequence == 0 && positions.contains(&middle) {
                    outputs.insert(0, (middle, SNAPSHOT));
                }
                if !positions.is_empty() {
                    pieces.push(Piece { sequence, positions, initial: state(turn), outputs });
                }
            }
            let mut found = layers.step(backend, &pieces).into_iter();
            for piece in &pieces {
                results[piece.sequence].extend(found.by_ref().take(2 * piece.positions.len()));
            }
        }
        let rest = Piece { sequence: 0, positions: middle..self.rows, initial: SNAPSHOT, outputs: Vec::new() };
        ensure!(layers.step(backend, &[rest]) == results[0][2 * middle..], "a snapshot gives other results");
        Ok(results.concat())
    }

    /// Shorter than a convolution's history. With an odd number of rows, the last batch has one, as in decode.
    fn small_batch(&self) -> usize {
        2
    }

    fn tolerance(&self, _: bool, _: Precision) -> f32 {
        SINGLE
    }
}
