//! How an engine loads and runs a model on the CPU.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use tokenmill_backend::{Adapter, Backend, CacheLayout};
use tokenmill_model::{
    AdapterModules, Checkpoint, Device, DeviceMemory, DeviceWeights, Module, ResidentWeights, Slices, Survey, Tower,
    TowerCheckpoint, pack_adapter,
};

use crate::{Cpu, CpuDevice, CpuWeights};

/// A longer step reuses the weights no better, and its activations fall out of the caches.
const TOKENS_PER_THREAD: usize = 192;
/// A slice of an image's encoding then takes about a tenth of a second on an older core.
const SLICE_MULTIPLIES_PER_THREAD: f64 = 6e9;

impl fmt::Display for CpuDevice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the CPU")
    }
}

impl Device for CpuDevice {
    fn kind(&self) -> &'static str {
        "cpu"
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        Ok(None)
    }

    fn survey(&self, checkpoint: &Checkpoint, _: &CacheLayout) -> Result<Survey> {
        checkpoint.survey(&self.backend())
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        self.backend().block_bytes(layout)
    }

    fn cache_identity(&self) -> Option<String> {
        Some(format!("cpu {} {:?}", self.machine.isa, self.precision))
    }

    fn runs_mtp_heads(&self) -> bool {
        true
    }

    fn commits_cache_lazily(&self) -> bool {
        true
    }

    fn useful_step_tokens(&self) -> usize {
        TOKENS_PER_THREAD * self.machine.pool.threads()
    }

    fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn ResidentWeights>> {
        CpuWeights::open(self, checkpoint, false)?.load()
    }

    fn open(
        self: Arc<Self>,
        checkpoint: &Checkpoint,
        _: &CacheLayout,
        is_update: bool,
    ) -> Result<Arc<dyn DeviceWeights>> {
        Ok(Arc::new(CpuWeights::open(&self, checkpoint, is_update)?))
    }

    fn tower_bytes(&self, checkpoint: &TowerCheckpoint) -> Result<usize> {
        Ok(checkpoint.measure(&self.backend())?.bytes)
    }

    fn load_tower(&self, checkpoint: &TowerCheckpoint) -> Option<Result<Tower>> {
        let (machine, device) = (self.machine.clone(), self.clone());
        let slices = Slices {
            rows: self.useful_step_tokens(),
            multiplies: SLICE_MULTIPLIES_PER_THREAD * machine.pool.threads() as f64,
        };
        let packed = checkpoint.measure(&self.backend()).and_then(|sizes| {
            Cpu::pack_buffer(sizes.matrix_bytes, machine, self.precision, |backend| checkpoint.load(backend))
        });
        Some(packed.map(|(weights, _)| Tower::new(weights, slices, move || device.backend())))
    }

    fn load_adapter(&self, adapter: &dyn AdapterModules, modules: &BTreeMap<String, Module>) -> Result<Adapter> {
        pack_adapter(adapter, modules, &self.backend())
    }
}
