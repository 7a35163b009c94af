//! What a request gives, and how it is read from its generation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokenmill_engine::{SampleReport, Scores, Token};
use tokenmill_service as service;
use tokenmill_service::Generation;

use super::{Error, StopReason};

/// A request's whole output, or what a stream has added since its last one.
#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Counts a model's requests from 0, in the order in which they were started.
    pub id: u64,
    pub prompt: Arc<Prompted>,
    /// By index. A stream leaves out those that have nothing new.
    pub samples: Vec<Sample>,
    pub is_first: bool,
    pub finished: bool,
    pub timings: Timings,
    /// Why the request failed after it had begun. Its unfinished samples then end with the reason `error`.
    pub error: Option<Error>,
}

/// The prompt as the model saw it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompted {
    /// A chat's is what its template made of it.
    pub text: Option<String>,
    pub ids: Vec<u32>,
    /// If they were asked for: the scores of every token but the first.
    pub scores: Option<Vec<Scores>>,
    pub cached_tokens: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub index: usize,
    pub text: String,
    pub tokens: Vec<Token>,
    /// `stop`, `length`, `abort` or `error`.
    pub finish_reason: Option<&'static str>,
    pub stop_reason: Option<StopReason>,
    /// Its routed experts and weight versions, once it has ended.
    pub report: Option<Box<SampleReport>>,
}

/// The progress of the sample that was heard from last. Times count from the request's start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub generated_tokens: usize,
    pub preemptions: usize,
    /// When it left the queue.
    pub scheduled: Option<Duration>,
    pub first_token: Option<Duration>,
    pub last_token: Option<Duration>,
}

pub(super) struct Reader {
    id: u64,
    generation: Generation,
    text: Option<String>,
    /// Known from the first output.
    prompt: Option<Arc<Prompted>>,
    ended: Vec<bool>,
}

impl Reader {
    pub fn new(id: u64, generation: Generation, text: Option<String>) -> Self {
        Self { id, ended: vec![false; generation.choices.len()], generation, text, prompt: None }
    }

    /// Waits for the end, or in a stream for anything new.
    pub async fn read(mut self) -> (Self, Output) {
        let mut output = Output { id: self.id, is_first: self.prompt.is_none(), ..Output::default() };
        let mut latest = 0;
        while !output.finished {
            match self.generation.next().await {
                Ok(Some(piece)) => {
                    latest = piece.choice;
                    self.ended[piece.choice] = piece.finish.is_some();
                    output.absorb(piece);
                    if self.generation.streams && !self.generation.is_ready() {
                        break;
                    }
                }
                Ok(None) => output.finished = true,
                Err(error) => output.fail(error.into(), (0..self.ended.len()).filter(|&index| !self.ended[index])),
            }
        }
        output.timings = self.timings(latest);
        let prompt = self.prompt.get_or_insert_with(|| {
            let service::Prompt { ids, report, .. } = &mut self.generation.prompts[0];
            let text = self.text.take();
            let scores = Arc::make_mut(report).scores.take();
            Arc::new(Prompted { text, ids: ids.clone(), scores, cached_tokens: report.cached_tokens })
        });
        output.prompt = prompt.clone();
        (self, output)
    }

    fn timings(&self, sample: usize) -> Timings {
        let choice = &self.generation.choices[sample];
        let since = |at: Instant| at - self.generation.arrival;
        let times = choice.times.filter(|_| choice.tokens > 0);
        Timings {
            generated_tokens: choice.tokens,
            preemptions: choice.preemptions,
            scheduled: self.generation.prompts[0].started.map(since),
            first_token: times.map(|times| since(times.0)),
            last_token: times.map(|times| since(times.1)),
        }
    }
}

impl Output {
    fn sample(&mut self, index: usize) -> &mut Sample {
        let place = self.samples.binary_search_by_key(&index, |sample| sample.index).unwrap_or_else(|place| {
            self.samples.insert(place, Sample { index, ..Sample::default() });
            place
        });
        &mut self.samples[place]
    }

    fn absorb(&mut self, piece: service::Output) {
        let sample = self.sample(piece.choice);
        sample.text += &piece.content();
        sample.tokens.extend(piece.tokens);
        sample.finish_reason = piece.finish;
        sample.stop_reason = piece.stop_reason;
        sample.report = piece.report;
    }

    pub(super) fn fail(&mut self, error: Error, unfinished: impl Iterator<Item = usize>) {
        for index in unfinished {
            self.sample(index).finish_reason = Some("error");
        }
        self.error = Some(error);
        self.finished = true;
    }
}
