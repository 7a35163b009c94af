//! The part of a request that runs on the engine's thread: it detokenises there, to stop at a stop string.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use tokenmill_engine::{Finish, PromptReport, SampleReport, Sink, Token};
use tokenmill_text::{Detokenizer, TextOptions, Tokenizer};

use super::WakeGuard;
use super::events::{Event, Outbox, Piece, PromptProgress};

/// Tokens and logprobs that are delivered together if there is no stream, so that the reader can count them.
const MOST_HELD: usize = 4096;

pub struct TextSink {
    /// The prompt's length, if the reader wants to hear of its progress.
    pub progress_of: Option<usize>,
    prompt: usize,
    tokenizer: Option<Arc<Tokenizer>>,
    detokenizers: Vec<Detokenizer>,
    include_stop: bool,
    started: Instant,
    events: Vec<Event>,
    /// Steps between deliveries. `None` delivers seldom, so that the reader mostly sleeps.
    interval: Option<usize>,
    steps: usize,
    held: usize,
    reader: Outbox,
    /// Dropped when the engine finishes, so a client that stops reading keeps no model awake.
    _wake_guard: Option<WakeGuard>,
}

impl TextSink {
    pub fn new(
        prompt: usize,
        samples: usize,
        tokenizer: Option<Arc<Tokenizer>>,
        options: &Arc<TextOptions>,
        interval: Option<usize>,
        reader: Outbox,
        wake_guard: Option<WakeGuard>,
    ) -> Self {
        Self {
            progress_of: None,
            prompt,
            tokenizer,
            detokenizers: (0..samples).map(|_| Detokenizer::new(options.clone())).collect(),
            include_stop: options.include_stop,
            started: Instant::now(),
            events: Vec::new(),
            interval,
            steps: 0,
            held: 0,
            reader,
            _wake_guard: wake_guard,
        }
    }
}

impl Sink for TextSink {
    fn started(&mut self, at: Instant) {
        self.started = at;
    }

    fn prefilled(&mut self, processed: usize, cache: usize) {
        if let Some(total) = self.progress_of {
            let time_ms = self.started.elapsed().as_millis();
            self.reader.send(vec![Event::Progress(PromptProgress { total, cache, processed, time_ms })]);
        }
    }

    fn prompt(&mut self, report: PromptReport) {
        self.events.push(Event::Prompt { index: self.prompt, report, started: self.started });
    }

    fn output(&mut self, sample: usize, token: Option<Token>, finish: Option<Finish>) -> ControlFlow<()> {
        let choice = self.prompt * self.detokenizers.len() + sample;
        let detokenizer = &mut self.detokenizers[sample];
        let mut text = String::new();
        let is_terminator = matches!(finish, Some(Finish::EndOfSequence | Finish::StopToken(_)));
        let stop_string = match (&self.tokenizer, &token) {
            (Some(tokenizer), Some(token)) if !is_terminator || self.include_stop => {
                detokenizer.push(tokenizer, token.id, &mut text).map(str::to_owned)
            }
            _ => None,
        };
        let stops = stop_string.is_some() || self.reader.is_closed();
        let flow = if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let finish = if flow.is_break() { Some(Finish::Stopped) } else { finish };
        if finish.is_some() {
            detokenizer.finish(&mut text);
        }
        self.held += token.as_ref().map_or(0, super::entries_of);
        self.events.push(Event::Piece(Piece {
            choice,
            token,
            text,
            finish,
            stop_string,
            at: Instant::now(),
            report: None,
        }));
        flow
    }

    fn ended(&mut self, _: usize, report: SampleReport) {
        if let Some(Event::Piece(last)) = self.events.last_mut() {
            last.report = Some(report.into());
        }
    }

    fn preempted(&mut self, sample: usize) {
        self.events.push(Event::Preempted { choice: self.prompt * self.detokenizers.len() + sample });
    }

    fn flush(&mut self, done: bool) {
        let is_due = self.interval.map_or(self.held >= MOST_HELD, |interval| self.steps.is_multiple_of(interval));
        if done || is_due {
            self.held = 0;
            self.reader.send(std::mem::take(&mut self.events));
        }
        self.steps += 1;
    }
}
