//! One streamed request, and its timing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenmill_text::Tokenizer;

use super::events::Events;
use crate::client::{Client, LARGEST_REPLY, has_type, root_cause, within};
use crate::openai::{Usage, require_success};
use crate::prompts::Script;

const EVENT_STREAM: &str = "text/event-stream";
/// After `[DONE]`, the body's end frees the connection for the next request.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// /v1/chat/completions
    Chat,
    /// /v1/completions, for a model that has no chat template
    Completions,
}

impl Route {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
        }
    }
}

pub struct Conversation {
    /// The user's turns and the replies to them.
    said: Vec<String>,
    said_tokens: usize,
    to_come: Script,
}

impl Conversation {
    pub fn new(script: Script) -> Self {
        Self { said: Vec::new(), said_tokens: 0, to_come: script }
    }

    pub fn goes_on(&self) -> bool {
        !self.to_come.is_empty()
    }
}

/// Times are from just before the request was sent.
#[derive(Default)]
pub struct Reply {
    pub first_token_ms: f64,
    pub last_token_ms: f64,
    pub total_ms: f64,
    pub gaps_ms: Vec<f32>,
    /// Without the chat template.
    pub prompt_tokens: usize,
    pub tokens: usize,
    pub usage: Usage,
}

impl Reply {
    /// None if the text came in one piece, unless that was one token and the next ended the reply.
    pub fn inter_token_ms(&self) -> Option<f64> {
        let span = self.last_token_ms - self.first_token_ms;
        let is_timed = self.tokens == 2 || self.gaps_ms.iter().any(|gap| *gap > 0.0);
        (self.tokens > 1 && span > 0.0 && is_timed).then(|| span / (self.tokens - 1) as f64)
    }
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<Value>,
    /// With `object: "error"`, as older servers send it.
    message: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Value>>,
}

/// What has arrived of one reply.
#[derive(Default)]
struct Progress {
    reply: Reply,
    started: bool,
    finished: bool,
    done: bool,
    answer: String,
    /// Reasoning and tool calls, which count as tokens but do not go into the next turn.
    aside: String,
}

impl Progress {
    fn take(&mut self, data: &[u8], now_ms: f64, client: &Client) -> Result<()> {
        if data == b"[DONE]" {
            self.done = true;
            return Ok(());
        }
        let chunk: Chunk = serde_json::from_slice(data).ok().context("the stream has an event that is not a chunk")?;
        if let Some(error) = chunk.error.or(chunk.message.filter(|_| chunk.choices.is_none())) {
            bail!("the stream ended with an error: {}", client.quote(&error));
        }
        if let Some(usage) = chunk.usage {
            self.reply.usage = usage;
        }
        for Choice { text, delta, finish_reason } in chunk.choices.into_iter().flatten() {
            let (delta, before) = (delta.unwrap_or_default(), self.answer.len() + self.aside.len());
            self.answer.extend(text.or(delta.content));
            self.aside.extend(delta.reasoning.or(delta.reasoning_content));
            self.aside
                .extend(delta.tool_calls.iter().flatten().filter_map(|call| call["function"]["arguments"].as_str()));
            let has_text = self.answer.len() + self.aside.len() > before;
            require_success(finish_reason.as_deref())?;
            // The token that ends a reply has no text, but is counted, so its time is too.
            if has_text || finish_reason.is_some() {
                match std::mem::replace(&mut self.started, true) {
                    false => self.reply.first_token_ms = now_ms,
                    true if has_text => self.reply.gaps_ms.push((now_ms - self.reply.last_token_ms) as f32),
                    true => {}
                }
                self.reply.last_token_ms = now_ms;
            }
            self.finished |= finish_reason.is_some();
        }
        Ok(())
    }
}

/// A reply from its events, which come a millisecond apart, if it has begun and ended.
#[cfg(feature = "fuzzing")]
pub fn reply_of<'a>(events: impl Iterator<Item = &'a [u8]>, client: &Client) -> Option<Reply> {
    let mut progress = Progress::default();
    events.zip(1..).try_for_each(|(data, now_ms)| progress.take(data, now_ms.into(), client)).ok()?;
    (progress.started && (progress.done || progress.finished)).then_some(progress.reply)
}

pub struct Sender {
    pub client: Client,
    pub tokenizer: Arc<Tokenizer>,
    pub route: Route,
    pub model: String,
    /// They replace the usual ones, and a null removes one.
    pub extra_fields: Map<String, Value>,
    pub timeout: Duration,
}

impl Sender {
    /// Sends the conversation's next turn, and adds the reply to it.
    pub async fn send(&self, conversation: &mut Conversation) -> Result<Reply> {
        let turn = conversation.to_come.pop_front().expect("only a conversation that goes on is sent");
        conversation.said.push(turn.prompt.text);
        let (path, body) = self.request(&conversation.said, turn.max_tokens);
        let Progress { mut reply, answer, aside, .. } = within(self.timeout, self.follow(path, body)).await?;

        let has_text = !(answer.is_empty() && aside.is_empty());
        reply.prompt_tokens = conversation.said_tokens + turn.prompt.tokens;
        reply.tokens = match reply.usage.completion_tokens {
            Some(tokens) => tokens,
            None => self.count(aside + &answer).await?,
        };
        ensure!(has_text || reply.tokens > 0, "the stream had no tokens");
        if conversation.goes_on() {
            conversation.said_tokens = reply.prompt_tokens + self.count(answer.clone()).await?;
            conversation.said.push(answer);
        }
        Ok(reply)
    }

    async fn count(&self, text: String) -> Result<usize> {
        let tokenizer = self.tokenizer.clone();
        Ok(tokio::task::spawn_blocking(move || tokenizer.encode(&text, false)).await??.len())
    }

    fn request(&self, said: &[String], max_tokens: Option<usize>) -> (&'static str, Value) {
        let message = |(text, role)| json!({"role": role, "content": text});
        let (key, prompt) = match self.route {
            Route::Chat => {
                let messages = said.iter().zip(["user", "assistant"].into_iter().cycle()).map(message);
                ("messages", messages.collect::<Value>())
            }
            Route::Completions => ("prompt", said.concat().into()),
        };
        let mut body = json!({
            "model": self.model, key: prompt, "max_tokens": max_tokens, "temperature": 0.0,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let fields = body.as_object_mut().expect("it was just made");
        fields.extend(self.extra_fields.clone());
        fields.retain(|_, value| !value.is_null());
        (self.route.path(), body)
    }

    async fn follow(&self, path: &str, body: Value) -> Result<Progress> {
        let sent = Instant::now();
        let response = self.client.accepted(self.client.send(path, Some(&body), EVENT_STREAM).await?).await?;
        ensure!(has_type(&response, EVENT_STREAM), "the reply is not an event stream");
        let (mut frames, mut events, mut progress) = (response.into_body(), Events::default(), Progress::default());
        let mut open = true;
        while open && !progress.done {
            let frame = frames.frame().await.transpose();
            let frame = frame.map_err(|error| anyhow!("the stream broke off: {}", root_cause(&error)))?;
            let now_ms = sent.elapsed().as_secs_f64() * 1e3;
            open = frame.is_some();
            // The last event may lack its blank line.
            let bytes = frame.map_or("\n\n".into(), |frame| frame.into_data().unwrap_or_default());
            events.feed(&bytes, |data| progress.take(data, now_ms, &self.client))?;
            ensure!(events.pending() < LARGEST_REPLY, "the stream has an event that never ends");
            progress.reply.total_ms = now_ms;
        }
        ensure!(progress.done || progress.finished, "the stream closed before the reply's end");
        ensure!(progress.started, "the stream had no tokens");
        if open {
            let _ = tokio::time::timeout(LINGER, frames.frame()).await;
        }
        Ok(progress)
    }
}

#[test]
fn a_reply_in_one_piece_has_no_inter_token_latency() {
    let latency = |tokens, last_token_ms, gaps: &[f32]| {
        Reply { tokens, first_token_ms: 10.0, last_token_ms, gaps_ms: gaps.into(), ..Reply::default() }.inter_token_ms()
    };
    assert_eq!([latency(50, 10.0, &[]), latency(50, 10.1, &[]), latency(3, 10.0, &[0.0, 0.0])], [None; 3]);
    assert_eq!([latency(2, 14.0, &[]), latency(5, 26.0, &[16.0])], [Some(4.0); 2]);
}
