//! Sending a generation to its client, whole or as server-sent events.

use std::time::Duration;

use axum::Extension;
use axum::response::{IntoResponse, Response};
use tokenmill_common::guarded;
use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{ApiError, ApiResult, ErrorResponse};
use tokenmill_service::{Generation, Output};

use super::events::{Events, event_stream};

/// Agents give up on a stream that is silent for a minute or more, and a long prompt on a CPU takes longer.
pub const AGENT_KEEP_ALIVE: Option<Duration> = Some(Duration::from_secs(10));

/// Writes a generation in one API's format.
pub trait Dialect: Send {
    fn whole(&mut self, generation: &Generation, outputs: Vec<Output>) -> Response;
    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events);
    /// After the last chunk.
    fn end(&mut self, generation: &Generation, events: &mut Events);

    /// What a stream starts with, before there is any output.
    fn open(&mut self, _generation: &Generation, _events: &mut Events) {}

    /// How long a stream may be silent, unless the operator says.
    fn keep_alive_interval(&self) -> Option<Duration> {
        None
    }

    fn keep_alive(&mut self, _generation: &Generation, events: &mut Events) {
        events.keep_alive();
    }

    /// A failure after the stream began.
    fn fail(&mut self, _generation: &Generation, error: ApiError, events: &mut Events) {
        events.data(ErrorResponse { error });
        events.done();
    }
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
        let backlog = Extension(self.generation.backlog());
        if !self.generation.streams {
            let outputs = self.generation.collect().await?;
            let whole = off_thread(move || self.dialect.whole(&self.generation, outputs)).await?;
            return Ok((backlog, whole).into_response());
        }
        let mut opening = Events::default();
        self.dialect.open(&self.generation, &mut opening);
        let writes = futures_util::stream::unfold(Some((self, opening)), |state| async {
            let (mut reply, mut events) = state?;
            let goes_on = reply.fill(&mut events).await;
            Some((events, goes_on.then(|| (reply, Events::default()))))
        });
        Ok((backlog, event_stream(writes)).into_response())
    }

    /// Waits for something to write, and tells whether the stream goes on.
    async fn fill(&mut self, events: &mut Events) -> bool {
        let keep_alive = self.generation.service.options.stream_keep_alive.or(self.dialect.keep_alive_interval());
        // Tokens that give no event, such as those of hidden reasoning, do not put it off.
        let deadline = keep_alive
            .filter(|interval| !interval.is_zero())
            .and_then(|interval| tokio::time::Instant::now().checked_add(interval));
        while events.is_empty() || (!events.is_full() && self.generation.is_ready()) {
            let next = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, self.generation.next()).await.ok(),
                None => Some(self.generation.next().await),
            };
            match next.map(|next| self.write(next, events)) {
                None => self.dialect.keep_alive(&self.generation, events),
                Some(true) => {}
                Some(false) => return false,
            }
        }
        if events.is_full() {
            // A stream that is catching up takes turns with the other connections.
            tokio::task::yield_now().await;
        }
        true
    }

    /// Adds to `events`, and tells whether the stream goes on.
    fn write(&mut self, next: ApiResult<Option<Output>>, events: &mut Events) -> bool {
        let Self { generation, dialect } = self;
        let whole_events = events.mark();
        let goes_on = matches!(next, Ok(Some(_)));
        let written = next.and_then(|output| {
            let write = || match output {
                Some(output) => dialect.chunk(generation, output, events),
                None => dialect.end(generation, events),
            };
            guarded(write).map_err(ApiError::failed)
        });
        if let Err(error) = written {
            events.rewind(whole_events);
            dialect.fail(generation, error, events);
            return false;
        }
        goes_on
    }
}
