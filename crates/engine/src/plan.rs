//! What a model will take of the machine, worked out before any of it is loaded.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokenmill_backend::{CacheFormat, CacheLayout, ImageMask};
use tokenmill_model::Checkpoint;
use tokenmill_scheduler::{Config, NO_BLOCK};

use crate::devices::Devices;
use crate::speculation::DraftConfig;
use crate::tower::LazyTower;
use crate::weights::Weights;
use crate::{EngineOptions, SharedModel};

/// Attention takes longer for each multiply-add than a linear layer does.
const ATTENTION_SLOWDOWN: f64 = 1.4;

/// The fewest tokens between the snapshots of a long sequence's recurrent state.
const MIN_SNAPSHOT_TOKENS: usize = 256;

/// In blocks. The snapshots of a long prompt then take at most half as much memory as its keys and values.
fn snapshot_interval(layout: &CacheLayout) -> usize {
    (2 * layout.state.blocks).div_ceil(layout.groups.len()).max(MIN_SNAPSHOT_TOKENS.div_ceil(layout.block_size))
}

pub struct ModelPlan<'a> {
    checkpoint: &'a Checkpoint,
    devices: Devices,
    weights: Arc<Weights>,
    pub weight_bytes: usize,
    pub block_bytes: usize,
    pub max_blocks: usize,
    pub layout: CacheLayout,
    /// `config.blocks` is zero until the memory budget is divided.
    pub config: Config,
}

impl<'a> ModelPlan<'a> {
    pub fn measure(
        checkpoint: &'a Checkpoint,
        tower: Option<Arc<LazyTower>>,
        devices: &Devices,
        options: &EngineOptions,
    ) -> Result<Self> {
        let model = &checkpoint.spec;
        let device = &devices.serving;
        device.supports(model).with_context(|| format!("this model cannot run on {device}"))?;
        let calibrated = if checkpoint.wants_fp8_cache { CacheFormat::Fp8 } else { CacheFormat::Native };
        let layout = model.cache_layout(options.block_size, options.cache_format.unwrap_or(calibrated));
        let key_multiplies = layout.largest(|group| 2 * group.layers * group.heads.query_heads * group.heads.head_size);
        // Each expert sees only a share of a step's tokens, so experts gain from the longest steps.
        let useful_tokens = match model.has_experts() {
            true => usize::MAX,
            false => device.useful_step_tokens().max(options.max_num_seqs.saturating_mul(3) / 2),
        };
        let tower_spec =
            tower.as_ref().map(|tower| &tower.checkpoint.spec).filter(|spec| spec.mask != ImageMask::Causal);
        let whole_image_tokens = tower_spec.and_then(|spec| spec.processor.most_crop_tokens()).unwrap_or(0);
        let weights = Weights { tower, ..Weights::open(devices, checkpoint, &layout, false)? };
        Ok(Self {
            checkpoint,
            devices: devices.clone(),
            weight_bytes: weights.served.bytes() + weights.tower.as_ref().map_or(0, |tower| tower.bytes),
            weights: weights.into(),
            block_bytes: device.block_bytes(&layout),
            max_blocks: device.max_blocks(&layout),
            config: Config {
                block_size: layout.block_size,
                blocks: 0,
                windows: layout.groups.iter().map(|group| group.window).collect(),
                state_blocks: layout.state.blocks,
                snapshot_interval: snapshot_interval(&layout),
                max_sequences: options.max_num_seqs,
                max_step_tokens: options.max_num_batched_tokens.min(useful_tokens),
                whole_image_tokens,
                key_work: ATTENTION_SLOWDOWN * key_multiplies as f64 / model.token_multiplies(),
            },
            layout,
        })
    }

    /// The memory that this model's cache needs for each of `target`'s blocks, to hold as many tokens and states.
    pub fn bytes_per_block_of(&self, target: &ModelPlan) -> usize {
        let for_tokens = (self.block_bytes * self.layout.groups.len()).div_ceil(target.layout.groups.len());
        let for_states = (self.block_bytes * self.config.state_blocks).checked_div(target.config.state_blocks);
        for_tokens.max(for_states.unwrap_or(0))
    }

    /// The blocks that a draft model has besides those, for the states of one sequence and its draft.
    pub fn draft_state_blocks(&self, options: &EngineOptions) -> usize {
        let drafted = options.speculation.as_ref().map_or(0, |speculation| speculation.max_tokens);
        self.config.working_state_blocks() + drafted * self.config.state_blocks
    }

    pub fn model(&self, stated_context: usize) -> SharedModel {
        SharedModel {
            spec: self.checkpoint.spec.clone(),
            layout: self.layout.clone(),
            stated_context,
            devices: self.devices.clone(),
            weights: Arc::new(Mutex::new(self.weights.clone())),
        }
    }

    pub fn into_draft(
        mut self,
        target: &ModelPlan,
        options: &EngineOptions,
        stated_context: usize,
        max_model_len: usize,
    ) -> DraftConfig {
        let blocks = target.config.blocks * self.bytes_per_block_of(target) / self.block_bytes;
        let blocks = blocks + self.draft_state_blocks(options);
        self.config.blocks = blocks.min(self.max_blocks).clamp(1, NO_BLOCK as usize - 1);
        let own = self.checkpoint.spec.max_positions;
        let model = self.model(stated_context.min(own));
        let max_model_len = max_model_len.min(own);

        // A short step takes as long as reading its weights, but a mixture of experts reads only those that it uses.
        let by_bytes = self.weight_bytes as f64 / target.weight_bytes as f64;
        let by_multiplies = model.spec.token_multiplies() / target.checkpoint.spec.token_multiplies();
        DraftConfig { model, max_model_len, config: self.config, token_cost: by_bytes.max(by_multiplies) }
    }
}
