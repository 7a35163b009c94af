//! The forward pass.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use tokenmill_backend::{Backend, CacheLayout, Input, Map, Rotations, SampledToken, SamplerBatch, SamplerError, Step};

use crate::blocks::{Activations, Context, Scratch};
use crate::{Block, ExpertShape, HiddenRows, Layers, Model, ModelSpec, MtpHead, NO_SAMPLER};

const NO_MTP: &str = "the model was loaded without an MTP head";

pub struct Decoder<B: Backend> {
    backend: B,
    weights: Arc<Layers<B>>,
    hidden_size: usize,
    embedding_scale: f32,
    /// The token that is looked up for an image's rows.
    padding: u32,
    /// How many blocks there are up to each layer's end.
    layer_ends: Vec<usize>,
    logit_cap: Option<f32>,
    expert_shape: Option<ExpertShape>,
    /// How many rows the last step has.
    rows: usize,
    /// The last block that writes the cache. All that follows its mixing runs only for the rows that need logits.
    last_mixer: usize,
    /// The last step, if blocks after [`Self::last_mixer`] attend.
    step: Option<Step>,
    ropes: Vec<Rotations>,
    /// The step's cosines and sines for each of `ropes`.
    rotations: Vec<B::Rows>,
    cache: B::Cache,
    /// Every row of the step.
    all: Activations<B::Rows>,
    /// The rows that need logits.
    chosen: Activations<B::Rows>,
    /// Which of `all` those are.
    chosen_rows: Vec<usize>,
    /// The MTP head's last entries.
    entries: Activations<B::Rows>,
    /// The entries that need logits, and which those are.
    chosen_entries: Activations<B::Rows>,
    chosen_entry_rows: Vec<usize>,
    /// The hidden states that the next entries read.
    hidden: B::Rows,
    scratch: Scratch<B::Rows>,
    logits: B::Rows,
    wanted_logits: B::Rows,
    /// Stays set if a step unwinds, as when a device runs out of memory.
    is_submitting: bool,
}

impl<B: Backend> Decoder<B> {
    /// Reserves a cache of `blocks`. Any number of decoders may share the weights.
    ///
    /// `stated_context` is for [`ModelSpec::rotations`].
    pub fn new(
        mut backend: B,
        weights: Arc<Layers<B>>,
        spec: &ModelSpec,
        layout: &CacheLayout,
        blocks: usize,
        stated_context: usize,
    ) -> Result<Self> {
        let ropes: Vec<_> = spec.rotations(stated_context).collect();
        Ok(Self {
            last_mixer: weights.blocks.iter().rposition(Block::writes_cache).context("the model has no attention")?,
            step: weights.blocks.iter().any(Block::only_reads_cache).then(Step::default),
            logit_cap: spec.logit_cap,
            expert_shape: spec.expert_shape(),
            rows: 0,
            weights,
            hidden_size: spec.hidden_size,
            embedding_scale: spec.embedding_scale,
            padding: spec.layer_embedding.map_or(0, |embedding| embedding.padding),
            layer_ends: spec
                .layers
                .iter()
                .scan(0, |end, blocks| Some(*end + blocks.len()).inspect(|&new| *end = new))
                .collect(),
            rotations: ropes.iter().map(|_| B::Rows::default()).collect(),
            ropes,
            cache: backend.new_cache(layout, blocks)?,
            all: Default::default(),
            chosen: Default::default(),
            chosen_rows: Vec::new(),
            entries: Default::default(),
            chosen_entries: Default::default(),
            chosen_entry_rows: Vec::new(),
            hidden: Default::default(),
            scratch: Default::default(),
            logits: Default::default(),
            wanted_logits: Default::default(),
            is_submitting: false,
            backend,
        })
    }

    /// Takes some rows of the last step through what [`Model::submit`] left undone.
    fn finish_rows(&mut self, rows: &[usize]) {
        self.chosen_rows.clear();
        let Self { backend, weights, all, chosen, scratch, cache, rotations, .. } = self;
        backend.gather(&all.residual, rows, &mut chosen.residual);
        backend.gather(&all.mixed, rows, &mut chosen.mixed);
        if weights.layer_embedding.is_some() {
            backend.gather(&all.layer_inputs, rows, &mut chosen.layer_inputs);
        }
        chosen.adapted = all.adapted.gather(rows);
        let step = self.step.as_ref().map(|step| step.select(rows));
        let mut context = step.as_ref().map(|step| begin(backend, step, cache, &self.ropes, rotations));
        for block in &weights.blocks[self.last_mixer..] {
            if let Some(context) = context.as_mut().filter(|_| block.only_reads_cache()) {
                block.mix(backend, context, chosen, scratch);
            }
            block.finish(backend, chosen, scratch);
        }
        self.chosen_rows.extend(rows);
    }

    /// As [`Self::finish_rows`], for the MTP head.
    fn finish_entries(&mut self, rows: &[usize]) -> Result<()> {
        let Self { backend, weights, entries, chosen_entries, scratch, .. } = self;
        backend.gather(&entries.residual, rows, &mut chosen_entries.residual);
        backend.gather(&entries.mixed, rows, &mut chosen_entries.mixed);
        chosen_entries.adapted = entries.adapted.gather(rows);
        weights.mtp.as_ref().context(NO_MTP)?.finish(backend, chosen_entries, scratch);
        self.chosen_entry_rows = rows.to_vec();
        Ok(())
    }

    /// Normalises rows into `self.hidden`. Those that have just given logits are not computed again.
    fn load_hidden(&mut self, source: HiddenRows) -> Result<()> {
        match source {
            HiddenRows::Target(rows) if places(rows, &self.chosen_rows).is_none() => self.finish_rows(rows),
            HiddenRows::Head(rows) if places(rows, &self.chosen_entry_rows).is_none() => self.finish_entries(rows)?,
            _ => {}
        }
        let head = self.weights.mtp.as_ref().context(NO_MTP)?;
        let (places, finished, norm) = match source {
            HiddenRows::Target(rows) => (places(rows, &self.chosen_rows), &self.chosen, &self.weights.final_norm),
            HiddenRows::Head(rows) => (places(rows, &self.chosen_entry_rows), &self.chosen_entries, &head.output_norm),
        };
        let [gathered, ..] = &mut self.scratch.temporaries;
        self.backend.gather(&finished.residual, &places.expect("the rows were just finished"), gathered);
        self.backend.normalize(gathered, norm, self.hidden_size, &mut self.hidden);
        Ok(())
    }

    fn compute_logits(&mut self, rows: &[usize]) {
        self.finish_rows(rows);
        let Self { backend, weights, chosen, logits, .. } = self;
        let normed = Input::Normed(&chosen.residual, &weights.head_norm);
        backend.linear(normed, &mut [weights.head.store_in(logits)], &chosen.adapted);
        if let Some(cap) = self.logit_cap {
            backend.map(logits, Map::SoftCap(cap));
        }
    }
}

/// Where each of `rows` is among `finished`, if all are there.
fn places(rows: &[usize], finished: &[usize]) -> Option<Vec<usize>> {
    let places: HashMap<_, _> = finished.iter().zip(0..).collect();
    rows.iter().map(|row| places.get(row).copied()).collect()
}

/// Gives images' rows what a tower has for them after so many layers: their embeddings at first, and then addends.
fn place_images<B: Backend>(backend: &mut B, step: &Step, layers: usize, residual: &mut B::Rows) {
    for (rows, image) in step.images() {
        if let Some(values) = image.values.get(layers) {
            backend.place(values, rows.start, layers > 0, residual);
        }
    }
}

/// Works out what the blocks that mix a step's tokens share.
fn begin<'a, B: Backend>(
    backend: &mut B,
    step: &'a Step,
    cache: &'a mut B::Cache,
    ropes: &[Rotations],
    rotations: &'a mut [B::Rows],
) -> Context<'a, B> {
    for (rope, rows) in ropes.iter().zip(&mut *rotations) {
        backend.write_rotations(rope, &rope.places(step), rows);
    }
    Context { step, plan: backend.plan(cache, step), cache, rotations }
}

impl<B: Backend> Model for Decoder<B> {
    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.compute_logits(rows);
        Ok(self.backend.read(&self.logits))
    }

    fn hidden(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.finish_rows(rows);
        let Self { backend, weights, chosen, logits: normed, .. } = self;
        backend.write(&vec![0.0; rows.len() * self.hidden_size], self.hidden_size, normed);
        backend.add_normed(&chosen.residual, &weights.final_norm, normed);
        Ok(backend.read(normed))
    }

    fn routed_experts(&mut self) -> Result<Vec<u16>> {
        let shape = self.expert_shape.context("the model has no experts")?;
        self.chosen.router_logits = Some(self.all.router_logits.take().context("the step recorded no experts")?);
        self.finish_rows(&Vec::from_iter(0..self.rows));
        let all_logits = self.chosen.router_logits.take().unwrap_or_default();
        let Self { backend, weights, layer_ends, .. } = self;
        let routers = weights.blocks.iter().enumerate().filter_map(|(index, block)| Some((index, block.routing()?)));
        let mut ids = vec![0; self.rows * shape.width()];
        for ((block, routing), logits) in routers.zip(&all_logits) {
            let layer = layer_ends.partition_point(|&end| end <= block);
            let route = |(token, logits)| routing.route(token, logits);
            let mut choices = match backend.router() {
                Some(router) => router.choose(logits, routing),
                None => backend.read(logits).into_iter().enumerate().flat_map(route).collect(),
            };
            for (row, choices) in ids.chunks_exact_mut(shape.width()).zip(choices.chunks_exact_mut(routing.per_token)) {
                choices.sort_by(|a, b| b.weight.total_cmp(&a.weight));
                for (id, choice) in row[layer * shape.per_token..].iter_mut().zip(choices) {
                    *id = u16::try_from(choice.expert)?;
                }
            }
        }
        Ok(ids)
    }

    fn export_blocks(&mut self, blocks: &[u32]) -> Result<Vec<u8>> {
        self.backend.export_blocks(&self.cache, blocks)
    }

    fn import_blocks(&mut self, blocks: &[u32], bytes: &[u8]) -> Result<()> {
        self.backend.import_blocks(&mut self.cache, blocks, bytes)
    }

    fn release_adapters(&mut self) {
        self.all.adapted = Default::default();
        self.chosen.adapted = Default::default();
        if let Some(step) = &mut self.step {
            *step = Step::default();
        }
    }

    fn mtp_head(&mut self) -> Option<&mut dyn MtpHead> {
        self.weights.mtp.is_some().then_some(self)
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.chosen_rows.clear();
        if std::mem::replace(&mut self.is_submitting, true) {
            // The failed step's buffers must not starve the smaller ones that retry it.
            self.all = Default::default();
            self.scratch = Default::default();
            self.backend.flush()?;
        }
        let Self { backend, weights, all, scratch, cache, rotations, .. } = self;
        let mut context = begin(backend, step, cache, &self.ropes, rotations);
        if let Some(last) = &mut self.step {
            last.clone_from(step);
        }
        self.rows = step.tokens().len();
        self.chosen.router_logits = None;
        all.router_logits = step.records_experts.then(Vec::new);
        all.adapted = step.adapted_rows();
        let table = weights.embedding.as_ref().unwrap_or(&weights.head.matrix);
        let mut tokens = step.tokens().to_vec();
        for (rows, _) in step.images() {
            tokens[rows].fill(self.padding);
        }
        backend.embed(table, &tokens, self.embedding_scale, &mut all.residual);
        place_images(backend, step, 0, &mut all.residual);
        if let Some(embedding) = &weights.layer_embedding {
            embedding.run(backend, &tokens, all, &mut scratch.temporaries);
        }

        for (count, block) in (1..).zip(&weights.blocks[..self.last_mixer]) {
            block.mix(backend, &mut context, all, scratch);
            block.finish(backend, all, scratch);
            if let Ok(layer) = self.layer_ends.binary_search(&count) {
                place_images(backend, step, layer + 1, &mut all.residual);
            }
        }
        weights.blocks[self.last_mixer].mix(backend, &mut context, all, scratch);
        self.is_submitting = false;
        backend.flush()
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        let Self { backend, all, .. } = self;
        let finite = backend.finite(&all.residual).into_iter().zip(backend.finite(&all.mixed));
        Ok(finite.map(|(residual, mixed)| residual && mixed).collect())
    }

    fn has_sampler(&mut self) -> bool {
        self.backend.sampler().is_some()
    }

    fn start_sampling(&mut self, rows: &[usize], batch: &SamplerBatch) -> Result<()> {
        self.compute_logits(rows);
        self.backend.sampler().context(NO_SAMPLER)?.start(&self.logits, batch);
        Ok(())
    }

    fn finish_sampling(&mut self) -> Result<Vec<Result<SampledToken, SamplerError>>> {
        Ok(self.backend.sampler().context(NO_SAMPLER)?.finish())
    }

    fn sampled_logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        self.backend.gather(&self.logits, rows, &mut self.wanted_logits);
        Ok(self.backend.read(&self.wanted_logits))
    }
}

impl<B: Backend> MtpHead for Decoder<B> {
    fn submit_entries(&mut self, step: &Step, hidden: HiddenRows) -> Result<()> {
        self.load_hidden(hidden)?;
        self.chosen_entry_rows.clear();
        let Self { backend, weights, entries, hidden, scratch, cache, rotations, .. } = self;
        let mut context = begin(backend, step, cache, &self.ropes, rotations);
        entries.adapted = step.adapted_rows();
        let table = weights.embedding.as_ref().unwrap_or(&weights.head.matrix);
        backend.embed(table, step.tokens(), self.embedding_scale, &mut entries.residual);
        weights.mtp.as_ref().context(NO_MTP)?.mix(backend, &mut context, hidden, entries, scratch);
        backend.flush()
    }

    fn draft_logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.finish_entries(rows)?;
        let Self { backend, weights, chosen_entries, logits, .. } = self;
        let normed = Input::Normed(&chosen_entries.residual, &weights.mtp.as_ref().context(NO_MTP)?.output_norm);
        backend.linear(normed, &mut [weights.head.store_in(logits)], &chosen_entries.adapted);
        Ok(backend.read(logits))
    }
}
