//! A checkpoint's packed weights, which can leave memory and come back with the same bits.

mod cache;
mod entry;

use std::collections::BTreeMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
pub use cache::{CachedWeights, WeightCache};
use tokenmill_cpu::{Cpu, Image, Machine, PACKING_VERSION, Precision};
use tokenmill_model::{Checkpoint, Layers, Module, Survey};

use self::entry::{Entry, Label, each_piece};
use crate::handle::lock;

/// The first requests get the cores and the disk to themselves.
const WRITE_DELAY: Duration = Duration::from_secs(1);

pub struct Weights {
    checkpoint: Checkpoint,
    machine: Machine,
    precision: Precision,
    survey: Survey,
    /// `None` without a cache, or for made-up weights.
    place: Option<Place>,
    held: Mutex<Held>,
}

#[derive(Clone)]
struct Place {
    cache: WeightCache,
    label: Label,
    /// Otherwise the weights are written only to sleep, to a file that goes when they do.
    lasting: bool,
}

#[derive(Default)]
struct Held {
    packed: Option<Arc<Packed>>,
    /// The thread that writes them to the cache. A message starts it early, and hanging up calls it off.
    writer: Option<(Sender<()>, JoinHandle<()>)>,
}

pub struct Packed {
    pub layers: Arc<Layers<Cpu>>,
    image: Image,
    /// Set once the image is mapped from a file.
    entry: OnceLock<Entry>,
}

impl Packed {
    /// Whether nobody has cut or written to the file that it is mapped from.
    pub fn is_intact(&self) -> bool {
        self.entry.get().is_none_or(Entry::is_intact)
    }

    fn save(&self, Place { cache, label, lasting }: &Place) -> Result<()> {
        if self.entry.get().is_none() {
            let entry = cache.save(label, &self.image, *lasting)?;
            self.image.move_to(entry.file())?;
            self.entry.get_or_init(|| entry);
        }
        Ok(())
    }
}

impl Weights {
    /// Checks every tensor's name and shape, and loads nothing.
    pub fn survey(
        checkpoint: &Checkpoint,
        machine: &Machine,
        precision: Precision,
        cache: Option<&WeightCache>,
    ) -> Result<Self> {
        let survey = checkpoint.survey(&Cpu::new(machine.clone(), precision))?;
        let place = cache.filter(|_| !checkpoint.options.dummy_weights).map(|cache| {
            let int8 = if checkpoint.options.int8 { " int8" } else { "" };
            let form = format!("{precision:?}{int8} {}", machine.isa).to_lowercase();
            let mut key = blake3::Hasher::new();
            key.update(format!("{} {PACKING_VERSION} {form} ", env!("CARGO_PKG_VERSION")).as_bytes());
            let key = key.update(&checkpoint.identity()?).finalize().to_hex()[..32].to_owned();
            let model = std::path::absolute(&checkpoint.path)?.to_string_lossy().into_owned();
            let label = Label { key, model, form, bytes: survey.matrix_bytes };
            anyhow::Ok(Place { cache: cache.clone(), label, lasting: true })
        });
        let (checkpoint, machine) = (checkpoint.weights_only(), machine.clone());
        Ok(Self { checkpoint, machine, precision, survey, place: place.transpose()?, held: Mutex::default() })
    }

    /// Weights to take the place of these. A trainer sends many, so they push nothing out of the cache.
    pub fn successor(&self, checkpoint: &Checkpoint) -> Result<Self> {
        let cache = self.place.as_ref().map(|place| &place.cache);
        let mut weights = Self::survey(checkpoint, &self.machine, self.precision, cache)?;
        weights.place.iter_mut().for_each(|place| place.lasting = false);
        Ok(weights)
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn bytes(&self) -> usize {
        self.survey.bytes
    }

    pub fn modules(&self) -> &BTreeMap<String, Module> {
        &self.survey.modules
    }

    /// Brings them into memory, where they stay until [`Self::release`].
    pub fn load(&self) -> Result<Arc<Packed>> {
        let mut held = lock(&self.held);
        if held.packed.as_ref().is_some_and(|packed| !packed.is_intact()) {
            tracing::warn!("The cached weights of {} were changed on disk.", self.checkpoint.path.display());
            *held = Held::default();
        }
        if let Some(packed) = &held.packed {
            each_piece(&packed.image, |piece| packed.image.populate(piece));
            return Ok(packed.clone());
        }
        let packed = self.obtain()?;
        let place = self.place.as_ref().filter(|place| place.lasting && packed.entry.get().is_none());
        held.writer = place.and_then(|place| write_later(&packed, place.clone()));
        Ok(held.packed.insert(packed).clone())
    }

    /// The loaded weights, or else a copy that lives only as long as the caller keeps it.
    pub fn borrow(&self) -> Result<Arc<Packed>> {
        let held = lock(&self.held).packed.clone();
        held.filter(|packed| packed.is_intact()).map_or_else(|| self.obtain(), Ok)
    }

    /// Returns once the cache has them.
    pub fn save(&self) -> Result<()> {
        let place = self.place.as_ref().context("made-up weights are not cached, nor any without a cache folder")?;
        self.borrow()?.save(place)
    }

    /// Gives up their memory, unless they could not be had again.
    pub fn release(&self) {
        let mut held = lock(&self.held);
        let Some(packed) = held.packed.clone() else { return };
        if let Some((start, writer)) = held.writer.take() {
            // It may have ended already, and if it panicked the weights are simply not mapped.
            let _ = (start.send(()), writer.join());
        } else if let Some(place) = self.place.as_ref().filter(|place| !place.lasting) {
            packed.save(place).unwrap_or_else(warn_unsaved);
        }
        if packed.entry.get().is_some() {
            return packed.image.release();
        }
        match self.checkpoint.require_unchanged() {
            Ok(()) => held.packed = None,
            Err(error) => tracing::warn!("The weights stay in memory, since there is no other copy: {error:#}."),
        }
    }

    fn obtain(&self) -> Result<Arc<Packed>> {
        self.checkpoint.require_unchanged()?;
        let found = self.place.as_ref().and_then(|place| place.cache.find(&place.label));
        let (machine, load) = (self.machine.clone(), |backend: &mut Cpu| self.checkpoint.load(backend));
        let packed = match found {
            Some((entry, image)) => {
                tracing::info!("Mapped the packed weights from {}", entry.path().display());
                let layers = Cpu::unpack_from(&image, machine, self.precision, load)?;
                Packed { layers: layers.into(), image, entry: entry.into() }
            }
            None => {
                let (layers, image) = Cpu::pack_image(self.survey.matrix_bytes, machine, self.precision, load)?;
                Packed { layers: layers.into(), image, entry: OnceLock::new() }
            }
        };
        // Otherwise half of them may be from one checkpoint and half from the next.
        self.checkpoint.require_unchanged()?;
        Ok(packed.into())
    }
}

fn write_later(packed: &Arc<Packed>, place: Place) -> Option<(Sender<()>, JoinHandle<()>)> {
    let ((start, started), packed) = (channel(), packed.clone());
    let write = move || {
        if started.recv_timeout(WRITE_DELAY) != Err(RecvTimeoutError::Disconnected) {
            packed.save(&place).unwrap_or_else(warn_unsaved);
        }
    };
    let writer = std::thread::Builder::new().name("weight-cache".into()).spawn(write);
    Some((start, writer.map_err(|error| warn_unsaved(error.into())).ok()?))
}

fn warn_unsaved(error: anyhow::Error) {
    tracing::warn!("The packed weights are not cached, so starting and waking take longer: {error:#}");
}
