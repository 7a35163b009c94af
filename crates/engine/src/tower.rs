//! A model's vision tower. It is loaded for the first image, so that it delays no start.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use tokenmill_backend::ImageMask;
use tokenmill_common::lock;
use tokenmill_model::{Checkpoint, Device, Tower, TowerCheckpoint};

use crate::devices::Devices;

#[derive(Clone, Debug, Default)]
pub enum TowerSource {
    /// The model's own, if it has one.
    #[default]
    Model,
    Mmproj(PathBuf),
    /// With the reason that requests with images are given.
    Off(&'static str),
}

pub struct LazyTower {
    pub checkpoint: TowerCheckpoint,
    /// What it takes of the serving device's memory.
    pub bytes: usize,
    devices: Devices,
    /// A trainer overwrites the files of an update, so those are read only once.
    is_update: bool,
    loaded: Mutex<Option<Tower>>,
}

/// A tower, or the reason why the model takes no images.
pub type Vision = Result<Arc<LazyTower>, String>;

impl TowerSource {
    /// A tower that was not asked for by name and cannot be used leaves the model its text.
    pub(crate) fn open(&self, checkpoint: &Checkpoint, devices: &Devices) -> Result<Vision> {
        let open = |mmproj| checkpoint.tower(mmproj)?.map(|tower| LazyTower::new(tower, devices, false)).transpose();
        let opened = match self {
            Self::Off(reason) => return Ok(Err((*reason).into())),
            Self::Mmproj(path) => Ok(open(Some(path))?),
            Self::Model => open(None),
        };
        Ok(match opened {
            Ok(Some(tower)) => Ok(tower),
            Ok(None) if checkpoint.gguf_metadata.is_some() => {
                Err("no mmproj file for it is beside its GGUF file".into())
            }
            Ok(None) => Err("it has no vision tower".into()),
            Err(error) => {
                tracing::warn!("The model takes no images, since its vision tower cannot be used: {error:#}");
                Err(format!("its vision tower cannot be used: {error:#}"))
            }
        })
    }
}

impl LazyTower {
    /// Checks the checkpoint, and loads nothing.
    pub fn new(checkpoint: TowerCheckpoint, devices: &Devices, is_update: bool) -> Result<Arc<Self>> {
        let serving = &devices.serving;
        let is_masked = checkpoint.spec.mask == ImageMask::Causal || serving.masks_images();
        ensure!(is_masked, "an image's tokens must see each other, which {serving} does not support");
        devices.cpu.tower_bytes(&checkpoint)?;
        let bytes = serving.tower_bytes(&checkpoint)?;
        Ok(Arc::new(Self { checkpoint, bytes, devices: devices.clone(), is_update, loaded: Mutex::default() }))
    }

    pub fn load(&self) -> Result<Tower> {
        let mut loaded = lock(&self.loaded);
        if let Some(tower) = &*loaded {
            return Ok(tower.clone());
        }
        let Devices { serving, cpu } = &self.devices;
        let tower = serving.load_tower(&self.checkpoint).or_else(|| cpu.load_tower(&self.checkpoint));
        Ok(loaded.insert(tower.expect("the CPU runs towers").context("cannot load the vision tower")?).clone())
    }

    pub fn release(&self) {
        let mut loaded = lock(&self.loaded);
        if self.is_update || loaded.is_none() {
            return;
        }
        match self.checkpoint.files().iter().try_for_each(|file| file.require_unchanged()) {
            Ok(()) => *loaded = None,
            Err(error) => {
                tracing::warn!("The vision tower stays in memory, since there is no other copy to rely on: {error:#}.")
            }
        }
    }
}
