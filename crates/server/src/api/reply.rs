//! Sending a generation to its client, whole or as server-sent events.

use std::convert::Infallible;

use axum::Extension;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokenmill_engine::guarded;

use super::call::off_thread;
use crate::error::{ApiError, ApiResult, ErrorResponse};
use crate::service::{Generation, Output};

/// One write to the socket takes about this much of what is ready.
const WRITE_BYTES: usize = 64 << 10;
/// A chunk with more logprobs than this takes over a millisecond to write, which the other streams would feel.
const MANY_ENTRIES: usize = 4096;

/// How one API words a generation.
pub trait Dialect: Send {
    fn whole(&mut self, generation: &Generation, outputs: Vec<Output>) -> Response;
    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events);
    /// After the last chunk.
    fn end(&mut self, generation: &Generation, events: &mut Events);

    /// A failure after the stream began.
    fn fail(&mut self, _generation: &Generation, error: ApiError, events: &mut Events) {
        events.data(&ErrorResponse { error });
        events.done();
    }
}

#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("our types have string keys");
        self.0.extend(b"\n\n");
    }

    /// An event that is named after its data's `type`.
    pub fn typed(&mut self, data: &serde_json::Value) {
        self.0.extend(format!("event: {}\n", data["type"].as_str().unwrap_or_default()).bytes());
        self.data(data);
    }

    pub fn keep_alive(&mut self) {
        self.0.extend(b": keep-alive\n\n");
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }
}

pub fn event_stream(body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, body).into_response()
}

pub struct Reply {
    generation: Generation,
    dialect: Box<dyn Dialect>,
}

impl Reply {
    pub fn new(generation: Generation, dialect: impl Dialect + 'static) -> Self {
        Self { generation, dialect: Box::new(dialect) }
    }

    /// A client that hangs up drops this future or the body, which aborts the generation.
    pub async fn send(mut self) -> ApiResult<Response> {
        if !self.generation.streams {
            let outputs = self.generation.collect().await?;
            return off_thread(move || self.dialect.whole(&self.generation, outputs)).await;
        }
        let backlog = Extension(self.generation.backlog());
        let writes = futures_util::stream::unfold(Some(self), |reply| async {
            let (events, reply) = reply?.fill().await;
            Some((Ok::<_, Infallible>(events.0), reply))
        });
        Ok((backlog, event_stream(Body::from_stream(writes))).into_response())
    }

    /// Waits for something to write. It comes back with that, unless the stream is over.
    async fn fill(mut self) -> (Events, Option<Self>) {
        let (keep_alive, mut events) = (self.generation.service.options.stream_keep_alive, Events::default());
        while events.0.is_empty() || (events.0.len() < WRITE_BYTES && self.generation.is_ready()) {
            let next = match keep_alive {
                Some(interval) => tokio::time::timeout(interval, self.generation.next()).await.ok(),
                None => Some(self.generation.next().await),
            };
            let goes_on;
            (self, events, goes_on) = match next {
                None => {
                    events.keep_alive();
                    continue;
                }
                Some(Ok(Some(output))) if self.entries_in(&output) > MANY_ENTRIES => {
                    // This only fails when the server is ending.
                    let Ok(worded) = off_thread(move || self.word(Ok(Some(output)), events)).await else {
                        return Default::default();
                    };
                    worded
                }
                Some(next) => self.word(next, events),
            };
            if !goes_on {
                return (events, None);
            }
        }
        if events.0.len() >= WRITE_BYTES {
            // A stream that is catching up takes turns with the other connections.
            tokio::task::yield_now().await;
        }
        (events, Some(self))
    }

    /// About how many tokens and alternatives its chunk may list.
    fn entries_in(&self, output: &Output) -> usize {
        let prompt = self.generation.prompt_of(output.choice).report.scores.iter().filter(|_| output.is_first);
        let scores = prompt.flatten().chain(output.tokens.iter().flat_map(|token| &token.scores));
        output.tokens.len() + scores.map(|scores| 1 + scores.top.len()).sum::<usize>()
    }

    /// Adds to `events`, and tells whether the stream goes on.
    fn word(mut self, next: ApiResult<Option<Output>>, mut events: Events) -> (Self, Events, bool) {
        let (Self { generation, dialect }, whole_events) = (&mut self, events.0.len());
        let goes_on = matches!(next, Ok(Some(_)));
        let worded = next.and_then(|output| {
            let word = || match output {
                Some(output) => dialect.chunk(generation, output, &mut events),
                None => dialect.end(generation, &mut events),
            };
            guarded(word).map_err(ApiError::failed)
        });
        if let Err(error) = worded {
            events.0.truncate(whole_events);
            dialect.fail(generation, error, &mut events);
            return (self, events, false);
        }
        (self, events, goes_on)
    }
}
