//! The host's side of `logits.cu` and `sampler.cu`.

use tokenmill_backend::{
    LogitEdit, RandomParams, SampledToken, Sampler, SamplerBatch, SamplerError, SamplerInput, SamplingMode,
    TokenScores, TokenSet,
};
use tokenmill_common::or_unwind;

use crate::kernels::{int, records};
use crate::memory::{Address, Pinned, Scratch};
use crate::queue::Queue;
use crate::{Cuda, Rows};

const NOT_FORCED: u32 = u32::MAX;
/// The mass of the best token.
const FULL_MASS: f64 = (1u64 << 40) as f64;
const EDITS_PER_BLOCK: usize = 256;
const SLICE: usize = 256;
const SLICES_PER_BLOCK: usize = 8;

#[derive(Default)]
pub struct Buffers {
    edited: Scratch,
    slices: Scratch,
    results: Scratch,
    tokens: Scratch,
    download: Option<Pinned>,
    /// For each of the last draws.
    alternatives: Vec<Option<usize>>,
}

records! {
    struct RankedLogits {
        values: Address,
        slices: Address,
    }

    struct RowLimits {
        seen: i32,
        allowed: i32,
        penalty: f32,
    }

    struct Edit {
        row: i32,
        token: u32,
        bias: f32,
        penalty: f32,
        discount: f32,
    }

    struct EditArgs {
        raw: Address,
        edited: Address,
        limits: Address,
        words: Address,
        edits: Address,
        width: usize,
    }

    struct RankArgs {
        logits: [RankedLogits; 2],
        width: usize,
    }

    struct Draw {
        row: i32,
        forced: u32,
        temperature: f32,
        top_k: i32,
        top_p: f32,
        reach: f32,
        noise: [u32; 2],
        alternatives: i32,
    }

    struct Drawn {
        mass: u64,
        token: u32,
        outcome: u32,
        logit: f32,
        better: u32,
        largest: f32,
        padding: u32,
        best_ids: [u32; SamplerInput::MAX_ALTERNATIVES],
        best_logits: [f32; SamplerInput::MAX_ALTERNATIVES],
    }

    struct SampleArgs {
        raw: RankedLogits,
        edited: RankedLogits,
        draws: Address,
        results: Address,
        tokens: Address,
        width: usize,
    }
}

impl Buffers {
    /// The tokens that were last drawn, and their number.
    pub fn tokens(&self, queue: &mut Queue) -> (Address, usize) {
        (self.tokens.0.as_ref().map(|buffer| queue.address(buffer)).unwrap_or_default(), self.alternatives.len())
    }
}

impl Draw {
    fn new(input: &SamplerInput, vocabulary: usize) -> Self {
        let alternatives = input.alternatives.map_or(-1, int);
        assert!(alternatives <= int(vocabulary.min(SamplerInput::MAX_ALTERNATIVES)), "the alternatives exist");
        let greedy = Self { row: int(input.row), forced: NOT_FORCED, alternatives, ..Default::default() };
        match input.mode {
            SamplingMode::Greedy => greedy,
            SamplingMode::Forced(token) => {
                assert!((token as usize) < vocabulary, "the token exists");
                Self { forced: token, ..greedy }
            }
            SamplingMode::Random(RandomParams { temperature, top_k, top_p, min_p, noise }) => Self {
                temperature,
                top_k: if top_k < vocabulary { int(top_k) } else { 0 },
                top_p,
                reach: -temperature * min_p.ln(),
                noise: [noise as u32, (noise >> 32) as u32],
                ..greedy
            },
        }
    }
}

impl Drawn {
    fn result(&self, alternatives: Option<usize>) -> Result<SampledToken, SamplerError> {
        let scores = |count| TokenScores {
            logit: self.logit,
            better: self.better as usize,
            log_normalizer: f64::from(self.largest) + (self.mass as f64 / FULL_MASS).ln(),
            best: self.best_ids.into_iter().zip(self.best_logits).take(count).collect(),
        };
        match self.outcome {
            0 => Ok(SampledToken { token: self.token, scores: alternatives.map(scores) }),
            1 => Err(SamplerError::NotFinite),
            _ => Err(SamplerError::NoneAllowed),
        }
    }
}

impl Cuda {
    /// A copy of the logits with the batch's changes made.
    fn edit(&mut self, logits: &Rows, SamplerBatch { penalties, edits, masks, .. }: &SamplerBatch) -> Address {
        let width = logits.width;
        let mut words = Vec::with_capacity((penalties.len() + masks.len()) * width.div_ceil(32));
        let mut add_set = |set: &TokenSet| {
            let start = int(words.len());
            words.extend(set.words(width));
            start
        };
        let mut limits = vec![RowLimits { seen: -1, allowed: -1, penalty: 1.0 }; logits.len];
        for own in penalties {
            limits[own.row].seen = add_set(&own.seen);
            limits[own.row].penalty = own.penalty;
        }
        for mask in masks {
            limits[mask.row].allowed = add_set(&mask.allowed);
        }
        let mut records = Vec::new();
        for &LogitEdit { row, token, bias, penalty, discount } in edits {
            assert!(row < logits.len && (token as usize) < width, "the logit exists");
            records.push(Edit { row: int(row), token, bias, penalty, discount });
        }
        // Their number grows with the output, and a graph needs it to stay the same for a while.
        let unit = (edits.len().next_power_of_two() / 8).max(EDITS_PER_BLOCK);
        records.resize(edits.len().next_multiple_of(unit), Edit { row: -1, ..Default::default() });
        let args = EditArgs {
            raw: logits.address(&mut self.queue),
            edited: self.queue.reserve(&mut self.sampler.edited, 4 * logits.len * width),
            limits: self.queue.stage(&limits),
            words: self.queue.stage(&words),
            edits: self.queue.stage(&records),
            width,
        };
        self.queue.launch("limit_logits", [logits.len, width.div_ceil(SLICES_PER_BLOCK * SLICE), 1], args);
        self.queue.launch("edit_logits", [records.len() / EDITS_PER_BLOCK, 1, 1], args);
        args.edited
    }

    /// The raw logits, and those to draw from.
    fn rank(&mut self, logits: &Rows, batch: &SamplerBatch) -> [RankedLogits; 2] {
        let row_slices = logits.width.div_ceil(SLICE);
        let bytes = 8 * logits.len * row_slices;
        let slices = self.queue.reserve(&mut self.sampler.slices, 2 * bytes);
        let raw = RankedLogits { values: logits.address(&mut self.queue), slices };
        let edited = batch
            .changes_logits()
            .then(|| RankedLogits { values: self.edit(logits, batch), slices: slices.offset(bytes) });
        let args = RankArgs { logits: [raw, edited.unwrap_or(raw)], width: logits.width };
        let grid = [logits.len, row_slices.div_ceil(SLICES_PER_BLOCK), 1 + usize::from(edited.is_some())];
        self.queue.launch("rank_slices", grid, args);
        args.logits
    }
}

impl Sampler<Rows> for Cuda {
    fn start(&mut self, logits: &Rows, batch: &SamplerBatch) {
        let inputs = &batch.inputs;
        assert!(inputs.iter().all(|input| input.row < logits.len), "the rows exist");
        let draws = Vec::from_iter(inputs.iter().map(|input| Draw::new(input, logits.width)));
        let bytes = draws.len() * size_of::<Drawn>();
        let [raw, edited] = self.rank(logits, batch);
        let args = SampleArgs {
            raw,
            edited,
            draws: self.queue.stage(&draws),
            results: self.queue.reserve(&mut self.sampler.results, bytes),
            tokens: self.queue.reserve(&mut self.sampler.tokens, 4 * draws.len()),
            width: logits.width,
        };
        self.queue.launch("sample", [draws.len(), 1, 1], args);
        or_unwind(self.queue.flush());

        let Buffers { download, alternatives, .. } = &mut self.sampler;
        *alternatives = inputs.iter().map(|input| input.alternatives).collect();
        if bytes > 0 {
            download.take_if(|pinned| pinned.bytes < bytes);
            let pinned =
                download.get_or_insert_with(|| or_unwind(Pinned::new(self.queue.context, bytes.next_power_of_two())));
            or_unwind(pinned.start_download(args.results, bytes));
        }
    }

    fn finish(&mut self) -> Vec<Result<SampledToken, SamplerError>> {
        let Buffers { download: Some(pinned), alternatives, .. } = &mut self.sampler else { return Vec::new() };
        let drawn =
            or_unwind(pinned.contents()).chunks_exact(size_of::<Drawn>()).map(bytemuck::pod_read_unaligned::<Drawn>);
        drawn.zip(&*alternatives).map(|(drawn, &alternatives)| drawn.result(alternatives)).collect()
    }
}
