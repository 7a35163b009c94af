//! Replacing the weights of an engine that is serving.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Result, ensure};
use tokenmill_common::{byte_size, lock};

use crate::budget::MemoryBudget;
use crate::core::EngineCore;
use crate::devices::Devices;
use crate::disk_identity::open_store;
use crate::handle::Replica;
use crate::tower::LazyTower;
use crate::weights::Weights;
use crate::{Checkpoint, Device, Engine};

impl Engine {
    /// Loads a folder of safetensors beside those in use, and then swaps them between two steps.
    ///
    /// The cache goes with the old weights. Requests that have begun, paused or not, keep their tokens and compute
    /// them again. Adapters stay valid, and an engine that sleeps goes on sleeping. If this fails, nothing has changed.
    pub fn update_weights(&self, folder: &Path) -> Result<()> {
        self.update_weights_as(folder, None)
    }

    /// With a `version`, that labels exactly the tokens of the new weights.
    pub fn update_weights_as(&self, folder: &Path, version: Option<Arc<str>>) -> Result<()> {
        let _update = lock(&self.updating);
        let model = self.model();
        let checkpoint = Checkpoint::open_weights(folder, &model.spec, &model.weights().checkpoint.options)?;
        let mut updated: Vec<(&Replica, _)> = Vec::new();
        for (index, replica) in self.replicas.iter().enumerate() {
            // The last replica's old weights need not outlive its swap.
            let old = (index + 1 < self.replicas.len()).then(|| replica.loader.target.weights());
            if let Err(error) = replica.open(&checkpoint).and_then(|new| replica.swap(new, version.clone())) {
                for (replica, old) in updated {
                    replica.swap(old, Some(self.weight_version()))?;
                }
                return Err(error);
            }
            updated.extend(old.map(|old| (replica, old)));
        }
        self.router.forget_prefixes();
        Ok(version.map_or(Ok(()), |version| self.set_weight_version(version))?)
    }
}

impl Replica {
    fn open(&self, checkpoint: &Checkpoint) -> Result<Arc<Weights>> {
        let model = &self.loader.target;
        let old = self.loader.target.weights();
        let mut weights = Weights::open(&model.devices, checkpoint, &model.layout, true)?;
        // A trainer soon overwrites the folder.
        if old.fingerprint.get().is_some() {
            weights.fingerprint()?;
        }
        weights.tower = old.tower.clone().map(|old| updated_tower(old, checkpoint, &model.devices)).transpose()?;
        if let Some(old) = &old.store {
            weights.store = Some(open_store(&old.options, model, &weights)?.replacing(old).into());
        }
        Ok(weights.into())
    }

    fn swap(&self, weights: Arc<Weights>, version: Option<Arc<str>>) -> Result<()> {
        // The guard excludes sleeps and wakes, which could take the memory that is found free.
        let is_loaded = self.driver.is_loaded();
        let model = &self.loader.target;
        let device = model.devices.serving.clone();
        let label = |core: &mut EngineCore| {
            if let Some(version) = version {
                core.set_weight_version(version);
            }
        };
        if !*is_loaded {
            // Load them even while asleep: that validates them, and a trainer may soon overwrite the folder.
            load_beside_old(&weights, &*device)?;
            weights.release();
            model.replace_weights(weights);
            return Ok(self.driver.send(label)?);
        }
        // Requests go on during the loading if memory allows. A cache that is committed at once leaves too little.
        let loads_early = device.commits_cache_lazily() && tokenmill_memory::fits(weights.served.bytes());
        if loads_early {
            load_beside_old(&weights, &*device)?;
        }
        let model = model.clone();
        let (sender, outcome) = channel();
        self.driver.call(move |core| {
            // Free the KV cache to make space. The next step rebuilds it, for the new weights or, on failure, the old.
            core.drop_runner();
            let loaded = if loads_early { Ok(()) } else { load_beside_old(&weights, &*device) };
            let replaced = loaded.map(|()| model.replace_weights(weights)).map(|()| label(core));
            let _ = sender.send(replaced);
        })?;
        outcome.recv()?
    }
}

/// A trainer of text may leave the vision tower out, and the old one then stays.
fn updated_tower(old: Arc<LazyTower>, update: &Checkpoint, devices: &Devices) -> Result<Arc<LazyTower>> {
    let Some(checkpoint) = old.checkpoint.updated_by(update) else { return Ok(old) };
    let tower = LazyTower::new(checkpoint, devices, true)?;
    tower.load().map(|_| tower)
}

/// Loads weights beside whatever is in memory.
fn load_beside_old(weights: &Weights, device: &dyn Device) -> Result<()> {
    let bytes = weights.served.bytes();
    let available = MemoryBudget::of(device)?.free();
    ensure!(
        bytes < available,
        "the new weights take {} beside the old, and {} of memory is available; put the model to sleep first",
        byte_size(bytes),
        byte_size(available)
    );
    weights.served.load()?;
    Ok(())
}
