//! The engine on whole models: the checkpoints in `fixtures`, and with `hub-tests` a real one.

mod accuracy;
mod cache;
mod dummy;
mod isolation;
#[cfg(feature = "hub-tests")]
mod real_model;
mod refusals;
mod same_bits;
mod support;
