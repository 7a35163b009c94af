//! Whole outputs, for callers that do not stream.

use std::ops::ControlFlow;
use std::sync::mpsc::{Sender, channel};

use crate::{Engine, Finish, PromptReport, Refusal, Request, SampleReport, Sink, Token};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestOutput {
    pub prompt: PromptReport,
    pub samples: Vec<SampleOutput>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampleOutput {
    pub tokens: Vec<Token>,
    pub finish: Finish,
    pub report: SampleReport,
}

impl SampleOutput {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

struct Collector {
    output: RequestOutput,
    done: Sender<RequestOutput>,
}

impl Sink for Collector {
    fn prompt(&mut self, report: PromptReport) {
        self.output.prompt = report;
    }

    fn output(&mut self, sample: usize, token: Option<Token>, finish: Option<Finish>) -> ControlFlow<()> {
        let samples = &mut self.output.samples;
        samples.resize(
            samples.len().max(sample + 1),
            SampleOutput { tokens: Vec::new(), finish: Finish::Abort, report: SampleReport::default() },
        );
        samples[sample].tokens.extend(token);
        if let Some(finish) = finish {
            samples[sample].finish = finish;
        }
        ControlFlow::Continue(())
    }

    fn ended(&mut self, sample: usize, report: SampleReport) {
        self.output.samples[sample].report = report;
    }

    fn flush(&mut self, done: bool) {
        if done {
            // The send fails only if the caller has gone.
            let _ = self.done.send(std::mem::take(&mut self.output));
        }
    }
}

impl Engine {
    /// Runs requests together, and returns their outputs in order.
    pub fn generate(&self, requests: Vec<Request>) -> Result<Vec<RequestOutput>, Refusal> {
        let mut batch = Vec::new();
        let mut results = Vec::new();
        for request in requests {
            let (done, result) = channel();
            batch.push((request, Box::new(Collector { output: RequestOutput::default(), done }) as Box<dyn Sink>));
            results.push(result);
        }
        let _submission = self.submit(batch)?;
        results.iter().map(|result| result.recv().map_err(|_| Refusal::Stopped)).collect()
    }
}
