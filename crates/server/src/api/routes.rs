//! The one table from which the router, the OpenAPI document and the start-up log are made.

use std::pin::pin;
use std::task::Poll;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn};
use axum::response::{Html, Response};
use axum::{Json, Router};
use tokenmill_common::guarded;
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::{BeamSearchParams, Calling, Envelope, Sampling, ServiceOptions, Structure, Task, Templating};

use super::call::Call;
use super::error::{HttpResult, error_response};
use super::openai::Reporting;
use super::route::{Route, Shared};
use super::target::Target;
use super::{
    adapters, audio, chat, chat_batch, completions, control, generate, messages, openapi, pooling, render, responses,
    sleep, status, tokenize,
};
use crate::models::Need;
use crate::page;

const DOCUMENT: &str = "/openapi.json";
const PAGES: [&str; 3] = ["/docs", "/docs/oauth2-redirect", "/redoc"];
/// These need no API key.
pub const OPEN_PATHS: [&str; 9] =
    [page::PATH, "/health", "/ping", "/version", "/metrics", DOCUMENT, PAGES[0], PAGES[1], PAGES[2]];

/// On a response: the route that gave it.
#[derive(Clone, Copy)]
pub struct RouteName(pub &'static str);

async fn invoke(State(models): State<Shared>, request: Request) -> HttpResult<Response> {
    let start = |call: Call| -> ApiResult<pooling::Answer> {
        match call.service.require(Task::Generate) {
            Ok(()) if call.body["messages"].is_null() => Ok(Box::pin(completions::start(call)?.send())),
            Ok(()) => Ok(Box::pin(chat::start(call)?.send())),
            Err(_) => pooling::invoke(call),
        }
    };
    Ok(Call::handle(models, request, Need::Awake, None, start).await?.await?)
}

fn generation_routes() -> [Route; 9] {
    [
        Route::generation("/v1/chat/completions", "Answers a conversation.", chat::start, error_response)
            .with_id_prefix(chat::ID_PREFIX)
            .takes::<Templating>()
            .takes::<chat::ChatCompletion>()
            .takes::<Calling>()
            .takes::<Sampling>()
            .takes::<Structure>()
            .takes::<Reporting>()
            .takes::<BeamSearchParams>()
            .gives::<chat::ChatResponse>(),
        Route::post("/v1/chat/completions/batch", "Answers several conversations.", chat_batch::answer)
            .with_id_prefix(chat::ID_PREFIX)
            .takes::<Envelope>()
            .takes::<chat_batch::Conversations>()
            .takes::<Sampling>()
            .takes::<Structure>()
            .gives::<chat_batch::BatchResponse>(),
        Route::generation("/v1/completions", "Continues prompts, or scores them.", completions::start, error_response)
            .with_id_prefix(completions::ID_PREFIX)
            .takes::<completions::Completion>()
            .takes::<Sampling>()
            .takes::<Structure>()
            .takes::<Reporting>()
            .takes::<BeamSearchParams>()
            .gives::<completions::CompletionResponse>(),
        Route::generation("/v1/responses", "OpenAI's Responses API.", responses::start, error_response)
            .with_id_prefix(responses::ID_PREFIX)
            .takes::<responses::ResponsesRequest>()
            .takes::<Calling>()
            .takes::<Sampling>()
            .takes::<Structure>()
            .gives::<responses::ResponseObject>(),
        Route::get("/v1/responses/{response_id}", "A stored response.", responses::retrieve)
            .asks::<responses::Retrieve>()
            .gives::<responses::ResponseObject>(),
        Route::generation("/v1/messages", "Anthropic's Messages API.", messages::start, messages::refuse)
            .with_id_prefix(chat::ID_PREFIX)
            .takes::<messages::MessagesRequest>()
            .takes::<Sampling>()
            .gives::<messages::MessageResponse>(),
        Route::json("/v1/messages/count_tokens", "The length of a prompt.", messages::count_tokens, messages::refuse)
            .takes::<messages::MessagesRequest>(),
        Route::generation("/inference/v1/generate", "Token ids in, token ids out.", generate::start, error_response)
            .with_id_prefix(generate::ID_PREFIX)
            .takes::<generate::Generate>()
            .takes::<Reporting>()
            .gives::<generate::GenerateResponse>(),
        Route { streams: true, ..Route::post("/invocations", "Whichever route fits the body and the model.", invoke) }
            .takes::<Envelope>(),
    ]
}

fn service_routes() -> [Route; 13] {
    [
        Route::json("/tokenize", "Text or messages to token ids.", tokenize::tokenize, error_response)
            .takes::<tokenize::Tokenize>()
            .takes::<Templating>(),
        Route::json("/detokenize", "Token ids to text.", tokenize::detokenize, error_response)
            .takes::<tokenize::Detokenize>(),
        Route::get("/v1/models", "The served names.", status::models).gives::<status::ModelList>(),
        Route::get("/v1/models/{model}", "One of them.", status::model).gives::<status::ModelCard>(),
        Route::get("/model_states", "Each model's state, and its history.", sleep::model_states)
            .gives::<sleep::ModelStates>(),
        Route::get("/health", "200, or 503 if the engine is dead or stuck.", status::health),
        Route::get("/ping", "As /health.", status::health),
        Route::post("/ping", "As /health.", status::health),
        Route::get("/load", "The number of requests in flight.", status::load),
        Route::get("/get_load", "As /load, for vllm-router.", status::router_load),
        Route::get(
            "/health_generate",
            "As /health, and 503 too if every model is paused or told to sleep.",
            status::can_generate,
        ),
        Route::get("/version", "The vLLM release that is matched, and our own.", status::version),
        Route::get("/metrics", "Prometheus metrics.", status::metrics),
    ]
}

fn trainer_routes() -> [Route; 3] {
    [
        Route::json("/v1/chat/completions/render", "A chat request as a token request.", render::chat, error_response)
            .takes::<Templating>()
            .takes::<Sampling>(),
        Route::json("/v1/completions/render", "A token request for each prompt.", render::completions, error_response)
            .takes::<completions::Completion>()
            .takes::<Sampling>(),
        Route::plain("/inference/v1/abort_requests", "Ends the named requests.", generate::abort)
            .takes::<control::Abort>()
            .urgent(),
    ]
}

fn adapter_routes() -> [Route; 4] {
    const IN_PLACE: &str = "Loads an adapter, in place of any of its name.";
    [
        Route::plain("/v1/load_lora_adapter", "Loads an adapter.", adapters::load).takes::<adapters::LoadAdapter>(),
        Route::plain("/skyrl/v1/load_lora_adapter", IN_PLACE, adapters::load_for_skyrl)
            .takes::<adapters::LoadAdapter>(),
        Route::json("/load_lora_adapter", IN_PLACE, adapters::load_for_prime_rl, error_response)
            .takes::<adapters::LoadAdapter>(),
        Route::plain("/v1/unload_lora_adapter", "Unloads an adapter.", adapters::unload)
            .takes::<adapters::UnloadAdapter>(),
    ]
}

fn control_routes() -> [Route; 14] {
    [
        Route::post(
            "/pause",
            "Holds new requests. `mode` is `abort`, `wait` or `keep` for running ones.",
            control::pause,
        )
        .asks::<control::Pause>(),
        Route::post("/resume", "Ends a pause.", control::resume),
        Route::get("/is_paused", "Whether requests are held.", control::is_paused),
        Route::get("/get_world_size", "The number of ranks, over all engines.", control::world_size)
            .asks::<control::WorldSize>(),
        Route::post("/reset_prefix_cache", "Forgets cached prompts, on disk too.", control::reset_prefix_cache)
            .asks::<control::Reset>(),
        Route::post("/flush_cache", "As /reset_prefix_cache, for vllm-router.", control::reset_prefix_cache)
            .asks::<control::Reset>(),
        Route::json("/abort_requests", "Ends the named requests, or all.", control::abort, error_response)
            .takes::<control::Abort>(),
        Route::json("/update_weights", "Replaces the weights.", control::update_weights, error_response)
            .takes::<control::UpdateWeights>(),
        Route::json("/update_weight_version", "Labels the weights.", control::update_weight_version, error_response)
            .takes::<control::WeightVersion>(),
        Route::get("/weight_info", "Their label.", control::weight_info),
        Route::post("/init_weight_transfer_engine", "Refused: it needs NCCL.", control::refuse_transfer),
        Route::post("/init_broadcaster", "Refused: it needs NCCL.", control::refuse_transfer),
        Route::get("/server_info", "The settings. `config_format` is `text` or `json`.", control::server_info)
            .asks::<control::ServerInfo>(),
        Route::get("/get_server_info", "As /server_info, for vllm-router.", control::server_info)
            .asks::<control::ServerInfo>(),
    ]
}

fn sleep_routes() -> [Route; 2] {
    [
        Route::post("/sleep", "Frees the model's memory. `level` is 0, 1 or 2; `mode` is as for /pause.", sleep::sleep)
            .asks::<sleep::Sleep>(),
        Route::post("/wake_up", "Ends a sleep. `tags` may be `weights` and `kv_cache`.", sleep::wake_up)
            .asks::<sleep::WakeUp>(),
    ]
}

/// Names the route on its response. A panic becomes that response, and so ends no connection and no batch.
async fn answer(path: &'static str, request: Request, next: Next) -> Response {
    let mut handler = pin!(next.run(request));
    let failure = |panic| Poll::Ready(error_response(ApiError::failed(panic)));
    let mut response = std::future::poll_fn(|cx| guarded(|| handler.as_mut().poll(cx)).unwrap_or_else(failure)).await;
    response.extensions_mut().insert(RouteName(path));
    response
}

pub struct Routes(pub(super) Vec<Route>);

impl Routes {
    /// A route that any of the models turns on is there for all of them, except for Tinker's.
    pub fn new(models: &[&ServiceOptions]) -> Self {
        let any = |wants: fn(&ServiceOptions) -> bool| models.iter().copied().any(wants);
        let mut routes: Vec<_> = generation_routes()
            .into_iter()
            .chain(pooling::routes())
            .chain(audio::routes(models.first().map(|options| options.audio).unwrap_or_default()))
            .chain(service_routes())
            .chain(trainer_routes())
            .collect();
        if any(|options| options.tokenizer_info_route) {
            routes.push(Route::get("/tokenizer_info", "The special tokens and the chat template.", tokenize::info));
        }
        if any(|options| options.adapters.routes) {
            routes.extend(adapter_routes().map(Route::urgent));
        }
        if any(|options| options.control_routes) {
            routes.extend(control_routes().map(Route::urgent));
        }
        if any(|options| options.sleep_routes) {
            routes.extend(sleep_routes());
        }
        if any(|options| options.sleep_routes || options.control_routes) {
            routes.push(Route::get("/is_sleeping", "Whether the model was told to sleep.", sleep::is_sleeping));
        }
        if let Some(index) = models.iter().position(|options| options.tinker.is_some()) {
            routes.extend(super::tinker::routes().map(|route| route.bound_to(Target(index)).urgent()));
        }
        Self(routes)
    }

    pub fn paths(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|route| route.path)
    }

    pub fn log(&self) {
        tracing::info!("Available routes are:");
        for path in [DOCUMENT].iter().chain(&PAGES) {
            tracing::info!("Route: {path}, Methods: HEAD, GET");
        }
        for route in &self.0 {
            tracing::info!("Route: {}, Methods: {}", route.path, route.method);
        }
    }

    /// Adds the OpenAPI document and its pages.
    pub fn with_docs(mut self, root_path: &str) -> Self {
        let document = openapi::document(&self.0, root_path);
        let page = Html(openapi::page(&document));
        self.0.extend(PAGES.map(|path| Route::get(path, "", page.clone())));
        self.0.push(Route::get(DOCUMENT, "", Json(document)));
        self
    }

    pub fn into_router(mut self, models: Shared) -> Router {
        self.0.push(Route::get(page::PATH, "", page::show));

        let add = |router: Router<Shared>, Route { path, handler, .. }| {
            // A model's name may have slashes.
            router.route(
                &path.replace("{model}", "{*model}"),
                handler.route_layer(from_fn(move |request, next| answer(path, request, next))),
            )
        };
        let unknown =
            |uri: Uri| async move { error_response(ApiError::not_found(format!("There is no route {}.", uri.path()))) };
        let wrong_method = |method: Method, uri: Uri| async move {
            let message = format!("{} does not take {method}.", uri.path());
            error_response(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed", message))
        };
        let router = self.0.into_iter().fold(Router::new(), add);
        router.fallback(unknown).method_not_allowed_fallback(wrong_method).with_state(models)
    }
}
