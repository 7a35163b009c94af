//! The host's side of [`crate::kernels::draw`].

use std::collections::HashSet;

use tokenmill_backend::{
    LogitEdit, RandomParams, RepetitionPenalty, SampledToken, Sampler, SamplerBatch, SamplerError, SamplerInput,
    SamplingMode, TokenScores,
};
use tokenmill_common::or_unwind;

use crate::kernels::THREADS;
use crate::kernels::draw::{self, EDIT_WORDS, ORDER_WORDS, Outcome, RESULT_WORDS, SAMPLED};
use crate::queue::{Buffer, Download, MAX_CUBES};
use crate::{Gpu, Rows};

/// The last draws, whose tokens the next step may use before the host has seen them.
pub struct Draws {
    pub results: Buffer,
    pub stride: usize,
    alternatives: Vec<Option<usize>>,
    download: Option<Download>,
}

impl Draws {
    pub fn len(&self) -> usize {
        self.alternatives.len()
    }
}

fn order_words(draw: &SamplerInput, vocabulary: usize) -> [u32; ORDER_WORDS] {
    let greedy = RandomParams { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, noise: 0 };
    let (token, RandomParams { temperature, top_k, top_p, min_p, noise }) = match draw.mode {
        SamplingMode::Forced(token) => (token, greedy),
        SamplingMode::Greedy => (SAMPLED, greedy),
        SamplingMode::Random(randomness) => (SAMPLED, randomness),
    };
    assert!(token == SAMPLED || (token as usize) < vocabulary, "the token exists");
    [
        draw.row as u32,
        token,
        temperature.to_bits(),
        if top_k < vocabulary { top_k as u32 } else { 0 },
        top_p.to_bits(),
        (-temperature * min_p.ln()).min(3e38).to_bits(),
        noise as u32,
        (noise >> 32) as u32,
        draw.alternatives.map_or(0, |count| count as u32 + 1),
    ]
}

fn drawn(words: &[u32], alternatives: Option<usize>) -> Result<SampledToken, SamplerError> {
    let float = |word: u32| f64::from(f32::from_bits(word));
    let scores = |count| TokenScores {
        logit: f32::from_bits(words[2]),
        better: words[3] as usize,
        log_normalizer: float(words[4]) + float(words[5]).ln(),
        best: words[RESULT_WORDS..]
            .as_chunks()
            .0
            .iter()
            .take(count)
            .map(|&[id, logit]| (id, f32::from_bits(logit)))
            .collect(),
    };
    match words[1] {
        Outcome::FINE => Ok(SampledToken { token: words[0], scores: alternatives.map(scores) }),
        Outcome::NONE_ALLOWED => Err(SamplerError::NoneAllowed),
        _ => Err(SamplerError::NotFinite),
    }
}

impl Gpu {
    fn edited(&self, logits: &Rows, SamplerBatch { penalties, edits, masks, .. }: &SamplerBatch) -> Rows {
        let edited = HashSet::<_>::from_iter(edits.iter().map(|edit| (edit.row, edit.token)));
        let mut edits = edits.clone();
        for &RepetitionPenalty { row, penalty, ref seen } in penalties {
            let others = seen.tokens().filter(|&token| !edited.contains(&(row, token)));
            edits.extend(others.map(|token| LogitEdit { row, token, bias: 0.0, penalty, discount: 0.0 }));
        }
        let mut copy = Rows::default();
        self.gather_rows(logits, &Vec::from_iter(0..logits.len), &mut copy);
        for edits in edits.chunks(MAX_CUBES * THREADS / EDIT_WORDS) {
            let words = edits.iter().flat_map(|&LogitEdit { row, token, bias, penalty, discount }| {
                assert!(row < logits.len && (token as usize) < logits.width, "the logit exists");
                [(row * copy.stride) as u32 + token, bias.to_bits(), penalty.to_bits(), discount.to_bits()]
            });
            let buffers = [&self.queue.upload(words.collect()), copy.buffer()];
            self.queue.launch(draw::Edit, [edits.len().div_ceil(THREADS), 1, 1], &buffers, &[edits.len()]);
        }
        for masks in masks.chunks(MAX_CUBES) {
            let words = masks.iter().flat_map(|mask| {
                assert!(mask.row < logits.len, "the row exists");
                [(mask.row * copy.stride) as u32].into_iter().chain(mask.allowed.words(logits.width))
            });
            let buffers = [&self.queue.upload(words.collect()), copy.buffer()];
            let banned = f32::NEG_INFINITY.to_bits() as usize;
            self.queue.launch(draw::Mask, [masks.len(), 1, 1], &buffers, &[logits.width, banned]);
        }
        copy
    }
}

impl Sampler<Rows> for Gpu {
    fn start(&mut self, logits: &Rows, batch: &SamplerBatch) {
        let draws = &batch.inputs;
        assert_eq!(logits.stride, crate::rows::padded(logits.width), "logits have their buffer to themselves");
        let most = draws.iter().filter_map(|draw| draw.alternatives).max().unwrap_or(0);
        assert!(draws.iter().all(|draw| draw.row < logits.len) && most <= logits.width, "the logits exist");
        let edited = batch.changes_logits().then(|| self.edited(logits, batch));
        let (queue, stride) = (&self.queue, RESULT_WORDS + 2 * most);
        let orders = queue.upload(draws.iter().flat_map(|draw| order_words(draw, logits.width)).collect());
        let results = queue.scratch(draws.len() * stride);
        let buffers = [logits.buffer(), edited.as_ref().unwrap_or(logits).buffer(), &orders, &results];
        for first in (0..draws.len()).step_by(MAX_CUBES) {
            let cubes = [MAX_CUBES.min(draws.len() - first), 1, 1];
            queue.launch(draw::Draw, cubes, &buffers, &[first, logits.stride, logits.width, stride]);
        }
        let (download, alternatives) = (Some(queue.start_read(&results)), draws.iter().map(|draw| draw.alternatives));
        self.draws = Some(Draws { results, stride, alternatives: alternatives.collect(), download });
    }

    fn finish(&mut self) -> Vec<Result<SampledToken, SamplerError>> {
        let draws = self.draws.as_mut().expect("draws were started");
        let words = or_unwind(self.queue.finish_read(draws.download.take().expect("draws are finished once")));
        words.chunks_exact(draws.stride).zip(&draws.alternatives).map(|(words, &count)| drawn(words, count)).collect()
    }
}
