//! What a model is and what it would take, without loading it.

use std::path::Path;

use anyhow::{Context, Result};
use tokenmill_engine::{
    Checkpoint, CheckpointOptions, Cpu, EncoderRunner, EngineOptions, Estimate, Lifecycle, Machine, MemoryShare,
};
use tokenmill_model::{Architecture, EncoderCheckpoint, Purpose, WhisperCheckpoint};

use super::Placement;
use crate::config::Config;

pub struct Inspection {
    /// As in "generates text".
    pub task: &'static str,
    pub quantization: Option<&'static str>,
    pub size: Size,
    /// `None` for the CPU.
    pub device: Option<String>,
}

pub enum Size {
    Decoder(Box<Estimate>),
    /// For a model without a KV cache to size.
    Fixed {
        weight_bytes: usize,
        free_bytes: usize,
    },
}

impl Inspection {
    pub fn fits(&self) -> bool {
        match &self.size {
            Size::Decoder(estimate) => estimate.context_beside(estimate.weight_bytes) > 0,
            Size::Fixed { weight_bytes, free_bytes } => weight_bytes < free_bytes,
        }
    }
}

impl Config {
    /// Fails as loading would, except for a lack of memory and for faults in the tokenizer or sampling defaults.
    pub fn inspect(
        &self,
        path: &Path,
        reading: &CheckpointOptions,
        machine: &Machine,
        memory_share: Option<MemoryShare>,
    ) -> Result<Inspection> {
        let placement = Placement { machine: Some(machine.clone()), memory_share, ..Placement::default() };
        let mut options = EngineOptions { weight_cache: None, disk_cache: None, ..self.engine_options(&placement)? };
        let purpose = self.pooling.purpose(path, &reading.overrides)?;
        let task = match purpose {
            None => "generates text",
            Some(Purpose::Embed) => "makes embeddings",
            Some(Purpose::Classify) => "classifies or reranks texts",
            Some(Purpose::ClassifyTokens) => "classifies tokens",
        };
        let cpu = Cpu::new(machine.clone(), options.precision);
        let fixed = |task, quantization, weight_bytes| {
            let size = Size::Fixed { weight_bytes, free_bytes: options.free_host_bytes()? };
            anyhow::Ok(Inspection { task, quantization, size, device: None })
        };
        let inspection = match Architecture::of(path) {
            Architecture::Whisper => {
                tokenmill_speech::check_options(&options)?;
                fixed("transcribes speech", None, WhisperCheckpoint::open(path, reading)?.measure(&cpu)?)?
            }
            Architecture::Encoder => {
                let checkpoint = EncoderCheckpoint::open(path, reading)?;
                purpose.context("an encoder cannot generate text; leave out --runner and --task")?;
                let worker = EncoderRunner::worker(&checkpoint, &options, None)?;
                fixed(task, checkpoint.quantization, worker.info().weight_bytes)?
            }
            Architecture::Decoder => {
                let mut checkpoint = Checkpoint::open(path, reading)?;
                if purpose.is_some() || (Purpose::embeds_too(path) && !checkpoint.has_output_layer()) {
                    checkpoint = Checkpoint::open_for_pooling(path, reading)?;
                }
                options.device = self.device.open(&options)?;
                let size = Size::Decoder(Estimate::of(&checkpoint, &options)?.into());
                let device = options.device.map(|device| device.to_string());
                Inspection { task, quantization: checkpoint.quantization, size, device }
            }
        };
        self.model.check_quantization(inspection.quantization).map(|()| inspection)
    }
}
