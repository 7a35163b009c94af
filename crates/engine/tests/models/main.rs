//! The engine on whole models: the checkpoints in `fixtures`, and with `hub-tests` a real one.

mod accuracy;
mod adapters;
mod cache;
mod disk_cache;
mod doubles;
mod dummy;
mod faults;
mod isolation;
mod mtp;
mod pause;
#[cfg(feature = "hub-tests")]
mod real_model;
mod recurrent;
mod refusals;
mod replicas;
mod routed_experts;
mod same_bits;
mod sleep;
mod speculation;
mod support;
mod update;
mod weight_cache;
mod worker;
