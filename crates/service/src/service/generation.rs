//! A running job as its dialect reads it. A plain reply is the collected stream.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Serialize;
use tokenmill_common::guarded;
use tokenmill_engine::{Finish, PromptReport, SampleReport, Token};
use tokenmill_memory::Reservation;
use tokenmill_telemetry::RequestSpan;
use tokenmill_text::parse::{OutputParser, Part, append};
use tokio::sync::oneshot;

use super::beams::BeamSearch;
use super::checks::{Check, Checks, Unchecked};
use super::events::{Backlog, Event, Inbox, Piece, PromptProgress, bytes_of, bytes_of_report};
use super::in_flight::Entry;
use super::request_log::log_output;
use super::{Job, KvTransfer, NamedAdapter, RequestContext, Service, spans};
use crate::error::{ApiError, ApiResult};
use crate::limits::Limit;

/// Dropping it aborts whatever still runs.
pub struct Generation {
    pub service: Arc<Service>,
    pub id: String,
    pub created: i64,
    pub streams: bool,
    pub prompts: Vec<Prompt>,
    pub choices: Vec<Choice>,
    pub arrival: Instant,
    /// What a router passes on to the server that decodes.
    pub kv_transfer: Option<KvTransfer>,
    span: RequestSpan,
    adapter: Option<Arc<NamedAdapter>>,
    max_tokens: usize,
    hide_reasoning: bool,
    unfinished: usize,
    pub reply_limit: Limit,
    /// The tokens and logprobs that a whole reply has so far.
    entries: usize,
    /// For what the engine has allocated by the end of the prompts: their scores, and the choices' copies of a constraint.
    for_prompts: Vec<Reservation>,
    checks: Checks,
    due: Vec<Check>,
    is_raw: bool,
    /// An output that waits for the verdict of its checks.
    held: Option<(Output, oneshot::Receiver<ApiResult<()>>)>,
    engine: Inbox,
    /// It sends its results to `engine` once it has ended.
    beam_search: Option<Box<BeamSearch>>,
    entry: Entry,
}

pub struct Prompt {
    pub ids: Vec<u32>,
    /// Known from the first output of any of its choices.
    pub report: Arc<PromptReport>,
    pub started: Option<Instant>,
}

/// One sample's progress.
#[derive(Default)]
pub struct Choice {
    pub tokens: usize,
    pub reasoning_tokens: usize,
    pub preemptions: usize,
    /// When its first and its latest output came.
    pub times: Option<(Instant, Instant)>,
    /// The tokens before this one are known to belong to some part, or to none.
    first_unplaced: usize,
    /// The latest tool call has not reached its end.
    is_in_call: bool,
    parser: Option<OutputParser>,
    unchecked: Unchecked,
    logged_text: String,
}

/// What a choice has added since it was last heard from.
#[derive(Default)]
pub struct Output {
    pub choice: usize,
    pub is_first: bool,
    pub parts: Vec<Part>,
    pub tokens: Vec<Token>,
    /// For each [`Part::Content`], which of all the choice's tokens wrote it.
    pub content_tokens: Vec<Range<usize>>,
    /// `stop`, `length` or `abort`.
    pub finish: Option<&'static str>,
    pub stop_reason: Option<StopReason>,
    /// A stop string cut a tool call short, so the client must not be told to run it.
    pub stopped_in_call: bool,
    /// With the finish.
    pub report: Option<Box<SampleReport>>,
    /// Only with [`Job::reports_progress`]. Such an output has nothing else.
    pub progress: Option<PromptProgress>,
}

/// The stop string or stop token that ended a choice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum StopReason {
    Text(String),
    Token(u32),
}

/// A token, and the alternatives beside it.
pub fn entries_of(token: &Token) -> usize {
    1 + token.scores.as_ref().map_or(0, |scores| scores.top.len())
}

impl Choice {
    /// The tokens of each content among the latest token's `parts`. The parser may have held back earlier ones' text.
    fn place_tokens(&mut self, parts: &[Part], was_reasoning: bool) -> Vec<Range<usize>> {
        let mut content_tokens = Vec::new();
        for _ in parts.iter().filter(|part| matches!(part, Part::Content(_))) {
            content_tokens.push(self.first_unplaced..self.tokens);
            self.first_unplaced = self.tokens;
        }
        if was_reasoning || !parts.is_empty() {
            self.first_unplaced = self.tokens;
        }
        content_tokens
    }
}

impl Output {
    pub fn content(&self) -> String {
        self.parts.iter().filter_map(|part| if let Part::Content(text) = part { Some(&**text) } else { None }).collect()
    }

    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    fn absorb(&mut self, later: Self) {
        let mut content_tokens = later.content_tokens.into_iter();
        if let (Some(Part::Content(_)), Some(Part::Content(_))) = (self.parts.last(), later.parts.first())
            && let Some((joined, more)) = self.content_tokens.last_mut().zip(content_tokens.next())
        {
            joined.end = more.end;
        }
        self.content_tokens.extend(content_tokens);
        for part in later.parts {
            append(&mut self.parts, part);
        }
        self.tokens.extend(later.tokens);
        self.finish = later.finish;
        self.stop_reason = later.stop_reason;
        self.stopped_in_call = later.stopped_in_call;
        self.report = later.report;
    }
}

impl Generation {
    pub(super) fn new(
        service: Arc<Service>,
        context: RequestContext,
        job: Job,
        submission: impl Send + 'static,
        engine: Inbox,
    ) -> Self {
        let entry = service.in_flight.enter(&context, submission);
        let mut span = service.begin_span(&context);
        spans::describe_request(&mut span, &job.params);
        let RequestContext { id, arrival, adapter, envelope, reply_limit, .. } = context;
        let count = job.prompts.len() * job.params.n;
        let prompt_bytes: usize = job.prompts.iter().map(|ids| size_of_val(&ids[..])).sum();
        engine.backlog.add(prompt_bytes + count * size_of::<Choice>());
        let prompt = |ids| Prompt { ids, report: Arc::default(), started: None };
        Self {
            service,
            id,
            created: crate::unix_time(),
            streams: envelope.stream,
            prompts: job.prompts.into_iter().map(prompt).collect(),
            choices: (0..count)
                .map(|_| Choice { parser: job.expected.clone().map(OutputParser::new), ..Choice::default() })
                .collect(),
            arrival,
            kv_transfer: envelope
                .prefills_for_another()
                .then_some(KvTransfer { do_remote_prefill: true, do_remote_decode: false }),
            span,
            adapter,
            max_tokens: job.params.max_tokens,
            hide_reasoning: job.hide_reasoning,
            unfinished: count,
            reply_limit,
            entries: 0,
            for_prompts: Vec::new(),
            checks: job.checks,
            due: Vec::new(),
            is_raw: job.is_raw,
            held: None,
            engine,
            beam_search: None,
            entry,
        }
    }

    /// Counts `entries` that the reply has beside what [`Self::collect`] gathers.
    pub(super) fn counting(mut self, entries: usize) -> Self {
        self.entries = entries;
        self
    }

    /// Keeps a reservation until every prompt has been computed.
    pub(super) fn holding(mut self, reserved: Reservation) -> Self {
        self.for_prompts.push(reserved);
        self
    }

    pub(super) fn searching(mut self, search: BeamSearch) -> Self {
        self.entry.mark_search(&search.handle);
        self.beam_search = Some(search.into());
        self
    }

    pub fn model(&self) -> &str {
        self.service.answering_name(self.adapter.as_deref())
    }

    pub fn prompt_index(&self, choice: usize) -> usize {
        choice / (self.choices.len() / self.prompts.len())
    }

    pub fn prompt_of(&self, choice: usize) -> &Prompt {
        &self.prompts[self.prompt_index(choice)]
    }

    /// For a dialect that has no finish reason `abort`.
    pub fn abort_error(&self) -> ApiError {
        self.entry.abort_error()
    }

    pub fn backlog(&self) -> Backlog {
        self.engine.backlog.clone()
    }

    /// Counts memory that the reply keeps until it has been read.
    pub fn hold(&self, bytes: usize) {
        self.engine.backlog.add(bytes);
    }

    pub fn hold_tokens(&self, tokens: &[Token]) {
        self.hold(tokens.iter().map(bytes_of).sum());
    }

    /// Whether [`Self::next`] would return at once.
    pub fn is_ready(&self) -> bool {
        self.held.is_none() && (self.unfinished == 0 || !self.engine.is_empty())
    }

    /// `None` once every choice has ended. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> ApiResult<Option<Output>> {
        self.receive().await.inspect_err(|error| self.span.fail(error.kind))
    }

    async fn receive(&mut self) -> ApiResult<Option<Output>> {
        if let Some(search) = &mut self.beam_search {
            search.run(&self.service).await?;
            self.beam_search = None;
        }
        while self.unfinished > 0 && self.held.is_none() {
            match self.engine.next().await.ok_or_else(|| ApiError::internal("The engine has stopped."))? {
                Event::Prompt { index, report, started } => {
                    self.prompts[index].report = report.into();
                    self.prompts[index].started = Some(started);
                    if self.prompts.iter().all(|prompt| prompt.started.is_some()) {
                        self.for_prompts.clear();
                    }
                }
                Event::Progress(progress) => return Ok(Some(Output { progress: Some(progress), ..Output::default() })),
                Event::Preempted { choice } => self.choices[choice].preemptions += 1,
                Event::OutOfMemory(error) => return Err((*error).into()),
                Event::Piece(piece) => {
                    let output = guarded(|| self.read_run(piece)).map_err(ApiError::failed)??;
                    if self.due.is_empty() {
                        return Ok(Some(output));
                    }
                    self.held = Some((output, start_checks(std::mem::take(&mut self.due))?));
                }
            }
        }
        let Some((_, verdict)) = &mut self.held else { return Ok(None) };
        let verdict =
            verdict.await.unwrap_or_else(|_| Err(ApiError::failed("the check of its output panicked".into())));
        let output = self.held.take().map(|held| held.0);
        verdict.map(|()| output)
    }

    /// Every choice's whole output, in order.
    pub async fn collect(&mut self) -> ApiResult<Vec<Output>> {
        let empty = |choice| Output { choice, is_first: true, ..Output::default() };
        let mut outputs: Vec<_> = (0..self.choices.len()).map(empty).collect();
        while let Some(output) = self.next().await? {
            self.entries += output.tokens.iter().map(entries_of).sum::<usize>();
            self.reply_limit.check("max_tokens", self.entries)?;
            self.hold_tokens(&output.tokens);
            self.hold(bytes_of_report(output.report.as_deref()));
            outputs[output.choice].absorb(output);
            // Yield now and then: a whole reply arrives at once, and this thread serves other connections.
            tokio::task::coop::consume_budget().await;
        }
        Ok(outputs)
    }

    fn log_timings(&self) {
        let seconds =
            |at: Option<Instant>| at.map_or("None".into(), |at| format!("{:.3}", (at - self.arrival).as_secs_f64()));
        let answered = self.choices.iter().filter(|choice| choice.tokens > 0);
        tracing::info!(
            "[vLLM timing] generate req={} prompt_len={} max_tokens={} n={} lora_id={} queue_s={} total_s={} \
             first_tok_s={}",
            self.id,
            self.prompts.iter().map(|prompt| prompt.ids.len()).sum::<usize>(),
            self.max_tokens,
            self.choices.len(),
            self.adapter.as_ref().map_or("None".into(), |named| named.adapter.version().to_string()),
            seconds(self.prompts.iter().filter_map(|prompt| prompt.started).min()),
            seconds(Some(Instant::now())),
            seconds(answered.filter_map(|choice| Some(choice.times?.0)).min()),
        );
    }

    /// Reads a piece, and those of its choice that follow it.
    fn read_run(&mut self, first: Piece) -> ApiResult<Output> {
        let choice = first.choice;
        let mut output = self.read(first)?;
        // Stop before a failure, so that the output ahead of it still reaches the client.
        let fails = |piece: &Piece| piece.finish.as_ref().is_some_and(|finish| ApiError::of_finish(finish).is_some());
        let follows = |event: &Event| matches!(event, Event::Piece(next) if next.choice == choice && !fails(next));
        while let Some(Event::Piece(piece)) = self.engine.next_if(follows) {
            output.absorb(self.read(piece)?);
        }
        Ok(output)
    }

    fn read(&mut self, piece: Piece) -> ApiResult<Output> {
        let Piece { choice: index, token, text, finish, stop_string, at, report } = piece;
        finish.as_ref().and_then(ApiError::of_finish).map_or(Ok(()), Err)?;
        let stop_reason = match finish {
            Some(Finish::StopToken(id)) => Some(StopReason::Token(id)),
            _ => stop_string.map(StopReason::Text),
        };
        let choice = &mut self.choices[index];
        let finish = finish.as_ref().map(Finish::reason);
        let is_first = choice.times.is_none();
        choice.times = Some((choice.times.map_or(at, |times| times.0), at));
        choice.tokens += usize::from(token.is_some());
        self.unfinished -= usize::from(finish.is_some());

        if self.service.options.log_outputs {
            choice.logged_text += &text;
            if let Some(reason) = finish {
                log_output(&self.service.options, &self.id, self.streams, &choice.logged_text, reason);
            }
        }
        let mut parts = Vec::new();
        let was_reasoning = choice.parser.as_ref().is_some_and(OutputParser::is_reasoning);
        match &mut choice.parser {
            Some(parser) => {
                parts = parser.push(&text, finish.is_some());
                choice.reasoning_tokens += usize::from(parser.is_reasoning() && token.is_some());
            }
            None => append(&mut parts, Part::Content(text.clone())),
        }
        if let Some(part) = parts.last() {
            choice.is_in_call = matches!(part, Part::Call(_) | Part::Arguments(_));
        }
        let has_stop_string = matches!(stop_reason, Some(StopReason::Text(_)));
        let is_whole = finish == Some("stop") && !has_stop_string;
        self.due.extend(self.checks.due(&mut choice.unchecked, &parts, is_whole));
        if self.is_raw {
            parts.clear();
            append(&mut parts, Part::Content(text));
        }
        parts.retain(|part| !(self.hide_reasoning && matches!(part, Part::Reasoning(_))));
        let content_tokens = choice.place_tokens(&parts, was_reasoning);
        let tokens = token.filter(|_| !self.hide_reasoning).into_iter().collect();
        Ok(Output {
            choice: index,
            is_first,
            parts,
            tokens,
            content_tokens,
            finish,
            stop_reason,
            stopped_in_call: has_stop_string && choice.is_in_call,
            report,
            progress: None,
        })
    }
}

/// On a thread of their own, since they wait for a child process.
fn start_checks(checks: Vec<Check>) -> ApiResult<oneshot::Receiver<ApiResult<()>>> {
    let (sender, verdict) = oneshot::channel();
    let thread = std::thread::Builder::new().name("schema".into());
    let started = thread.spawn(move || sender.send(checks.into_iter().try_for_each(Check::run)).is_ok());
    started.map(|_| verdict).map_err(|_| ApiError::unavailable("No thread can be started to check the output."))
}

impl Drop for Generation {
    fn drop(&mut self) {
        let mut span = std::mem::take(&mut self.span);
        if span.is_recording() {
            spans::describe_outcome(&mut span, self);
        }
        if self.service.options.log_timings {
            self.log_timings();
        }
        if self.unfinished > 0 && self.service.options.log_requests {
            tracing::info!("Aborted request(s) {}.", self.id);
        }
    }
}
