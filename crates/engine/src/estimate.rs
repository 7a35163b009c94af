//! What a model would take of this machine and how fast it would run, worked out without loading it.

use anyhow::Result;
use tokenmill_cpu::Machine;
use tokenmill_model::Checkpoint;
use tokenmill_scheduler::Config;

use crate::budget::{MemoryBudget, Sizes};
use crate::plan::ModelPlan;
use crate::{EngineOptions, MaxModelLen};

/// The shares of the machine's limits that the kernels usually reach. `docs/performance.md` has the measurements.
const DECODE_EFFICIENCY: f64 = 0.9;
const PREFILL_EFFICIENCY: f64 = 0.7;

pub struct Estimate {
    pub parameters: usize,
    /// Those that one token uses.
    pub active_parameters: f64,
    /// With the vision tower's.
    pub weight_bytes: usize,
    pub takes_images: bool,
    /// The model's own, or `--max-model-len`.
    pub context: usize,
    /// The KV cache of one sequence of that length, and what the last of its tokens add each.
    pub context_bytes: usize,
    pub token_bytes: usize,
    pub free_bytes: usize,
    layer_multiplies: f64,
    tower_bytes: usize,
    options: EngineOptions,
    memory: MemoryBudget,
    sizes: Sizes,
    config: Config,
}

/// What this process's cores do each second, at best.
pub struct PeakRates {
    pub bytes: f64,
    pub multiplies: f64,
}

impl PeakRates {
    pub fn measure(machine: &Machine) -> Result<Self> {
        // A pass takes milliseconds, and the first ones may find two threads on one core.
        let multiplies = (0..100).map(|_| machine.peak_multiplies()).fold(0.0, f64::max);
        Ok(Self { bytes: machine.peak_bandwidth()?, multiplies })
    }
}

impl Estimate {
    /// Fails as a start would, except for a lack of memory.
    pub fn of(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        options.check()?;
        let devices = options.devices()?;
        let spec = &checkpoint.spec;
        let tower = options.tower.open(checkpoint, &devices)?.ok();
        let ModelPlan { weight_bytes, block_bytes, max_blocks, config, .. } =
            ModelPlan::measure(checkpoint, tower.clone(), &devices, options)?;
        let (context, memory) =
            (options.wanted_context(spec.max_positions)?, options.memory_budget(&*devices.serving)?);
        let span = 64 * config.block_size;
        Ok(Self {
            parameters: checkpoint.parameters()?,
            active_parameters: spec.token_multiplies() + (spec.vocab_size * spec.hidden_size) as f64,
            weight_bytes,
            takes_images: tower.is_some(),
            context,
            context_bytes: config.blocks_for(context) * block_bytes,
            token_bytes: (config.blocks_for(context + span) - config.blocks_for(context)) * block_bytes / span,
            free_bytes: memory.free(),
            layer_multiplies: spec.token_multiplies(),
            tower_bytes: tower.map_or(0, |tower| tower.bytes),
            options: options.clone(),
            memory,
            sizes: Sizes { weight_bytes, block_bytes, max_blocks },
            config,
        })
    }

    /// For each of the decoder's parameters.
    pub fn bits(&self) -> f64 {
        8.0 * (self.weight_bytes - self.tower_bytes) as f64 / self.parameters as f64
    }

    pub fn weight_bytes_at(&self, bits: f64) -> usize {
        (self.parameters as f64 * bits / 8.0) as usize + self.tower_bytes
    }

    /// The longest context that fits beside weights of this size, or 0 if the model would not start.
    pub fn context_beside(&self, weight_bytes: usize) -> usize {
        let sizes = Sizes { weight_bytes, ..self.sizes };
        let blocks = self.options.cache_blocks(self.memory, sizes, self.config.blocks_for(self.context));
        let fits = blocks.map_or(0, |blocks| Config { blocks, ..self.config.clone() }.longest_sequence(self.context));
        let least = if self.options.max_model_len == MaxModelLen::Auto { 2 } else { self.context };
        if fits < least { 0 } else { fits }
    }

    /// Tokens a second for one user with a short context: of a prompt, and of output.
    pub fn speeds(&self, bits: f64, peak: &PeakRates) -> [f64; 2] {
        let prefill = PREFILL_EFFICIENCY * peak.multiplies / self.layer_multiplies;
        [prefill, DECODE_EFFICIENCY * peak.bytes / (self.active_parameters * bits / 8.0)]
    }
}
