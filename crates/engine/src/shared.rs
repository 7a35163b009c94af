//! The model as other threads see it while the engine serves.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokenmill_backend::{Adapter, CacheLayout};
use tokenmill_cpu::{Cpu, Machine, Precision};
use tokenmill_model::{AdapterWeights, Decoder, Layers, ModelConfig};

use crate::handle::lock;

/// The engine's packed weights, and all else that it takes to run its very forward pass. Clones share the weights.
#[derive(Clone)]
pub struct SharedModel {
    pub machine: Machine,
    pub precision: Precision,
    pub config: ModelConfig,
    pub layout: CacheLayout,
    pub max_model_len: usize,
    pub(crate) layers: Arc<Mutex<Arc<Layers<Cpu>>>>,
}

impl SharedModel {
    /// The weights that the engine serves now. An update replaces them, and leaves those already handed out as they are.
    pub fn layers(&self) -> Arc<Layers<Cpu>> {
        lock(&self.layers).clone()
    }

    /// A back end with buffers of its own, on the engine's threads.
    pub fn backend(&self) -> Cpu {
        Cpu::new(self.machine.clone(), self.precision)
    }

    /// A decoder over `layers`, with a cache of its own.
    pub fn decoder(&self, layers: Arc<Layers<Cpu>>, blocks: usize) -> Result<Decoder<Cpu>> {
        Decoder::new(self.backend(), layers, &self.config, &self.layout, blocks, self.max_model_len)
    }

    /// Checks and packs an adapter on the calling thread.
    pub fn load_adapter(&self, weights: &AdapterWeights) -> Result<Adapter> {
        weights.pack(&self.layers(), &self.backend())
    }
}
