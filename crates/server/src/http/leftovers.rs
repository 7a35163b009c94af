//! The part of a request's body that its route did not read.
//!
//! hyper closes a connection that has some still to come, and tells nobody. The client's next request would then fail.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use futures_util::stream::poll_fn;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Body as _, Incoming};

use crate::lock;

const MOST_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Leftovers(Arc<Mutex<Incoming>>);

impl Leftovers {
    pub fn of(body: Incoming) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }

    /// Whatever has not been read yet.
    pub fn body(&self) -> Body {
        let body = self.0.clone();
        Body::new(StreamBody::new(poll_fn(move |context| Pin::new(&mut *lock(&body)).poll_frame(context))))
    }

    /// Returns whether the connection can take another request.
    pub async fn discard(self) -> bool {
        let left = lock(&self.0).size_hint();
        if left.upper() == Some(0) || left.lower() > MOST_BYTES as u64 {
            return left.lower() == 0;
        }
        matches!(tokio::time::timeout(PATIENCE, Limited::new(self.body(), MOST_BYTES).collect()).await, Ok(Ok(_)))
    }
}
