//! The model runner, which holds an engine's memory, and the loader that builds it at each wake.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokenmill_model::{Checkpoint, Model, ResidentWeights};
use tokenmill_scheduler::{SequenceId, States};

use crate::disk::Store;
use crate::images::ImageEncodings;
use crate::speculation::{Budget, DraftConfig, DraftModel, Speculator};
use crate::{SharedModel, Speculation};

pub struct ModelLoader {
    pub target: SharedModel,
    pub blocks: usize,
    /// Fewer than `blocks` if the cache's size is a default, which may shrink to what one context needs.
    pub min_blocks: usize,
    pub speculation: Option<Speculation>,
    pub draft: Option<DraftConfig>,
    pub trim_heap: Option<fn()>,
}

pub struct ModelRunner {
    pub model: Box<dyn Model>,
    pub blocks: usize,
    pub speculator: Option<Speculator>,
    pub images: Option<ImageEncodings>,
    pub store: Option<Arc<Store>>,
    /// The target's and the draft model's weights, which are checked for damage before each step.
    pub weights: Vec<Arc<dyn ResidentWeights>>,
    /// The rows of a step that the model has begun before it was scheduled.
    pub overlap_rows: Vec<OverlapRow>,
}

/// A row of a step that was submitted before it was scheduled.
#[derive(PartialEq)]
pub struct OverlapRow {
    pub id: SequenceId,
    pub position: usize,
    /// Where its keys and values went, in each group.
    pub blocks: Vec<u32>,
    pub states: States,
}

pub fn draft_error_context(checkpoint: &Checkpoint) -> String {
    format!("cannot load the draft model {}", checkpoint.path.display())
}

impl ModelLoader {
    /// Loads the weights and allocates the KV cache. On failure, all of that memory is freed.
    pub fn build(&self) -> Result<ModelRunner> {
        self.load_runner().inspect_err(|_| self.release())
    }

    fn load_runner(&self) -> Result<ModelRunner> {
        let mut weights = Vec::new();
        let mut decoder = |model: &SharedModel, blocks| {
            let resident = model.weights().served.load()?;
            let decoder = resident.decoder(&model.spec, &model.layout, blocks, model.stated_context)?;
            weights.push(resident);
            anyhow::Ok(decoder)
        };
        // Others may have taken memory since the cache was sized, as during a sleep.
        let mut blocks = self.blocks;
        let model = loop {
            match decoder(&self.target, blocks) {
                Err(error) if error.is::<tokenmill_memory::Error>() && blocks > self.min_blocks => {
                    blocks = self.min_blocks.max(blocks / 2);
                }
                built => break built?,
            }
        };
        if blocks < self.blocks {
            tracing::warn!("Memory is short, so the KV cache has {blocks} of its {} blocks.", self.blocks);
        }
        let mut draft = None;
        if let Some(planned @ DraftConfig { model, config, .. }) = &self.draft {
            let context = || draft_error_context(&model.weights().checkpoint);
            draft = Some(DraftModel::new(decoder(model, config.blocks).with_context(context)?, planned));
        }
        let spec = &self.target.spec;
        let bytes_per_weight = self.target.weights().served.bytes() as f64 / spec.weights();
        // Each drafted row writes a state of its own, which takes as long as reading that many bytes of weights.
        let state = self.target.layout.state;
        let state_weights = (state.blocks * state.block_values * size_of::<f32>()) as f64 / bytes_per_weight;
        let unshared = (spec.unshared_weights() + state_weights) / spec.token_multiplies();
        let budget = Budget::new(8.0 * bytes_per_weight, unshared);
        let speculator =
            self.speculation.as_ref().map(|speculation| Speculator::new(speculation, budget, &self.target, draft));
        let images = self.target.weights().tower.clone().map(ImageEncodings::new);
        Ok(ModelRunner {
            model,
            blocks,
            speculator: speculator.transpose()?,
            images,
            store: self.target.weights().store.clone(),
            weights,
            overlap_rows: Vec::new(),
        })
    }

    pub fn models(&self) -> impl Iterator<Item = &SharedModel> {
        [&self.target].into_iter().chain(self.draft.as_ref().map(|draft| &draft.model))
    }

    /// Frees the weights. The runner must be dropped first.
    pub fn release(&self) {
        for model in self.models() {
            model.weights().release();
        }
    }
}
