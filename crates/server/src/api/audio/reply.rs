//! A transcript in each of the formats, or as server-sent events.

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokenmill_service::error::{ApiResult, ErrorResponse};
use tokenmill_service::{RequestContext, Service};
use tokenmill_speech::{SpeechRequest, Transcript};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::request::{AudioRequest, Format};
use crate::api::events::{Events, event_stream};

/// The format `json` has only `text` and `usage`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Transcript")]
pub struct Verbose {
    task: &'static str,
    /// The code of the language that was spoken.
    language: String,
    /// In seconds, as all times are.
    duration: f64,
    text: String,
    segments: Vec<Segment>,
    words: Option<Vec<Word>>,
    usage: Value,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TranscriptSegment")]
struct Segment {
    id: usize,
    seek: usize,
    start: f64,
    end: f64,
    text: String,
    tokens: Vec<u32>,
    temperature: f32,
    avg_logprob: f64,
    compression_ratio: f64,
    no_speech_prob: f64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TranscriptWord")]
struct Word {
    word: String,
    start: f64,
    end: f64,
}

pub fn whole(transcript: Transcript, format: Format, temperature: f32, translate: bool) -> Response {
    let text = transcript.text();
    let usage = json!({"type": "duration", "seconds": transcript.duration.ceil() as u64});
    match format {
        Format::Json => return Json(json!({"text": text, "usage": usage})).into_response(),
        Format::Text => return (text + "\n").into_response(),
        Format::Srt => return transcript.srt().into_response(),
        Format::Vtt => return transcript.vtt().into_response(),
        Format::VerboseJson => {}
    }
    let Transcript { language, duration, segments, words, .. } = transcript;
    let segments = segments.into_iter().enumerate().map(|(id, segment)| {
        let tokenmill_speech::Segment {
            seek,
            start,
            end,
            text,
            tokens,
            avg_logprob,
            compression_ratio,
            no_speech_prob,
        } = segment;
        Segment { id, seek, start, end, text, tokens, temperature, avg_logprob, compression_ratio, no_speech_prob }
    });
    let word = |tokenmill_speech::Word { word, start, end }| Word { word, start, end };
    let task = if translate { "translate" } else { "transcribe" };
    let words = words.map(|words| words.into_iter().map(word).collect());
    Json(Verbose { task, language, duration, text, segments: segments.collect(), words, usage }).into_response()
}

/// Each event is both one of vLLM's chunks and one of OpenAI's typed events, whose fields differ.
pub struct Stream {
    /// The fields that all chunks share.
    head: Value,
    /// Each window's text, and the usage so far.
    windows: UnboundedReceiver<(String, Value)>,
    final_usage: bool,
    continuous_usage: bool,
    keep_alive: Option<Duration>,
}

fn token_usage(Transcript { prompt_tokens: prompt, generated_tokens: generated, .. }: &Transcript) -> Value {
    json!({"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated})
}

impl Stream {
    /// Makes itself the request's listener.
    pub fn new(service: &Service, context: &RequestContext, asked: &AudioRequest, request: &mut SpeechRequest) -> Self {
        let (sender, windows) = unbounded_channel();
        request.listener = Some(Box::new(move |text, so_far| drop(sender.send((text, token_usage(so_far))))));
        let object = if request.translate { "translation.chunk" } else { "transcription.chunk" };
        let created = jiff::Timestamp::now().as_second();
        let forced = service.options.force_include_usage;
        Self {
            head: json!({"id": context.id, "object": object, "created": created, "model": service.name()}),
            windows,
            final_usage: asked.stream_include_usage || forced,
            continuous_usage: asked.stream_include_usage && asked.stream_continuous_usage_stats || forced,
            keep_alive: service.options.stream_keep_alive.filter(|interval| !interval.is_zero()),
        }
    }

    /// A client that hangs up drops `transcript`, which aborts the job.
    pub fn respond(self, transcript: impl Future<Output = ApiResult<Transcript>> + Send + 'static) -> Response {
        let writes = futures_util::stream::unfold(Some((self, Box::pin(transcript))), |state| async {
            let (mut stream, mut transcript) = state?;
            let mut events = Events::default();
            let silence = tokio::time::sleep(stream.keep_alive.unwrap_or_default());
            let mut goes_on = true;
            tokio::select! {
                biased;
                Some(window) = stream.windows.recv() => stream.delta(window, &mut events),
                outcome = &mut transcript => {
                    stream.end(outcome, &mut events);
                    goes_on = false;
                }
                () = silence, if stream.keep_alive.is_some() => events.keep_alive(),
            }
            Some((events, goes_on.then_some((stream, transcript))))
        });
        event_stream(writes)
    }

    fn chunk(&self, fields: Value, usage: Option<Value>, events: &mut Events) {
        let entries = [&self.head, &fields].into_iter().filter_map(Value::as_object).flatten();
        let entries = entries.map(|(name, value)| (name.clone(), value.clone()));
        events.data(Value::from_iter(entries.chain(usage.map(|usage| ("usage".into(), usage)))));
    }

    fn delta(&self, (text, usage): (String, Value), events: &mut Events) {
        let fields = json!({"choices": [{"delta": {"content": text}}], "type": "transcript.text.delta", "delta": text});
        self.chunk(fields, self.continuous_usage.then_some(usage), events);
    }

    fn end(&mut self, outcome: ApiResult<Transcript>, events: &mut Events) {
        while let Ok(window) = self.windows.try_recv() {
            self.delta(window, events);
        }
        match outcome {
            Ok(transcript) => {
                let reason = transcript.finish_reason();
                let choice = json!({"delta": {"content": ""}, "finish_reason": reason, "stop_reason": null});
                let fields = json!({"choices": [choice], "type": "transcript.text.done", "text": transcript.text()});
                self.chunk(fields, self.continuous_usage.then(|| token_usage(&transcript)), events);
                if self.final_usage {
                    self.chunk(json!({"choices": []}), Some(token_usage(&transcript)), events);
                }
            }
            Err(error) => events.data(ErrorResponse { error }),
        }
        events.done();
    }
}
