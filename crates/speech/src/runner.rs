//! The step. A window that needs encoding goes first, so that the windows are then decoded in the largest batches.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokenmill_cpu::Cpu;
use tokenmill_engine::{
    CacheFormat, EngineOptions, Isa, Machine, Runner, Running, Worker, WorkerSpec, draw_token, log_normalizer,
};
use tokenmill_model::{Feed, Heard, Whisper, WhisperCheckpoint};

use crate::align::token_ends;
use crate::job::{Job, Timing, Writing};
use crate::transcript::Transcript;
use crate::vocabulary::Vocabulary;

/// With this many windows, a step is mostly spent on each one's own keys, and a larger batch gains little.
const MAX_WINDOWS: usize = 8;

pub struct Transcriber {
    model: Whisper<Cpu>,
    vocabulary: Arc<Vocabulary>,
    machine: Machine,
    slots: usize,
}

/// A job's current window.
#[derive(Default)]
pub struct Window {
    slot: usize,
    heard: Option<Heard<Cpu>>,
    encoded: bool,
    writing: Writing,
    /// How many of the writing's tokens the decoder has read.
    fed: usize,
    written: bool,
}

impl Transcriber {
    pub(crate) fn start_asleep(
        checkpoint: WhisperCheckpoint,
        vocabulary: Arc<Vocabulary>,
        options: &EngineOptions,
    ) -> Result<Worker<Self>> {
        let (machine, precision, slots) =
            (options.machine()?, options.precision, options.max_num_seqs.min(MAX_WINDOWS));
        check_options(options)?;
        let (backend, config) = (Cpu::new(machine.clone(), precision), &checkpoint.config);
        let spec = WorkerSpec {
            vocab_size: config.vocab_size,
            max_model_len: vocabulary.max_len,
            weight_bytes: checkpoint.measure(&backend)?,
            working_bytes: config.scratch_bytes() + slots * config.window_bytes(&backend),
        };
        Worker::start_asleep(spec, options, machine.clone(), move || {
            let model = Whisper::load(&checkpoint, Cpu::new(machine.clone(), precision), slots)?;
            Ok(Self { model, vocabulary: vocabulary.clone(), machine: machine.clone(), slots })
        })
    }

    fn decode(&mut self, running: &mut [Running<Self>]) {
        let Self { model, vocabulary, machine, .. } = self;
        let (mut feeds, mut wanted, mut rows, mut counts) = (Vec::new(), Vec::new(), 0, Vec::new());
        for Running { job, state: window, .. } in running.iter_mut() {
            // What follows the start token tells the language, and whether anything is said.
            let start = window.prepare_prompt(job, vocabulary);
            let Window { slot, heard, writing, fed, .. } = window;
            let (heard, tokens) = (heard.as_mut().expect("it is encoded"), &writing.tokens[*fed..]);
            wanted.extend(start.into_iter().chain([tokens.len() - 1]).map(|row| rows + row));
            counts.push(1 + usize::from(start.is_some()));
            rows += tokens.len();
            feeds.push(Feed { heard, slot: *slot, position: *fed, tokens });
        }
        let logits = model.decode(&mut feeds, &wanted);
        let mut rest = &logits[..];
        let own = counts.iter().map(|&count| rest.split_off(..count).expect("each job has its rows"));
        let mut turns: Vec<_> = running.iter_mut().zip(own).collect();
        machine.pool.for_each(&mut turns, |_, (Running { job, state, generated_tokens, outcome, .. }, logits)| {
            match state.advance(job, vocabulary, machine.isa, logits) {
                Ok(tokens) => *generated_tokens += tokens,
                Err(cause) => *outcome = Some(Err(cause)),
            }
        });
    }

    fn finish_window(&self, Running { job, state, outcome, can_yield, .. }: &mut Running<Self>) {
        *can_yield = true;
        let Window { heard, writing, fed, .. } =
            std::mem::replace(state, Window { slot: state.slot, ..Window::default() });
        let heads = heard.map(|heard| heard.alignment).filter(|heads| !heads.is_empty());
        let ends = heads.map(|heads| token_ends(&heads, writing.prompt_len..fed, job.positions(), &self.machine.pool));
        if job.finish_window(&self.vocabulary, &writing, &ends.unwrap_or_default()) {
            *outcome = Some(Ok(std::mem::take(&mut job.transcript)));
        }
    }
}

impl Window {
    /// Before the first token, returns the start token's place in the prompt.
    fn prepare_prompt(&mut self, job: &Job, vocabulary: &Vocabulary) -> Option<usize> {
        if self.fed > 0 {
            return None;
        }
        let (context, instruction) = match job.language {
            Some(language) => {
                (&job.context[..], vocabulary.instruction(language, job.request.translate, job.timestamps))
            }
            None => (&[][..], vec![vocabulary.start]),
        };
        let tokens = [context, &instruction].concat();
        self.writing = Writing { prompt_len: tokens.len(), tokens, ..Writing::default() };
        Some(context.len())
    }

    /// `logits` are the start token's, if it was just read, and then the last token's. Returns how many it wrote.
    fn advance(
        &mut self,
        job: &mut Job,
        vocabulary: &Vocabulary,
        isa: Isa,
        logits: &[&[f32]],
    ) -> Result<usize, String> {
        let (writing, next) = (&mut self.writing, logits[logits.len() - 1]);
        let logprob = |logits: &[f32], token: u32| {
            Ok::<_, String>(f64::from(logits[token as usize]) - log_normalizer(isa, logits)?)
        };
        if job.language.is_none() {
            job.language = Some(vocabulary.detect_language(next));
            return Ok(0);
        }
        if self.fed == 0 {
            writing.no_speech_prob = logprob(logits[0], vocabulary.no_speech)?.exp();
        }
        let mut allowed = next.to_vec();
        vocabulary.rules.apply(isa, &writing.tokens[writing.prompt_len..], job.timestamps, &mut allowed);
        let stream = job.window.start as u64;
        let token = draw_token(isa, &job.request.sampling, stream, &writing.tokens, writing.prompt_len, &allowed)?;
        writing.logprobs.push(logprob(next, token)?);
        self.fed = writing.tokens.len();
        let ended = token == vocabulary.rules.end;
        writing.tokens.extend((!ended).then_some(token));
        let is_full = writing.tokens.len() >= vocabulary.max_len;
        self.written = ended || is_full || writing.logprobs.len() >= job.tokens_left();
        Ok(1)
    }
}

impl Runner for Transcriber {
    type Job = Job;
    type State = Window;
    type Output = Transcript;

    fn prompt_tokens(job: &Job) -> usize {
        job.prompt_tokens
    }

    fn work_left(job: &Job) -> usize {
        job.windows_left()
    }

    fn admit(&mut self, _: &Job, running: &[Running<Self>]) -> Option<Window> {
        let slot = (0..self.slots).find(|&slot| running.iter().all(|other| other.state.slot != slot))?;
        Some(Window { slot, ..Window::default() })
    }

    fn step(&mut self, running: &mut [Running<Self>]) {
        // One that has begun goes on, so that only one is ever half encoded.
        let unencoded = running.iter_mut().filter(|running| !running.state.encoded);
        if let Some(Running { job, state, .. }) = unencoded.min_by_key(|running| running.state.heard.is_none()) {
            let align = job.request.timing == Timing::Words;
            let heard = state.heard.get_or_insert_with(|| self.model.hear(&job.features(), align));
            state.encoded = self.model.encode_further(heard);
            return;
        }
        self.decode(running);
        running.iter_mut().filter(|running| running.state.written).for_each(|running| self.finish_window(running));
    }
}

pub fn check_options(options: &EngineOptions) -> Result<()> {
    ensure!(options.cache_format != Some(CacheFormat::Fp8), "Whisper has no FP8 cache; leave out --kv-cache-dtype");
    Ok(())
}
