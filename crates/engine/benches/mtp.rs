//! Times a step that checks an MTP head's draft against a plain one.
//!
//! `cargo bench -p tokenmill-engine --bench mtp [-- FOLDER]`
//!
//! The weights are made up, for the folder's `config.json`, or else for Qwen3.5-4B's shape in 4 bits. A step takes as
//! long whether or not its draft is right, so its time gives the acceptance rate at which drafting pays.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use tokenmill_engine::{
    Checkpoint, CheckpointOptions, Control, DraftMethod, Engine, EngineOptions, Lifecycle, MaxModelLen, Request,
    SamplingParams, Speculation,
};

const PROMPT_TOKENS: u32 = 32;
const OUTPUT_TOKENS: usize = 12;
const ROUNDS: usize = 9;
const LONGEST_DRAFT: usize = 3;

fn qwen3_5_4b() -> Value {
    json!({
        "architectures": ["Qwen3_5ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 248_320, "hidden_size": 2560,
        "intermediate_size": 9216, "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": true,
        "mtp_num_hidden_layers": 1, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// An engine whose drafts have one length.
struct Subject {
    engine: Engine,
    drafted: usize,
    /// When each step that generated ended, and how many tokens it drafted.
    steps: Receiver<(Instant, usize)>,
}

impl Subject {
    fn start(checkpoint: &Checkpoint, drafted: usize) -> Result<Self> {
        let speculation = Speculation { adaptive: false, ..Speculation::new(DraftMethod::Mtp, drafted) };
        let options = EngineOptions {
            speculation: (drafted > 0).then_some(speculation),
            max_model_len: MaxModelLen::Exactly(1024),
            num_blocks: Some(1024),
            prefix_caching: false,
            ..Default::default()
        };
        let (engine, (sender, steps)) = (Engine::start(checkpoint, &options)?, channel());
        engine.control(Control::Observe(Box::new(move |stats| {
            if stats.generated_tokens > 0 {
                sender.send((Instant::now(), stats.speculation.draft_tokens)).ok();
            }
        })))?;
        Ok(Self { engine, drafted, steps })
    }

    /// The median seconds of one request's steps that have a whole draft.
    fn time(&self) -> Result<f64> {
        self.steps.try_iter().for_each(drop);
        let params =
            SamplingParams { max_tokens: OUTPUT_TOKENS, temperature: 0.0, ignore_eos: true, ..Default::default() };
        self.engine.generate(vec![Request::new((0..PROMPT_TOKENS).collect(), params)])?;
        let steps = Vec::from_iter(self.steps.try_iter());
        Ok(median(
            steps.windows(2).filter(|pair| pair[1].1 == self.drafted).map(|pair| (pair[1].0 - pair[0].0).as_secs_f64()),
        ))
    }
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

    let subjects =
        (0..=LONGEST_DRAFT).map(|drafted| Subject::start(&checkpoint, drafted)).collect::<Result<Vec<_>>>()?;
    // The machine drifts, so each round has its own plain step.
    let rounds = (0..ROUNDS).map(|_| subjects.iter().map(Subject::time).collect()).collect::<Result<Vec<Vec<_>>>>()?;
    println!("| Drafted tokens | Step | Over a plain step | Acceptance at which it pays |");
    println!("|---|---|---|---|");
    for drafted in 0..=LONGEST_DRAFT {
        let step = median(rounds.iter().map(|round| round[drafted]));
        let ratio = median(rounds.iter().map(|round| round[drafted] / round[0]));
        let pays = break_even(drafted, ratio).map_or("never".into(), |percent| format!("{percent}%"));
        println!("| {drafted} | {:.1} ms | {ratio:.2}x | {pays} |", 1e3 * step);
    }
    Ok(())
}
