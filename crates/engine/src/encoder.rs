//! An encoder on a worker. Each step packs whole inputs end to end.

use anyhow::{Result, ensure};
use tokenmill_cpu::Cpu;
use tokenmill_model::{Device, Encoder, EncoderCheckpoint, Passage, Pooling, Reducer};

use crate::{EngineOptions, MaxModelLen, Runner, Running, Worker, WorkerSpec};

pub struct EncoderRunner {
    encoder: Encoder<Cpu>,
    /// A step takes inputs until it has this many tokens.
    step_tokens: usize,
}

impl Runner for EncoderRunner {
    /// Its tokens must be within the worker's limits.
    type Job = (Passage, Pooling);
    type State = Reducer;
    /// What the reducer gave.
    type Output = Vec<f32>;

    fn prompt_tokens((passage, _): &Self::Job) -> usize {
        passage.tokens.len()
    }

    fn admit(&mut self, (passage, pooling): &Self::Job, running: &[Running<Self>]) -> Option<Reducer> {
        let taken: usize = running.iter().map(|running| Self::prompt_tokens(&running.job)).sum();
        (taken < self.step_tokens).then(|| Reducer::new(*pooling, passage.tokens.len()))
    }

    fn step(&mut self, running: &mut [Running<Self>]) {
        let batch: Vec<_> = running.iter().map(|running| (&running.job.0, running.state.wanted())).collect();
        let mut states = self.encoder.encode(&batch).into_iter();
        for Running { state: reducer, outcome, .. } in running {
            for state in states.by_ref().take(reducer.wanted().len()) {
                reducer.add(state);
            }
            *outcome = Some(reducer.finish());
        }
    }
}

impl EncoderRunner {
    /// A worker that is asleep. Unless the options say otherwise, it takes inputs of up to `usual_len` tokens.
    pub fn worker(
        checkpoint: &EncoderCheckpoint,
        options: &EngineOptions,
        usual_len: Option<usize>,
    ) -> Result<Worker<Self>> {
        let config = &checkpoint.config;
        let cpu = options.cpu()?;
        let most = config.max_tokens;
        let max_model_len = match options.max_model_len {
            MaxModelLen::Auto => usual_len.map_or(most, |len| len.min(most)),
            MaxModelLen::Exactly(len) => len,
        };
        ensure!(
            (1..=most).contains(&max_model_len),
            "--max-model-len must be from 1 to this model's {most} positions, not {max_model_len}"
        );
        let step_tokens = options.max_num_batched_tokens.min(cpu.useful_step_tokens());
        let row_bytes = config.row_bytes();
        let spec = WorkerSpec {
            vocab_size: config.vocab_size,
            max_model_len,
            weight_bytes: checkpoint.measure(&cpu.backend())?,
            working_bytes: (step_tokens + max_model_len) * row_bytes,
        };
        let checkpoint = checkpoint.clone();
        let machine = cpu.machine.clone();
        let build = move || Ok(Self { encoder: checkpoint.load(cpu.backend())?, step_tokens });
        Worker::start_asleep(spec, options, machine, build)
    }
}
