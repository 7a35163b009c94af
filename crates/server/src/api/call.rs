//! A request with a JSON body.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::limits::{ID_BYTES, Limit, ReplyBound};
use tokenmill_service::{
    Envelope, RequestContext, Service, Task, WakeGuard, lenient, names_remote_images, refuse_unsupported,
};

use super::target::Target;
use crate::json;
use crate::models::{Admitted, Models, Need};
use crate::preprocessor::BodyReservation;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const RANK: &str = "x-data-parallel-rank";
const PRIORITY: &str = "x-vllm-priority";
pub const MAX_BODY_BYTES: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(300);

/// As an extension of a request: it is a control request or a poll, which must get through a flood of others.
#[derive(Clone, Copy)]
pub struct Urgent;

/// As an extension of a request: what starts the id of its route's responses.
#[derive(Clone, Copy)]
pub struct IdPrefix(pub &'static str);

pub struct Call {
    pub models: Arc<Models>,
    pub service: Arc<Service>,
    pub body: Value,
    pub reply_limit: Limit,
    headers: HeaderMap,
    arrival: Instant,
    wake_guard: Option<WakeGuard>,
}

/// A request whose body has arrived, and which may still have to wait for its model.
struct ReceivedCall {
    models: Arc<Models>,
    head: Parts,
    measured: json::MeasuredBody,
    reservation: BodyReservation,
    arrival: Instant,
    joins_a_queue: bool,
}

impl ReceivedCall {
    fn run<T>(
        self,
        body: Value,
        _permit: json::ParsePermit,
        admitted: Admitted,
        work: fn(Call) -> ApiResult<T>,
    ) -> ApiResult<T> {
        let Self { models, head, measured, reservation: _held, arrival, joins_a_queue } = self;
        let (service, wake_guard) = admitted;
        drop(measured);
        if joins_a_queue {
            service.check_capacity()?;
        }
        let reply_limit = head.extensions.get::<ReplyBound>().copied().unwrap_or_default().limit(service.limits());
        work(Call { models, service, body, reply_limit, headers: head.headers, arrival, wake_guard })
    }
}

impl Call {
    /// Receives the body, and then parses it and runs `work` on a thread where taking long stalls no stream.
    ///
    /// Between the two it waits for the model, if that is not as `work` needs it. With a `task`, `need` must be
    /// [`Need::Awake`], and a model that cannot do the task is refused.
    pub async fn handle<T: Send + 'static>(
        models: Arc<Models>,
        request: Request,
        need: Need,
        task: Option<Task>,
        work: fn(Call) -> ApiResult<T>,
    ) -> ApiResult<T> {
        let arrival = Instant::now();
        let (head, body) = request.into_parts();
        let (bytes, reservation) = receive(&models, body).await?;
        // A web page can post other types to a local server without the browser asking that server first.
        let kind = head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
        if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
            return Err(ApiError::malformed("header.content-type", "it must be application/json"));
        }
        let joins_a_queue = need == Need::Awake;
        if joins_a_queue {
            models.check_capacity()?;
        }
        let is_urgent = head.extensions.get::<Urgent>().is_some();
        if !is_urgent {
            models.check_backlog(reservation.bytes())?;
        }
        let measured = json::MeasuredBody::body(bytes).await?;
        let size = reservation.bytes();
        let permit = measured.acquire_permit().await;
        let pending = ReceivedCall { models: models.clone(), head, measured, reservation, arrival, joins_a_queue };
        let begin = move || {
            let models = &pending.models;
            let body = pending.measured.parse()?;
            let Target(index) = Target::of(models, &pending.head, body["model"].as_str())?;
            let is_able = task.is_none_or(|task| models.is_known_to_do(index, task));
            let downloads = names_remote_images(&body);
            match (is_able && !downloads).then(|| models.try_admit(index, need)).flatten() {
                Some(admitted) => pending.run(body, permit, admitted?, work).map(Break),
                // Drop the parsed body and parse it again later: the wait can be long, and others need the permit.
                None => {
                    let ids = ids_of(&pending.head, &body);
                    Ok(Continue((index, pending, downloads, ids)))
                }
            }
        };
        let preprocessor = &models.preprocessor;
        let begun = if is_urgent {
            preprocessor.prepare_urgent(size, begin).await
        } else {
            preprocessor.prepare(size, begin).await
        };
        let (index, pending, downloads, ids) = match begun?? {
            Break(answer) => return Ok(answer),
            Continue(waiting) => waiting,
        };
        let admitted = match task {
            Some(task) => models.admit_for(index, task, ids).await?,
            None => models.admit_as(index, need, ids).await?,
        };
        let permit = pending.measured.acquire_permit().await;
        let resume = move || pending.measured.parse().and_then(|body| pending.run(body, permit, admitted, work));
        if downloads {
            preprocessor.prepare_downloading(resume).await?
        } else {
            preprocessor.prepare(size, resume).await?
        }
    }

    /// The fields of the body that `T` knows.
    pub fn read<T: DeserializeOwned>(&self) -> ApiResult<T> {
        lenient::read("body", &self.body)
    }

    /// Ends its model's requests that have one of `ids`, or all, and returns how many that was.
    pub fn abort(&self, ids: Option<&BTreeSet<String>>) -> usize {
        let waiting = self.models.registry.abort_waiters(self.service.options.engine_index, ids);
        waiting + self.service.in_flight.abort(ids)
    }

    /// What every generation route checks first. `prefix` starts the response's id.
    pub fn context(&self, prefix: &str) -> ApiResult<RequestContext> {
        self.context_taking(prefix, &[])
    }

    /// For a route that has fields which the others refuse.
    pub fn context_taking(&self, prefix: &str, fields: &[&str]) -> ApiResult<RequestContext> {
        Ok(RequestContext {
            wake_guard: self.wake_guard.clone(),
            reply_limit: self.reply_limit,
            ..read_context(&self.service, &self.headers, &self.body, (prefix, fields), self.arrival)?
        })
    }
}

/// The id that a request's client chose, and the one that its response would have.
pub fn ids_of(head: &Parts, body: &Value) -> Vec<String> {
    let header = head.headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let own = header.or(body["request_id"].as_str()).filter(|id| ID_BYTES.check("", id.len()).is_ok());
    let prefix = head.extensions.get().map_or("", |IdPrefix(prefix)| prefix);
    own.map_or_else(Vec::new, |id| vec![id.to_owned(), format!("{prefix}{id}")])
}

/// The result has no wake guard yet.
pub fn read_context(
    service: &Service,
    headers: &HeaderMap,
    body: &Value,
    (prefix, taken): (&str, &[&str]),
    arrival: Instant,
) -> ApiResult<RequestContext> {
    let mut envelope: Envelope = lenient::read("body", body)?;
    let header = |name: &str| headers.get(name)?.to_str().ok();
    envelope.request_id = header(REQUEST_ID.as_str()).map(str::to_owned).or(envelope.request_id);
    if let Some(priority) = header(PRIORITY) {
        envelope.priority = lenient::read(&format!("header.{PRIORITY}"), &priority.into())?;
    }
    let trace_header = |name: &str| Some((name.to_owned(), header(name)?.to_owned()));
    let context = RequestContext {
        replica: header(RANK).map(|rank| lenient::read(&format!("header.{RANK}"), &rank.into())).transpose()?,
        trace_headers: ["traceparent", "tracestate"].into_iter().filter_map(trace_header).collect(),
        ..RequestContext::new(service, prefix, envelope, arrival)?
    };
    refuse_unsupported(body, taken).map(|()| context)
}

pub async fn receive(models: &Models, body: Body) -> ApiResult<(Vec<u8>, BodyReservation)> {
    receive_within(models, body, MAX_BODY_BYTES).await
}

pub async fn receive_within(models: &Models, body: Body, max_bytes: usize) -> ApiResult<(Vec<u8>, BodyReservation)> {
    let refuse =
        |status: StatusCode, message| ApiError::new(status, status.canonical_reason().unwrap_or_default(), message);
    let read = async {
        let mut body = Limited::new(body, max_bytes);
        let mut received = Ok((Vec::new(), models.preprocessor.reserve_body()));
        // Keep reading a body that is over budget, or its client might never see the error.
        while let Some(frame) = body.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            received = received.and_then(|(mut bytes, mut reservation)| {
                reservation.grow(data.len())?;
                bytes.try_reserve(data.len()).map_err(|_| ApiError::unavailable("There is no memory for the body."))?;
                bytes.extend_from_slice(&data);
                Ok((bytes, reservation))
            });
        }
        Ok::<_, axum::BoxError>(received)
    };
    match tokio::time::timeout(BODY_TIMEOUT, read).await {
        Ok(Ok(received)) => received,
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, format!("The body may have at most {} MiB.", max_bytes >> 20)))
        }
        Ok(Err(error)) => {
            let ours = error.source().and_then(|cause| cause.downcast_ref().cloned());
            Err(ours.unwrap_or_else(|| ApiError::malformed("body", error)))
        }
        Err(_) => Err(ApiError::late(format!("The body did not arrive within {BODY_TIMEOUT:?}."))),
    }
}
