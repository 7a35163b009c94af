//! No target may panic, hang or make a huge allocation. Further properties stand with each.

mod audio;
mod models;
mod operations;
mod text;
mod training;

use std::io::Read;

use tokenmill_server::fuzzing as server;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "safetensors", seeds: models::safetensors_seeds, run: models::safetensors },
    Target { name: "gguf", seeds: models::gguf_seeds, run: models::gguf },
    Target { name: "pooling", seeds: models::pooling_seeds, run: models::pooling },
    Target { name: "whisper", seeds: models::whisper_seeds, run: models::whisper },
    Target { name: "weight-cache", seeds: models::cache_seeds, run: models::cache },
    Target { name: "adapter", seeds: training::adapter_seeds, run: training::adapter },
    Target { name: "training-state", seeds: training::state_seeds, run: training::state },
    Target { name: "training-batch", seeds: server::training_batch_seeds, run: server::training_batch },
    Target { name: "tool-calls", seeds: text::output_seeds, run: text::output },
    Target { name: "stop-strings", seeds: text::stop_seeds, run: text::stop_strings },
    Target { name: "tokenizer", seeds: text::tokenizer_seeds, run: text::tokenizer },
    Target { name: "gbnf", seeds: text::gbnf_seeds, run: text::gbnf },
    Target { name: "audio", seeds: audio::seeds, run: audio::run },
    Target { name: "multipart", seeds: operations::form_seeds, run: server::form },
    Target { name: "json", seeds: operations::json_seeds, run: server::json },
    Target { name: "logs", seeds: operations::log_seeds, run: operations::logs },
    Target { name: "metrics", seeds: operations::metrics_seeds, run: operations::metrics },
    Target { name: "events", seeds: operations::event_seeds, run: operations::events },
    Target { name: "batch-files", seeds: operations::batch_seeds, run: operations::batch },
    Target { name: "command-line", seeds: operations::command_seeds, run: operations::command_line },
    Target { name: "ranks", seeds: tokenmill_ranks::fuzzing::seeds, run: tokenmill_ranks::fuzzing::message },
];

fn owned<T: AsRef<[u8]>>(seeds: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    seeds.into_iter().map(|seed| seed.as_ref().to_vec()).collect()
}

/// Pieces of a few bytes, which are the same for the same input.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut random = fastrand::Rng::with_seed(input.len() as u64);
    std::iter::from_fn(move || {
        let longest = if random.u8(..8) == 0 { 200 } else { 6 };
        input.split_off(..random.usize(1..longest).min(input.len())).filter(|piece| !piece.is_empty())
    })
}

/// Gives an input in [`pieces`], as a pipe may.
struct Trickle(std::collections::VecDeque<std::io::Cursor<Vec<u8>>>);

impl Trickle {
    fn new(input: &[u8]) -> Self {
        Self(pieces(input).map(|piece| std::io::Cursor::new(piece.to_vec())).collect())
    }
}

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.pop_front_if(|piece| piece.position() == piece.get_ref().len() as u64);
        self.0.front_mut().map_or(Ok(0), |piece| piece.read(buffer))
    }
}
