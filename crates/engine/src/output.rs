//! What comes back from the engine.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use tokenmill_model::ExpertShape;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logprob {
    pub id: u32,
    pub logprob: f32,
    /// One more than the number of likelier tokens.
    pub rank: u32,
}

/// One position's token and its likeliest alternatives, best first.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub scores: Option<Scores>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model's first end-of-sequence token.
    EndOfSequence,
    /// One of the request's stop tokens, or a further end-of-sequence token of the model.
    StopToken(u32),
    /// The sink asked for it, as for a stop string.
    Stopped,
    Length,
    Abort,
    /// The request's own constraints allow no next token, so trying it again would not help.
    Unsatisfiable(String),
    /// Trying it again later may help.
    OutOfMemory(String),
    Error(String),
}

impl Finish {
    pub const REASONS: [&str; 4] = ["stop", "length", "abort", "error"];

    /// vLLM's `finish_reason`.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::EndOfSequence | Self::StopToken(_) | Self::Stopped => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
            Self::Unsatisfiable(_) | Self::OutOfMemory(_) | Self::Error(_) => "error",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PromptReport {
    pub cached_tokens: usize,
    /// If they were asked for: the scores of every prompt token but the first.
    pub scores: Option<Vec<Scores>>,
}

/// What is known of a sample once it has ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SampleReport {
    pub weight_versions: Vec<WeightVersionSpan>,
    /// If they were asked for, and the prompt was completed.
    pub routed_experts: Option<RoutedExperts>,
}

/// The output tokens from `start` up to `end` were sampled from the weights with this label.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightVersionSpan {
    pub version: Arc<str>,
    pub start: usize,
    pub end: usize,
}

impl WeightVersionSpan {
    /// Extends an output's `spans` by its next token.
    pub fn add_token(spans: &mut Vec<Self>, version: &Arc<str>) {
        let start = spans.last().map_or(0, |last| last.end);
        match spans.last_mut().filter(|last| last.version == *version) {
            Some(last) => last.end += 1,
            None => spans.push(Self { version: version.clone(), start, end: start + 1 }),
        }
    }
}

/// For the prompt's and the output's tokens, but for the last that was sampled.
#[derive(Clone, Debug, PartialEq)]
pub struct RoutedExperts {
    pub shape: ExpertShape,
    pub ids: Vec<u16>,
}

/// Receives one request's output on the engine's thread, so it must be quick and must never block.
pub trait Sink: Send {
    /// When the request left the queue.
    fn started(&mut self, _at: Instant) {}
    /// For pooling: the prompt positions whose final hidden states the sink still wants.
    fn wanted_states(&self) -> Option<Range<usize>> {
        None
    }
    /// The hidden states of the first few wanted positions. An error fails the request.
    fn states(&mut self, _states: &[&[f32]]) -> Result<(), String> {
        Ok(())
    }
    /// So many of the prompt's tokens are computed or cached, and further steps are to come.
    fn prefilled(&mut self, _tokens: usize, _cached_tokens: usize) {}
    /// The prompt is computed. This comes before any token.
    fn prompt(&mut self, report: PromptReport);
    /// A sample's next token, its end, or both. A break ends that sample.
    fn output(&mut self, sample: usize, token: Option<Token>, finish: Option<Finish>) -> ControlFlow<()>;
    /// Comes right after the output that ended a sample.
    fn ended(&mut self, _sample: usize, _report: SampleReport) {}
    /// A sample went back to the queue, to be computed again.
    fn preempted(&mut self, _sample: usize) {}
    /// The step is over and counted in the statistics: pass on what it gave. `done` once every sample has ended.
    fn flush(&mut self, done: bool);
}
