//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

pub mod form;
mod limiter;
mod reply;
mod request;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::response::Response;
use tokenmill_audio::AudioError;
use tokenmill_service::error::{ApiError, require};
use tokenmill_service::request_log::{log_output, log_recording};
use tokenmill_service::{AudioLimits, Envelope, RequestContext, Task, lenient};
use tokio::runtime::Handle;

use self::limiter::AudioLimiter;
use self::reply::{Stream, Verbose};
use self::request::{AudioRequest, refuse_other_models_fields};
use super::call::{MAX_BODY_BYTES, ids_of, read_context, receive_within};
use super::error::HttpResult;
use super::route::Route;
use super::target::Target;
use crate::models::Models;

pub use form::Recording;

pub const AUDIO_PATHS: [&str; 2] = ["/v1/audio/transcriptions", "/v1/audio/translations"];

struct AudioHandler {
    limits: AudioLimits,
    limiter: AudioLimiter,
}

pub fn routes(limits: AudioLimits) -> [Route; 2] {
    let audio = Arc::new(AudioHandler { limits, limiter: AudioLimiter::new(limits) });
    let route = |path, summary, translate| {
        let audio = audio.clone();
        let handler = move |State(models), request| async move { audio.answer(models, request, translate).await };
        Route::form(path, summary, handler)
            .with_id_prefix(id_prefix(translate))
            .takes::<AudioRequest>()
            .takes::<Envelope>()
            .gives::<Verbose>()
    };
    [
        route(AUDIO_PATHS[0], "Writes down what a recording says.", false),
        route(AUDIO_PATHS[1], "The same, in English.", true),
    ]
}

fn id_prefix(translate: bool) -> &'static str {
    if translate { "translate-" } else { "transcribe-" }
}

impl AudioHandler {
    async fn answer(&self, models: Arc<Models>, request: Request, translate: bool) -> HttpResult<Response> {
        let arrival = Instant::now();
        let (head, body) = request.into_parts();
        let limits = self.limits;
        let (body, reservation) =
            receive_within(&models, body, MAX_BODY_BYTES.saturating_add(limits.max_file_bytes)).await?;
        models.check_capacity()?;
        models.check_backlog(reservation.bytes())?;
        let read = move || Handle::current().block_on(form::read(&head, body.into())).map(|form| (form, head));
        let ((fields, file), head) = models.preprocessor.prepare(reservation.bytes(), read).await??;
        let Target(index) = Target::of(&models, &head, fields["model"].as_str())?;
        let mebibytes = limits.max_file_bytes as f64 / f64::from(1 << 20);
        let message =
            format!("The file is larger than the limit of {mebibytes} MiB. See VLLM_MAX_AUDIO_CLIP_FILESIZE_MB.");
        require(file.len() <= limits.max_file_bytes, "file", message)?;
        let asked: AudioRequest = lenient::read("body", &fields)?;
        refuse_other_models_fields(&fields)?;

        let (service, wake_guard) = models.admit_for(index, Task::Transcribe, ids_of(&head, &fields)).await?;
        let prefix = id_prefix(translate);
        let context =
            RequestContext { wake_guard, ..read_context(&service, &head.headers, &fields, (prefix, &[]), arrival)? };
        let mut request = asked.check(&service, translate, context.envelope.stream)?;
        let stream = context.envelope.stream.then(|| Stream::new(&service, &context, &asked, &mut request));

        let temperature = request.sampling.temperature;
        let upload_bytes = reservation.bytes().max(file.len());
        // From here on the audio limiter counts the upload.
        drop(reservation);
        let decoder = service.clone();
        let decoded = async {
            let permit = self.limiter.acquire(&service, upload_bytes).await?;
            let decode = move || {
                decoder.check_capacity()?;
                let sound = || tokenmill_audio::read(file.into(), limits.max_seconds).map_err(refuse_file);
                let job = decoder.speech()?.job(request, sound)?;
                Ok((limiter::shrink(permit, job.duration() / limits.max_seconds), job))
            };
            // A small file can hold much sound.
            models.preprocessor.prepare(usize::MAX, decode).await?
        };
        let (permit, job) = service.defer(&context, decoded).await?;
        log_recording(&service.options, &context.id, job.duration());
        let results = service.run(&service.speech()?.worker, &context, vec![job])?;
        let RequestContext { id, envelope, wake_guard, .. } = context;
        drop(wake_guard);
        let transcript = async move {
            let _permit = permit;
            let transcript = results.collect().await?.remove(0);
            if service.options.log_outputs {
                log_output(&service.options, &id, envelope.stream, &transcript.text(), transcript.finish_reason());
            }
            Ok(transcript)
        };
        match stream {
            Some(stream) => Ok(stream.respond(transcript)),
            None => Ok(reply::whole(transcript.await?, asked.response_format, temperature, translate)),
        }
    }
}

fn refuse_file(error: AudioError) -> ApiError {
    match error {
        AudioError::OutOfMemory(cause) => ApiError::out_of_memory(cause),
        AudioError::TooLong { .. } => {
            ApiError::invalid("file", format!("{error} See VLLM_MAX_AUDIO_DECODE_DURATION_S."))
        }
        _ => ApiError::invalid("file", error.to_string()),
    }
}
