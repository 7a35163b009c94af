//! Vision towers, which turn a crop of an image into embeddings for a decoder.
//!
//! A large crop takes minutes on a CPU, so it is encoded in slices of rows, between which the engine runs its steps.
//! No operation's bits depend on its other rows, and so none depend on the slices.

mod checkpoint;
mod families;
mod mmproj;
mod patches;
mod processor;
mod spec;
mod stages;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use checkpoint::{TowerCheckpoint, TowerSizes};
pub use processor::{Arrangement, Processor};
pub use spec::TowerSpec;
use tokenmill_backend::{Backend, Span, Storage};
use tokenmill_common::images::Pixels;

use self::patches::Patches;
use self::stages::Stages;
use crate::transformer::{self, KEYS_AND_VALUES, Layer, Pass, QUERIES};

pub struct TowerWeights<B: Storage> {
    spec: Arc<TowerSpec>,
    positions: Vec<f32>,
    stem: Stages<B>,
    layers: Vec<Layer<B>>,
    heads: Vec<Stages<B>>,
}

/// How much of a crop a device encodes at a time.
#[derive(Clone, Copy)]
pub struct Slices {
    /// More than these compute no faster for each.
    pub rows: usize,
    pub multiplies: f64,
}

/// A row for each of a crop's tokens, in the layers of [`tokenmill_backend::ImageRows::values`].
pub type Embeddings = Vec<Vec<f32>>;

/// A tower's weights on a device. Clones share them.
#[derive(Clone)]
pub struct Tower(Arc<dyn Fn() -> Box<dyn ImageEncoder> + Send + Sync>);

/// Buffers for one crop at a time.
pub trait ImageEncoder: Send {
    /// Drops the crop before. Fails if the memory does not suffice for this one.
    fn begin(&mut self, pixels: Arc<Pixels>) -> Result<()>;
    /// Does one slice of the work, and returns the result after the last.
    fn advance(&mut self) -> Result<Option<Embeddings>>;
}

impl Tower {
    pub fn new<B: Backend>(
        weights: TowerWeights<B>,
        slices: Slices,
        backend: impl Fn() -> B + Send + Sync + 'static,
    ) -> Self {
        let weights = Arc::new(weights);
        Self(Arc::new(move || {
            Box::new(Encoder {
                backend: backend(),
                weights: weights.clone(),
                slices,
                buffers: Default::default(),
                job: None,
            })
        }))
    }

    pub fn encoder(&self) -> Box<dyn ImageEncoder> {
        self.0()
    }
}

struct Encoder<B: Backend> {
    backend: B,
    weights: Arc<TowerWeights<B>>,
    slices: Slices,
    buffers: Buffers<B::Rows, B::Memory>,
    job: Option<Job>,
}

#[derive(Default)]
struct Buffers<Rows, Memory> {
    /// For each slice.
    hidden: Vec<Rows>,
    rotations: Vec<Rows>,
    memory: Memory,
    layer: transformer::Buffers<Rows>,
    scratch: [Rows; 2],
}

struct Job {
    pixels: Arc<Pixels>,
    patches: usize,
    slice_rows: usize,
    /// What is still to do, and the next slice of the first of it.
    phases: VecDeque<Phase>,
    slice: usize,
    embeddings: Embeddings,
}

/// Every slice passes one phase before any begins the next.
#[derive(Clone, Copy)]
enum Phase {
    Stem,
    KeysAndValues(usize),
    /// The rest of that layer.
    Queries(usize),
    Head(usize),
}

impl Job {
    fn rows(&self) -> Range<usize> {
        self.slice * self.slice_rows..self.patches.min((self.slice + 1) * self.slice_rows)
    }
}

impl<B: Backend> Encoder<B> {
    fn run(&mut self, job: &mut Job, phase: Phase) -> Result<()> {
        let Self { backend, weights, buffers, .. } = self;
        let Buffers { hidden, rotations, memory, layer: buffers, scratch: [rows, scratch] } = buffers;
        let hidden = &mut hidden[job.slice];
        let rotations = &mut rotations[job.slice];
        let spec = &*weights.spec;
        let range = job.rows();
        let patches = Patches { spec, pixels: &job.pixels, range: range.clone() };
        let positions = || patches.embeddings(&weights.positions);
        match phase {
            Phase::Stem => {
                backend.write(&patches.values(), 3 * spec.patch * spec.patch, hidden);
                weights.stem.run(backend, hidden, scratch, positions)?;
                if let Some(theta) = spec.rope_theta {
                    backend.write(&patches.rotations(theta), spec.transformer.heads.head_size, rotations);
                }
            }
            Phase::KeysAndValues(layer) => {
                let mut pass = Pass { backend, spec: &spec.transformer, layer: &weights.layers[layer], buffers };
                pass.project_heads(hidden, std::slice::from_ref(rotations), KEYS_AND_VALUES);
                pass.memorize(std::slice::from_ref(&(0..job.patches)), range.start, memory);
            }
            Phase::Queries(layer) => {
                let mut pass = Pass { backend, spec: &spec.transformer, layer: &weights.layers[layer], buffers };
                pass.project_heads(hidden, std::slice::from_ref(rotations), QUERIES);
                pass.finish(hidden, &[Span { rows: 0..range.len(), position: range.start, memory, sequence: 0 }], &[]);
            }
            Phase::Head(index) => {
                backend.gather(hidden, &Vec::from_iter(0..range.len()), rows);
                weights.heads[index].run(backend, rows, scratch, positions)?;
                job.embeddings[index].extend(backend.read(rows).into_iter().flatten());
            }
        }
        Ok(())
    }
}

impl<B: Backend> ImageEncoder for Encoder<B> {
    fn begin(&mut self, pixels: Arc<Pixels>) -> Result<()> {
        let spec = &*self.weights.spec;
        let patches = spec.processor.grid(pixels.size).iter().product::<usize>() * spec.square();
        // The rows, the keys and values, and the results, which are seldom wider for each patch.
        let bytes = patches * spec.transformer.width * (3 + spec.heads.len()) * size_of::<f32>();
        drop(tokenmill_memory::reserve_unless_small(bytes, "encoding an image")?);

        let affordable = (self.slices.multiplies / spec.transformer.row_multiplies(patches)) as usize;
        let slices = patches.div_ceil(affordable.clamp(1, self.slices.rows));
        let slice_rows = patches.div_ceil(slices).next_multiple_of(spec.square());
        for rows in [&mut self.buffers.hidden, &mut self.buffers.rotations] {
            rows.resize_with(patches.div_ceil(slice_rows), Default::default);
        }
        let mut phases = VecDeque::from([Phase::Stem]);
        for depth in 0..=self.weights.layers.len() {
            phases.extend((0..spec.heads.len()).filter(|&head| spec.heads[head].depth == depth).map(Phase::Head));
            if depth < self.weights.layers.len() {
                phases.extend([Phase::KeysAndValues(depth), Phase::Queries(depth)]);
            }
        }
        let embeddings = vec![Vec::new(); spec.heads.len()];
        self.job = Some(Job { pixels, patches, slice_rows, phases, slice: 0, embeddings });
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Embeddings>> {
        let mut job = self.job.take().context("no crop was begun")?;
        let weights = self.weights.clone();
        let mut multiplies = 0.0;
        while let Some(&phase) = job.phases.front().filter(|_| multiplies < self.slices.multiplies) {
            self.run(&mut job, phase)?;
            let keys = if let Phase::Queries(_) = phase { job.patches } else { 0 };
            multiplies += job.rows().len() as f64 * weights.spec.transformer.row_multiplies(keys);
            job.slice = (job.slice + 1) % self.buffers.hidden.len();
            if job.slice == 0 {
                job.phases.pop_front();
            }
        }
        // Reading also waits for a device, which must not fall behind the engine's steps.
        let is_finite = !self.backend.finite(&self.buffers.hidden[0]).contains(&false);
        let is_done = job.phases.is_empty();
        let has_finite_results = !is_done || job.embeddings.iter().flatten().all(|value| value.is_finite());
        ensure!(is_finite && has_finite_results, "the vision tower produced NaN or infinite values");
        if is_done {
            return Ok(Some(job.embeddings));
        }
        self.job = Some(job);
        Ok(None)
    }
}
