//! One model's typed configuration. The command line, YAML files, Python and [`Options`](crate::Options) all fill it.
//!
//! A field's name is its flag's, and its doc comment is that flag's help. Each part turns itself into the options of the
//! engine or the service.

mod adapters;
mod api;
mod chat;
mod check;
mod device;
mod engine;
mod fingerprint;
#[doc(hidden)]
pub mod inert;
mod kv_cache;
mod log;
mod media;
mod model;
mod pooling;
mod speculation;
mod tinker;
mod weight_cache;

pub use adapters::*;
pub use api::*;
pub use chat::*;
#[doc(hidden)]
pub use check::refuse_for;
pub use device::*;
pub use engine::*;
pub use kv_cache::*;
pub use log::*;
pub use media::*;
pub use model::*;
pub use pooling::*;
pub use speculation::*;
pub use tinker::*;
pub use weight_cache::*;

#[derive(clap::Args)]
pub struct Config {
    #[command(flatten)]
    pub model: ModelConfig,
    #[command(flatten)]
    pub engine: EngineConfig,
    #[command(flatten)]
    pub device: DeviceConfig,
    #[command(flatten)]
    pub kv_cache: KvCacheConfig,
    #[command(flatten)]
    pub cache: WeightCacheConfig,
    #[command(flatten)]
    pub speculation: SpeculativeConfig,
    #[command(flatten)]
    pub pooling: PoolingConfig,
    #[command(flatten)]
    pub adapters: AdapterConfig,
    #[command(flatten)]
    pub tinker: TinkerConfig,
    #[command(flatten)]
    pub chat: ChatConfig,
    #[command(flatten)]
    pub media: MediaConfig,
    #[command(flatten)]
    pub api: ApiConfig,
    #[command(flatten)]
    pub log: LogConfig,
}
