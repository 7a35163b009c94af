//! From a line of the input to its line of the output.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use tokenmill_server::{AUDIO_PATHS, LocalApi, Recording};
use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{
    ApiError, ApiResult, BAD_REQUEST, ErrorResponse, INTERNAL_SERVER_ERROR, OUT_OF_MEMORY, SERVICE_UNAVAILABLE,
};
use tokenmill_service::{Service, Task};
use tokio::sync::Semaphore;

use super::BatchOptions;
use super::fields::{read_fields, salvage_id};
use super::input::{Line, MAX_LINE_BYTES};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A hash of the settings, a request and its place. By it a later run knows a record for its own.
pub fn record_id(settings: &str, line: &Line) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(blake3::hash(settings.as_bytes()).as_bytes()).update(&line.index.to_le_bytes());
    format!("vllm-{}", &hasher.update(line.bytes.as_deref().unwrap_or_default()).finalize().to_hex()[..16])
}

/// A record as it goes into the file.
pub struct Answer {
    pub text: Vec<u8>,
    /// The line's number, and what went wrong.
    pub failure: Option<(u64, String)>,
}

#[derive(Serialize)]
struct Record<'a> {
    /// First, so that even a record that was cut off can be told.
    id: &'a str,
    custom_id: Value,
    response: RecordedResponse<'a>,
    error: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u64>,
}

#[derive(Serialize)]
struct RecordedResponse<'a> {
    status_code: u16,
    request_id: String,
    body: Option<&'a RawValue>,
}

/// The status, and the body or the error.
type Outcome = (u16, Result<Box<RawValue>, Value>);

pub struct Answerer {
    pub service: Arc<Service>,
    pub api: LocalApi,
    pub options: BatchOptions,
    /// Ends each `request_id`, so that a later run notices other weights.
    pub model: String,
    pub recordings: Semaphore,
}

impl Answerer {
    /// Fails only if the engine does.
    pub async fn answer(&self, line: Line) -> Result<Answer> {
        let id = record_id(&self.options.settings, &line);
        let mut custom_id = Value::Null;
        let (status, outcome) = match self.request(&line, &mut custom_id) {
            Ok((url, body)) if AUDIO_PATHS.contains(&&*url) => self.send_recording(&url, body).await?,
            Ok((url, body)) => self.send(&url, body, None).await?,
            Err(cause) => {
                let message = format!("Line {} {cause}.", line.number);
                let error = ApiError::new(BAD_REQUEST, "BadRequestError", message);
                (BAD_REQUEST, Err(json!(ErrorResponse { error })))
            }
        };
        let body = outcome.as_deref().ok();
        let error = outcome.as_ref().err();
        let request_id = format!("{}-{}", id.replace("vllm-", "vllm-batch-"), self.model);
        let response = RecordedResponse { status_code: status, request_id, body };
        let mut text =
            serde_json::to_vec(&Record { id: &id, custom_id, response, error, line: error.map(|_| line.number) })?;
        text.push(b'\n');
        let message = |error: &Value| error.pointer("/error/message").unwrap_or(error).as_str().map(str::to_owned);
        Ok(Answer { text, failure: error.map(|error| (line.number, message(error).unwrap_or_default())) })
    }

    /// The URL and the body, or the rest of a sentence that starts with the line.
    fn request(&self, line: &Line, custom_id: &mut Value) -> Result<(String, Map<String, Value>), String> {
        let bytes = line.bytes.as_ref().ok_or_else(|| format!("has more than {} MiB", MAX_LINE_BYTES >> 20))?;
        let mut fields = read_fields(bytes).inspect_err(|_| *custom_id = salvage_id(bytes))?;
        let mut take = |name| fields.remove(name).unwrap_or_default();
        *custom_id = take("custom_id");
        if !(custom_id.is_string() || custom_id.is_number()) {
            return Err("needs a string as its `custom_id`".into());
        }
        let method = take("method");
        if !(method.is_null() || method.as_str().is_some_and(|method| method.eq_ignore_ascii_case("POST"))) {
            return Err("needs POST as its `method`".into());
        }
        let Value::String(url) = take("url") else { return Err("needs a `url`, such as /v1/chat/completions".into()) };
        let Value::Object(mut body) = take("body") else { return Err("needs an object as its `body`".into()) };
        if let Some(seed) = self.options.seed {
            seed_by_place(&mut body, seed, line.index);
        }
        Ok((url, body))
    }

    async fn send_recording(&self, url: &str, mut body: Map<String, Value>) -> Result<Outcome> {
        let _held = self.recordings.acquire().await?;
        match self.recording(body.remove("file_url")).await {
            Ok(recording) => self.send(url, body, Some(recording)).await,
            Err(error) => Ok((BAD_REQUEST, Err(json!(ErrorResponse { error })))),
        }
    }

    async fn recording(&self, file_url: Option<Value>) -> ApiResult<Recording> {
        self.service.require(Task::Transcribe)?;
        let Some(Value::String(url)) = file_url else {
            return Err(ApiError::invalid("file_url", "In a batch, the recording is named by a string in `file_url`."));
        };
        let media = self.service.options.media.clone();
        let limit = self.service.options.audio.max_file_bytes;
        let file = off_thread(move || media.read(&url, limit, None)).await?;
        let refuse = |error| ApiError::invalid("file_url", format!("Cannot read `file_url`: {error:#}."));
        file.map(|file| Recording(file.into())).map_err(refuse)
    }

    async fn send(&self, url: &str, body: Map<String, Value>, recording: Option<Recording>) -> Result<Outcome> {
        let body = Value::Object(body).to_string();
        let refuse = |cause: String| Ok((BAD_REQUEST, Err(cause.into())));
        let mut pause = FIRST_PAUSE;
        loop {
            let Some(response) = self.api.post(url, body.clone().into(), recording.clone()).await else {
                return refuse(format!("The URL {url} is not supported in a batch. Try /v1/chat/completions."));
            };
            if response.is_stream() {
                return refuse("A request in a batch cannot stream.".into());
            }
            if response.content_type() == "application/octet-stream" {
                return refuse(
                    "A batch's results are JSON, and cannot be bytes. Set encoding_format to base64.".into(),
                );
            }
            let status = response.status();
            if status >= INTERNAL_SERVER_ERROR {
                // An engine that is dying has gone by then, and a full queue may have room.
                tokio::time::sleep(pause).await;
                ensure!(self.service.lifecycle().is_healthy(Duration::MAX), "the engine has stopped");
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            let is_json = response.content_type() == "application/json";
            let reply = response.bytes().await?;
            let json: Box<RawValue> =
                if is_json { serde_json::from_slice(&reply)? } else { to_raw_value(&String::from_utf8_lossy(&reply))? };
            if (200..300).contains(&status) {
                return Ok((status, Ok(json)));
            }
            let error: Value = serde_json::from_str(json.get())?;
            // A queue empties in the end, but a request may be too large for memory even alone.
            let never_fits = error["error"]["type"] == OUT_OF_MEMORY && pause == LONGEST_PAUSE;
            if status != SERVICE_UNAVAILABLE || never_fits {
                return Ok((status, Err(error)));
            }
        }
    }
}

/// The engine hands out seeds in the order of arrival, which differs from run to run.
fn seed_by_place(body: &mut Map<String, Value>, seed: u64, index: u64) {
    let fields = match body.get_mut("sampling_params") {
        Some(Value::Object(nested)) => nested,
        _ => body,
    };
    if fields.get("seed").is_none_or(|seed| seed.is_null() || seed.as_f64() == Some(-1.0)) {
        let hash = blake3::hash([seed, index].map(u64::to_le_bytes).as_flattened());
        fields.insert("seed".into(), i64::from_le_bytes(hash.as_bytes().as_chunks().0[0]).into());
    }
}
