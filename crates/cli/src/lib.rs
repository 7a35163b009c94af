//! LLM inference inside a Rust program. [`Options`] loads a model as `tokenmill serve` does, and an [`Llm`] gives the
//! same bits as the server would.
//!
//! ```no_run
//! use tokenmill::{Options, Request, Sampling};
//!
//! let llm = Options::new("HuggingFaceTB/SmolLM2-135M-Instruct").set("max_model_len", 1024).load()?;
//! let sampling = Sampling { temperature: Some(0.0), max_tokens: Some(16), ..Sampling::default() };
//! let outputs = llm.generate([Request::new("The capital of France is", sampling.into())])?;
//! println!("{}", outputs[0].samples[0].text);
//! # anyhow::Ok(())
//! ```
//!
//! A [`Session`] streams, and takes requests while others run. [`Options::config`] gives the typed [`config::Config`].
//! [`run_command`] is the `tokenmill` command itself.

mod argv;
mod batch;
mod cache;
mod commands;
mod completions;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod list;
mod offline;
mod sandbox;
mod serve;
mod stats;
mod subcommand;
mod terminal;

pub use commands::run_command;
pub use tokenmill_library::*;
