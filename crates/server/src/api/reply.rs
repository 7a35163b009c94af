//! Sending a generation to its client, whole or as server-sent events.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::call::off_thread;
use crate::error::{ApiError, ApiResult, ErrorResponse};
use crate::service::{Generation, Output};

/// One write to the socket takes about this much of what is ready.
const WRITE_BYTES: usize = 64 << 10;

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
        let writes = futures_util::stream::unfold(Some(self), |reply| async {
            let (mut reply, mut events) = (reply?, Events::default());
            let goes_on = reply.fill(&mut events).await;
            Some((Ok::<_, Infallible>(events.0), goes_on.then_some(reply)))
        });
        Ok(event_stream(Body::from_stream(writes)))
    }

    /// Waits for something to write. False once the stream is over.
    async fn fill(&mut self, events: &mut Events) -> bool {
        let keep_alive = self.generation.service.options.stream_keep_alive;
        while events.0.is_empty() || (events.0.len() < WRITE_BYTES && self.generation.is_ready()) {
            let next = match keep_alive {
                Some(interval) => tokio::time::timeout(interval, self.generation.next()).await.ok(),
                None => Some(self.generation.next().await),
            };
            match next {
                None => events.keep_alive(),
                Some(Ok(Some(output))) => self.dialect.chunk(&self.generation, output, events),
                Some(Ok(None)) => {
                    self.dialect.end(&self.generation, events);
                    return false;
                }
                Some(Err(error)) => {
                    self.dialect.fail(&self.generation, error, events);
                    return false;
                }
            }
        }
        true
    }
}
