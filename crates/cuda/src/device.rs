//! A card as an engine sees it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use tokenmill_backend::{Adapter, Backend, CacheLayout};
use tokenmill_common::caught;
use tokenmill_cpu::{Machine, Precision};
use tokenmill_model::{
    AdapterModules, BlockSpec, Checkpoint, Decoder, Device, DeviceMemory, Feature, Layers, Model, ModelSpec, Module,
    MoeSpec, ResidentWeights, Slices, Survey, Tower, TowerCheckpoint, pack_adapter,
};

use crate::context::Context;
use crate::experts::MAX_EXPERTS;
use crate::kernels::Products;
use crate::memory::Uploader;
use crate::nccl::{Communicator, GroupId, Nccl};
use crate::queue::Queue;
use crate::{Cuda, Settings};

const FEATURES: &[Feature] = &[
    Feature::DeltaNet,
    Feature::Mamba,
    Feature::ShortConvolution,
    Feature::LatentAttention,
    Feature::GatedAttention,
    Feature::AttentionSinks,
    Feature::ScoreCap,
    Feature::SharedKeys,
    Feature::NormedValues,
    Feature::NormAcrossHeads,
    Feature::QueryGrowth,
    Feature::ClampedSwiglu,
    Feature::UngatedMlp,
    Feature::SigmoidRouting,
    Feature::SharedExpert,
    Feature::GatedSharedExpert,
    Feature::LatentExperts,
    Feature::ParallelExperts,
    Feature::LayerInputs,
    Feature::ResidualScale,
    Feature::NoInputNorm,
    Feature::LogitCap,
];

/// A slice of an image's encoding then takes about a tenth of a second on a modest card.
const SLICE_MULTIPLIES: f64 = 2e12;
/// From this size on, vLLM too takes longer steps.
const LARGE_CARD_BYTES: usize = 70 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// With [`Precision::F32`], the cache is `f32` and tensor cores are not used.
    pub precision: Precision,
    pub no_tensor_cores: bool,
    /// Leaves Hopper's own kernels unused.
    pub portable_kernels: bool,
    /// Rounds the inputs of FP8 weights to FP8, on Hopper.
    pub fp8_activations: bool,
    pub no_graphs: bool,
}

/// Clones are the same engine's.
#[derive(Clone)]
pub struct CudaDevice {
    pub(crate) context: &'static Context,
    pub(crate) settings: Settings,
    machine: Machine,
    uploader: Uploader,
    communicator: Option<Arc<Communicator>>,
}

impl CudaDevice {
    /// Opens a card and tests its products. `machine` packs the weights.
    pub fn open(index: usize, machine: Machine, options: Options) -> Result<Self> {
        let mut device = Self::untested(index, machine, options)?;
        if device.settings.products == Products::Wgmma
            && let Err(error) = device.test_products().and_then(|()| device.test_hopper_attention())
        {
            device.check().context("Hopper's kernels broke the device, so start with --no-hopper-kernels")?;
            tracing::warn!("The portable kernels serve on {device}, since Hopper's fail their self-test {error}.");
            device.settings = Settings { products: Products::Mma, fp8_activations: false, ..device.settings };
        }
        device.test_products().with_context(|| format!("{device} fails its self-test"))?;
        Ok(device)
    }

    /// For probes. Its kernels may be wrong.
    pub fn untested(index: usize, machine: Machine, options: Options) -> Result<Self> {
        let context = Context::get(index)?;
        let wide_cache = options.precision == Precision::F32;
        let products = match context.architecture {
            _ if wide_cache || options.no_tensor_cores => Products::Fma,
            90 if !options.portable_kernels => Products::Wgmma,
            _ => Products::Mma,
        };
        let Options { fp8_activations, no_graphs, .. } = options;
        ensure!(
            !fp8_activations || products == Products::Wgmma,
            "--fp8-activations needs Hopper's kernels, on an H100 or H200"
        );
        let settings =
            Settings { products, fp8_activations, wide_cache, uses_graphs: !no_graphs, processors: context.processors };
        Ok(Self { context, settings, machine, uploader: Uploader::new(context), communicator: None })
    }

    /// How it multiplies, to follow its name in the log.
    pub fn arithmetic(&self) -> &'static str {
        match self.settings.products {
            Products::Fma => "without tensor cores",
            Products::Mma => "with tensor cores and the portable kernels",
            Products::Wgmma if self.settings.fp8_activations => {
                "with tensor cores, Hopper's kernels and FP8 activations"
            }
            Products::Wgmma => "with tensor cores and Hopper's kernels",
        }
    }

    /// Joins the other ranks' cards through NCCL. If any rank fails, all do, and their devices stay usable.
    ///
    /// Every rank calls it. `all_agree` tells whether something holds on every rank, and `broadcast` shares the first one's bytes.
    pub fn connect(
        &mut self,
        (rank, ranks): (usize, usize),
        all_agree: impl Fn(bool) -> bool,
        broadcast: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        fn agreed<T>(own: Result<T>, all_agree: impl Fn(bool) -> bool) -> Result<T> {
            let is_agreed = all_agree(own.is_ok());
            own.and_then(|own| is_agreed.then_some(own).context("NCCL does not start on another rank"))
        }
        let start = || -> Result<_> {
            let nccl = Nccl::load()?;
            Ok((if rank == 0 { nccl.new_group()? } else { GroupId([0; 128]) }, nccl))
        };
        let (mut id, nccl) = agreed(start(), &all_agree)?;
        broadcast(&mut id.0);
        self.communicator = Some(agreed(nccl.join(self.context, id, ranks, rank), &all_agree)?.into());
        Ok(())
    }

    /// A back end with buffers of its own. It takes no memory until it is used.
    pub fn backend(&self) -> Cuda {
        Cuda {
            queue: Queue::new(self.context, self.settings.uses_graphs),
            settings: self.settings,
            forced_tile: None,
            uploader: self.uploader.clone(),
            machine: self.machine.clone(),
            communicator: self.communicator.clone(),
            operand: Default::default(),
            low_rank: Default::default(),
            exchange: Default::default(),
            attention: Default::default(),
            recurrent: Default::default(),
            temporary: Default::default(),
            normed: Default::default(),
            experts: Default::default(),
            sampler: Default::default(),
            flags: Default::default(),
        }
    }
}

impl std::fmt::Display for CudaDevice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.context.fmt(formatter)
    }
}

impl std::fmt::Debug for CudaDevice {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}

impl Device for CudaDevice {
    fn kind(&self) -> &'static str {
        "cuda"
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        self.context.memory().map(Some)
    }

    fn cache_identity(&self) -> Option<String> {
        let Context { name, architecture, image, .. } = self.context;
        let mut kernels = DefaultHasher::new();
        image.hash(&mut kernels);
        let settings = Settings { uses_graphs: false, ..self.backend().settings };
        Some(format!("cuda {name} {architecture} {:x} {settings:?}", kernels.finish()))
    }

    fn supports(&self, spec: &ModelSpec) -> Result<()> {
        spec.require_features("CUDA", FEATURES)?;
        for MoeSpec { experts, .. } in spec.blocks().filter_map(BlockSpec::experts) {
            ensure!(*experts <= MAX_EXPERTS, "it has {experts} experts, and CUDA takes up to {MAX_EXPERTS}");
        }
        Ok(())
    }

    fn survey(&self, checkpoint: &Checkpoint, layout: &CacheLayout) -> Result<Survey> {
        let survey = checkpoint.survey(&self.backend())?;
        let tested = self.test_the_rest(layout).and_then(|()| self.test_blocks(&checkpoint.spec, layout));
        tested.with_context(|| format!("{self} fails its self-test"))?;
        Ok(survey)
    }

    /// Longer steps would only take more memory for activations.
    fn useful_step_tokens(&self) -> usize {
        8192
    }

    /// Long steps leave fewer processors idle at the end of each product, but a small card needs its memory for the cache.
    fn efficient_step_tokens(&self) -> usize {
        if self.context.memory().is_ok_and(|memory| memory.total >= LARGE_CARD_BYTES) { 8192 } else { 2048 }
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        self.backend().block_bytes(layout)
    }

    fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn ResidentWeights>> {
        let layers = caught(|| checkpoint.load(&mut self.backend()))?;
        Ok(Arc::new(Loaded { layers: layers.into(), device: Reclaiming(self.clone()) }))
    }

    fn tower_bytes(&self, checkpoint: &TowerCheckpoint) -> Result<usize> {
        Ok(checkpoint.measure(&self.backend())?.bytes)
    }

    fn load_tower(&self, checkpoint: &TowerCheckpoint) -> Option<Result<Tower>> {
        let device = Reclaiming(self.clone());
        let slices = Slices { rows: self.useful_step_tokens(), multiplies: SLICE_MULTIPLIES };
        let weights = caught(|| checkpoint.load(&mut self.backend()));
        Some(weights.map(|weights| Tower::new(weights, slices, move || device.backend())))
    }

    fn load_adapter(&self, adapter: &dyn AdapterModules, modules: &BTreeMap<String, Module>) -> Result<Adapter> {
        pack_adapter(adapter, modules, &self.backend())
    }

    fn trim(&self) {
        if let Err(error) = self.uploader.evict().and_then(|()| self.context.synchronize()) {
            tracing::error!("The device's memory was not given back: {error:#}");
        }
    }

    fn check(&self) -> Result<()> {
        self.context.check()
    }
}

struct Loaded {
    layers: Arc<Layers<Cuda>>,
    /// It is dropped after the layers.
    device: Reclaiming,
}

/// When dropped, it lets the driver take back what has been freed, so that other processes can have it.
struct Reclaiming(CudaDevice);

impl Reclaiming {
    fn backend(&self) -> Cuda {
        self.0.backend()
    }
}

impl Drop for Reclaiming {
    fn drop(&mut self) {
        // A card that is lost has nothing to give back.
        let _ = self.0.context.synchronize();
    }
}

impl ResidentWeights for Loaded {
    fn decoder(
        &self,
        spec: &ModelSpec,
        layout: &CacheLayout,
        blocks: usize,
        stated_context: usize,
    ) -> Result<Box<dyn Model>> {
        let backend = self.device.backend();
        Ok(Box::new(Decoder::new(backend, self.layers.clone(), spec, layout, blocks, stated_context)?))
    }
}
