//! A span for each request, sent over OTLP. OpenTelemetry's own variables set the sampler, the headers and the rest.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TracerProvider};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{Protocol, SpanExporter as OtlpExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span, SpanData, SpanExporter};
use tokenmill_common::{basic_authorization, split_credentials};

use crate::Background;

const PROTOCOL_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"];
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last spans may delay a stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// A request's `traceparent` and `tracestate`.
pub type TraceHeaders = HashMap<String, String>;

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    _background: Background,
}

/// It ends when it is dropped. Without a tracer it does nothing.
#[derive(Default)]
pub struct RequestSpan(Option<Box<(Span, Instant)>>);

#[derive(Debug)]
struct Client(ureq::Agent);

#[async_trait::async_trait]
impl HttpClient for Client {
    /// It blocks, since the exporter has a thread of its own.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

/// Logs when spans start and cease to be lost.
#[derive(Debug)]
struct Watched {
    exporter: OtlpExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.exporter.export(batch).await;
        match (&outcome, self.is_failing.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => tracing::warn!("Traces are being dropped: {error}"),
            (Ok(()), true) => tracing::info!("Traces are exported again."),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

fn exporter(endpoint: &str) -> Result<OtlpExporter> {
    let protocol =
        PROTOCOL_VARIABLES.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    let (scheme, rest) = endpoint.split_once("://").unwrap_or(("http", endpoint));
    ensure!(["http", "https", "grpc"].contains(&scheme), "it must start with grpc://, http:// or https://");
    Ok(match protocol.as_deref().unwrap_or("grpc") {
        "grpc" => {
            ensure!(scheme != "https", "TLS needs {}=http/protobuf", PROTOCOL_VARIABLES[0]);
            OtlpExporter::builder().with_tonic().with_endpoint(format!("http://{rest}")).build()?
        }
        "http/protobuf" => {
            ensure!(scheme != "grpc", "the protocol is http/protobuf");
            let agent = tokenmill_hub::agent_config(EXPORT_TIMEOUT).proxy(None).timeout_global(Some(EXPORT_TIMEOUT));
            let builder = OtlpExporter::builder().with_http().with_http_client(Client(agent.build().into()));
            let url = format!("{scheme}://{rest}");
            let (url, credentials) = split_credentials(&url);
            let headers = credentials.map(|credentials| ("authorization".into(), basic_authorization(credentials)));
            let builder = builder.with_headers(headers.into_iter().collect());
            builder.with_protocol(Protocol::HttpBinary).with_endpoint(url).build()?
        }
        other => bail!("the protocol must be grpc or http/protobuf, not {other}"),
    })
}

impl Tracer {
    pub fn start(endpoint: &str) -> Result<Self> {
        let background = Background::start("traces")?;
        let within = background.runtime().enter();
        let (shown, _) = split_credentials(endpoint);
        let exporter = exporter(endpoint).with_context(|| format!("cannot use --otlp-traces-endpoint {shown}"))?;
        let resource =
            Resource::builder().with_attribute(KeyValue::new("vllm.process_id", std::process::id().to_string()));
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(Watched { exporter, is_failing: false.into() })
            .build();
        drop(within);
        Ok(Self { tracer: provider.tracer("vllm.llm_engine"), provider, _background: background })
    }

    pub fn begin(&self, headers: &TraceHeaders, arrival: Instant) -> RequestSpan {
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), headers);
        let builder = SpanBuilder::from_name("llm_request").with_kind(SpanKind::Server);
        let span =
            builder.with_start_time(SystemTime::now() - arrival.elapsed()).start_with_context(&self.tracer, &parent);
        RequestSpan(Some(Box::new((span, arrival))))
    }

    /// Sends the spans that wait, and takes no more.
    pub fn shut_down(&self) {
        // A failed export has been logged, and a second call has nothing to do.
        let _ = self.provider.shutdown_with_timeout(SHUTDOWN_TIMEOUT);
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl RequestSpan {
    pub fn is_recording(&self) -> bool {
        self.0.as_ref().is_some_and(|open| open.0.is_recording())
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        if let Some(open) = &mut self.0 {
            open.0.set_attribute(KeyValue::new(name, value));
        }
    }

    /// A message could quote the request, so only the error's kind is given.
    pub fn fail(&mut self, kind: &'static str) {
        if let Some(open) = &mut self.0 {
            open.0.set_status(Status::error(kind));
        }
    }
}

impl Drop for RequestSpan {
    fn drop(&mut self) {
        if let Some(arrival) = self.0.as_ref().map(|open| open.1) {
            self.set("gen_ai.latency.e2e", arrival.elapsed().as_secs_f64());
        }
    }
}
