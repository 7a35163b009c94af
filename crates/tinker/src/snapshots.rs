//! The frozen weights behind samplers. A loop makes one for each step, so all but the latest few wait on disk.

use std::collections::VecDeque;
use std::fs;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use tempfile::TempDir;
use tokenmill_common::lock;
use tokenmill_engine::{Adapter, AdapterWeights, Engine, PeftAdapter};

const MAX_RESIDENT: usize = 8;

#[derive(Clone, Default)]
pub struct Sampler {
    /// `None` for the base model.
    pub snapshot: Option<Arc<Snapshot>>,
    pub checkpoint: Option<String>,
}

pub struct Snapshot(Mutex<SnapshotState>);

struct SnapshotState {
    adapter: Option<Adapter>,
    weights: Stored,
}

enum Stored {
    InMemory(AdapterWeights),
    Spilled(TempDir),
}

impl Stored {
    fn bytes_in_memory(&self) -> usize {
        let Self::InMemory(weights) = self else { return 0 };
        weights.modules.values().map(|module| module.bytes()).sum()
    }
}

pub struct Snapshots {
    /// Those that have an adapter, least recently used first.
    resident: Mutex<VecDeque<Weak<Snapshot>>>,
    folder: TempDir,
    /// Tells other servers that the folder is in use.
    _folder_lock: File,
}

impl Snapshots {
    /// Also clears what servers that have ended left in `parent`.
    pub fn new(parent: &Path) -> Result<Self> {
        const PREFIX: &str = "server-";
        fs::create_dir_all(parent)?;
        let parent_lock = File::open(parent)?;
        parent_lock.lock()?;
        for entry in fs::read_dir(parent)? {
            let (path, is_ours) =
                entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().starts_with(PREFIX)))?;
            if is_ours && path.is_dir() && File::open(&path)?.try_lock().is_ok() {
                fs::remove_dir_all(path)?;
            }
        }
        let folder = TempDir::with_prefix_in(PREFIX, parent)?;
        let folder_lock = File::open(folder.path())?;
        folder_lock.lock()?;
        Ok(Self { resident: Mutex::default(), folder, _folder_lock: folder_lock })
    }

    pub fn add(&self, engine: &Engine, weights: impl Fn() -> Result<AdapterWeights>) -> Result<Arc<Snapshot>> {
        let state = self.spilling_if_needed(|| {
            let weights = weights()?;
            Ok(SnapshotState { adapter: Some(engine.load_adapter(&weights)?), weights: Stored::InMemory(weights) })
        })?;
        let snapshot = Arc::new(Snapshot(state.into()));
        self.touch(&snapshot);
        Ok(snapshot)
    }

    pub fn adapter(&self, engine: &Engine, snapshot: &Arc<Snapshot>) -> Result<Adapter> {
        let adapter = self.spilling_if_needed(|| {
            let mut state = lock(&snapshot.0);
            let adapter = match &*state {
                SnapshotState { adapter: Some(adapter), .. } => adapter.clone(),
                SnapshotState { weights: Stored::InMemory(weights), .. } => engine.load_adapter(weights)?,
                SnapshotState { weights: Stored::Spilled(folder), .. } => {
                    engine.load_adapter(&PeftAdapter::open(folder.path(), None)?)?
                }
            };
            Ok(state.adapter.insert(adapter).clone())
        })?;
        self.touch(snapshot);
        Ok(adapter)
    }

    /// Runs `work`, which must change nothing if it fails, and again with fewer samplers in memory until it fits.
    pub fn spilling_if_needed<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        // Samplers that are in use come back meanwhile, so the tries are counted.
        for _ in 0..MAX_RESIDENT {
            match work() {
                Err(error) if error.is::<tokenmill_memory::Error>() && self.spill_oldest_beyond(0) => {}
                outcome => return outcome,
            }
        }
        work()
    }

    fn touch(&self, snapshot: &Arc<Snapshot>) {
        let mut resident = lock(&self.resident);
        resident.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(snapshot));
        resident.push_back(Arc::downgrade(snapshot));
        drop(resident);
        self.spill_oldest_beyond(MAX_RESIDENT);
        // Requests cannot make samplers spill, so they are left at least as much as the latest takes.
        let bytes = lock(&snapshot.0).weights.bytes_in_memory();
        while !tokenmill_memory::fits(bytes) && self.spill_oldest_beyond(1) {}
    }

    /// Returns whether there were more than `kept`.
    fn spill_oldest_beyond(&self, kept: usize) -> bool {
        let mut resident = lock(&self.resident);
        let Some(oldest) = (resident.len() > kept).then(|| resident.pop_front()).flatten() else { return false };
        drop(resident);
        if let Some(Err(error)) = oldest.upgrade().map(|idle| self.spill(&mut lock(&idle.0))) {
            tracing::warn!("An idle sampler stays in memory, since it cannot be written to disk: {error:#}");
        }
        true
    }

    /// Requests that are running keep their own handle on the adapter.
    fn spill(&self, state: &mut SnapshotState) -> Result<()> {
        state.adapter = None;
        if let Stored::InMemory(weights) = &state.weights {
            let folder = TempDir::new_in(self.folder.path())?;
            weights.write_peft(folder.path(), Default::default())?;
            state.weights = Stored::Spilled(folder);
        }
        Ok(())
    }
}
