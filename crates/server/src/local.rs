//! The HTTP routes without a socket, for commands that hold the model themselves.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use http_body_util::BodyExt;
use serde_json::Value;
use tokenmill_service::{AdapterOptions, Service, ServiceOptions};
use tower::ServiceExt;

use crate::api::audio::Recording;
use crate::api::{RouteName, Routes};
use crate::{Models, ModelsOptions, Parking};

#[derive(Clone)]
pub struct LocalApi(Router);

impl LocalApi {
    /// It has none of the routes that change the server's state, whatever the options say.
    pub fn new(service: &Arc<Service>) -> Result<Self> {
        let options = service.options.clone();
        let options = ServiceOptions {
            control_routes: false,
            sleep_routes: false,
            adapters: AdapterOptions::default(),
            tinker: None,
            ..options
        };
        let models = Models::single(service.clone(), Parking::default(), ModelsOptions::default())?;
        Ok(Self(Routes::new(&[&options]).into_router(models)))
    }

    /// `None` if no route takes a POST to `url`.
    pub async fn post(&self, url: &str, json: Bytes, recording: Option<Recording>) -> Option<LocalResponse> {
        let mut request = Request::post(url).header(CONTENT_TYPE, "application/json").body(Body::from(json)).ok()?;
        if let Some(recording) = recording {
            request.extensions_mut().insert(recording);
        }
        let Ok(response) = self.0.clone().oneshot(request).await;
        response.extensions().get::<RouteName>().is_some().then_some(LocalResponse(response))
    }

    /// `body` must ask for a stream. Dropping the chunks aborts the request.
    pub async fn stream(&self, url: &str, body: &Value) -> Result<Chunks> {
        let Some(response) = self.post(url, body.to_string().into(), None).await else {
            bail!("there is no route {url}")
        };
        if !response.is_stream() {
            parse_chunk(&response.bytes().await?)?;
            bail!("{url} gave no stream");
        }
        Ok(Chunks { body: response.0.into_body(), ready: VecDeque::new(), unfinished: Vec::new() })
    }
}

pub struct LocalResponse(Response);

impl LocalResponse {
    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    pub fn content_type(&self) -> &str {
        self.0.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default()
    }

    pub fn is_stream(&self) -> bool {
        self.content_type().starts_with("text/event-stream")
    }

    pub async fn bytes(self) -> Result<Bytes> {
        Ok(self.0.into_body().collect().await?.to_bytes())
    }
}

/// The data of a stream's events.
pub struct Chunks {
    body: Body,
    ready: VecDeque<Result<Value>>,
    /// The start of a line, as a long event comes in pieces.
    unfinished: Vec<u8>,
}

impl Chunks {
    pub async fn next(&mut self) -> Result<Option<Value>> {
        while self.ready.is_empty() {
            let Some(frame) = self.body.frame().await else { break };
            for piece in frame?.into_data().unwrap_or_default().split_inclusive(|&byte| byte == b'\n') {
                self.unfinished.extend_from_slice(piece);
                if let Some(line) = self.unfinished.strip_suffix(b"\n") {
                    self.ready.extend(line.strip_prefix(b"data: ").filter(|&data| data != b"[DONE]").map(parse_chunk));
                    self.unfinished.clear();
                }
            }
        }
        self.ready.pop_front().transpose()
    }
}

fn parse_chunk(json: &[u8]) -> Result<Value> {
    let chunk: Value = serde_json::from_slice(json)?;
    match chunk["error"]["message"].as_str() {
        Some(message) => bail!("{message}"),
        None => Ok(chunk),
    }
}
