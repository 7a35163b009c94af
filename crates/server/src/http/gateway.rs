//! What happens around every request: the root path, its origin, CORS, the API key, the request id, the access log and metrics.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokenmill_service::error::ApiError;
use tokenmill_service::limits::ReplyBound;
use tokenmill_service::observe::PLAIN_LINE;
use tokenmill_service::random_hex;
use tower::ServiceExt;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::HttpOptions;
use super::browsers::BrowserGuard;
use super::drain::BodyDrain;
use super::limiter::Admission;
use super::unread::Unread;
use crate::Models;
use crate::api::{OPEN_PATHS, REQUEST_ID, RouteName, Routes, error_response};

/// Each list may be `["*"]`.
#[derive(Clone, Default)]
pub struct Cors {
    pub origins: Vec<String>,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub credentials: bool,
}

impl Cors {
    fn layer(&self) -> Result<CorsLayer> {
        /// `None` for the wildcard.
        fn parse<T: std::str::FromStr>(flag: &str, list: &[String]) -> Result<Option<Vec<T>>> {
            let parse = |item: &String| item.parse().ok().with_context(|| format!("{flag} cannot have {item:?}"));
            if list.iter().any(|item| item == "*") {
                Ok(None)
            } else {
                list.iter().map(parse).collect::<Result<_>>().map(Some)
            }
        }
        // Browsers do not take a wildcard together with credentials.
        let any_origin = if self.credentials { AllowOrigin::mirror_request() } else { AllowOrigin::any() };
        Ok(CorsLayer::new()
            .allow_origin(parse("--allowed-origins", &self.origins)?.map_or(any_origin, AllowOrigin::list))
            .allow_methods(
                parse("--allowed-methods", &self.methods)?.map_or(AllowMethods::mirror_request(), AllowMethods::list),
            )
            .allow_headers(
                parse("--allowed-headers", &self.headers)?.map_or(AllowHeaders::mirror_request(), AllowHeaders::list),
            )
            .allow_credentials(self.credentials))
    }
}

pub struct Gateway {
    pub options: HttpOptions,
    pub unread: Arc<Unread>,
    guard: BrowserGuard,
    models: Arc<Models>,
    router: Router,
    paths: Vec<&'static str>,
}

impl Gateway {
    pub fn new(routes: Routes, models: Arc<Models>, mut options: HttpOptions, guard: BrowserGuard) -> Result<Self> {
        let root = options.root_path.trim_matches('/');
        options.root_path = if root.is_empty() { String::new() } else { format!("/{root}") };
        let routes = if options.hides_docs { routes } else { routes.with_docs(&options.root_path) };
        let paths = routes.paths().collect();
        let mut router = routes.into_router(models.clone());
        if !options.api_keys.is_empty() {
            let keys = options.api_keys.iter().map(|key| blake3::hash(key.as_bytes())).collect();
            router = router.layer(from_fn_with_state(keys, require_key));
        }
        if !options.cors.origins.is_empty() {
            router = router.layer(options.cors.layer()?);
        }
        Ok(Self { unread: Unread::new(options.max_unread_bytes).into(), options, guard, models, router, paths })
    }

    pub async fn handle(&self, mut request: Request<Incoming>, peer: &str, admission: Admission) -> Response {
        let began = Instant::now();
        let method = request.method().clone();
        let version = request.version();
        let uri = request.uri().clone();
        let target = uri.path_and_query().map_or("/", |target| target.as_str());
        if let Some(inner) = self.without_root(target) {
            *request.uri_mut() = inner;
        }
        let logged =
            self.options.access_log && !self.options.unlogged_paths.iter().any(|path| path == request.uri().path());
        let request_id = self.options.request_id_headers.then(|| {
            let fresh = || HeaderValue::try_from(random_hex() + &random_hex()).expect("hex is a valid header");
            request.headers().get(REQUEST_ID).cloned().unwrap_or_else(fresh)
        });

        request.extensions_mut().insert(self.options.max_reply_tokens.map_or(ReplyBound::Usual, ReplyBound::Given));
        let (head, body) = request.into_parts();
        let drain = BodyDrain::of(body, self.options.idle_timeout);
        let Ok(mut response) = match (self.guard.check(&head.headers), admission) {
            (Err(refusal), _) => Ok(error_response(refusal)),
            (_, Admission::Extra(most)) if !OPEN_PATHS.contains(&head.uri.path()) => {
                let message = format!("The server takes at most {most} connections (see --max-connections).");
                Ok(error_response(ApiError::unavailable(message)))
            }
            _ => self.router.clone().oneshot(Request::from_parts(head, drain.body())).await,
        };
        if !drain.discard().await {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }

        response.headers_mut().extend(request_id.map(|id| (REQUEST_ID, id)));
        let status = response.status();
        // Only known routes become labels, so that no client can make the page grow.
        let (route, verb) =
            response.extensions().get::<RouteName>().map_or(("none", "none"), |name| (name.0, method.as_str()));
        self.models.metrics.record_http(route, verb, status.as_u16(), began.elapsed());
        if logged {
            let target = self.without_keys(target);
            tracing::info!(target: PLAIN_LINE, "{peer} - \"{method} {target} {version:?}\" {status}");
        }
        response
    }

    /// Some clients send their key in the query too.
    fn without_keys(&self, target: &str) -> String {
        let hide = |piece: &str| {
            let value = piece.split_once('=').map_or("", |(_, value)| value.trim_end_matches('&'));
            let spells = |text: &str, key: &str| percent_decode_str(text).eq(key.bytes());
            let keys = &self.options.api_keys;
            let is_key =
                keys.iter().any(|key| key == value || spells(value, key) || spells(&value.replace('+', " "), key));
            if is_key { piece.replace(&format!("={value}"), "=***") } else { piece.to_owned() }
        };
        target.split_inclusive('&').map(hide).collect()
    }

    fn is_route(&self, target: &str) -> bool {
        let path = target.split_once('?').map_or(target, |(path, _)| path);
        self.paths.iter().any(|route| route.split_once('{').map_or(path == *route, |(head, _)| path.starts_with(head)))
    }

    /// A proxy may or may not have removed the prefix. One such as `/v1` also starts some routes' own paths.
    fn without_root(&self, target: &str) -> Option<Uri> {
        let root = &self.options.root_path;
        let rest = target.strip_prefix(root).filter(|_| !root.is_empty())?;
        if self.is_route(target) {
            return None;
        }
        match rest.chars().next() {
            None | Some('?') => format!("/{rest}").parse().ok(),
            Some('/') => rest.parse().ok(),
            Some(_) => None,
        }
    }
}

async fn require_key(State(keys): State<Arc<[blake3::Hash]>>, request: Request, next: Next) -> Response {
    // A browser's preflight has no key, and the CORS layer has answered it before this.
    let is_open = OPEN_PATHS.contains(&request.uri().path());
    // Hashes compare in constant time.
    if is_open || offered_keys(request.headers()).any(|key| keys.contains(&blake3::hash(key))) {
        return next.run(request).await;
    }
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    (StatusCode::UNAUTHORIZED, challenge, Json(json!({"error": "Unauthorized"}))).into_response()
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}
