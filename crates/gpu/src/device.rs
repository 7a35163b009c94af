//! A GPU as an engine sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokenmill_backend::{Adapter, Backend, CacheLayout};
use tokenmill_cpu::{Machine, Precision};
use tokenmill_model::{
    AdapterModules, Checkpoint, Decoder, Device, DeviceMemory, Feature, KindSpec, Layers, Model, ModelSpec, Module,
    MoeSpec, ResidentWeights, Survey, pack_adapter,
};

use crate::Gpu;
use crate::attention::{MAX_HEAD_SIZE, block_words};
use crate::kernels::experts::MAX_EXPERTS;
use crate::low_rank::low_rank_words;
use crate::open::Found;
use crate::queue::{Queue, Reclaim};
use crate::self_test::{self, Needs};
use crate::store::{Segments, Store};

/// A device commits its cache at once. Where that is the host's memory, it takes no more than this for each layer.
const BORROWED_LAYER_BYTES: usize = 64 << 20;

/// Clones are the same engine's.
#[derive(Clone)]
pub struct GpuDevice {
    found: Arc<Found>,
    queue: Arc<Queue>,
    machine: Machine,
    precision: Precision,
    tensor_cores: bool,
    segments: Segments,
}

impl GpuDevice {
    /// `machine` packs the weights. With [`Precision::F32`], the cache is `f32` and tensor cores are not used.
    pub fn open(index: usize, machine: Machine, precision: Precision) -> Result<Self> {
        Self::new(Found::new(index)?, machine, precision)
    }

    /// As [`Self::open`], but it refuses a driver that only imitates a GPU.
    pub fn open_hardware(index: usize, machine: Machine, precision: Precision) -> Result<Self> {
        let found = Found::new(index)?;
        ensure!(!found.is_software, "{} is a software rasteriser", found.name);
        Self::new(found, machine, precision)
    }

    fn new(found: Found, machine: Machine, precision: Precision) -> Result<Self> {
        found.shared_queue().map(|queue| Self::on(found, queue, machine, precision))
    }

    pub(crate) fn on(found: Found, queue: Arc<Queue>, machine: Machine, precision: Precision) -> Self {
        let tensor_cores = queue.traits.tensor_cores.is_some() && precision != Precision::F32;
        Self { found: found.into(), queue, machine, precision, tensor_cores, segments: Segments::default() }
    }

    /// Multiplies in `f32`, which is slower and closer to the CPU's results.
    pub fn without_tensor_cores(self) -> Self {
        Self { tensor_cores: false, ..self }
    }

    /// How it multiplies, to follow its name in the log.
    pub fn arithmetic(&self) -> &'static str {
        if self.tensor_cores { "with tensor cores" } else { "without tensor cores" }
    }

    /// A back end with buffers of its own. Its kernels are tested by [`Device::survey`].
    pub fn backend(&self) -> Gpu {
        self.backend_for(0)
    }

    /// One that will load about `bytes` of weights, which it then keeps together.
    pub fn backend_for(&self, bytes: usize) -> Gpu {
        let store = Store::new(self.segments.clone(), bytes);
        Gpu::new(self.queue.clone(), self.machine.clone(), self.precision, self.tensor_cores, store)
    }
}

impl std::fmt::Display for GpuDevice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.queue.traits.name)
    }
}

impl std::fmt::Debug for GpuDevice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}

impl Device for GpuDevice {
    fn kind(&self) -> &'static str {
        "wgpu"
    }

    fn masks_images(&self) -> bool {
        false
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        self.found.memory.as_ref().map(|memory| memory()).transpose()
    }

    fn supports(&self, spec: &ModelSpec) -> Result<()> {
        spec.require_features("Vulkan", &[Feature::SharedExpert])?;
        for block in spec.blocks() {
            match &block.kind {
                KindSpec::Attention(attention) => {
                    let size = attention.heads.head_size;
                    ensure!(size <= MAX_HEAD_SIZE, "the head size is {size}, and Vulkan takes up to {MAX_HEAD_SIZE}");
                }
                KindSpec::Moe(MoeSpec { experts, .. }) => {
                    ensure!(*experts <= MAX_EXPERTS, "it has {experts} experts, and Vulkan takes up to {MAX_EXPERTS}");
                }
                _ => {}
            }
        }
        let layout = spec.cache_layout(0, Default::default());
        ensure!(layout.uniform_heads().is_some(), "Vulkan needs the same attention heads in every layer");
        Ok(())
    }

    fn survey(&self, checkpoint: &Checkpoint, layout: &CacheLayout) -> Result<Survey> {
        let survey = checkpoint.survey(&self.backend())?;
        let (began, test) = (Instant::now(), self_test::run(&Needs::of(&survey, layout), &|| self.backend()));
        if test.with_context(|| format!("{self} fails its self-test"))? {
            self.queue.trim()?;
            tracing::info!(
                "The kernels were compiled, and match the CPU's, in {:.1} s.",
                began.elapsed().as_secs_f64()
            );
        }
        Ok(survey)
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        self.backend().block_bytes(layout)
    }

    fn max_blocks(&self, layout: &CacheLayout) -> usize {
        let most = self.found.memory.as_ref().map_or(BORROWED_LAYER_BYTES / 2, |_| usize::MAX);
        most.min(self.queue.traits.max_buffer_bytes) / (4 * block_words(layout, self.precision))
    }

    fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn ResidentWeights>> {
        let layers = checkpoint.load(&mut self.backend_for(checkpoint.survey(&self.backend())?.matrix_bytes))?;
        Ok(Arc::new(Loaded { device: self.clone(), layers: layers.into(), _reclaim: Reclaim(self.queue.clone()) }))
    }

    fn load_adapter(&self, adapter: &dyn AdapterModules, modules: &BTreeMap<String, Module>) -> Result<Adapter> {
        // One allocation holds the whole adapter, so a first pass measures it.
        let mut words = 0;
        adapter.for_each_module(&mut |name, update| {
            if let Some(module) = modules.get(name) {
                for (_, outputs) in &module.parts {
                    words += low_rank_words(update.rank, (outputs.count(), module.inputs));
                }
            }
            Ok(())
        })?;
        pack_adapter(adapter, modules, &self.backend_for(4 * words))
    }

    fn trim(&self) {
        if let Err(error) = self.segments.evict(&self.queue).and_then(|()| self.queue.trim()) {
            tracing::error!("The device's memory was not given back: {error:#}");
        }
    }

    fn check(&self) -> Result<()> {
        self.queue.check()
    }
}

struct Loaded {
    device: GpuDevice,
    layers: Arc<Layers<Gpu>>,
    _reclaim: Reclaim,
}

impl ResidentWeights for Loaded {
    fn decoder(
        &self,
        spec: &ModelSpec,
        layout: &CacheLayout,
        blocks: usize,
        stated_context: usize,
    ) -> Result<Box<dyn Model>> {
        Ok(Box::new(Decoder::new(self.device.backend(), self.layers.clone(), spec, layout, blocks, stated_context)?))
    }
}
