//! Tokenmill's command line, as a library.

mod allocator;
mod argv;
mod cache;
mod commands;
mod completions;
mod environment;
mod loggers;
mod offline;
mod serve;
mod stats;
mod subcommand;
mod values;

pub use commands::run_command;
