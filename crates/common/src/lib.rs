//! Helpers that several crates need, and that know nothing of models.

mod capped;
mod panics;
mod prometheus;
mod wording;

pub use capped::Capped;
pub use panics::{catch_panic, guarded, lock};
pub use prometheus::MetricSample;
pub use wording::{byte_size, printable};
