//! A row of the route table: a handler, and what the OpenAPI document says of it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use axum::routing::MethodRouter;
use axum::{Extension, Json, routing};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::{Envelope, Task};

use super::call::{Call, IdPrefix, Urgent};
use super::error::HttpResult;
use super::reply::Reply;
use super::target::Target;
use crate::models::{Models, Need};

pub(super) type Shared = Arc<Models>;
pub type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// The body has the fields of all of these.
    pub request: Vec<SchemaOf>,
    pub request_type: &'static str,
    /// Its fields are the parameters in the URL's query.
    pub query: Option<SchemaOf>,
    pub response: Option<SchemaOf>,
    pub streams: bool,
    pub(super) handler: MethodRouter<Shared>,
}

impl Route {
    pub fn new(method: Method, path: &'static str, summary: &'static str, handler: MethodRouter<Shared>) -> Self {
        Self {
            method,
            path,
            summary,
            request: Vec::new(),
            request_type: "application/json",
            query: None,
            response: None,
            streams: false,
            handler,
        }
    }

    pub fn get<T: 'static>(path: &'static str, summary: &'static str, handler: impl Handler<T, Shared>) -> Self {
        Self::new(Method::GET, path, summary, routing::get(handler))
    }

    pub fn post<T: 'static>(path: &'static str, summary: &'static str, handler: impl Handler<T, Shared>) -> Self {
        Self::new(Method::POST, path, summary, routing::post(handler))
    }

    /// It takes a file, and may stream.
    pub fn form<T: 'static>(path: &'static str, summary: &'static str, handler: impl Handler<T, Shared>) -> Self {
        Self { request_type: "multipart/form-data", streams: true, ..Self::post(path, summary, handler) }
    }

    /// `refuse` formats an error in the route's dialect.
    pub fn json<T: Serialize + JsonSchema + Send + 'static>(
        path: &'static str,
        summary: &'static str,
        answer: fn(Call) -> ApiResult<T>,
        refuse: fn(ApiError) -> Response,
    ) -> Self {
        let handler = move |State(models): State<Shared>, request: Request| async move {
            Call::handle(models, request, Need::Open, None, answer)
                .await
                .map_or_else(refuse, |answer| Json(answer).into_response())
        };
        Self::post(path, summary, handler).gives::<T>()
    }

    /// A JSON body with some other answer.
    pub(super) fn plain<T: IntoResponse + Send + 'static>(
        path: &'static str,
        summary: &'static str,
        answer: fn(Call) -> ApiResult<T>,
    ) -> Self {
        Self::post(path, summary, move |State(models): State<Shared>, request: Request| async move {
            HttpResult::Ok(Call::handle(models, request, Need::Open, None, answer).await?)
        })
    }

    pub(super) fn generation(
        path: &'static str,
        summary: &'static str,
        start: fn(Call) -> ApiResult<Reply>,
        refuse: fn(ApiError) -> Response,
    ) -> Self {
        let handler = move |State(models): State<Shared>, request: Request| async move {
            async { Call::handle(models, request, Need::Awake, Some(Task::Generate), start).await?.send().await }
                .await
                .unwrap_or_else(refuse)
        };
        Self { streams: true, ..Self::post(path, summary, handler) }.takes::<Envelope>()
    }

    pub fn takes<T: JsonSchema>(mut self) -> Self {
        self.request.push(SchemaGenerator::subschema_for::<T>);
        self
    }

    pub fn asks<T: JsonSchema>(self) -> Self {
        Self { query: Some(T::json_schema), ..self }
    }

    /// Sends every request to that model.
    pub(super) fn bound_to(self, target: Target) -> Self {
        Self { handler: self.handler.route_layer(Extension(target)), ..self }
    }

    /// Lets a request that waits for its model be aborted by its response's id, which starts with `prefix`.
    pub(super) fn with_id_prefix(self, prefix: &'static str) -> Self {
        Self { handler: self.handler.route_layer(Extension(IdPrefix(prefix))), ..self }
    }

    pub(super) fn urgent(self) -> Self {
        Self { handler: self.handler.route_layer(Extension(Urgent)), ..self }
    }

    pub fn gives<T: JsonSchema>(self) -> Self {
        Self { response: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }
}
