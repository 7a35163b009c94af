//! The typed configuration, loading, and inference without HTTP. Programs use it through the `tokenmill` package.

pub mod config;
mod llm;
mod load;
mod loggers;
mod options;

// These are public only for the `tokenmill` command.
#[doc(hidden)]
pub mod environment;
#[doc(hidden)]
pub mod log_writer;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod own_command;
#[doc(hidden)]
pub mod ranks;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod values;

pub use llm::*;
pub use load::{Inspection, Placement, Size};
pub use options::Options;
pub use own_command::set_own_command;
pub use tokenmill_engine::{Logprob, PauseMode, RoutedExperts, SampleReport, Scores, Token, WeightVersionSpan};
pub use tokenmill_service::observe::StepRecord;
pub use tokenmill_service::{Service, experts_as_npy};
pub use tokenmill_text::{ContentFormat, Tokenizer};
