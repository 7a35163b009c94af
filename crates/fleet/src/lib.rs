//! A fleet's statistics as CSV: from the logs of vLLM or Tokenmill, or from each worker's `/metrics`.

mod clock;
pub mod logs;
pub mod poll;
mod stop;
mod table;

pub use clock::Window;
pub use stop::Stop;
pub use table::{COLUMNS, Table};

/// What one engine did over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Figures {
    /// In tokens a second.
    prompt: f64,
    generation: f64,
    running: u32,
    waiting: u32,
    /// In percent.
    cache_usage: f64,
    hit_rate: Option<f64>,
}
