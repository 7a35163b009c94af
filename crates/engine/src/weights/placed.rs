//! Weights on a device. They are not cached on disk, and come back from the checkpoint.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokenmill_common::lock;
use tokenmill_model::{Checkpoint, Device, Resident};

pub struct Placed {
    pub device: Arc<dyn Device>,
    pub bytes: usize,
    resident: Mutex<Option<Arc<dyn Resident>>>,
}

impl Placed {
    pub fn new(device: Arc<dyn Device>, bytes: usize) -> Self {
        Self { device, bytes, resident: Mutex::default() }
    }

    pub fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn Resident>> {
        let mut held = lock(&self.resident);
        if let Some(resident) = &*held {
            return Ok(resident.clone());
        }
        let loaded = self.device.load(checkpoint);
        checkpoint.require_unchanged()?;
        Ok(held.insert(loaded.with_context(|| format!("cannot load the weights on {}", self.device))?).clone())
    }

    /// Unless `can_load_again`, the device decides where they wait.
    pub fn release(&self, can_load_again: bool) {
        if can_load_again {
            *lock(&self.resident) = None;
        }
        self.device.trim();
    }
}
