//! Bad input is refused with its cause, and changes nothing.

use tokenmill_train::{AdamW, Example, LoraConfig, Loss, Trainer};

use crate::{CONFIG, assert_refused, example, start, train, trained};

#[test]
fn malformed_batches() {
    let mut trainer = trained(&start("llama3"));
    let good = || example(1, 3);
    trainer.forward_backward(&[good()], Loss::CrossEntropy).unwrap();
    let before = trainer.gradients();
    let (entropy, ratio, ones) = (Loss::CrossEntropy, Loss::ImportanceSampling, || Some(vec![1.0; 3]));
    let complete = || Example { advantages: ones(), sampled_logprobs: ones(), ..good() };
    for (bad, loss, cause) in [
        (Example::default(), entropy, "example 1: it has no tokens"),
        (example(1, 513), entropy, "513 tokens, and the context holds 512"),
        (Example { targets: vec![], ..good() }, entropy, "0 targets for 3 tokens"),
        (Example { targets: vec![1; 4], ..good() }, entropy, "4 targets for 3 tokens"),
        (Example { tokens: vec![1, 101, 1], ..good() }, entropy, "token 1 is 101"),
        (Example { targets: vec![1, 1, 101], ..good() }, entropy, "target 2 is 101"),
        (Example { weights: None, ..good() }, entropy, "no weights"),
        (Example { weights: Some(vec![1.0]), ..good() }, entropy, "1 weights for 3 targets"),
        (Example { weights: Some(vec![f32::NAN; 3]), ..good() }, entropy, "weights have NaN"),
        (Example { advantages: None, ..complete() }, ratio, "no advantages"),
        (Example { sampled_logprobs: None, ..complete() }, ratio, "no sampled logprobs"),
        (complete(), Loss::Ppo { low: 1.2, high: 0.8 }, "from 1.2 to 0.8"),
        (complete(), Loss::Cispo { low: f64::NAN, high: 4.0 }, "from NaN to 4"),
    ] {
        assert_refused(trainer.forward_backward(&[complete(), bad], loss), cause);
    }
    assert_refused(trainer.forward_backward(&[], entropy), "no examples");
    assert_eq!(trainer.gradients(), before);
}

#[test]
fn bad_lora_settings() {
    let engine = start("llama3");
    for (config, cause) in [
        (LoraConfig { rank: 0, ..CONFIG }, "rank must be from 1"),
        (LoraConfig { rank: usize::MAX, ..CONFIG }, "rank must be from 1"),
        (LoraConfig { alpha: f32::NAN, ..CONFIG }, "alpha must be"),
        (LoraConfig { attention: false, mlp: false, head: false, ..CONFIG }, "at least one"),
    ] {
        assert_refused(Trainer::new(&engine, &config), cause);
    }
}

#[test]
fn bad_optimizer_settings() {
    let mut trainer = trained(&start("llama3"));
    trainer.forward_backward(&[example(1, 3)], Loss::CrossEntropy).unwrap();
    let before = (trainer.weights(), trainer.gradients());
    for (optimizer, cause) in [
        (AdamW { learning_rate: f64::NAN, ..Default::default() }, "learning_rate"),
        (AdamW { beta2: 1.0, ..Default::default() }, "beta2"),
        (AdamW { grad_clip_norm: -1.0, ..Default::default() }, "grad_clip_norm"),
    ] {
        assert_refused(trainer.step(&optimizer), cause);
    }
    assert_eq!((trainer.weights(), trainer.gradients()), before);
}

#[test]
fn a_run_goes_on_as_if_a_step_that_overflows_had_not_been_tried() {
    let engine = start("llama3");
    let (mut trainer, mut undisturbed) = (trained(&engine), trained(&engine));
    let unlikely = Example { advantages: Some(vec![1.0; 3]), sampled_logprobs: Some(vec![-500.0; 3]), ..example(1, 3) };
    trainer.forward_backward(&[unlikely], Loss::ImportanceSampling).unwrap();
    assert_refused(trainer.step(&AdamW::default()), "gradients are NaN or infinite");
    trainer.forward_backward(&[example(1, 3)], Loss::CrossEntropy).unwrap();
    assert_refused(trainer.step(&AdamW { learning_rate: 1e300, ..Default::default() }), "overflows");
    train(&mut trainer, 2);
    train(&mut undisturbed, 2);
    assert_eq!(trainer.weights(), undisturbed.weights());
}

#[test]
fn blocks_without_a_backward_pass() {
    for (name, cause) in [
        ("deepseek-v3", "latent attention"),
        ("gemma2", "soft-capped attention"),
        ("gemma4-e", "per-layer embeddings"),
        ("glm4-moe", "sigmoid routing"),
        ("lfm2", "short convolutions"),
        ("nemotron-h", "Mamba2"),
        ("olmo2", "a norm across heads"),
    ] {
        assert_refused(Trainer::new(&start(name), &CONFIG), cause);
    }
}
