//! Helpers that several crates need, and that know nothing of models.

mod panics;
mod wording;

pub use panics::{catch_panic, lock};
pub use wording::{byte_size, printable};
