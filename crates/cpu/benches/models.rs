//! Whole decoders with made-up weights in real shapes: decode against the memory's bandwidth, and prefill against a
//! Llama.
//!
//! Usage: cargo bench -p tokenmill-cpu --bench models -- [PART OF A NAME...]

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, CacheFormat, CacheLayout, ChunkStates, MatrixSource, Step, Storage};
use tokenmill_cpu::{Cpu, Isa, Machine, Pool, Precision};
use tokenmill_model::{BlockSpec, Checkpoint, CheckpointOptions, Decoder, Model, Part, Role};

const LLAMA: &str = "llama3.2-3b-w4a16";
/// Each with the layers to keep, where all would not fit in 16 GB.
const SHAPES: [(&str, Option<usize>); 4] = [
    ("qwen3.5-4b-w4a16", None),
    ("qwen3.5-35b-a3b-w4a16", Some(20)),
    ("gemma4-e4b-w4a16", None),
    ("gpt-oss-20b-mxfp4", None),
];
const PROMPT: usize = 512;
const DECODED: usize = 16;
const ROUNDS: usize = 7;

/// A storage whose matrices are their sizes in memory.
struct Sizes<'a>(&'a Cpu);

impl Storage for Sizes<'_> {
    /// Bytes and weights.
    type Matrix = [f64; 2];
    type Vector = ();

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<[f64; 2]> {
        let (outputs, inputs) = source.shape();
        Ok([self.0.matrix_bytes(source.info()) as f64, (outputs * inputs) as f64])
    }

    fn load_vector(&mut self, _: &[f32]) {}
}

struct Subject {
    decoder: Decoder<Cpu>,
    layout: CacheLayout,
    vocab_size: u32,
    /// The weights that a decoded token reads.
    token_bytes: f64,
    /// A prompt token's multiply-adds in weights. Those after the last block that writes the cache do not run.
    token_multiplies: f64,
}

impl Subject {
    fn load(name: &str, layers: Option<usize>, machine: &Machine) -> Result<Self> {
        let overrides = Map::from_iter(layers.map(|layers| ("num_hidden_layers".to_owned(), Value::from(layers))));
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/shapes").join(name);
        let checkpoint =
            Checkpoint::open(&folder, &CheckpointOptions { dummy_weights: true, overrides, quantizer: None })?;
        let spec = &checkpoint.spec;
        let mut cpu = Cpu::new(machine.clone(), Precision::Int16);

        let sizes = checkpoint.load(&mut Sizes(&cpu))?;
        let used = spec.blocks().find_map(BlockSpec::experts).map_or(1.0, |experts| experts.used_share());
        let sum = |parts: Vec<Part<Sizes>>, measure: usize| -> f64 {
            let share = |id: usize| if matches!(sizes.roles[id], Role::Expert { .. }) { used } else { 1.0 };
            let size = |part: Part<Sizes>| {
                if let Part::Linear(layer) = part { layer.matrix[measure] * share(layer.id) } else { 0.0 }
            };
            parts.into_iter().map(size).sum()
        };
        let last_writer = sizes.blocks.iter().rposition(|block| block.writes_cache()).unwrap_or(0);
        let token_bytes = sum(sizes.parts().collect(), 0);
        let token_multiplies = sizes.blocks[..last_writer].iter().map(|block| sum(block.parts(), 1)).sum();

        let layout = spec.cache_layout(CacheLayout::BLOCK_UNIT, CacheFormat::Native);
        let blocks = layout.groups.len() * table_len() + 2 * layout.state.blocks;
        let weights = Arc::new(checkpoint.load(&mut cpu)?);
        let decoder = Decoder::new(cpu, weights, spec, &layout, blocks, PROMPT + DECODED)?;
        Ok(Self { decoder, layout, vocab_size: spec.vocab_size as u32, token_bytes, token_multiplies })
    }

    /// The seconds of a step with the logits of its last token. It is a sequence's step number `turn`.
    fn time(&mut self, turn: usize, position: usize, len: usize) -> Result<f64> {
        let blocks = |first: usize, count: usize| Vec::from_iter(first as u32..(first + count) as u32);
        let groups = self.layout.groups.len();
        let state =
            |turn: usize| blocks(groups * table_len() + turn % 2 * self.layout.state.blocks, self.layout.state.blocks);
        let tables = Vec::from_iter((0..groups).map(|group| blocks(group * table_len(), table_len())));
        let mut step = Step::default();
        step.push(&Vec::from_iter((0..len).map(|_| fastrand::u32(..self.vocab_size))), position, &tables);
        step.set_states(ChunkStates { initial: state(turn), outputs: vec![(position + len, state(turn + 1))] });
        let began = Instant::now();
        self.decoder.submit(&step)?;
        self.decoder.logits(&[len - 1])?;
        Ok(began.elapsed().as_secs_f64())
    }

    /// The seconds of the prompt, and the median of the decoded tokens'.
    fn round(&mut self) -> Result<[f64; 2]> {
        let prefill = self.time(0, 0, PROMPT)?;
        let decode = (0..DECODED).map(|token| self.time(1 + token, PROMPT + token, 1)).collect::<Result<_>>()?;
        Ok([prefill, median(decode)])
    }
}

fn table_len() -> usize {
    (PROMPT + DECODED).div_ceil(CacheLayout::BLOCK_UNIT)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    let machine = Machine::new(Isa::best(), Pool::default_threads())?;
    let mut llama = Subject::load(LLAMA, None, &machine)?;
    for (name, layers) in
        SHAPES.into_iter().filter(|shape| words.is_empty() || words.iter().any(|word| shape.0.contains(word)))
    {
        let mut subject = Subject::load(name, layers, &machine)?;
        let mut rounds = Vec::new();
        // The machine drifts, so each round has its own yardsticks.
        for _ in 0..ROUNDS {
            let llama_rate = llama.token_multiplies / llama.time(0, 0, PROMPT)?;
            let [prefill, decode] = subject.round()?;
            let bandwidth = machine.peak_bandwidth()?;
            let of_llama = subject.token_multiplies / prefill / llama_rate;
            rounds.push([
                1.0 / decode,
                subject.token_bytes / decode / bandwidth,
                bandwidth,
                PROMPT as f64 / prefill,
                of_llama,
            ]);
        }
        let [decode, of_bandwidth, bandwidth, prefill, of_llama] =
            std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure]).collect()));
        println!(
            "{name}: decode {decode:.1} tokens/s, {:.0}% of {:.1} GB/s; prefill {prefill:.0} tokens/s, {:.0}% of Llama's rate",
            100.0 * of_bandwidth,
            bandwidth / 1e9,
            100.0 * of_llama
        );
    }
    Ok(())
}
