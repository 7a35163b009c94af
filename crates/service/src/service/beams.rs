//! Beam search, as vLLM does it: each step is a request for one token after each beam, which the prefix cache serves.

use std::sync::{Arc, Weak};
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use tokenmill_engine::{
    Finish, Image, Logprob, LogprobsMode, PauseMode, PromptReport, Request, SampleReport, SamplingParams, Scores, Sink,
    Submission, Token, WeightVersionSpan,
};
use tokenmill_memory::Growth;
use tokenmill_text::TextOptions;
use tokio::sync::oneshot;

use super::events::{Event, Inbox, Outbox, Piece, channel};
use super::in_flight::SearchHandle;
use super::sink::TextSink;
use super::{Job, RequestContext, Service};
use crate::error::{ApiError, ApiResult, require};

const PARAM: &str = "use_beam_search";

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BeamSearchParams {
    /// Gives the `n` best outputs that a search with `n` beams finds.
    pub use_beam_search: bool,
    /// A beam's score is its logprob over its length to this power.
    pub length_penalty: Option<f64>,
}

pub(super) struct BeamSearch {
    trees: Vec<Tree>,
    rules: Rules,
    images: Vec<Image>,
    context: RequestContext,
    text: Arc<TextOptions>,
    results: Outbox,
    /// Its sender is dropped to abort the search.
    abort: oneshot::Receiver<()>,
    memory: Growth,
    pub handle: Arc<SearchHandle>,
    step: Option<Step>,
}

struct Rules {
    params: SamplingParams,
    length_penalty: f64,
    eos_token_ids: Vec<u32>,
}

/// The search for one prompt.
struct Tree {
    prompt: Vec<u32>,
    max_tokens: usize,
    report: Option<PromptReport>,
    live: Vec<Beam>,
    /// Best first.
    ended: Vec<(Beam, Finish)>,
}

#[derive(Clone, Default)]
struct Beam {
    tokens: Vec<Token>,
    logprob: f64,
    weight_versions: Vec<WeightVersionSpan>,
}

/// What a step found after one beam.
#[derive(Clone)]
struct Alternatives {
    top: Vec<Logprob>,
    weight_version: Arc<str>,
}

struct Step {
    events: Inbox,
    /// For each live beam of each tree.
    alternatives: Vec<Option<Alternatives>>,
    _submission: Submission,
}

impl Job {
    /// The search ranks by the model's own logprobs, so it refuses what would mask or bias them.
    pub fn search_beams(&mut self, service: &Service, asked: BeamSearchParams) -> ApiResult<()> {
        if !asked.use_beam_search {
            return Ok(());
        }
        let params = &mut self.params;
        let conflicts = [
            (self.constraint.is_some(), "structured output, forced tools or a thinking budget"),
            (params.allowed_token_ids.is_some(), "allowed_token_ids"),
            (!params.logit_bias.is_empty(), "logit_bias"),
            (params.prompt_logprobs.is_some(), "prompt logprobs"),
            (params.max_tokens == 0, "max_tokens of 0"),
            (service.lifecycle().info().logprobs_mode != LogprobsMode::RawLogprobs, "this --logprobs-mode"),
        ];
        for (conflicts, with) in conflicts {
            require(!conflicts, PARAM, format!("Beam search cannot be used with {with}."))?;
        }
        let widest = service.limits().max_logprobs / 2;
        require(params.n <= widest, "n", format!("Beam search may have {widest} beams, half of --max-logprobs."))?;
        let length_penalty = asked.length_penalty.unwrap_or(1.0);
        require(length_penalty.abs() <= 16.0, "length_penalty", "length_penalty must be in [-16, 16].")?;
        // Nothing is drawn, and a greedy request could have only one choice.
        (params.temperature, params.routed_experts) = (1.0, None);
        self.length_penalty = Some(length_penalty);
        Ok(())
    }
}

impl Service {
    /// Treats searches as a pause treats running requests. Between their steps, the engine knows nothing of them.
    pub(super) async fn settle_searches(&self, mode: PauseMode, ends_at_resume: bool) {
        // One that a pause holds back is not running.
        let has_begun = |SearchHandle(group): &SearchHandle| group.has_begun();
        match mode {
            PauseMode::Abort => {
                let is_paused = self.pause_mode().is_some();
                self.in_flight.abort_searches(|search| !is_paused || has_begun(search));
            }
            PauseMode::Wait => {
                let searches = self.in_flight.searches();
                let is_running = |search: Arc<SearchHandle>| match self.pause_mode() {
                    None => !ends_at_resume,
                    Some(mode) => mode != PauseMode::Keep && has_begun(&search),
                };
                // A search that a sleep kept cannot end before the wake.
                while !self.is_sleeping() && searches.iter().filter_map(Weak::upgrade).any(is_running) {
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
            }
            PauseMode::Keep => {}
        }
    }
}

impl Rules {
    fn score(&self, logprob: f64, len: usize) -> f64 {
        logprob / (len.max(1) as f64).powf(self.length_penalty)
    }

    fn finish_at(&self, id: u32) -> Option<Finish> {
        let ends = if self.params.ignore_eos { &[][..] } else { &self.eos_token_ids };
        match id {
            _ if ends.first() == Some(&id) => Some(Finish::EndOfSequence),
            _ => (ends.contains(&id) || self.params.stop_token_ids.contains(&id)).then_some(Finish::StopToken(id)),
        }
    }

    fn allows(&self, beam: &Beam, id: u32) -> bool {
        let backwards = || [id].into_iter().chain(beam.tokens.iter().rev().map(|token| token.id));
        let completes = |bad: &Vec<u32>| backwards().take(bad.len()).eq(bad.iter().rev().copied());
        let ends_early = beam.tokens.len() < self.params.min_tokens && self.finish_at(id).is_some();
        !ends_early && !self.params.bad_sequences.iter().any(completes)
    }

    fn extend(&self, beam: &Beam, chosen: Logprob, Alternatives { top, weight_version }: &Alternatives) -> Beam {
        let scores = self.params.logprobs.map(|count| Scores { chosen, top: top[..count.min(top.len())].to_vec() });
        let tokens = [&beam.tokens[..], &[Token { id: chosen.id, scores }]].concat();
        let mut weight_versions = beam.weight_versions.clone();
        WeightVersionSpan::add_token(&mut weight_versions, weight_version);
        Beam { tokens, logprob: beam.logprob + f64::from(chosen.logprob), weight_versions }
    }
}

impl Tree {
    fn grow(&mut self, alternatives: &[Alternatives], rules: &Rules) {
        let parents = std::mem::take(&mut self.live);
        let width = rules.params.n;
        let mut candidates = Vec::new();
        for (beam, found) in parents.iter().zip(alternatives) {
            for &next in found.top.iter().filter(|next| rules.allows(beam, next.id)).take(2 * width) {
                match rules.finish_at(next.id) {
                    Some(finish) => self.ended.push((rules.extend(beam, next, found), finish)),
                    None => candidates.push((beam.logprob + f64::from(next.logprob), beam, next, found)),
                }
            }
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.live =
            candidates.into_iter().take(width).map(|(_, beam, next, found)| rules.extend(beam, next, found)).collect();
        let Some(best) = self.live.first() else { return self.end(Finish::Length, rules) };
        // Logprobs only fall, so this is the most that any live beam can come to.
        let [now, at_last] = [best.tokens.len(), self.max_tokens].map(|len| rules.score(best.logprob, len));
        let is_full = best.tokens.len() == self.max_tokens;
        self.keep_best(rules);
        let last = self.ended.get(width - 1).map(|(beam, _)| rules.score(beam.logprob, beam.tokens.len()));
        if is_full {
            self.end(Finish::Length, rules);
        } else if last.is_some_and(|last| last >= now.max(at_last)) {
            self.live.clear();
        }
    }

    fn end(&mut self, finish: Finish, rules: &Rules) {
        self.ended.extend(self.live.drain(..).map(|beam| (beam, finish.clone())));
        self.keep_best(rules);
    }

    fn keep_best(&mut self, rules: &Rules) {
        let score = |(beam, _): &(Beam, Finish)| rules.score(beam.logprob, beam.tokens.len());
        self.ended.sort_by(|a, b| score(b).total_cmp(&score(a)));
        self.ended.truncate(rules.params.n);
    }

    fn send(self, width: usize, mut sink: TextSink) {
        sink.prompt(self.report.unwrap_or_default());
        let missing = std::iter::repeat_with(|| (Beam::default(), Finish::Abort));
        for (sample, (Beam { mut tokens, weight_versions, .. }, finish)) in
            self.ended.into_iter().chain(missing).take(width).enumerate()
        {
            let last = tokens.pop();
            let mut sent = 0;
            let mut send = |token: Option<Token>, finish| {
                sent += usize::from(token.is_some());
                sink.output(sample, token, finish)
            };
            if tokens.into_iter().try_for_each(|token| send(Some(token), None)).is_continue() {
                let _ = send(last, Some(finish));
            }
            // A stop string may have cut the beam short.
            let spans = weight_versions.into_iter().filter(|span| span.start < sent);
            let weight_versions = spans.map(|span| WeightVersionSpan { end: span.end.min(sent), ..span }).collect();
            sink.ended(sample, SampleReport { weight_versions, routed_experts: None });
        }
        sink.flush(true);
    }
}

impl BeamSearch {
    /// Starts the first step. Dropping the second result aborts the search.
    pub(super) fn start(
        service: &Service,
        (job, length_penalty): (&Job, f64),
        context: &RequestContext,
        results: Outbox,
    ) -> ApiResult<(Self, oneshot::Sender<()>)> {
        require(!context.envelope.stream, "stream", "Beam search cannot stream.")?;
        let tree = |prompt: &Vec<u32>| Tree {
            prompt: prompt.clone(),
            max_tokens: job.params.max_tokens.min(service.limits().max_model_len.saturating_sub(prompt.len())),
            report: None,
            live: vec![Beam::default()],
            ended: Vec::new(),
        };
        let eos_token_ids = service.lifecycle().info().eos_token_ids.clone();
        let (owner, abort) = oneshot::channel();
        let mut search = Self {
            trees: job.prompts.iter().map(tree).collect(),
            rules: Rules { params: job.params.clone(), length_penalty, eos_token_ids },
            images: job.images.clone(),
            context: context.clone(),
            text: Arc::new(job.text.clone()),
            results,
            abort,
            memory: Growth::default(),
            handle: SearchHandle(context.group.clone()).into(),
            step: None,
        };
        search.submit(service)?;
        Ok((search, owner))
    }

    fn submit(&mut self, service: &Service) -> ApiResult<()> {
        let (sender, events) = channel();
        let SamplingParams { n, logprobs, min_tokens, ref bad_sequences, ref stop_token_ids, .. } = self.rules.params;
        let ends = if min_tokens > 0 { stop_token_ids.len() + self.rules.eos_token_ids.len() } else { 0 };
        let wanted = (2 * n + bad_sequences.len() + ends).max(logprobs.unwrap_or(0));
        let logprobs = Some(wanted.min(service.limits().max_logprobs));
        let params = SamplingParams { temperature: 0.0, max_tokens: 1, logprobs, ..SamplingParams::default() };
        let beams = self.trees.iter().flat_map(|tree| tree.live.iter().map(move |beam| (tree, beam)));
        let request = |(index, (tree, beam)): (usize, (&Tree, &Beam))| {
            let prompt = tree.prompt.iter().copied().chain(beam.tokens.iter().map(|token| token.id)).collect();
            let request = Request { images: self.images.clone(), ..Request::new(prompt, params.clone()) };
            let sink = TextSink::new(index, 1, None, &self.text, None, sender.clone(), None);
            let request = self.context.request(service, request);
            let is_continuation = !beam.tokens.is_empty();
            let arrival = if is_continuation { Instant::now() } else { request.arrival };
            (Request { is_continuation, arrival, ..request }, Box::new(sink) as Box<dyn Sink>)
        };
        let requests = Vec::from_iter(beams.enumerate().map(request));
        let alternatives = vec![None; requests.len()];
        self.step = match requests.is_empty() {
            true => None,
            false => {
                let submission = service.count_rejection(service.generator()?.submit(requests))?;
                Some(Step { events, alternatives, _submission: submission })
            }
        };
        Ok(())
    }

    /// The beams become the reply, so they are held to its limits as they grow.
    fn check_size(&mut self) -> ApiResult<()> {
        let tokens_of = |tree: &Tree| {
            let ended = tree.ended.iter().map(|(beam, _)| beam.tokens.len()).sum::<usize>();
            ended.max(tree.live.iter().map(|beam| beam.tokens.len()).sum())
        };
        let tokens: usize = self.trees.iter().map(tokens_of).sum();
        let alternatives = self.rules.params.logprobs.unwrap_or(0);
        self.context.reply_limit.check("max_tokens", tokens * (1 + alternatives))?;
        let bytes = 2 * tokens * (size_of::<Token>() + alternatives * size_of::<Logprob>());
        Ok(self.memory.grow_to(bytes, "a search's beams")?)
    }

    /// Runs to the end, and sends the results. Nothing is lost if the future is dropped.
    pub(super) async fn run(&mut self, service: &Service) -> ApiResult<()> {
        while let Some(step) = &mut self.step {
            let event = tokio::select! {
                biased;
                _ = &mut self.abort => break,
                event = step.events.next() => event.ok_or_else(|| ApiError::internal("The engine has stopped."))?,
            };
            match event {
                // In the first step each tree has one beam.
                Event::Prompt { index, report, .. } => {
                    if let Some(tree) = self.trees.get_mut(index) {
                        tree.report.get_or_insert(report);
                    }
                }
                Event::Piece(Piece { finish: Some(finish), .. }) if let Some(error) = ApiError::of_finish(&finish) => {
                    return Err(error);
                }
                Event::Piece(Piece { choice, token, report, .. }) => {
                    let version = report.and_then(|report| Some(report.weight_versions.first()?.version.clone()));
                    let Some((scores, weight_version)) = token.and_then(|token| token.scores).zip(version) else {
                        break;
                    };
                    step.alternatives[choice] = Some(Alternatives { top: scores.top, weight_version });
                }
                Event::OutOfMemory(error) => return Err((*error).into()),
                Event::Progress(_) | Event::Preempted { .. } => {}
            }
            if step.alternatives.iter().all(Option::is_some) {
                let mut alternatives = std::mem::take(&mut step.alternatives).into_iter().flatten();
                for tree in self.trees.iter_mut().filter(|tree| !tree.live.is_empty()) {
                    tree.grow(&Vec::from_iter(alternatives.by_ref().take(tree.live.len())), &self.rules);
                }
                self.check_size()?;
                self.submit(service)?;
            }
        }
        let is_aborted = self.step.take().is_some();
        let width = self.rules.params.n;
        let tokenizer = service.tokenizer();
        for (index, mut tree) in self.trees.drain(..).enumerate() {
            tree.end(Finish::Abort, &self.rules);
            let message =
                "The request forbids too many of the likeliest tokens, of which a search sees --max-logprobs.";
            require(is_aborted || tree.ended.len() == width, PARAM, message)?;
            tree.send(
                width,
                TextSink::new(index, width, tokenizer.cloned(), &self.text, None, self.results.clone(), None),
            );
        }
        Ok(())
    }
}
