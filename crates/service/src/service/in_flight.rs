//! The generations that have begun and not ended, so that they can be counted and aborted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use tokenmill_common::lock;
use tokenmill_engine::RequestGroup;

use super::RequestContext;
use super::adapters::NamedAdapter;
use crate::error::ApiError;

/// A beam search owns it for as long as it runs.
pub(super) struct SearchHandle(pub Arc<RequestGroup>);

struct InFlightRequest {
    /// The response's id.
    id: String,
    /// The part of it that the client chose.
    own_id: Option<String>,
    adapter: Option<Arc<NamedAdapter>>,
    group: Arc<RequestGroup>,
    /// Dropped to abort it.
    submission: Option<Box<dyn Send>>,
    /// A client aborted it, and does not want it sent again.
    is_cancelled: bool,
    search: Option<Weak<SearchHandle>>,
}

#[derive(Default)]
pub struct InFlight(Arc<Mutex<BTreeMap<u64, InFlightRequest>>>);

/// Dropping it aborts whatever of its generation still runs.
pub struct Entry {
    requests: Arc<Mutex<BTreeMap<u64, InFlightRequest>>>,
    key: u64,
}

impl InFlight {
    pub fn enter(&self, context: &RequestContext, submission: impl Send + 'static) -> Entry {
        let request = InFlightRequest {
            id: context.id.clone(),
            own_id: context.envelope.request_id.clone(),
            adapter: context.adapter.clone(),
            group: context.group.clone(),
            submission: Some(Box::new(submission)),
            is_cancelled: false,
            search: None,
        };
        let mut requests = lock(&self.0);
        let key = requests.last_key_value().map_or(0, |(last, _)| last + 1);
        requests.insert(key, request);
        Entry { requests: self.0.clone(), key }
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// Aborts those that have one of `ids`, or all of them, and returns how many that was.
    pub fn abort(&self, ids: Option<&BTreeSet<String>>) -> usize {
        let is_named = |request: &&mut InFlightRequest| {
            ids.is_none_or(|ids| request.own_id.iter().chain([&request.id]).any(|id| ids.contains(id)))
        };
        let cancel = |request: &mut InFlightRequest| {
            request.is_cancelled = true;
            request.submission.take()
        };
        lock(&self.0).values_mut().filter(is_named).filter_map(cancel).count()
    }

    /// For a shutdown, after which clients may send their requests to another server.
    pub fn interrupt(&self) {
        for request in lock(&self.0).values_mut() {
            request.submission = None;
        }
    }

    pub(super) fn searches(&self) -> Vec<Weak<SearchHandle>> {
        lock(&self.0).values().filter_map(|request| request.search.clone()).collect()
    }

    pub(super) fn abort_searches(&self, is_chosen: impl Fn(&SearchHandle) -> bool) {
        for request in lock(&self.0).values_mut() {
            if request.search.as_ref().and_then(Weak::upgrade).is_some_and(|search| is_chosen(&search)) {
                request.submission = None;
            }
        }
    }

    /// The name of each version of an adapter that is in use.
    pub fn adapters(&self) -> BTreeMap<u64, String> {
        let in_use = |request: &InFlightRequest| {
            let named = request.adapter.as_ref()?;
            Some((request.group.replacement().unwrap_or(&named.adapter).version(), named.source.name.clone()))
        };
        lock(&self.0).values().filter_map(in_use).collect()
    }
}

impl Entry {
    /// For an aborted request whose API has no finish reason for that.
    pub(super) fn abort_error(&self) -> ApiError {
        let message = "The server aborted the request.";
        match lock(&self.requests)[&self.key].is_cancelled {
            true => ApiError::cancelled(message),
            false => ApiError::unavailable(message),
        }
    }

    pub(super) fn mark_search(&self, handle: &Arc<SearchHandle>) {
        lock(&self.requests).entry(self.key).and_modify(|request| request.search = Some(Arc::downgrade(handle)));
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        lock(&self.requests).remove(&self.key);
    }
}
