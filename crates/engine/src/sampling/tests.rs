use fastrand::Rng;

use super::*;

fn context<'a>(params: &'a SamplingParams, history: &'a [u32], mode: LogprobsMode, seed: u64) -> SamplingContext<'a> {
    SamplingContext {
        isa: Isa::best(),
        mode,
        params,
        eos_token_ids: &[0],
        noise: Noise::new(seed),
        logprobs: params.logprobs,
        history,
        drafted: &[],
        prompt_len: 1,
        prompt_set: Box::leak(Box::default()),
    }
}

/// The probabilities after truncation, by sorting everything.
fn by_sorting(logits: &[f32], params: &SamplingParams) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = logits[order[0]];
    let weight = |id: usize| (f64::from(logits[id] - best) / f64::from(params.temperature)).exp();
    let kth = order.get(params.top_k.wrapping_sub(1)).map_or(f32::MIN, |&id| logits[id]);
    order.retain(|&id| weight(id) >= f64::from(params.min_p) && logits[id] >= kth);
    let total: f64 = order.iter().map(|&id| weight(id)).sum();
    let mut kept = 0.0;
    let mut probabilities = vec![0.0; logits.len()];
    for id in order {
        if params.top_p == 1.0 || kept < f64::from(params.top_p) * total {
            probabilities[id] = weight(id);
            kept += weight(id);
        }
    }
    probabilities.into_iter().map(|weight| weight / kept).collect()
}

#[test]
fn truncation_keeps_what_sorting_would() {
    let mut rng = Rng::with_seed(1);
    for case in 0..300 {
        // Coarse values, so that there are ties.
        let logits: Vec<_> = (0..rng.usize(1..700)).map(|_| (rng.f32().powi(3) * 90.0).round() / 8.0 - 5.0).collect();
        let params = SamplingParams {
            temperature: 0.3 + rng.f32(),
            top_k: [0, 1, 4, 50, 9999][rng.usize(..5)],
            top_p: [1.0, 0.0013, 0.513, 0.951][rng.usize(..4)],
            min_p: [0.0, 0.0, 0.03, 1.0][rng.usize(..4)],
            logprobs: Some(logits.len()),
            ..Default::default()
        };
        let token = context(&params, &[0], LogprobsMode::ProcessedLogprobs, case).sample(&logits, None).unwrap();
        let top = token.scores.unwrap().top;
        let expected = by_sorting(&logits, &params);
        assert_eq!(top.len(), expected.iter().filter(|&&p| p > 0.0).count(), "{params:?}");
        assert!(top.iter().all(|entry| (f64::from(entry.logprob) - expected[entry.id as usize].ln()).abs() < 1e-4));
        assert!(expected[token.id as usize] > 0.0);
    }
}

#[test]
fn draws_follow_the_distribution() {
    const DRAWS: u64 = 6000;
    let mut logits = vec![-30.0; 300];
    for (id, logit) in [(0, 1.0), (5, 0.0), (127, 0.5), (128, 1.5), (200, -1.0), (299, 0.2)] {
        logits[id] = logit;
    }
    for (top_k, top_p) in [(0, 1.0), (4, 1.0), (0, 0.9)] {
        let params = SamplingParams { temperature: 0.8, top_k, top_p, ..Default::default() };
        let mut counts = vec![0.0; 300];
        for draw in 0..DRAWS {
            let history = vec![0; 1 + draw as usize % 20];
            let token = context(&params, &history, LogprobsMode::default(), draw / 20).sample(&logits, None).unwrap();
            counts[token.id as usize] += 1.0;
        }
        for (count, p) in counts.iter().zip(by_sorting(&logits, &params)) {
            let expected = p * DRAWS as f64;
            assert!(
                (count - expected).abs() <= 4.0 * (expected * (1.0 - p)).sqrt(),
                "{count} draws, expected {expected}"
            );
        }
    }
}

#[test]
fn scores_have_ranks_and_are_raw_by_default() {
    let logits = [1.0, 3.0, 3.0, -2.0];
    let params =
        SamplingParams { temperature: 0.0, logit_bias: vec![(3, 100.0)], logprobs: Some(3), ..Default::default() };
    let scores = context(&params, &[0], LogprobsMode::default(), 0).sample(&logits, None).unwrap().scores.unwrap();
    assert_eq!((scores.chosen.id, scores.chosen.rank), (3, 4));
    assert_eq!(scores.top.iter().map(|entry| (entry.id, entry.rank)).collect::<Vec<_>>(), [(1, 1), (2, 1), (0, 3)]);
    assert!((scores.chosen.logprob + 2.0 + logits.iter().map(|l| l.exp()).sum::<f32>().ln()).abs() < 1e-6);
    assert_eq!(score(Isa::best(), LogprobsMode::default(), &logits, 3, 3), Ok(scores));
}

#[test]
fn masks_biases_and_penalties_apply_in_order() {
    let params = SamplingParams {
        min_tokens: 5,
        stop_token_ids: vec![6],
        logit_bias: vec![(1, 2.0)],
        repetition_penalty: 2.0,
        frequency_penalty: 0.5,
        presence_penalty: 0.25,
        bad_sequences: vec![vec![2, 3, 4], vec![2, 5]],
        allowed_token_ids: Some((0..8).collect()),
        ..Default::default()
    };
    let raw = [4.0, 4.0, 4.0, -4.0, 4.0, 4.0, 4.0, 4.0, 4.0];
    let adjusted = context(&params, &[1, 2, 2, 3], LogprobsMode::default(), 0).adjust(&raw, Some(&[!(1 << 7)]));
    let banned = f32::NEG_INFINITY;
    assert_eq!(adjusted.unwrap(), [banned, 3.0, 0.75, -8.75, banned, 4.0, banned, banned, banned]);
}

#[test]
fn impossible_choices_are_errors() {
    let params = SamplingParams { allowed_token_ids: Some(vec![0]), min_tokens: 1, ..Default::default() };
    let sample = |logits| context(&params, &[0], LogprobsMode::default(), 0).sample(logits, None).unwrap_err();
    assert!(matches!(sample(&[1.0, 2.0]), crate::Finish::Unsatisfiable(cause) if cause.contains("no next token")));
    assert!(matches!(sample(&[1.0, f32::NAN]), crate::Finish::Error(cause) if cause.contains("NaN")));
}

#[test]
fn a_devices_edits_give_the_hosts_logits() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let mut tokens = |len: usize| Vec::from_iter((0..rng.usize(1..len)).map(|_| rng.u32(..70)));
        let (history, drafted, banned) = (tokens(40), tokens(4), tokens(2));
        let params = SamplingParams {
            repetition_penalty: [1.0, 1.5][rng.usize(..2)],
            presence_penalty: [0.0, 0.5][rng.usize(..2)],
            frequency_penalty: [0.0, -0.25][rng.usize(..2)],
            logit_bias: Vec::from_iter((0..rng.usize(..3)).map(|_| (rng.u32(..70), rng.f32() * 8.0 - 4.0))),
            bad_sequences: vec![banned],
            ..Default::default()
        };
        let context = SamplingContext {
            prompt_len: rng.usize(1..=history.len()),
            drafted: &drafted[1..],
            ..context(&params, &history, LogprobsMode::default(), 0)
        };
        let raw = Vec::from_iter((0..70).map(|_| rng.f32() * 8.0 - 4.0));
        // The second time finds the prompt's set made.
        for _ in 0..2 {
            let mut batch = tokenmill_backend::SamplerBatch::default();
            context.add_edits(0, &mut batch);
            let penalize = |logit: f32, penalty: f32| if logit > 0.0 { logit / penalty } else { logit * penalty };
            let mut edited = raw.clone();
            for own in &batch.penalties {
                own.seen.tokens().for_each(|id| edited[id as usize] = penalize(raw[id as usize], own.penalty));
            }
            for edit in &batch.edits {
                edited[edit.token as usize] =
                    penalize(raw[edit.token as usize] + edit.bias, edit.penalty) - edit.discount;
            }
            for (found, expected) in edited.into_iter().zip(context.adjust(&raw, None).unwrap()) {
                assert!(found == expected || (found - expected).abs() < 1e-5, "{found} is not {expected}");
            }
        }
    }
}
