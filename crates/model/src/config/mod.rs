//! Reading Transformers configs.

mod fields;
mod file;
mod overrides;
mod rope;

pub(crate) use fields::{Fields, MAX_SIZE};
pub(crate) use file::{class_name, declared_float, read_config};
pub(crate) use overrides::apply_overrides;
pub(crate) use rope::Rope;

pub(crate) const MAX_LAYERS: usize = 4096;
