//! No target may panic, hang or make a huge allocation. Further properties stand with each.

mod audio;
mod bench;
mod grammars;
mod hub;
mod images;
mod models;
mod operations;
mod speech;
mod templates;
mod text;
mod training;

use std::io::Read;

use tokenmill_bench::fuzzing as benchmark;
use tokenmill_server::fuzzing as server;
use tokenmill_tinker::fuzzing as tinker;

use crate::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "safetensors", seeds: models::safetensors_seeds, run: models::safetensors },
    Target { name: "gguf", seeds: models::gguf_seeds, run: models::gguf },
    Target { name: "pooling", seeds: models::pooling_seeds, run: models::pooling },
    Target { name: "whisper", seeds: models::whisper_seeds, run: models::whisper },
    Target { name: "speech", seeds: speech::seeds, run: speech::run },
    Target { name: "hub-listing", seeds: hub::listing_seeds, run: hub::listing },
    Target { name: "hub-cache", seeds: hub::cache_seeds, run: hub::cache },
    Target { name: "weight-cache", seeds: models::cache_seeds, run: models::cache },
    Target { name: "adapter", seeds: training::adapter_seeds, run: training::adapter },
    Target { name: "training-state", seeds: training::state_seeds, run: training::state },
    Target { name: "training-batch", seeds: tinker::training_batch_seeds, run: tinker::training_batch },
    Target { name: "tinker-paths", seeds: operations::checkpoint_path_seeds, run: tinker::checkpoint_path },
    Target { name: "tool-calls", seeds: text::output_seeds, run: text::output },
    Target { name: "stop-strings", seeds: text::stop_seeds, run: text::stop_strings },
    Target { name: "tokenizer", seeds: text::tokenizer_seeds, run: text::tokenizer },
    Target { name: "wordpiece", seeds: text::wordpiece_seeds, run: text::wordpiece },
    Target { name: "templates", seeds: templates::seeds, run: templates::run },
    Target { name: "gbnf", seeds: grammars::gbnf_seeds, run: grammars::gbnf },
    Target { name: "grammars", seeds: grammars::seeds, run: grammars::run },
    Target { name: "audio", seeds: audio::seeds, run: audio::run },
    Target { name: "images", seeds: images::seeds, run: images::run },
    Target { name: "multipart", seeds: operations::form_seeds, run: server::form },
    Target { name: "json", seeds: operations::json_seeds, run: tokenmill::fuzzing::json },
    Target { name: "logs", seeds: operations::log_seeds, run: operations::logs },
    Target { name: "metrics", seeds: operations::metrics_seeds, run: operations::metrics },
    Target { name: "events", seeds: operations::event_seeds, run: operations::events },
    Target { name: "chunks", seeds: bench::chunk_seeds, run: benchmark::chunks },
    Target { name: "data-sets", seeds: bench::data_set_seeds, run: benchmark::data_set },
    Target { name: "reports", seeds: bench::report_seeds, run: benchmark::report },
    Target { name: "media-urls", seeds: operations::media_seeds, run: operations::media },
    Target { name: "batch-files", seeds: operations::batch_seeds, run: operations::batch },
    Target { name: "command-line", seeds: operations::command_seeds, run: operations::command_line },
    Target { name: "ranks", seeds: tokenmill_ranks::fuzzing::seeds, run: tokenmill_ranks::fuzzing::message },
];

fn owned<T: AsRef<[u8]>>(seeds: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    seeds.into_iter().map(|seed| seed.as_ref().to_vec()).collect()
}

const DIVIDER: &str = "\n==\n";

fn joined<const N: usize>(parts: [&str; N]) -> Vec<u8> {
    parts.join(DIVIDER).into()
}

/// Cuts an input that has several parts. The last takes the rest, and those that it lacks are empty.
fn parts<const N: usize>(mut input: &[u8]) -> [&[u8]; N] {
    std::array::from_fn(|index| {
        let end = input.windows(DIVIDER.len()).position(|bytes| bytes == DIVIDER.as_bytes()).filter(|_| index + 1 < N);
        let part;
        (part, input) = end.map_or((input, &[][..]), |end| (&input[..end], &input[end + DIVIDER.len()..]));
        part
    })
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
