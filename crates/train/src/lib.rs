//! LoRA training on the weights that an engine serves, with the forward pass that it serves them with.
//!
//! Calls block, and take turns with the engine at its threads.
//!
//! ```no_run
//! use tokenmill_engine::{Checkpoint, Engine, EngineOptions};
//! use tokenmill_train::{AdamW, Example, LoraConfig, Loss, Trainer};
//!
//! let checkpoint = Checkpoint::open("my-model".as_ref(), &Default::default())?;
//! let engine = Engine::start(&checkpoint, &EngineOptions::default())?;
//! let mut trainer = Trainer::new(&engine, &LoraConfig::default())?;
//! let weights = Some(vec![0.0, 1.0]);
//! let example = Example { tokens: vec![504, 3575], targets: vec![3575, 282], weights, ..Default::default() };
//! trainer.forward_backward(&[example], Loss::CrossEntropy)?;
//! trainer.step(&AdamW::default())?;
//! let adapter = engine.load_adapter(&trainer.weights())?;
//! # anyhow::Ok(())
//! ```

mod checkpoint;
pub mod folder;
mod lora;
mod loss;
mod memory;
mod optimizer;
mod pass;
mod support;

use std::path::Path;

use anyhow::{Context, Result};
pub use checkpoint::{PEFT_FILES, read_config, read_weights, save_weights};
pub use lora::LoraConfig;
pub use loss::{Evaluation, Example, Loss};
pub use optimizer::AdamW;
pub use support::supports;
use tokenmill_engine::{Adapter, AdapterWeights, BaseModel, Engine, Limits, SharedModel};
use tokenmill_memory::Reservation;

use crate::lora::{Lora, Sizes};
use crate::memory::run_within;
use crate::optimizer::Optimizer;

/// One adapter in training.
pub struct Trainer {
    model: SharedModel,
    limits: Limits,
    lora: Lora,
    optimizer: Optimizer,
    /// The weights as the forward pass reads them, once it has.
    packed: Option<Adapter>,
    sizes: Sizes,
    /// For one copy of the weights, so that what has been learnt can be saved however little memory is left.
    _for_saving: Reservation,
}

/// Copies of [`Sizes::plain`] that a trainer keeps: the weights, the gradients, two moments, and one for saving.
const KEPT_COPIES: usize = 5;

impl Trainer {
    /// A new adapter, which changes nothing in the model's output. It fails unless memory would hold a backward pass.
    pub fn new(engine: &Engine, config: &LoraConfig) -> Result<Self> {
        supports(&engine.model().spec)?;
        let layers = engine.model().layers()?;
        let sizes = Sizes::of(config, &layers, engine.model().devices.cpu.precision)?;
        let needed = KEPT_COPIES * sizes.plain + sizes.packed + sizes.gradients;
        let created = run_within(needed, format_args!("training at rank {}", config.rank), || {
            let mut lora = Lora::zeros(config, &layers)?;
            lora.initialize();
            let optimizer = Optimizer::new(lora.values.len());
            Self::with(engine, lora, optimizer, sizes)
        });
        created.context("cannot create the adapter (a lower rank or fewer layers take less memory)")
    }

    /// Reads what [`Self::save`] or [`save_weights`] wrote. `with_optimizer` also restores the gradients.
    pub fn load(engine: &Engine, folder: impl AsRef<Path>, with_optimizer: bool) -> Result<Self> {
        let load = || {
            let saved = checkpoint::Reader::open(folder.as_ref())?;
            let layers = engine.model().layers()?;
            let config = saved.config();
            supports(&engine.model().spec)?;
            let weights = saved.weights(engine)?;
            let packed = Some(engine.model().load_adapter(&weights)?);
            let sizes = Sizes::of(config, &layers, engine.model().devices.cpu.precision)?;
            // The optimizer's file, of three copies, is in memory while it is read.
            let needed = KEPT_COPIES * sizes.plain + if with_optimizer { 3 * sizes.plain } else { 0 };
            run_within(needed, format_args!("training at rank {}", config.rank), || {
                let lora = Lora::from_weights(config, &layers, &weights)?;
                let len = lora.values.len();
                let optimizer = if with_optimizer { saved.optimizer(len)? } else { Optimizer::new(len) };
                Ok(Self { packed, ..Self::with(engine, lora, optimizer, sizes)? })
            })
        };
        load().with_context(|| format!("cannot load the checkpoint {}", folder.as_ref().display()))
    }

    fn with(engine: &Engine, lora: Lora, optimizer: Optimizer, sizes: Sizes) -> Result<Self> {
        match engine.model().device() {
            Some(device) if device.kind() == "cpu" => {
                tracing::warn!("Training runs in this process and not on {device}, with a whole copy of the weights.");
            }
            Some(device) => tracing::warn!(
                "Training uses the CPU, with a copy of the weights of its own. Its logprobs are close to those \
                 sampled on {device}, and do not have their bits."
            ),
            None => {}
        }
        let _for_saving = tokenmill_memory::reserve(sizes.plain, "a copy of the adapter")?;
        let model = engine.model().clone();
        let limits = engine.info().limits.clone();
        Ok(Self { model, limits, lora, optimizer, packed: None, sizes, _for_saving })
    }

    pub fn config(&self) -> &LoraConfig {
        &self.lora.config
    }

    /// Scores the targets. Their logprobs have the bits that the engine gives with [`Self::weights`].
    pub fn forward(&mut self, examples: &[Example], loss: Loss) -> Result<Evaluation> {
        self.evaluate(examples, loss, false)
    }

    /// As [`Self::forward`], and adds to the gradients. If it fails, they are as they were.
    pub fn forward_backward(&mut self, examples: &[Example], loss: Loss) -> Result<Evaluation> {
        self.evaluate(examples, loss, true)
    }

    fn evaluate(&mut self, examples: &[Example], loss: Loss, backward: bool) -> Result<Evaluation> {
        loss.check(examples, &self.limits)?;
        let layers = self.model.layers()?;
        let needed = pass::peak_bytes(&self.model, &layers, examples, self.config().rank, backward)
            + if self.packed.is_none() { self.sizes.packed } else { 0 }
            + if backward { self.sizes.gradients } else { 0 };
        let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
        let logprobs = run_within(needed, format_args!("a batch whose longest example has {longest} tokens"), || {
            let adapter = match &self.packed {
                Some(adapter) => adapter,
                None => {
                    let packed = self.model.load_adapter(&self.lora.weights())?;
                    tokenmill_memory::note_used(self.sizes.packed);
                    self.packed.insert(packed)
                }
            };
            let mut gradients = backward.then(|| self.lora.gradients());
            let logprobs = pass::run(&self.model, &layers, adapter, examples, loss, gradients.as_mut())?;
            if let Some(gradients) = gradients {
                self.lora.add_gradients(&gradients, &mut self.optimizer.gradients);
            }
            Ok(logprobs)
        })?;
        Ok(Evaluation { loss: loss.total(examples, &logprobs), logprobs })
    }

    /// Applies and clears the gradients, and returns their norm before clipping.
    ///
    /// Gradients that are not finite, or that would make the weights so, are cleared without being applied.
    pub fn step(&mut self, optimizer: &AdamW) -> Result<f64> {
        let norm = self.optimizer.step(optimizer, &mut self.lora.values)?;
        self.packed = None;
        Ok(norm)
    }

    /// Forgets the backward passes since the last step.
    pub fn discard_gradients(&mut self) {
        self.optimizer.gradients.fill(0.0);
    }

    /// The memory that the result of [`Self::weights`] takes.
    pub fn weight_bytes(&self) -> usize {
        self.sizes.plain
    }

    /// A snapshot.
    pub fn weights(&self) -> AdapterWeights {
        self.lora.weights()
    }

    /// The gradients since the last step, in the shape of [`Self::weights`].
    pub fn gradients(&self) -> AdapterWeights {
        self.lora.shaped(&self.optimizer.gradients)
    }

    /// Writes a PEFT folder with the optimizer's state. It appears, or replaces a checkpoint, all at once.
    pub fn save(&self, folder: impl AsRef<Path>, base_model_name: &str) -> Result<()> {
        self.save_with(folder.as_ref(), base_model_name, true, &[])
    }

    /// As [`Self::save`], perhaps without the optimizer's state, and with further files that appear in the same step.
    pub fn save_with(
        &self,
        folder: &Path,
        base_model_name: &str,
        with_optimizer: bool,
        attachments: &[(&str, &[u8])],
    ) -> Result<()> {
        let optimizer = with_optimizer.then_some(&self.optimizer);
        let base = BaseModel::new(base_model_name, &self.model.spec);
        checkpoint::save(folder, &self.weights(), self.config(), base, optimizer, attachments)
    }
}
