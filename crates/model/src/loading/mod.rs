//! From a checkpoint's tensors to a back end's layers.

mod decoder;
mod measure;
mod plain;

pub use decoder::Loader;
pub use measure::{Measure, warn_of_unused};
pub use plain::PlainLoader;
