//! Replacing the weights of an engine that is serving.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::budget::gib;
use crate::handle::lock;
use crate::{Checkpoint, Engine};

impl Engine {
    /// Loads a folder of safetensors beside those in use, and then swaps them between two steps.
    ///
    /// The cache goes with the old weights. Requests that have begun, paused or not, keep their tokens and compute
    /// them again. Adapters stay valid, and an engine that sleeps goes on sleeping. If this fails, nothing has changed.
    pub fn update_weights(&self, folder: &Path) -> Result<()> {
        // One change at a time, so that the memory that is found free stays free.
        let (is_loaded, model) = (lock(&self.is_loaded), self.model());
        let checkpoint = Checkpoint::open_weights(folder, &model.config, &model.weights().checkpoint().options)?;
        let successor = model.with_weights(model.weights().successor(&checkpoint, &model.layout)?);
        let weights = successor.weights();
        let own_memory = model.device().map(|device| device.memory()).transpose()?.flatten();
        let available = own_memory.map_or_else(crate::memory::available_bytes, |memory| Ok(memory.free))?;
        ensure!(
            weights.bytes() < available,
            "the new weights take {} beside the old, and {} of memory is available",
            gib(weights.bytes()),
            gib(available)
        );
        if *is_loaded {
            let parts = self.assembly.build_on(&successor)?;
            self.driver.call(|core| core.replace_parts(Some(parts)))?;
        } else {
            // Only reading them shows that they are sound, and a trainer may soon write over the folder.
            if weights.place()?.is_none() {
                weights.load()?;
            }
            weights.release();
        }
        model.replace_weights(weights);
        Ok(())
    }
}
