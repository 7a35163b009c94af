//! Jobs that each have one result, and no stream.

use tokenmill_engine::{Finish, Refusal, Runner, Submission, Worker};
use tokenmill_telemetry::RequestSpan;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;

use super::in_flight::Entry;
use super::{RequestContext, Service};
use crate::error::{ApiError, ApiResult};

/// Dropping it aborts whatever still runs.
pub struct Results<T> {
    count: usize,
    arrivals: UnboundedReceiver<(usize, Result<T, Finish>)>,
    pub(super) span: RequestSpan,
    entry: Entry,
}

/// Takes a job's index and its result.
pub(super) type Reply<T> = std::sync::Arc<dyn Fn(usize, Result<T, Finish>) + Send + Sync>;

impl Service {
    /// Gives all of a request's jobs to this service's worker, or none.
    pub fn run<R: Runner>(
        &self,
        worker: &Worker<R>,
        context: &RequestContext,
        jobs: Vec<R::Job>,
    ) -> ApiResult<Results<R::Output>> {
        self.expect_results(context, jobs.len(), |reply| {
            worker.submit(jobs, self.priority_of(context), context.arrival, move |index, result| reply(index, result))
        })
    }

    /// Runs the `wait` of a request that is not yet in the queue, and lets it be counted and aborted as if it were.
    pub async fn defer<T>(&self, context: &RequestContext, wait: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
        let (handle, is_aborted) = oneshot::channel::<()>();
        let entry = self.in_flight.enter(context, handle);
        let _counted = self.metrics.count_deferred();
        tokio::select! {
            outcome = wait => outcome,
            _ = is_aborted => Err(entry.abort_error()),
        }
    }

    pub(super) fn expect_results<T: Send + 'static>(
        &self,
        context: &RequestContext,
        count: usize,
        submit: impl FnOnce(Reply<T>) -> Result<Submission, Refusal>,
    ) -> ApiResult<Results<T>> {
        let (sender, arrivals) = unbounded_channel();
        let wake_guard = context.wake_guard.clone();
        let reply = move |index, result| {
            // The closure owns the wake guard until the last job ends. A failed send needs nothing: its reader has aborted.
            let _ = (&wake_guard, sender.send((index, result)));
        };
        let submission = self.count_rejection(submit(std::sync::Arc::new(reply)))?;
        Ok(Results {
            count,
            arrivals,
            span: self.begin_span(context),
            entry: self.in_flight.enter(context, submission),
        })
    }

    /// Refuses at once a request that the queue would refuse after all the work of preparing it.
    pub fn check_capacity(&self) -> ApiResult<()> {
        self.count_rejection(self.lifecycle().check_capacity())
    }

    pub fn count_rejection<T>(&self, submission: Result<T, Refusal>) -> ApiResult<T> {
        if let Err(Refusal::QueueFull { limit }) = submission {
            self.metrics.record_rejection(limit);
        }
        Ok(submission?)
    }

    pub(super) fn priority_of(&self, context: &RequestContext) -> i64 {
        if self.options.honour_priority { context.envelope.priority } else { 0 }
    }
}

impl<T> Results<T> {
    /// In the order of the jobs. If one fails, so does the request.
    pub async fn collect(mut self) -> ApiResult<Vec<T>> {
        let mut results = Vec::with_capacity(self.count);
        while results.len() < self.count {
            match self.arrivals.recv().await.ok_or(ApiError::internal("The engine has stopped."))? {
                (index, Ok(result)) => results.push((index, result)),
                (_, Err(Finish::Error(cause))) => {
                    let error = ApiError::internal(cause);
                    self.span.fail(error.kind);
                    return Err(error);
                }
                (_, Err(_)) => return Err(self.entry.abort_error()),
            }
        }
        results.sort_by_key(|result| result.0);
        Ok(results.into_iter().map(|result| result.1).collect())
    }
}
