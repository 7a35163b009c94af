//! What a rank keeps for its engine: checkpoints, weights, decoders and adapters.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokenmill_backend::{Adapter, Backend, Step};
use tokenmill_model::{AdapterPacker, AdapterWeights, Checkpoint, CheckpointOptions, Decoder, Model, ModuleWeights};

use super::Hardware;
use super::affinity::host_name;
use crate::Group;
use crate::protocol::{AdapterModule, CacheShape, CheckpointSource, Chunk, Id, Query, RankInfo, ShardSizes, encode};
use crate::shard::{Outline, Shard, Share};

pub struct RankState<H: Hardware> {
    group: Arc<dyn Group>,
    hardware: H,
    /// They stay open, so that waking works after the files are gone. The first is the served model's.
    opened: Vec<Rc<Opened<H::Backend>>>,
    /// How many were opened before any was loaded: the model's and a draft model's. Later ones are updates.
    originals: Option<usize>,
    weights: BTreeMap<Id, Weights<H::Backend>>,
    decoders: BTreeMap<Id, Box<dyn Model>>,
    adapters: BTreeMap<Id, Adapter>,
    loading_adapters: BTreeMap<Id, AdapterPacker<H::Backend>>,
}

struct Opened<B: Backend> {
    key: u64,
    checkpoint: Checkpoint,
    outline: Outline<B>,
}

struct Weights<B: Backend> {
    opened: Rc<Opened<B>>,
    share: Arc<Share<B>>,
}

impl<H: Hardware> RankState<H> {
    pub fn new(group: Arc<dyn Group>, hardware: H) -> Self {
        Self {
            group,
            hardware,
            opened: Vec::new(),
            originals: None,
            weights: BTreeMap::new(),
            decoders: BTreeMap::new(),
            adapters: BTreeMap::new(),
            loading_adapters: BTreeMap::new(),
        }
    }

    /// The answer is encoded.
    pub fn answer(&mut self, query: Query) -> Result<Vec<u8>> {
        match query {
            Query::Info => {
                let device = self.hardware.device();
                let hardware = self.hardware.to_string();
                let has_own_memory = device.map(|device| device.memory()).transpose()?.flatten().is_some();
                let kind = device.map_or("cpu", |device| device.kind()).to_owned();
                let pid = std::process::id();
                return Ok(encode(&RankInfo { host: host_name(), pid, kind, hardware, has_own_memory }));
            }
            Query::Memory => return self.hardware.memory().map(|memory| encode(&(memory.free, memory.total))),
            Query::Survey { source, cache } => return Ok(encode(&self.survey(&source, cache)?)),
            Query::Load { id, source } => {
                let opened = self.open(&source)?;
                self.originals.get_or_insert(self.opened.len());
                let mut backend = self.hardware.backend(opened.outline.bytes(&self.hardware.backend(0)?).0)?;
                let share = Share::load(&opened.outline, &opened.checkpoint, &mut backend);
                opened.checkpoint.require_unchanged()?;
                self.weights.insert(id, Weights { opened, share: share?.into() });
            }
            Query::NewDecoder { id, weights, cache, blocks, stated_context } => {
                let Weights { opened, share } = &self.weights[&weights];
                let config = &opened.checkpoint.spec;
                let outline = &opened.outline;
                let layout = outline.own_layout(cache.layout(config))?;
                let shard = Shard::new(self.hardware.backend(0)?, share.clone(), self.group.clone());
                let mut decoder = Decoder::new(shard, outline.layers.clone(), config, &layout, blocks, stated_context)?;
                let has_sampler = decoder.has_sampler();
                self.decoders.insert(id, Box::new(decoder));
                return Ok(encode(&has_sampler));
            }
            Query::NewAdapter { id } => {
                let outline = &self.opened.first().context("there is no model yet")?.outline;
                self.loading_adapters.insert(id, AdapterPacker::new(&outline.layers.modules));
            }
            Query::ExtendAdapter { id, modules } => self.extend_adapter(id, modules)?,
            Query::FinishAdapter { id } => {
                let packer = self.loading_adapters.remove(&id).expect("the engine holds the adapter");
                self.adapters.insert(id, packer.finish()?);
            }
        }
        Ok(encode(&()))
    }

    fn open(&mut self, source: &CheckpointSource) -> Result<Rc<Opened<H::Backend>>> {
        if let Some(opened) = self.opened.iter().find(|opened| opened.key == source.key) {
            return Ok(opened.clone());
        }
        let CheckpointSource { key, ref path, dummy_weights, quantizer, .. } = *source;
        let options =
            CheckpointOptions { overrides: serde_json::from_str(&source.overrides)?, dummy_weights, quantizer };
        let mut checkpoint = match self.opened.first().filter(|_| !source.has_config) {
            Some(served) => Checkpoint::open_weights(path, &served.checkpoint.spec, &options)?,
            None => Checkpoint::open(path, &options)?.weights_only(),
        };
        checkpoint.spec.tied_embeddings = source.tied_embeddings;
        let shard = Shard::new(self.hardware.backend(0)?, Share::empty().into(), self.group.clone());
        let opened = Rc::new(Opened { key, outline: Outline::new(&checkpoint, shard)?, checkpoint });
        // An update takes the place of the one before.
        self.opened.truncate(self.originals.unwrap_or(usize::MAX));
        self.opened.push(opened.clone());
        Ok(opened)
    }

    fn survey(&mut self, source: &CheckpointSource, cache: CacheShape) -> Result<ShardSizes> {
        let opened = self.open(source)?;
        let backend = self.hardware.backend(0)?;
        let Opened { checkpoint, outline, .. } = &*opened;
        let layout = outline.own_layout(cache.layout(&checkpoint.spec))?;
        let mut max_blocks = usize::MAX;
        if let Some(device) = self.hardware.device() {
            device.supports(&checkpoint.spec)?;
            device.survey(checkpoint, &layout)?;
            max_blocks = device.max_blocks(&layout);
        }
        let (matrix_bytes, vector_bytes) = outline.bytes(&backend);
        let block_bytes = backend.block_bytes(&layout);
        Ok(ShardSizes { matrix_bytes, vector_bytes, block_bytes, max_blocks, digest: outline.digest })
    }

    fn extend_adapter(&mut self, id: Id, modules: Vec<AdapterModule>) -> Result<()> {
        let packer = self.loading_adapters.get_mut(&id).expect("the engine holds the adapter");
        let outline = &self.opened[0].outline;
        let floats: usize = modules.iter().map(|module| module.a.len() + module.b.len() / self.group.size()).sum();
        let backend = self.hardware.backend(floats * size_of::<f32>())?;
        let named = |AdapterModule { name, rank, a, b, scale }| (name, ModuleWeights { rank, a, b, scale });
        let weights = AdapterWeights { modules: modules.into_iter().map(named).collect() };
        let outputs = outline.outputs_by_id();
        packer.add(&weights, &outline.layers.modules, &backend, |id, _| outputs[id].clone())
    }

    pub fn step(&self, chunks: &[Chunk]) -> Step {
        let mut step = Step::default();
        for Chunk { tokens, position, tables, states, images, adapter } in chunks {
            step.push_adapted(tokens, *position, tables, adapter.map(|id| &self.adapters[&id]));
            step.set_states(states.clone());
            step.set_images(images.clone());
        }
        step
    }

    pub fn decoder(&mut self, id: Id) -> &mut dyn Model {
        &mut **self.decoders.get_mut(&id).expect("the engine holds the decoder")
    }

    pub fn remove(&mut self, id: Id) {
        self.weights.remove(&id);
        self.decoders.remove(&id);
        self.adapters.remove(&id);
        self.loading_adapters.remove(&id);
    }

    pub fn check(&self) -> Result<()> {
        self.hardware.device().map_or(Ok(()), |device| device.check())
    }

    pub fn trim(&self) {
        if let Some(device) = self.hardware.device() {
            device.trim();
        }
    }
}
