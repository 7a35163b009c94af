//! What must not change a result.

use std::num::NonZeroUsize;

use serde_json::json;
use tokenmill_engine::{Adapter, Engine, EngineOptions, Isa, MaxModelLen, Precision, Request, SamplingParams};
use tokenmill_train::{Example, LoraConfig, Loss, Trainer};

use crate::{
    CONFIG, example, flat, options, relative_error, start, start_with, train, trainable, trained, with_weights,
};

/// A sampled text as an example, and the logprobs that the sampler gave to its last 12 tokens.
fn sample(engine: &Engine, adapter: Option<Adapter>, prompt_len: usize) -> (Example, Vec<f32>) {
    let params =
        SamplingParams { max_tokens: 12, ignore_eos: true, logprobs: Some(0), seed: Some(1), ..Default::default() };
    let prompt = example(7, prompt_len).tokens;
    let output = engine.generate(vec![Request { adapter, ..Request::new(prompt.clone(), params) }]).unwrap().remove(0);
    let (text, len) = ([prompt, output.samples[0].ids()].concat(), prompt_len + 11);
    let logprobs = output.samples[0].tokens.iter().map(|token| token.scores.as_ref().unwrap().chosen.logprob);
    (Example { tokens: text[..len].to_vec(), targets: text[1..].to_vec(), ..example(0, len) }, logprobs.collect())
}

fn assert_scores_as_sampled(name: &str, engine: &Engine, prompt_len: usize) {
    let mut trainer = trained(engine);
    let (sampled, expected) = sample(engine, Some(engine.load_adapter(&trainer.weights()).unwrap()), prompt_len);
    assert_ne!(expected, sample(engine, None, prompt_len).1, "{name}: the adapter does nothing");
    let batch = [example(1, 5), sampled];
    let evaluation = trainer.forward(&batch, Loss::CrossEntropy).unwrap();
    assert_eq!(evaluation.logprobs[1][prompt_len - 1..], expected, "{name}");
    assert_eq!(trainer.forward_backward(&batch, Loss::CrossEntropy).unwrap(), evaluation, "{name}");
}

fn gradients(trainer: &mut Trainer, examples: &[Example]) -> Vec<f32> {
    trainer.forward_backward(examples, Loss::CrossEntropy).unwrap();
    flat(&trainer.gradients())
}

#[test]
fn logprobs_have_the_samplers_bits_in_every_family_and_format() {
    trainable().iter().for_each(|name| assert_scores_as_sampled(name, &start(name), 50));
}

#[test]
fn logprobs_have_the_samplers_bits_in_float32_and_over_several_pieces() {
    for precision in [Precision::Int16, Precision::F32] {
        let max_model_len = MaxModelLen::Exactly(3200);
        let options = EngineOptions { precision, max_model_len, allow_long_context: true, ..options() };
        // Four pieces need more recurrent states than a pass that only scores keeps.
        for (name, len) in [("gemma3", 1100), ("gpt-oss", 1100), ("qwen3.5-moe", 3100)] {
            assert_scores_as_sampled(name, &start_with(name, json!({}), &options), len);
        }
    }
}

#[test]
fn a_new_adapter_scores_as_the_base_model_and_follows_its_seed() {
    let engine = start("llama3");
    let (sampled, expected) = sample(&engine, None, 1);
    let new = |seed| Trainer::new(&engine, &LoraConfig { seed, ..CONFIG }).unwrap();
    assert_eq!(new(None).forward(&[sampled], Loss::CrossEntropy).unwrap().logprobs, [expected]);
    assert_eq!(new(Some(1)).weights(), new(Some(1)).weights());
    assert_ne!(new(Some(1)).weights(), new(Some(2)).weights());
    assert_ne!(new(None).weights(), new(None).weights());
    let a = &new(Some(1)).weights().modules["model.layers.0.mlp.down_proj"].a;
    let largest = a.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!((0.98..=1.0).contains(&(largest / (6.0f32 / 270.0).sqrt())));
}

#[test]
fn gradients_through_every_packed_format_match_those_through_floats() {
    for name in trainable() {
        let floats = start_with(&name, json!({}), &EngineOptions { precision: Precision::F32, ..options() });
        let mut exact = trained(&floats);
        let engine = start(&name);
        let mut packed = with_weights(&engine, &CONFIG, &exact.weights());
        let mut errors = [1, 2, 3].map(|seed| {
            let batch = [example(seed, 12)];
            exact.discard_gradients();
            packed.discard_gradients();
            relative_error(&gradients(&mut packed, &batch), &gradients(&mut exact, &batch))
        });
        // Now and then, rounding changes an expert or takes a value past a clamp.
        errors.sort_by(f64::total_cmp);
        // The least difference can round a key to another FP8 value.
        let tolerance = if name.contains("-kv") { 0.05 } else { 0.005 };
        assert!(errors[1] < tolerance, "{name}: {errors:?}");
    }
}

#[test]
fn gradients_have_the_same_bits_on_any_threads_and_instruction_set() {
    for name in ["gemma3", "qwen3-moe", "smollm3", "granite", "qwen3.5-moe", "gpt-oss"] {
        let on = |isa, threads| {
            let options = EngineOptions { isa: Some(isa), threads: NonZeroUsize::new(threads), ..options() };
            gradients(&mut trained(&start_with(name, json!({}), &options)), &[example(1, 70), example(2, 9)])
        };
        let expected = on(Isa::best(), 1);
        Isa::available().into_iter().for_each(|isa| assert!(on(isa, 3) == expected, "{name} on {isa}"));
    }
}

#[test]
fn tiny_and_huge_gradients_keep_their_precision() {
    let engine = start("llama3");
    let scaled = |weight: f32| {
        let example = Example { weights: Some(vec![weight; 30]), ..example(1, 30) };
        gradients(&mut trained(&engine), &[example]).iter().map(|gradient| gradient / weight).collect::<Vec<_>>()
    };
    for weight in [1e-27, 1e27] {
        assert!(relative_error(&scaled(weight), &scaled(1.0)) < 1e-3, "at a weight of {weight:e}");
    }
}

#[test]
fn gradients_add_up_however_examples_are_batched() {
    for name in ["mistral-window", "qwen3.5", "gpt-oss"] {
        assert_gradients_add_up(&start(name));
    }
}

fn assert_gradients_add_up(engine: &Engine) {
    let ignored = Example { weights: Some(vec![0.0; 40]), ..example(9, 40) };
    let examples = [example(1, 500), ignored.clone(), example(2, 400), example(3, 300)];
    let (mut together, mut apart) = (trained(engine), trained(engine));
    let logprobs = together.forward_backward(&examples, Loss::CrossEntropy).unwrap().logprobs;
    for (example, expected) in examples.chunks(1).zip(logprobs) {
        apart.forward(example, Loss::CrossEntropy).unwrap();
        assert_eq!(apart.forward_backward(example, Loss::CrossEntropy).unwrap().logprobs, [expected]);
    }
    assert!(relative_error(&flat(&together.gradients()), &flat(&apart.gradients())) < 1e-5);
    assert!(gradients(&mut trained(engine), &[ignored]).iter().all(|&gradient| gradient == 0.0));
}

#[test]
fn each_part_of_the_model_trains_alone_as_it_does_with_the_others() {
    let engine = start("qwen3-moe");
    let of = |attention, mlp, head| {
        let config = LoraConfig { attention, mlp, head, ..CONFIG };
        let (mut weights, all) =
            (Trainer::new(&engine, &config).unwrap().weights(), Trainer::new(&engine, &CONFIG).unwrap().weights());
        weights.modules.iter_mut().for_each(|(name, module)| *module = all.modules[name].clone());
        let mut trainer = with_weights(&engine, &config, &weights);
        trainer.forward_backward(&[example(1, 30)], Loss::CrossEntropy).unwrap();
        trainer.gradients().modules
    };
    let parts = [of(true, false, false), of(false, true, false), of(false, false, true)];
    assert_eq!(parts.each_ref().map(|part| part.len()), [3 * 4, (5 + 1 + 5) * 3, 1]);
    assert!(of(true, true, true) == parts.into_iter().flatten().collect());
}

#[test]
fn sampling_and_training_at_once_change_nothing_in_each_other() {
    let engine = start_with("llama3", json!({}), &EngineOptions { threads: NonZeroUsize::new(2), ..options() });
    let run = || {
        let mut trainer = trained(&engine);
        (1..6).for_each(|seed| train(&mut trainer, seed));
        trainer.weights()
    };
    let (weights, logprobs) = (run(), sample(&engine, None, 9).1);
    std::thread::scope(|scope| {
        let trainers = [scope.spawn(run), scope.spawn(run)];
        while !trainers.iter().all(|trainer| trainer.is_finished()) {
            assert_eq!(sample(&engine, None, 9).1, logprobs);
        }
        trainers.into_iter().for_each(|trainer| assert!(trainer.join().unwrap() == weights));
    });
}
