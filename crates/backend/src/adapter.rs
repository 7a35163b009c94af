//! Low-rank adapters (LoRA), which add to the results of linear layers and are never merged into them.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Backend, Linear};

/// One layer's `scale * b * a`, in row-major host matrices.
#[derive(Clone, Copy)]
pub struct LowRankSource<'a> {
    pub rank: usize,
    /// `[rank, inputs]`.
    pub a: &'a [f32],
    /// `[outputs, rank]`.
    pub b: &'a [f32],
    pub scale: f32,
}

/// An adapter that is ready to use. Clones share its memory, which goes with the last of them.
#[derive(Clone)]
pub struct Adapter {
    version: u64,
    /// A back end's updates. The type is erased so that steps and requests need not name the back end.
    updates: Arc<dyn Any + Send + Sync>,
    /// The same on each further device.
    copies: Arc<[Arc<dyn Any + Send + Sync>]>,
    /// Of its weights, if results are to be kept past the process.
    pub digest: Option<[u8; 32]>,
}

impl Adapter {
    /// `updates` has an entry for each [`Linear::id`] of the model.
    pub fn new<B: Backend>(updates: Vec<Option<B::LowRank>>) -> Self {
        Self::from_handle(updates)
    }

    /// One whose updates lie in other processes, which know it by `handle`.
    pub fn from_handle(handle: impl Any + Send + Sync) -> Self {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        Self {
            version: NEXT_VERSION.fetch_add(1, Relaxed),
            updates: Arc::new(handle),
            copies: Arc::new([]),
            digest: None,
        }
    }

    /// With the same weights as they were packed for further devices.
    pub fn with_copies(self, copies: impl IntoIterator<Item = Self>) -> Self {
        Self { copies: copies.into_iter().map(|copy| copy.updates).collect(), ..self }
    }

    /// For one of those devices, where this one's own is 0. Without copies, it serves them all.
    pub fn on_device(mut self, index: usize) -> Self {
        if let Some(copy) = index.checked_sub(1).and_then(|further| self.copies.get(further)) {
            self.updates = copy.clone();
        }
        self
    }

    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.updates.downcast_ref()
    }

    /// Never zero, and never that of another adapter in this process.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// What it adds to `layer`, if anything.
    pub fn update<B: Backend>(&self, layer: &Linear<B>) -> Option<&B::LowRank> {
        let updates: &Vec<Option<B::LowRank>> = self.handle().expect("the adapter is this back end's");
        updates[layer.id].as_ref()
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Adapter").field("version", &self.version).finish_non_exhaustive()
    }
}

/// Which rows of an operation's input use which adapter. By default none does.
#[derive(Default)]
pub struct AdaptedRows(Vec<(Adapter, Vec<usize>)>);

impl AdaptedRows {
    /// From each row's adapter.
    pub fn new<'a>(rows: impl IntoIterator<Item = Option<&'a Adapter>>) -> Self {
        let mut groups: Vec<(Adapter, Vec<usize>)> = Vec::new();
        for (row, adapter) in rows.into_iter().enumerate() {
            let Some(adapter) = adapter else { continue };
            match groups.iter_mut().rfind(|group| group.0.version == adapter.version) {
                Some(group) => group.1.push(row),
                None => groups.push((adapter.clone(), vec![row])),
            }
        }
        Self(groups)
    }

    /// The same for an input whose row `i` is this one's `indices[i]`.
    pub fn gather(&self, indices: &[usize]) -> Self {
        let adapter = |row| self.0.iter().find(|group| group.1.binary_search(row).is_ok()).map(|group| &group.0);
        Self::new(indices.iter().map(adapter))
    }

    /// Each adapter with its rows. These ascend, and none is in two groups.
    pub fn groups(&self) -> &[(Adapter, Vec<usize>)] {
        &self.0
    }
}
