//! Helpers that several crates need.

mod capped;
pub mod cores;
mod credentials;
pub mod files;
pub mod images;
mod panics;
mod process;
mod prometheus;
mod sized_cache;
mod tokens;
mod wording;

pub use capped::Capped;
pub use credentials::{basic_authorization, split_credentials};
pub use panics::{catch_panic, caught, guarded, lock, or_unwind};
pub use process::ProcessStats;
pub use prometheus::MetricSample;
pub use sized_cache::SizedCache;
pub use tokens::{Constraint, Passage, is_gguf_turn_end};
pub use wording::{byte_size, printable};
