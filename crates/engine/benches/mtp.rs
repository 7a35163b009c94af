//! Times a step that checks an MTP head's draft against a plain one.
//!
//! `cargo bench -p tokenmill-engine --bench mtp [-- FOLDER]`
//!
//! The weights are made up, for the folder's `config.json`, or else for Qwen3.5-4B's shape in 4 bits. A step takes as
//! long whether or not its draft is right, so its time gives the acceptance rate at which drafting pays.

use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use tokenmill_engine::{
    Checkpoint, CheckpointOptions, Control, DraftMethod, Engine, EngineOptions, Lifecycle, MaxModelLen, Request,
    SamplingParams, Speculation,
};

const PROMPT_TOKENS: u32 = 256;
const OUTPUT_TOKENS: usize = 48;
const LONGEST_DRAFT: usize = 3;

fn qwen3_5_4b() -> Value {
    json!({
        "architectures": ["Qwen3_5ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 248_320, "hidden_size": 2560,
        "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": true,
        "mtp_num_hidden_layers": 1, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    })
}

/// The seconds that the prompt takes, and the median of the steps that have `drafted` tokens.
fn time(checkpoint: &Checkpoint, drafted: usize) -> Result<(f64, f64)> {
    let speculation = Speculation { adaptive: false, ..Speculation::new(DraftMethod::Mtp, drafted) };
    let options = EngineOptions {
        speculation: (drafted > 0).then_some(speculation),
        max_model_len: MaxModelLen::Exactly(1024),
        prefix_caching: false,
        ..Default::default()
    };
    let engine = Engine::start(checkpoint, &options)?;
    let generate = |max_tokens| {
        let params = SamplingParams { max_tokens, temperature: 0.0, ignore_eos: true, ..Default::default() };
        engine.generate(vec![Request::new((0..PROMPT_TOKENS).collect(), params)])
    };
    // The first request commits the cache's memory.
    generate(2 * LONGEST_DRAFT)?;
    let (sender, steps) = channel();
    engine.control(Control::Observe(Box::new(move |stats| drop(sender.send((Instant::now(), stats.clone()))))))?;
    let began = Instant::now();
    generate(OUTPUT_TOKENS)?;

    let steps = Vec::from_iter(steps.try_iter().filter(|(_, stats)| stats.generated_tokens > 0));
    let whole = steps.windows(2).filter(|pair| pair[1].1.speculation.draft_tokens == drafted);
    let mut times = Vec::from_iter(whole.map(|pair| pair[1].0 - pair[0].0));
    times.sort_unstable();
    Ok(((steps[0].0 - began).as_secs_f64(), times[times.len() / 2].as_secs_f64()))
}

/// The lowest chance for each drafted token, in percent, at which a step yields as many tokens as it `costs` steps.
fn break_even(drafted: usize, costs: f64) -> Option<u32> {
    let tokens = |rate: f64| (0..=drafted).map(|accepted| rate.powi(accepted as i32)).sum::<f64>();
    (0..=100).find(|&percent| tokens(f64::from(percent) / 100.0) >= costs)
}

fn main() -> Result<()> {
    let own = tempfile::tempdir()?;
    std::fs::write(own.path().join("config.json"), qwen3_5_4b().to_string())?;
    let folder = std::env::args().skip(1).find(|word| word != "--bench").map_or(own.path().into(), PathBuf::from);
    let checkpoint = Checkpoint::open(&folder, &CheckpointOptions { dummy_weights: true, ..Default::default() })?;

    println!("| Drafted tokens | Prompt of {PROMPT_TOKENS} | Step | Over a plain step | Acceptance at which it pays |");
    println!("|---|---|---|---|---|");
    let (prompt, plain) = time(&checkpoint, 0)?;
    println!("| 0 | {prompt:.2} s | {:.1} ms | | |", 1e3 * plain);
    for drafted in 1..=LONGEST_DRAFT {
        let (prompt, step) = time(&checkpoint, drafted)?;
        let pays = break_even(drafted, step / plain).map_or("never".into(), |percent| format!("{percent}%"));
        println!("| {drafted} | {prompt:.2} s | {:.1} ms | {:.2}x | {pays} |", 1e3 * step, step / plain);
    }
    Ok(())
}
