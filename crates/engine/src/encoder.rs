//! An encoder on a worker. Each step packs short inputs end to end, and takes a long one through one layer.

use anyhow::{Result, ensure};
use tokenmill_backend::Backend;
use tokenmill_cpu::Cpu;
use tokenmill_model::{Device, Encoder, EncoderCheckpoint, EncoderProgress, Passage, Pooling, Reducer};

use crate::{EngineOptions, MaxModelLen, Runner, Running, Worker, WorkerSpec};

/// An input is long if it has more tokens than this many steps.
const LONG_STEPS: usize = 2;

pub struct EncoderRunner {
    encoder: Encoder<Cpu>,
    /// For the short inputs.
    progress: Progress,
    /// A step takes inputs until it has this many tokens.
    step_tokens: usize,
}

type Progress = EncoderProgress<<Cpu as Backend>::Rows>;

pub struct EncoderState {
    reducer: Reducer,
    /// Only a long input has its own.
    progress: Option<Progress>,
}

impl Runner for EncoderRunner {
    /// Its tokens must be within the worker's limits.
    type Job = (Passage, Pooling);
    type State = EncoderState;
    /// What the reducer gave.
    type Output = Vec<f32>;

    fn prompt_tokens((passage, _): &Self::Job) -> usize {
        passage.tokens.len()
    }

    fn admit(&mut self, (passage, pooling): &Self::Job, running: &[Running<Self>]) -> Option<EncoderState> {
        let is_long = passage.tokens.len() > LONG_STEPS * self.step_tokens;
        let alike = running.iter().filter(|running| running.state.progress.is_some() == is_long);
        let taken: usize = alike.map(|running| Self::prompt_tokens(&running.job)).sum();
        let state = || EncoderState {
            reducer: Reducer::new(*pooling, passage.tokens.len()),
            progress: is_long.then(Progress::default),
        };
        (taken < self.step_tokens).then(state)
    }

    fn step(&mut self, running: &mut [Running<Self>]) {
        let (long, mut short): (Vec<_>, Vec<_>) = running.iter_mut().partition(|job| job.state.progress.is_some());
        if !short.is_empty() {
            advance(&mut self.encoder, &mut short, &mut self.progress, usize::MAX);
        }
        for job in long {
            let mut progress = job.state.progress.take().expect("the input is long");
            advance(&mut self.encoder, &mut [&mut *job], &mut progress, 1);
            job.state.progress = Some(progress);
        }
    }
}

fn advance(
    encoder: &mut Encoder<Cpu>,
    jobs: &mut [&mut Running<EncoderRunner>],
    progress: &mut Progress,
    layers: usize,
) {
    let batch: Vec<_> = jobs.iter().map(|running| (&running.job.0, running.state.reducer.wanted())).collect();
    let Some(states) = encoder.advance(&batch, progress, layers) else { return };
    let mut states = states.into_iter();
    for Running { state: EncoderState { reducer, .. }, outcome, .. } in jobs {
        for state in states.by_ref().take(reducer.wanted().len()) {
            reducer.add(state);
        }
        *outcome = Some(reducer.finish());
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
        let build =
            move || Ok(Self { encoder: checkpoint.load(cpu.backend())?, progress: Progress::default(), step_tokens });
        Worker::start_asleep(spec, options, machine, build)
    }
}
