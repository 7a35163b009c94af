//! What a model will take of the machine, worked out before any of it is loaded.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokenmill_backend::{Backend, CacheFormat, CacheLayout};
use tokenmill_cpu::{Cpu, Machine, Precision};
use tokenmill_model::{Checkpoint, Model};
use tokenmill_scheduler::{Config, NO_BLOCK};

use crate::pace::Pace;
use crate::speculation::DraftModel;
use crate::{EngineOptions, SharedModel};

/// Attention takes longer for each multiply-add than a linear layer does.
const ATTENTION_SLOWDOWN: f64 = 1.4;
/// A longer step reuses the weights no better, and its activations fall out of the caches.
const TOKENS_PER_THREAD: usize = 192;

pub struct Footprint<'a> {
    checkpoint: &'a Checkpoint,
    machine: Machine,
    precision: Precision,
    pub weight_bytes: usize,
    pub block_bytes: usize,
    pub layout: CacheLayout,
    /// It has no blocks until memory is shared out.
    pub config: Config,
}

pub fn in_draft(checkpoint: &Checkpoint) -> String {
    format!("cannot load the draft model {}", checkpoint.path.display())
}

impl<'a> Footprint<'a> {
    pub fn measure(checkpoint: &'a Checkpoint, machine: &Machine, options: &EngineOptions) -> Result<Self> {
        let (model, backend) = (&checkpoint.config, Cpu::new(machine.clone(), options.precision));
        let calibrated = if checkpoint.wants_fp8_cache { CacheFormat::Fp8 } else { CacheFormat::Native };
        let layout = model.cache_layout(options.block_size, options.cache_format.unwrap_or(calibrated));
        let key_multiplies = 2 * layout.layers_per_block * layout.query_heads * layout.head_size;
        // Experts each see a share of a step's tokens, so they gain from the longest steps.
        let useful_tokens = match model.has_experts() {
            true => usize::MAX,
            false => (TOKENS_PER_THREAD * machine.pool.threads()).max(options.max_num_seqs.saturating_mul(3) / 2),
        };
        Ok(Self {
            checkpoint,
            machine: machine.clone(),
            precision: options.precision,
            weight_bytes: checkpoint.measure(&backend)?,
            block_bytes: backend.block_bytes(&layout),
            config: Config {
                block_size: layout.block_size,
                blocks: 0,
                windows: layout.windows.clone(),
                max_sequences: options.max_num_seqs,
                max_step_tokens: options.max_num_batched_tokens.min(useful_tokens),
                key_work: ATTENTION_SLOWDOWN * key_multiplies as f64 / model.token_multiplies(),
            },
            layout,
        })
    }

    /// The memory that this model's cache needs for each of `target`'s blocks, to hold as many tokens.
    pub fn bytes_per_block_of(&self, target: &Footprint) -> usize {
        (self.block_bytes * self.layout.windows.len()).div_ceil(target.layout.windows.len())
    }

    pub fn load(&self, max_model_len: usize) -> Result<(SharedModel, Box<dyn Model>)> {
        let layers = self.checkpoint.load(&mut Cpu::new(self.machine.clone(), self.precision))?;
        let shared = SharedModel {
            machine: self.machine.clone(),
            precision: self.precision,
            config: self.checkpoint.config.clone(),
            layout: self.layout.clone(),
            max_model_len,
            layers: Arc::new(Mutex::new(Arc::new(layers))),
        };
        let decoder = shared.decoder(shared.layers(), self.config.blocks)?;
        Ok((shared, Box::new(decoder)))
    }

    pub fn load_as_draft(mut self, target: &Footprint, threads: usize, max_model_len: usize) -> Result<DraftModel> {
        let blocks = target.config.blocks * self.bytes_per_block_of(target) / self.block_bytes;
        self.config.blocks = blocks.clamp(1, NO_BLOCK as usize - 1);
        let max_len = max_model_len.min(self.checkpoint.config.max_positions);
        let (_, model) = self.load(max_len).with_context(|| in_draft(self.checkpoint))?;

        // A short step takes as long as reading its weights, but a mixture of experts reads only those that it uses.
        let multiplies = self.checkpoint.config.token_multiplies();
        let by_bytes = self.weight_bytes as f64 / target.weight_bytes as f64;
        let token_cost = by_bytes.max(multiplies / target.checkpoint.config.token_multiplies());
        Ok(DraftModel::new(model, self.machine, self.config, Pace::new(multiplies, threads), max_len, token_cost))
    }
}
