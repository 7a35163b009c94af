//! Replacing the weights of an engine that is serving.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Result, ensure};

use crate::handle::lock;
use crate::setup::gib;
use crate::{Checkpoint, Engine, Refusal};

impl Engine {
    /// Loads a folder of safetensors beside those in use, and then swaps them between two steps.
    ///
    /// The cache goes with the old weights. Requests that have begun, paused or not, keep their tokens and compute
    /// them again. Adapters stay valid. If this fails, nothing has changed.
    pub fn update_weights(&self, folder: &Path) -> Result<()> {
        let model = self.model();
        // One update at a time, so that the memory that is found free stays free.
        let options = lock(&self.update_options);
        let checkpoint = Checkpoint::open_weights(folder, &model.config, &options)?;
        let mut backend = model.backend();
        let (needed, available) = (checkpoint.measure(&backend)?, crate::memory::available_bytes()?);
        ensure!(
            needed < available,
            "the new weights take {} beside the old, and {} of memory is available",
            gib(needed),
            gib(available)
        );
        let layers = Arc::new(checkpoint.load(&mut backend)?);
        let decoder = Box::new(model.decoder(layers.clone(), self.info().blocks)?);
        let (shared, (done, swapped)) = (model.layers.clone(), channel());
        self.send(move |core| {
            *lock(&shared) = layers;
            core.replace_model(decoder);
            // The caller is waiting for it.
            let _ = done.send(());
        })?;
        Ok(swapped.recv().map_err(|_| Refusal::Stopped)?)
    }
}
