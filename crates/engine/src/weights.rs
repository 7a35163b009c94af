//! One version of a model's weights: on the device that serves them, and on the CPU for training.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use blake3::Hash;
use tokenmill_backend::CacheLayout;
use tokenmill_cpu::{Cpu, CpuWeights};
use tokenmill_model::{Checkpoint, DeviceWeights, Layers, fingerprint};

use crate::devices::Devices;
use crate::disk::Store;
use crate::tower::LazyTower;

pub struct Weights {
    pub checkpoint: Checkpoint,
    pub served: Arc<dyn DeviceWeights>,
    /// The same as `served` on the CPU. Otherwise a second copy, which is loaded only for training.
    pub cpu: Arc<CpuWeights>,
    pub tower: Option<Arc<LazyTower>>,
    /// Their KV cache on disk.
    pub store: Option<Arc<Store>>,
    pub fingerprint: OnceLock<Hash>,
}

impl Weights {
    /// Checks the checkpoint, and loads nothing. The arguments are as in [`tokenmill_model::Device::open`].
    pub fn open(devices: &Devices, checkpoint: &Checkpoint, layout: &CacheLayout, is_update: bool) -> Result<Self> {
        let served = devices.serving.clone().open(checkpoint, layout, is_update)?;
        let cpu = match (served.clone() as Arc<dyn Any + Send + Sync>).downcast() {
            Ok(cpu) => cpu,
            Err(_) => Arc::new(CpuWeights::open(&devices.cpu, checkpoint, is_update)?),
        };
        Ok(Self {
            checkpoint: checkpoint.weights_only(),
            served,
            cpu,
            tower: None,
            store: None,
            fingerprint: OnceLock::new(),
        })
    }

    pub fn with_store(&self, store: Arc<Store>) -> Self {
        let served = self.served.clone();
        let cpu = self.cpu.clone();
        let tower = self.tower.clone();
        Self {
            checkpoint: self.checkpoint.weights_only(),
            served,
            cpu,
            tower,
            store: Some(store),
            fingerprint: self.fingerprint.clone(),
        }
    }

    /// The first call reads the files, so it must come before anything writes to them.
    pub fn fingerprint(&self) -> Result<Hash> {
        if let Some(&known) = self.fingerprint.get() {
            return Ok(known);
        }
        let found = fingerprint::of_weights(self.checkpoint.files().into_iter().map(|file| &*file.path))?;
        Ok(*self.fingerprint.get_or_init(|| found))
    }

    pub fn has_cpu_copy(&self) -> bool {
        !std::ptr::addr_eq(Arc::as_ptr(&self.served), Arc::as_ptr(&self.cpu))
    }

    pub fn cpu_layers(&self) -> Result<Arc<Layers<Cpu>>> {
        if self.has_cpu_copy() {
            // Nothing else keeps the copy loaded, and each training step would pack it again.
            self.cpu.load()?;
        }
        self.cpu.layers()
    }

    pub fn release(&self) {
        if let Some(tower) = &self.tower {
            tower.release();
        }
        self.served.release();
        if self.has_cpu_copy() {
            self.cpu.release();
        }
    }
}
