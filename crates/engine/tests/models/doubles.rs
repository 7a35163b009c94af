//! Models that fail or wait on cue, and a sink that records.

use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Result, ensure};
use tokenmill_backend::{PENDING_TOKEN, SampledToken, SamplerBatch, SamplerError, Step};
use tokenmill_engine::{
    Checkpoint, Engine, EngineOptions, Finish, PromptReport, Refusal, Request, SamplingParams, Sink, Token,
};
use tokenmill_model::{Model, MtpHead};

use crate::support::Fixture;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ForwardPanics,
    ForwardFails,
    LogitsPanic,
    LogitsFail,
    NanState,
    NanLogits,
}

impl Fault {
    pub const ALL: [Self; 6] =
        [Self::ForwardPanics, Self::ForwardFails, Self::LogitsPanic, Self::LogitsFail, Self::NanState, Self::NanLogits];
}

struct Faulty {
    model: Box<dyn Model>,
    fault: Fault,
    strikes: fn(u32, usize) -> bool,
    rows: Vec<usize>,
    nans: Vec<f32>,
}

impl Model for Faulty {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let struck = step.tokens().iter().zip(step.positions()).map(|(&token, at)| (self.strikes)(token, at));
        self.rows = struck.enumerate().filter(|row| row.1).map(|row| row.0).collect();
        self.model.submit(step)
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        let mut finite = self.model.wait()?;
        for &row in &self.rows {
            assert!(!matches!(self.fault, Fault::ForwardPanics), "a planted fault");
            ensure!(!matches!(self.fault, Fault::ForwardFails), "a planted fault");
            finite[row] = !matches!(self.fault, Fault::NanState);
        }
        Ok(finite)
    }

    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        let mut logits = self.model.logits(rows)?;
        for (logits, _) in logits.iter_mut().zip(rows).filter(|(_, row)| self.rows.contains(row)) {
            assert!(!matches!(self.fault, Fault::LogitsPanic), "a planted fault");
            ensure!(!matches!(self.fault, Fault::LogitsFail), "a planted fault");
            self.nans = logits.to_vec();
        }
        self.nans.iter_mut().skip(5).take(1).for_each(|logit| *logit = f32::NAN);
        let spoil = |(logits, row)| if self.rows.contains(row) { &self.nans[..] } else { logits };
        Ok(logits.into_iter().zip(rows).map(spoil).collect())
    }
}

/// The fault strikes each row whose token and position `strikes` picks.
pub fn start_faulty(
    fixture: &Fixture,
    options: &EngineOptions,
    fault: Fault,
    strikes: fn(u32, usize) -> bool,
) -> Engine {
    let wrap = |model| Box::new(Faulty { model, fault, strikes, rows: Vec::new(), nans: Vec::new() }) as _;
    Engine::start_wrapped(&fixture.checkpoint(), options, wrap).unwrap()
}

/// Lets the test take the engine through its steps one at a time, for as long as it keeps the other end.
struct Gated {
    model: Box<dyn Model>,
    waiting: Sender<Sender<()>>,
}

impl Model for Gated {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let (hold, released) = channel();
        drop(self.waiting.send(hold));
        released.recv().unwrap_err();
        self.model.submit(step)
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        self.model.wait()
    }

    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.model.logits(rows)
    }
}

/// Each step waits until the value that it sends is dropped.
pub fn start_gated(fixture: &Fixture, options: &EngineOptions) -> (Engine, Receiver<Sender<()>>) {
    let (waiting, gate) = channel();
    (Engine::start_wrapped(&fixture.checkpoint(), options, |model| Box::new(Gated { model, waiting })).unwrap(), gate)
}

/// Each chunk that the model was given: its position and its tokens.
pub type Chunks = Receiver<(usize, Vec<u32>)>;

struct Spied {
    model: Box<dyn Model>,
    chunks: Sender<(usize, Vec<u32>)>,
}

impl Model for Spied {
    fn submit(&mut self, step: &Step) -> Result<()> {
        for chunk in step.chunks() {
            drop(self.chunks.send((chunk.position, step.tokens()[chunk.rows.clone()].to_vec())));
        }
        self.model.submit(step)
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        self.model.wait()
    }

    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.model.logits(rows)
    }

    fn mtp_head(&mut self) -> Option<&mut dyn MtpHead> {
        self.model.mtp_head()
    }
}

pub fn start_spied(checkpoint: &Checkpoint, options: &EngineOptions) -> (Engine, Chunks) {
    let (chunks, seen) = channel();
    (Engine::start_wrapped(checkpoint, options, |model| Box::new(Spied { model, chunks })).unwrap(), seen)
}

/// Samples greedily as a GPU would, so that the engine submits steps early.
struct Overlapping {
    model: Box<dyn Model>,
    groups: usize,
    sampled: Vec<u32>,
    are_finite: Vec<bool>,
    waiting: Sender<Sender<()>>,
}

impl Model for Overlapping {
    fn submit(&mut self, step: &Step) -> Result<()> {
        if step.tokens()[0] < PENDING_TOKEN {
            return self.model.submit(step);
        }
        let (hold, released) = channel();
        drop(self.waiting.send(hold));
        released.recv().unwrap_err();
        let mut known = Step::default();
        for (chunk, token) in step.chunks().iter().zip(step.tokens()) {
            let tables = Vec::from_iter((0..self.groups).map(|group| step.table(chunk, group).to_vec()));
            known.push(&[self.sampled[(token - PENDING_TOKEN) as usize]], chunk.position, &tables);
            known.set_states(chunk.states.clone());
        }
        self.model.submit(&known)
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        self.model.wait()
    }

    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.model.logits(rows)
    }

    fn has_sampler(&mut self) -> bool {
        true
    }

    fn start_sampling(&mut self, rows: &[usize], _: &SamplerBatch) -> Result<()> {
        let best = |logits: &[f32]| (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
        let logits = self.model.logits(rows)?;
        self.are_finite = logits.iter().map(|row| row.iter().all(|logit| logit.is_finite())).collect();
        self.sampled = logits.into_iter().map(best).collect();
        Ok(())
    }

    fn finish_sampling(&mut self) -> Result<Vec<Result<SampledToken, SamplerError>>> {
        let drawn = |(&token, &is_finite): (&u32, &bool)| {
            is_finite.then_some(SampledToken { token, scores: None }).ok_or(SamplerError::NotFinite)
        };
        Ok(self.sampled.iter().zip(&self.are_finite).map(drawn).collect())
    }

    fn sampled_logits(&mut self, _: &[usize]) -> Result<Vec<&[f32]>> {
        Ok(Vec::new())
    }
}

/// Each step that starts early waits until the value that it sends is dropped. The rows that `strikes` picks get
/// logits that are NaN.
pub fn start_overlapping(
    fixture: &Fixture,
    options: &EngineOptions,
    strikes: fn(u32, usize) -> bool,
) -> (Engine, Receiver<Sender<()>>) {
    let (waiting, gate) = channel();
    let groups = fixture.blocks(1, 0);
    let wrap = |model| {
        let model = Box::new(Faulty { model, fault: Fault::NanLogits, strikes, rows: Vec::new(), nans: Vec::new() });
        Box::new(Overlapping { model, groups, sampled: Vec::new(), are_finite: Vec::new(), waiting }) as _
    };
    (Engine::start_wrapped(&fixture.checkpoint(), options, wrap).unwrap(), gate)
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub tokens: Vec<Token>,
    pub finishes: Vec<Finish>,
}

struct Recorder {
    outcome: Outcome,
    stop_after: usize,
    done: Sender<Outcome>,
}

impl Sink for Recorder {
    fn prompt(&mut self, _: PromptReport) {}

    fn output(&mut self, _: usize, token: Option<Token>, finish: Option<Finish>) -> ControlFlow<()> {
        self.outcome.tokens.extend(token);
        self.outcome.finishes.extend(finish);
        if self.outcome.tokens.len() == self.stop_after { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn flush(&mut self, done: bool) {
        if done {
            drop(self.done.send(std::mem::take(&mut self.outcome)));
        }
    }
}

pub type Submitted = (tokenmill_engine::Submission, Receiver<Outcome>);

pub fn submit(engine: &Engine, prompt: &[u32], params: SamplingParams) -> Result<Submitted, Refusal> {
    submit_stopping(engine, prompt, params, usize::MAX)
}

/// The sink stops the request at its token number `stop_after`, as a stop string would.
pub fn submit_stopping(
    engine: &Engine,
    prompt: &[u32],
    params: SamplingParams,
    stop_after: usize,
) -> Result<Submitted, Refusal> {
    let (done, outcome) = channel();
    let sink = Box::new(Recorder { outcome: Outcome::default(), stop_after, done });
    Ok((engine.submit(vec![(Request::new(prompt.to_vec(), params), sink)])?, outcome))
}
