//! From a checkpoint's tensors to a back end's layers.

mod decoder;
mod measure;
mod plain;
mod reload;
mod unused;

pub use decoder::{CacheSlot, Loader, Module, NormSpec};
pub use measure::{Count, Measure};
pub use plain::PlainLoader;
pub use reload::FirstLoad;
pub use unused::require_all_used;
