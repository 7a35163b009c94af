//! A panic anywhere on a request's way is that request's error, and the next one is served.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokenmill_engine::{Checkpoint, Engine, EngineOptions, SamplingParams};
use tokenmill_service::error::ApiResult;
use tokenmill_service::{Executor, Generation, Job, Output, Service, ServiceOptions};
use tower::ServiceExt;

use super::events::Events;
use super::reply::{Dialect, Reply};
use super::{Call, Route, RouteName, Routes, error_response};
use crate::{Models, ModelsOptions, Parking};

/// Panics at the stage that the request names.
struct Planted(Value);

impl Planted {
    fn reach(&self, stage: &str) {
        assert_ne!(self.0, stage, "a planted fault");
    }
}

impl Dialect for Planted {
    fn whole(&mut self, _: &Generation, _: Vec<Output>) -> Response {
        self.reach("whole");
        "whole".into_response()
    }

    fn chunk(&mut self, _: &Generation, _: Output, events: &mut Events) {
        events.data("chunk");
        self.reach("chunk");
    }

    fn end(&mut self, _: &Generation, events: &mut Events) {
        self.reach("end");
        events.done();
    }
}

fn start(call: Call) -> ApiResult<Reply> {
    let dialect = Planted(call.body["stage"].clone());
    dialect.reach("start");
    let params = SamplingParams { max_tokens: 1, ..SamplingParams::default() };
    let job = Job { params, ..Job::new(&call.service, vec![vec![3; 3]], &call.read()?, SamplingParams::default())? };
    let mut generation = job.start(&call.service, call.context("")?)?;
    if dialect.0 == "parser" {
        // Looking for the choice's parser now panics.
        generation.choices.clear();
    }
    Ok(Reply::new(generation, dialect))
}

fn service() -> Arc<Service> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/tests/fixtures/llama3");
    let options = EngineOptions { threads: NonZeroUsize::new(1), num_blocks: Some(64), ..EngineOptions::default() };
    let engine = Engine::start(&Checkpoint::open(folder.as_ref(), &Default::default()).unwrap(), &options).unwrap();
    Service::new(Executor::Decoder(engine), None, ServiceOptions::named("model")).unwrap()
}

fn router() -> Router {
    let routes = vec![
        Route::generation("/generate", "", start, error_response),
        Route::post("/handler", "", || async { Planted("handler".into()).reach("handler") }),
    ];
    Routes(routes).into_router(Models::single(service(), Parking::default(), ModelsOptions::default()).unwrap())
}

async fn post(router: &Router, path: &str, body: Value) -> (u16, String) {
    let request = Request::post(path).header("content-type", "application/json").body(Body::from(body.to_string()));
    let Ok(response) = router.clone().oneshot(request.unwrap()).await;
    // A batch knows by this that the line has its answer.
    assert!(response.extensions().get::<RouteName>().is_some());
    let status = response.status().as_u16();
    (status, String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap())
}

#[tokio::test]
async fn a_panic_before_the_reply_is_a_500() {
    let router = router();
    for (path, stage) in [("/handler", ""), ("/generate", "start"), ("/generate", "whole")] {
        let (status, body) = post(&router, path, json!({"stage": stage})).await;
        assert!(status == 500 && body.contains("a planted fault"), "{path} {stage}: {body}");
        assert_eq!(post(&router, "/generate", json!({})).await, (200, "whole".into()));
    }
}

#[tokio::test]
async fn a_panic_in_a_stream_is_its_last_event() {
    let router = router();
    for (stage, chunks) in [("chunk", 0), ("end", 1)] {
        let (_, body) = post(&router, "/generate", json!({"stage": stage, "stream": true})).await;
        let events = Vec::from_iter(body.split_terminator("\n\n"));
        assert!(events[chunks].contains("a planted fault") && events[chunks + 1..] == ["data: [DONE]"], "{body}");
        let (_, body) = post(&router, "/generate", json!({"stream": true})).await;
        assert_eq!(body, "data: \"chunk\"\n\ndata: [DONE]\n\n");
    }
}

#[tokio::test]
async fn a_panic_while_parsing_the_output_is_the_streams_last_event() {
    let (_, body) = post(&router(), "/generate", json!({"stage": "parser", "stream": true})).await;
    assert!(body.contains("internal error: index out of bounds") && body.ends_with("data: [DONE]\n\n"), "{body}");
}
