//! Where a decoder runs: this process's CPU, a GPU, or a group of processes.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokenmill_backend::{Adapter, CacheLayout};
use tokenmill_common::lock;

use crate::{AdapterModules, Checkpoint, Model, ModelSpec, Module, Survey, Tower, TowerCheckpoint};

/// One engine's use of a device. It is displayed as a name for people.
pub trait Device: std::fmt::Debug + std::fmt::Display + Send + Sync + 'static {
    /// As `--device` has it.
    fn kind(&self) -> &'static str;
    /// `None` if it uses the host's.
    fn memory(&self) -> Result<Option<DeviceMemory>>;
    /// Fails, naming what the device lacks, unless it can run the model. It is asked before anything else is.
    fn supports(&self, _spec: &ModelSpec) -> Result<()> {
        Ok(())
    }
    /// Differs whenever its cache's bytes could, for one model and one build. `None` if they cannot be exported.
    fn cache_identity(&self) -> Option<String> {
        None
    }
    /// Whether its models have a [`Model::mtp_head`].
    fn runs_mtp_heads(&self) -> bool {
        false
    }
    /// Whether its attention has every [`tokenmill_backend::ImageMask`], and not only the causal one.
    fn masks_images(&self) -> bool {
        true
    }
    /// As [`Checkpoint::survey`]. Fails if the device cannot run the model with this cache.
    fn survey(&self, checkpoint: &Checkpoint, layout: &CacheLayout) -> Result<Survey>;
    fn block_bytes(&self, layout: &CacheLayout) -> usize;
    /// The most blocks that a cache can have, however much memory there is.
    fn max_blocks(&self, _layout: &CacheLayout) -> usize {
        usize::MAX
    }
    /// Whether a cache takes memory only as its blocks are first used.
    fn commits_cache_lazily(&self) -> bool {
        false
    }
    /// The length past which a dense model's step computes no faster for each token.
    fn useful_step_tokens(&self) -> usize {
        usize::MAX
    }
    /// The length that a step gets while no other request waits for it, since shorter ones are slower for each token.
    fn efficient_step_tokens(&self) -> usize {
        384
    }
    fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn ResidentWeights>>;
    /// Surveys a checkpoint that an engine will load and release as it wakes and sleeps.
    ///
    /// A trainer overwrites the files of an update, so with `is_update` they are read only once.
    fn open(
        self: Arc<Self>,
        checkpoint: &Checkpoint,
        layout: &CacheLayout,
        is_update: bool,
    ) -> Result<Arc<dyn DeviceWeights>> {
        let bytes = self.survey(checkpoint, layout)?.bytes;
        let checkpoint = checkpoint.weights_only();
        Ok(Arc::new(UncachedWeights { device: self, checkpoint, bytes, is_update, resident: Mutex::default() }))
    }
    /// The memory that [`Self::load_tower`] would take of its own.
    fn tower_bytes(&self, _checkpoint: &TowerCheckpoint) -> Result<usize> {
        Ok(0)
    }
    /// `None` leaves the vision tower to this process's CPU.
    fn load_tower(&self, _checkpoint: &TowerCheckpoint) -> Option<Result<Tower>> {
        None
    }
    fn load_adapter(&self, adapter: &dyn AdapterModules, modules: &BTreeMap<String, Module>) -> Result<Adapter>;
    /// Gives up what memory it can, once the engine has dropped its decoders. What is still alive stays usable.
    fn trim(&self) {}
    /// Fails with the cause once the device is lost for good.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// A checkpoint's weights, which can leave a device's memory and come back with the same bits.
pub trait DeviceWeights: Any + Send + Sync {
    /// The memory that they take while loaded.
    fn bytes(&self) -> usize;
    /// Loads them unless they are loaded. They stay so until [`Self::release`].
    fn load(&self) -> Result<Arc<dyn ResidentWeights>>;
    /// Frees their memory, unless they could not be loaded again.
    fn release(&self);
}

/// Weights that are read from the checkpoint at each load.
struct UncachedWeights<D: ?Sized> {
    device: Arc<D>,
    checkpoint: Checkpoint,
    bytes: usize,
    is_update: bool,
    resident: Mutex<Option<Arc<dyn ResidentWeights>>>,
}

impl<D: Device + ?Sized> DeviceWeights for UncachedWeights<D> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn load(&self) -> Result<Arc<dyn ResidentWeights>> {
        let mut resident = lock(&self.resident);
        if let Some(resident) = &*resident {
            return Ok(resident.clone());
        }
        let loaded = self.device.load(&self.checkpoint);
        // A file that was overwritten is the likelier cause of any error, so it is reported first.
        self.checkpoint.require_unchanged()?;
        let loaded = loaded.with_context(|| format!("cannot load the weights on {}", self.device))?;
        Ok(resident.insert(loaded).clone())
    }

    fn release(&self) {
        if !self.is_update && self.checkpoint.require_unchanged().is_ok() {
            *lock(&self.resident) = None;
        }
        self.device.trim();
    }
}

/// A checkpoint's weights on a device, for as long as it or one of its decoders lives.
pub trait ResidentWeights: Send + Sync {
    /// A decoder with a cache of its own.
    fn decoder(
        &self,
        spec: &ModelSpec,
        layout: &CacheLayout,
        blocks: usize,
        stated_context: usize,
    ) -> Result<Box<dyn Model>>;
    /// False once a file that they are mapped from has changed. They must then be loaded again.
    fn is_intact(&self) -> bool {
        true
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceMemory {
    pub free: usize,
    pub total: usize,
}

impl DeviceMemory {
    /// What a process takes unless it is told otherwise: nine tenths of it, as far as that is free.
    pub fn usual_share(self) -> usize {
        (self.total / 10 * 9).min(self.free)
    }
}
