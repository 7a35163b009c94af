//! A checkpoint's packed weights, which can leave memory and come back with the same bits.

mod buffer;
mod cache;
mod entry;
mod packed;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
pub use buffer::{PACKING_VERSION, WeightBuffer};
pub use cache::{CachedWeights, WeightCache};
use tokenmill_common::lock;
use tokenmill_model::{Checkpoint, DeviceWeights, Layers, Module, ResidentWeights, Survey};

use self::entry::EntryLabel;
use self::packed::{BackgroundWriter, CacheSlot, LOCK_TIMEOUT, PackedWeights};
use crate::{Cpu, CpuDevice};

pub struct CpuWeights {
    checkpoint: Checkpoint,
    device: CpuDevice,
    survey: Survey,
    /// `None` without a cache, or for made-up weights.
    slot: Option<Arc<CacheSlot>>,
    /// A trainer sends many updates and overwrites their folder, so they get no cache entry and are read only once.
    is_update: bool,
    /// The checksum of the buffer that was served and then unloaded. Packing again must give the same.
    checksum: OnceLock<u32>,
    state: Mutex<LoadState>,
}

#[derive(Default)]
struct LoadState {
    packed: Option<Arc<PackedWeights>>,
    writer: Option<BackgroundWriter>,
    /// Whether the buffer's pages were left to the file since they were last checked.
    is_released: bool,
}

impl LoadState {
    /// Whether the buffer still has the bytes that were packed. One that was released is read in full to check.
    fn is_valid(&self) -> bool {
        self.packed.as_ref().is_none_or(|packed| packed.is_intact() && (!self.is_released || packed.verify()))
    }
}

/// A buffer has no names in it: each matrix is found by its place in `matrices`.
fn cache_key(form: &str, matrices: &str, identity: &[u8]) -> String {
    let mut key = blake3::Hasher::new();
    key.update(format!("{} {PACKING_VERSION} {form}\n{matrices}\n", env!("CARGO_PKG_VERSION")).as_bytes());
    key.update(identity).finalize().to_hex()[..32].to_owned()
}

impl CpuWeights {
    /// Checks every tensor's name and shape, and loads nothing. `is_update` is as in [`tokenmill_model::Device::open`].
    pub fn open(device: &CpuDevice, checkpoint: &Checkpoint, is_update: bool) -> Result<Self> {
        let CpuDevice { machine, precision, weight_cache } = device;
        let survey = checkpoint.survey(&device.backend())?;
        let slot = weight_cache.as_ref().filter(|_| !checkpoint.options.dummy_weights).map(|cache| {
            let quantizer = checkpoint.quantizer().map_or(String::new(), |quantizer| format!(" {quantizer:?}"));
            let form = format!("{precision:?}{quantizer} {}", machine.isa).to_lowercase();
            let key = cache_key(&form, &survey.matrices, &checkpoint.identity()?);
            let model = std::path::absolute(&checkpoint.path)?.to_string_lossy().into_owned();
            let label = EntryLabel { key, model, form, bytes: survey.matrix_bytes };
            anyhow::Ok(Arc::new(CacheSlot { cache: cache.clone(), label, has_warned: false.into() }))
        });
        Ok(Self {
            checkpoint: checkpoint.weights_only(),
            device: device.clone(),
            survey,
            slot: slot.transpose()?,
            is_update,
            checksum: OnceLock::new(),
            state: Mutex::default(),
        })
    }

    pub fn modules(&self) -> &BTreeMap<String, Module> {
        &self.survey.modules
    }

    /// As in [`Survey::matrices`].
    pub fn matrices(&self) -> &str {
        &self.survey.matrices
    }

    /// The loaded layers, or else a copy that lives only as long as the caller keeps it.
    pub fn layers(&self) -> Result<Arc<Layers<Cpu>>> {
        Ok(self.borrow()?.layers.clone())
    }

    fn load_packed(&self) -> Result<Arc<PackedWeights>> {
        let mut state = lock(&self.state);
        if !state.is_valid() {
            tracing::warn!("The cached weights of {} were changed on disk.", self.checkpoint.path.display());
            self.unload(&mut state);
        }
        state.is_released = false;
        if let Some(packed) = &state.packed {
            if let Some(entry) = packed.entry.get() {
                entry.mark_used();
            }
            return Ok(packed.clone());
        }
        let packed = self.read_verified()?;
        let slot = self.slot.as_ref().filter(|_| packed.may_be_shared && packed.entry.get().is_none());
        state.writer = slot.and_then(|slot| BackgroundWriter::start(packed.clone(), slot));
        Ok(state.packed.insert(packed).clone())
    }

    fn borrow(&self) -> Result<Arc<PackedWeights>> {
        let state = lock(&self.state);
        let packed = state.packed.clone().filter(|_| state.is_valid());
        drop(state);
        packed.map_or_else(|| self.read_verified(), Ok)
    }

    /// Returns once the cache has them.
    pub fn save(&self) -> Result<()> {
        let slot = self.slot.as_ref().context("made-up weights are not cached, nor any without a cache folder")?;
        self.borrow()?.save(slot, |waited| waited < LOCK_TIMEOUT)
    }

    fn unload(&self, state: &mut LoadState) {
        if let Some(packed) = std::mem::take(state).packed {
            self.checksum.get_or_init(|| packed.checksum());
        }
    }

    /// Reads the weights, and fails if they differ from those served before, as after an edit of the checkpoint.
    fn read_verified(&self) -> Result<Arc<PackedWeights>> {
        let (packed, vectors) =
            self.read().map_err(|error| self.checkpoint.require_unchanged().err().unwrap_or(error))?;
        let same_matrices = match self.checksum.get() {
            _ if packed.entry.get().is_some() || self.checkpoint.is_untouched() => true,
            Some(&checksum) => packed.checksum() == checksum,
            // Nothing has been served yet, but half of them might be from one checkpoint and half from the next.
            None => self.checkpoint.require_unchanged().is_ok(),
        };
        let path = self.checkpoint.path.display();
        ensure!(
            same_matrices && vectors == self.survey.vectors,
            "{path} was changed on disk after the model was opened"
        );
        Ok(packed.into())
    }

    /// Also returns the digest of the vectors, which always come from the checkpoint.
    fn read(&self) -> Result<(PackedWeights, u64)> {
        let found = self.slot.as_ref().and_then(|slot| slot.cache.find(&slot.label));
        let CpuDevice { machine, precision, .. } = self.device.clone();
        let load = |backend: &mut Cpu| self.checkpoint.load_with_digest(backend);
        let (((layers, vectors), buffer), entry) = match found {
            Some((entry, buffer)) => {
                tracing::info!("Mapped the packed weights from {}", entry.path().display());
                ((Cpu::unpack_from(&buffer, machine, precision, load)?, buffer), entry.into())
            }
            None => (Cpu::pack_buffer(self.survey.matrix_bytes, machine, precision, load)?, OnceLock::new()),
        };
        let may_be_shared = !self.is_update && self.checkpoint.is_untouched();
        let packed = PackedWeights { device: self.device.clone(), layers: layers.into(), buffer, entry, may_be_shared };
        Ok((packed, vectors))
    }
}

impl DeviceWeights for CpuWeights {
    fn bytes(&self) -> usize {
        self.survey.bytes
    }

    fn load(&self) -> Result<Arc<dyn ResidentWeights>> {
        Ok(self.load_packed()?)
    }

    fn release(&self) {
        let mut state = lock(&self.state);
        let Some(packed) = state.packed.clone() else { return };
        match (state.writer.take(), &self.slot) {
            (Some(writer), _) => writer.finish(),
            (None, Some(slot)) => packed.save(slot, |_| false).unwrap_or_else(|error| slot.warn_once(error)),
            (None, None) => {}
        }
        if let Some(entry) = packed.entry.get() {
            entry.mark_used();
            state.is_released = true;
            return packed.buffer.release();
        }
        let cause = match self.checkpoint.require_unchanged() {
            Ok(()) if !self.is_update => return self.unload(&mut state),
            Ok(()) => "they came from an update, and the weight cache has not taken them".into(),
            Err(error) => format!("{error:#}"),
        };
        tracing::warn!("The weights stay in memory, since there is no other copy to rely on: {cause}.");
    }
}

#[test]
fn the_same_matrices_in_another_order_have_another_key() {
    let [gate, up] = ["gate_proj (8, 4) Dense(Bf16)\n", "up_proj (8, 4) Dense(Bf16)\n"];
    let key = |order: [&str; 2]| cache_key("int16 avx2", &order.concat(), b"files");
    assert_ne!(key([gate, up]), key([up, gate]));
}
