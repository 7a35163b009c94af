//! The engine: one thread that owns every sequence, and a handle that other threads use to send it requests.
//!
//! ```no_run
//! use tokenmill_engine::{Checkpoint, Engine, EngineOptions, Request, SamplingParams};
//!
//! let checkpoint = Checkpoint::open("my-model".as_ref(), &Default::default())?;
//! let engine = Engine::start(&checkpoint, &EngineOptions::default())?;
//! let params = SamplingParams { max_tokens: 8, temperature: 0.0, ..Default::default() };
//! let outputs = engine.generate(vec![Request::new(vec![504, 3575, 282], params)])?;
//! println!("{:?}", outputs[0].samples[0].ids());
//! # anyhow::Ok(())
//! ```

mod budget;
mod chunk;
mod collect;
mod control;
mod core;
mod devices;
mod disk;
mod disk_identity;
mod driver;
mod encoder;
mod estimate;
mod guard;
mod handle;
mod images;
mod lifecycle;
mod limits;
mod loader;
mod options;
mod output;
mod params;
mod pause;
mod plan;
mod queue;
mod request;
mod router;
mod sampling;
mod setup;
mod shared;
mod speculation;
mod stats;
mod step_budget;
mod tower;
mod update;
mod weights;
mod worker;

pub use budget::{available_bytes, usable_bytes};
pub use collect::{RequestOutput, SampleOutput};
pub use control::Control;
pub use devices::Devices;
pub use disk::DiskCache;
pub use driver::Submission;
pub use encoder::EncoderRunner;
pub use estimate::{Estimate, PeakRates};
pub use guard::guarded;
pub use handle::Engine;
pub use lifecycle::Lifecycle;
pub use limits::{Limits, Refusal};
pub use options::{EngineInfo, EngineOptions, MaxModelLen, MemoryShare, ReplicaOptions};
pub use output::{Finish, Logprob, PromptReport, RoutedExperts, SampleReport, Scores, Sink, Token, WeightVersionSpan};
pub use params::{LogprobsMode, SamplingParams};
pub use pause::PauseMode;
pub use request::{Image, Request, RequestGroup};
pub use sampling::{draw_token, log_normalizer};
pub use shared::SharedModel;
pub use speculation::{DraftMethod, Speculation};
pub use stats::{CacheEvent, DraftStats, FinishedSample, StepStats, StoredBlocks};
pub use tokenmill_backend::{Adapter, CacheFormat};
pub use tokenmill_common::Constraint;
pub use tokenmill_cpu::{CachedWeights, Cpu, Isa, Machine, Pool, Precision, WeightCache};
pub use tokenmill_model::{
    AdapterModules, AdapterWeights, BaseModel, Checkpoint, CheckpointOptions, Device, DeviceMemory, ExpertShape,
    ModuleVisitor, ModuleWeights, PeftAdapter, Quantizer,
};
pub use tokenmill_scheduler::BlockKey;
pub use tower::TowerSource;
pub use worker::{Runner, Running, Worker, WorkerSpec};
