//! The model as other threads see it while the engine serves.

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokenmill_backend::{Adapter, CacheLayout};
use tokenmill_common::lock;
use tokenmill_cpu::Cpu;
use tokenmill_model::{AdapterWeights, Device, Layers, ModelSpec, PeftAdapter};

use crate::devices::Devices;
use crate::weights::Weights;

/// The engine's packed weights, and what training needs to repeat its forward pass. Clones share the weights.
#[derive(Clone)]
pub struct SharedModel {
    pub spec: ModelSpec,
    pub layout: CacheLayout,
    /// As in [`ModelSpec::rotations`]. Requests may be limited to less.
    pub stated_context: usize,
    pub devices: Devices,
    pub(crate) weights: Arc<Mutex<Arc<Weights>>>,
}

impl SharedModel {
    /// The weights that the engine serves now. An update does not change those already handed out.
    ///
    /// While the engine sleeps this may have to load them, and fails if their files were changed.
    pub fn layers(&self) -> Result<Arc<Layers<Cpu>>> {
        self.weights().cpu_layers()
    }

    /// Where the engine runs the model, if not on the CPU. The other methods use the CPU even then.
    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.weights().has_cpu_copy().then(|| self.devices.serving.clone())
    }

    pub(crate) fn weights(&self) -> Arc<Weights> {
        lock(&self.weights).clone()
    }

    /// Replaces the weights for every clone.
    pub(crate) fn replace_weights(&self, weights: Arc<Weights>) {
        *lock(&self.weights) = weights;
    }

    /// A back end with buffers of its own, on the engine's threads.
    pub fn backend(&self) -> Cpu {
        self.devices.cpu.backend()
    }

    /// Tells the present weights from others. Call it once before their files can change.
    pub fn fingerprint(&self) -> Result<String> {
        Ok(self.weights().fingerprint()?.to_string())
    }

    /// Opens a PEFT folder. An embedding or output layer in it must be a copy of this model's.
    pub fn open_adapter(&self, folder: &Path) -> Result<PeftAdapter> {
        PeftAdapter::open(folder, Some(&self.weights().checkpoint))
    }

    /// Checks and packs an adapter for [`Self::backend`], on the calling thread.
    pub fn load_adapter(&self, weights: &AdapterWeights) -> Result<Adapter> {
        self.devices.cpu.load_adapter(weights, self.weights().cpu.modules())
    }
}
