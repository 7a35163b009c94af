//! Server-sent events.

use std::io;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use futures_util::stream::{Stream, StreamExt};
use serde::Serialize;
use serde_json::Value;

use super::long::{Long, WRITE_BYTES, write_if_short};

/// A longer event takes over a millisecond to write, which the other streams would feel.
const SHORT_EVENT_BYTES: usize = 256 << 10;

/// The events that go out in one write.
#[derive(Default)]
pub struct Events {
    bytes: Vec<u8>,
    /// Events that are serialised as they are sent, each with its offset in `bytes`.
    long: Vec<(usize, Long)>,
}

#[derive(Clone, Copy)]
pub struct Mark(usize, usize);

impl Events {
    pub fn data(&mut self, data: impl Serialize + Send + 'static) {
        self.bytes.extend(b"data: ");
        let long = write_if_short(&mut self.bytes, SHORT_EVENT_BYTES, data);
        self.long.extend(long.map(|long| (self.bytes.len(), long)));
        self.bytes.extend(b"\n\n");
    }

    /// An event that is named after its data's `type`.
    pub fn typed(&mut self, data: Value) {
        self.name_after(&data);
        self.data(data);
    }

    /// Gives the next event the `type` of `fields` as its name.
    pub fn name_after(&mut self, fields: &Value) {
        self.bytes.extend(format!("event: {}\n", fields["type"].as_str().unwrap_or_default()).bytes());
    }

    pub fn keep_alive(&mut self) {
        self.bytes.extend(b": keep-alive\n\n");
    }

    pub fn done(&mut self) {
        self.bytes.extend(b"data: [DONE]\n\n");
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether they are enough for one write.
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= WRITE_BYTES || !self.long.is_empty()
    }

    pub fn mark(&self) -> Mark {
        Mark(self.bytes.len(), self.long.len())
    }

    pub fn rewind(&mut self, Mark(bytes, long): Mark) {
        self.bytes.truncate(bytes);
        self.long.truncate(long);
    }

    fn into_stream(self) -> impl Stream<Item = io::Result<Bytes>> + Send {
        let bytes = Bytes::from(self.bytes);
        let mut start = 0;
        let last = bytes.slice(self.long.last().map_or(0, |(place, _)| *place)..);
        let earlier = stream::iter(self.long).flat_map(move |(place, long)| {
            let before = bytes.slice(std::mem::replace(&mut start, place)..place);
            stream::iter([Ok(before)]).chain(long.into_stream())
        });
        earlier.chain(stream::iter([Ok(last)]))
    }
}

pub fn event_stream(events: impl Stream<Item = Events> + Send + 'static) -> Response {
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(events.flat_map(Events::into_stream))).into_response()
}

#[tokio::test]
async fn long_events_keep_their_places() {
    use http_body_util::BodyExt;

    let mut random = fastrand::Rng::with_seed(0);
    let mut batches = Vec::new();
    let mut expected = String::new();
    for _ in 0..8 {
        let mut events = Events::default();
        for letter in ["a", "b", "c"] {
            let mark = events.mark();
            let text = letter.repeat(SHORT_EVENT_BYTES * random.usize(..2) + 1);
            events.data(text.clone());
            match random.usize(..4) {
                0 => events.rewind(mark),
                _ => expected += &format!("data: \"{text}\"\n\n"),
            }
        }
        batches.push(events);
    }
    assert!(event_stream(stream::iter(batches)).into_body().collect().await.unwrap().to_bytes() == expected);
}
