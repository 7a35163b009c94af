//! The sampler, beside what sorting the logits gives.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tokenmill_backend::{
    Backend, LogitEdit, RandomParams, RepetitionPenalty, SampledToken, SamplerBatch, SamplerError, SamplerInput,
    SamplingMode, TokenMask, TokenSet,
};

use crate::cases::values;

/// Each limit keeps the best three, and so many draws are all but sure to meet each of them.
const KEPT: usize = 3;
const TRIES: usize = 32;
const FREE: RandomParams = RandomParams { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, noise: 0 };

type Drawn = Result<SampledToken, SamplerError>;

fn sample<B: Backend>(gpu: &mut B, logits: &[f32], width: usize, batch: &SamplerBatch) -> Result<Vec<Drawn>> {
    let mut rows = B::Rows::default();
    gpu.write(logits, width, &mut rows);
    let sampler = gpu.sampler().context("it has no sampler")?;
    sampler.start(&rows, batch);
    Ok(sampler.finish())
}

/// Limits, edits, masks and scores.
pub fn examine(gpu: &mut impl Backend, vocabulary: usize) -> Result<()> {
    let row = values(&mut Rng::with_seed(1), vocabulary, 4.0);
    let mut sorted = Vec::from_iter((0u32..).zip(row.iter().copied()));
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    let weight = |rank: usize| f64::from(sorted[rank].1 - sorted[0].1).exp();
    let total: f64 = (0..vocabulary).map(weight).sum();

    let limits = [
        RandomParams { top_k: KEPT, ..FREE },
        RandomParams { top_p: (((0..KEPT).map(weight).sum::<f64>() - weight(KEPT - 1) / 2.0) / total) as f32, ..FREE },
        RandomParams { min_p: weight(KEPT - 1).midpoint(weight(KEPT)) as f32, ..FREE },
    ];
    let draw = |row, mode, alternatives| SamplerInput { row, mode, alternatives };
    let mut draws = vec![
        draw(0, SamplingMode::Forced(sorted[7].0), Some(KEPT)),
        draw(1, SamplingMode::Greedy, None),
        draw(2, SamplingMode::Greedy, None),
        draw(3, SamplingMode::Greedy, Some(1)),
        draw(4, SamplingMode::Greedy, None),
    ];
    for limit in limits {
        draws.extend(
            (0..TRIES as u64).map(|noise| draw(0, SamplingMode::Random(RandomParams { noise, ..limit }), None)),
        );
    }
    let edit =
        |rank: usize, bias, penalty, discount| LogitEdit { row: 1, token: sorted[rank].0, bias, penalty, discount };
    let edits =
        [edit(0, f32::NEG_INFINITY, 1.0, 0.0), edit(1, 0.0, 2.0, 0.0), edit(2, 1.0, 1.0, 2.0), edit(4, 0.0, 1.0, 0.0)];
    let of_ranks = |ranks: &[usize]| TokenSet::from_iter(ranks.iter().map(|&rank| sorted[rank].0));
    let penalty = |row, ranks| RepetitionPenalty { row, penalty: 3.0, seen: of_ranks(ranks) };
    let mut all = row.repeat(5);
    all[3 * vocabulary - 1] = f32::NAN;
    let batch = SamplerBatch {
        inputs: draws,
        penalties: vec![penalty(4, &[0, 1, 2, 4]), penalty(1, &[3, 4])],
        edits: edits.into(),
        masks: vec![TokenMask { row: 3, allowed: of_ranks(&[5, 9]) }],
    };
    let results = sample(gpu, &all, vocabulary, &batch)?;

    let Ok(SampledToken { scores: Some(scores), .. }) = &results[0] else {
        anyhow::bail!("it scores a token as {:?}", results[0])
    };
    let is_normal = (scores.log_normalizer - f64::from(sorted[0].1) - total.ln()).abs() < 1e-4;
    ensure!(
        is_normal && (scores.logit, scores.better, &scores.best[..]) == (sorted[7].1, 7, &sorted[..KEPT]),
        "it gives {scores:?}"
    );
    let token = |result: &Drawn| result.clone().map(|drawn| drawn.token);
    ensure!(token(&results[1]) == Ok(sorted[4].0), "it ignores edits");
    ensure!(token(&results[4]) == Ok(sorted[3].0), "it ignores a repetition penalty");
    ensure!(token(&results[2]) == Err(SamplerError::NotFinite), "it overlooks a NaN");
    let masked = results[3].as_ref().ok().and_then(|drawn| Some((drawn.token, drawn.scores.as_ref()?.better)));
    ensure!(masked == Some((sorted[5].0, 5)), "under a mask it gives {:?}", results[3]);
    for (limit, results) in limits.iter().zip(results[5..].chunks(TRIES)) {
        let rank = |result| sorted.iter().position(|candidate| Ok(candidate.0) == token(result));
        let ranks = std::collections::BTreeSet::from_iter(results.iter().map(rank));
        ensure!(ranks.iter().copied().eq((0..KEPT).map(Some)), "it draws the ranks {ranks:?} with {limit:?}");
    }
    Ok(())
}

/// Frequencies, ties, and logits that give no token. It makes too many draws for a start-up.
pub fn examine_thoroughly(gpu: &mut impl Backend) -> Result<()> {
    const DRAWS: u64 = 3000;
    for vocabulary in [61, 1024, 5003, 9000] {
        examine(gpu, vocabulary)?;
    }
    let mut tokens = |logits: &[f32], modes: &[SamplingMode], limits: SamplerBatch| -> Result<Vec<_>> {
        let inputs = modes.iter().map(|&mode| SamplerInput { row: 0, mode, alternatives: None }).collect();
        let results = sample(gpu, logits, logits.len(), &SamplerBatch { inputs, ..limits })?;
        Ok(results.into_iter().map(|drawn| drawn.map(|drawn| drawn.token)).collect())
    };
    let unlimited = SamplerBatch::default;

    let logits = [0.0, 1.0, -1.0, 2.0, 0.5, -0.0, -3.0];
    for (temperature, top_k, lowest_kept) in [(1.0, 0, -3.0), (0.6, 0, -3.0), (2.0, 4, 0.0)] {
        let modes = (0..DRAWS).map(|noise| SamplingMode::Random(RandomParams { temperature, top_k, noise, ..FREE }));
        let drawn = tokens(&logits, &Vec::from_iter(modes), unlimited())?;
        let weights = logits.map(|logit: f32| if logit >= lowest_kept { (logit / temperature).exp() } else { 0.0 });
        for (id, weight) in (0..).zip(weights) {
            let expected = DRAWS as f32 * weight / weights.iter().sum::<f32>();
            let found = drawn.iter().filter(|&&token| token == Ok(id)).count() as f32;
            let is_likely = (found - expected).abs() <= 4.0 * expected.sqrt();
            ensure!(is_likely, "at temperature {temperature} it draws token {id} {found} times, and not {expected}");
        }
    }

    let mut tied = vec![-1.0; 3000];
    (tied[2500], tied[1200], tied[1201]) = (0.0, -0.0, 0.0);
    ensure!(tokens(&tied, &[SamplingMode::Greedy], unlimited())? == [Ok(1200)], "the lower id does not win a tie");

    let modes = [SamplingMode::Greedy, SamplingMode::Random(RandomParams { top_k: 1, top_p: 0.5, ..FREE })];
    for flaw in [f32::NAN, -f32::NAN, f32::INFINITY] {
        let drawn = tokens(&[1.0, flaw, 2.0], &modes, unlimited())?;
        ensure!(drawn == [Err(SamplerError::NotFinite); 2], "it overlooks {flaw}");
    }
    let raise = LogitEdit { row: 0, token: 1, bias: 9.0, penalty: 1.0, discount: 0.0 };
    let masks = vec![TokenMask { row: 0, allowed: TokenSet(vec![0b01]) }];
    let drawn = tokens(&[1.0, 2.0], &modes, SamplerBatch { edits: vec![raise], masks, ..unlimited() })?;
    ensure!(drawn == [Ok(0); 2], "a bias overcomes a mask");
    let ban = |&token: &u32| LogitEdit { row: 0, token, bias: f32::NEG_INFINITY, penalty: 1.5, discount: 1.0 };
    let none = Err(SamplerError::NoneAllowed);
    for (banned, allowed, expected) in [
        (&[0, 1][..], &[0b11][..], none),
        (&[1], &[0b11], Ok(0)),
        (&[], &[0b01], Ok(0)),
        (&[0], &[0b01], none),
        (&[], &[], none),
    ] {
        let masks = vec![TokenMask { row: 0, allowed: TokenSet(allowed.into()) }];
        let limits = SamplerBatch { edits: banned.iter().map(ban).collect(), masks, ..unlimited() };
        let drawn = tokens(&[1.0, 2.0], &modes, limits)?;
        ensure!(drawn == [expected; 2], "it draws {drawn:?} with {banned:?} banned and the mask {allowed:?}");
    }
    Ok(())
}
