//! Connections: accepting them, serving them, and ending them gracefully.

mod browsers;
mod drain;
mod gateway;
mod limiter;
mod listener;
mod signals;
mod tls;
mod unread;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokenmill_service::observe::PLAIN_LINE;
use tokio::time::{sleep, timeout};

use self::browsers::BrowserGuard;
use self::gateway::Gateway;
use self::limiter::{Admission, ConnectionLimiter};
use self::listener::Stream;
use self::unread::{Sending, Watched};
use crate::{Models, api};

pub use gateway::Cors;
pub use listener::{Address, Listener};
pub use signals::Signals;
pub use tls::{ClientCertificates, Tls};

/// How long aborted requests get to tell their clients.
const ABORT_GRACE: Duration = Duration::from_secs(2);
/// Of a request's first line and its headers. Any connection can hold this much.
const MAX_HEAD_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct HttpOptions {
    pub tls: Option<Tls>,
    pub api_keys: Vec<String>,
    pub cors: Cors,
    /// Names that a request's `Host` may have, besides this machine's own. It may be `["*"]`.
    pub allowed_hosts: Vec<String>,
    /// The prefix under which a proxy shows this server.
    pub root_path: String,
    pub request_id_headers: bool,
    pub access_log: bool,
    /// Leaves out the OpenAPI document and its pages.
    pub hides_docs: bool,
    /// Paths that the access log leaves out.
    pub unlogged_paths: Vec<String>,
    /// How long a connection may wait for a request, take to send its headers, or pause in a body.
    pub idle_timeout: Duration,
    /// How long running requests get to finish after a signal.
    pub shutdown_timeout: Duration,
    pub max_connections: usize,
    /// The output that clients which have stopped reading may hold in all.
    pub max_unread_bytes: usize,
    /// The tokens and logprobs of a reply that is no stream. By default it follows the model's most logprobs.
    pub max_reply_tokens: Option<usize>,
}

/// Serves until SIGTERM or Ctrl-C, and then lets running requests finish. A second signal ends that wait.
pub async fn serve(listener: Listener, models: Arc<Models>, options: HttpOptions, mut signals: Signals) -> Result<()> {
    let routes = api::Routes::new(&Vec::from_iter(models.all().map(|(options, _)| options)));
    let scheme = if options.tls.is_some() { "https" } else { "http" };
    tracing::info!("Starting vLLM server on {}", listener.url(scheme));
    routes.log();
    let mut limiter = ConnectionLimiter::new(options.max_connections);
    let guard = BrowserGuard::new(&options, listener.loopback_name());
    let gateway = Arc::new(Gateway::new(routes, models.clone(), options.clone(), guard)?);
    let supervisor = tokio::spawn(models.clone().supervise());
    tracing::info!(target: PLAIN_LINE, "Started server process [{}]", std::process::id());
    tracing::info!(target: PLAIN_LINE, "Waiting for application startup.");
    tracing::info!(target: PLAIN_LINE, "Application startup complete.");

    let connections = GracefulShutdown::new();
    loop {
        tokio::select! {
            () = signals.next() => break,
            accepted = async { limiter.wait_for_slot().await; listener.accept().await } => match accepted {
                Ok((stream, peer)) => limiter.spawn(|admission| serve_connection(stream, peer, admission, gateway.clone(), connections.watcher())),
                // Most likely too many open files, which passes as connections close.
                Err(error) => {
                    tracing::warn!("Cannot accept a connection: {error}");
                    sleep(Duration::from_millis(250)).await;
                }
            },
        }
    }
    drop(listener);
    models.begin_shutdown();

    let timeout = options.shutdown_timeout;
    tracing::info!("[shutdown] API server: taking no new requests, and giving running ones {timeout:?} to finish.");
    let deadline = async {
        sleep(timeout).await;
        tracing::warn!("[shutdown] API server: aborting the requests that are left.");
        models.abort_all();
        sleep(ABORT_GRACE).await;
    };
    let finished = async {
        tokio::select! {
            () = connections.shutdown() => {}
            () = deadline => {}
        }
        // A save that was accepted has no deadline, since its client may never learn that it was lost.
        if let Some(tinker) = models.tinker() {
            tinker.finish_saves().await;
        }
    };
    tokio::select! {
        () = finished => {}
        () = signals.next() => tracing::warn!("[shutdown] API server: stopping at once."),
    }
    supervisor.abort();
    if let Some(tinker) = models.tinker() {
        tinker.close();
    }
    for service in models.services() {
        service.flush();
    }
    tracing::info!(target: PLAIN_LINE, "Application shutdown complete.");
    Ok(())
}

async fn serve_connection(
    stream: Box<dyn Stream>,
    peer: String,
    admission: Admission,
    gateway: Arc<Gateway>,
    watcher: Watcher,
) {
    let idle_timeout = gateway.options.idle_timeout;
    let stream = match &gateway.options.tls {
        None => stream,
        Some(tls) => match timeout(idle_timeout, tls.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => stream,
            Err(error) => return tracing::debug!("The TLS handshake with {peer} failed: {error}"),
        },
    };
    let peer: Arc<str> = peer.into();
    let sending = Sending::default();
    let stream = Watched::new(stream, gateway.unread.clone(), sending.clone());
    let handler = service_fn(|request| {
        let gateway = gateway.clone();
        let peer = peer.clone();
        let sending = sending.clone();
        async move {
            let mut response = gateway.handle(request, &peer, admission).await;
            *tokenmill_common::lock(&sending) = response.extensions_mut().remove();
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle_timeout).max_header_size(MAX_HEAD_BYTES);
    builder.keep_alive(matches!(admission, Admission::Admitted));
    if let Err(error) = watcher.watch(builder.serve_connection(TokioIo::new(stream), handler)).await {
        tracing::debug!("The connection with {peer} ended: {error}");
    }
}
