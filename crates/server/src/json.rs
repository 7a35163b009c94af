//! Parses the JSON that clients send, within the limits of a [`Census`].

use serde_json::Value;
use tokenmill_model::files::decode_text;
use tokenmill_text::Census;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::blocking::off_thread;
use crate::error::{ApiError, ApiResult};

/// Parsed bodies take this much in all, or else one takes it alone. Each counts in whole MiB, so most count nothing.
const ROOM_MIB: usize = 512;
static ROOM: Semaphore = Semaphore::const_new(ROOM_MIB);
/// A body up to this size is counted in less time than it takes to wake a thread.
const SHORT_BYTES: usize = 16 << 10;

/// To be kept for as long as the parsed values are.
pub type Room = Option<SemaphorePermit<'static>>;

pub async fn wait_for_room(parsed_bytes: usize) -> Room {
    match (parsed_bytes >> 20).min(ROOM_MIB) {
        0 => None,
        size => ROOM.acquire_many(size as u32).await.ok(),
    }
}

/// A body that is within the limits, and for whose values there is room.
pub struct Counted(String, Room);

impl Counted {
    pub async fn body(bytes: Vec<u8>) -> ApiResult<Self> {
        let is_short = bytes.len() <= SHORT_BYTES;
        let count = move || {
            let text = decode_text(bytes).map_err(|error| ApiError::malformed("body", format!("not text: {error}")))?;
            let mut census = Census::default();
            census.add_body(text.as_bytes()).map_err(|limit| ApiError::malformed("body", limit))?;
            ApiResult::Ok((text, census.parsed_bytes()))
        };
        let (text, parsed_bytes) = if is_short { count()? } else { off_thread(count).await?? };
        Ok(Self(text, wait_for_room(parsed_bytes).await))
    }

    pub fn parse(self) -> ApiResult<(Value, Room)> {
        let refuse = |error| ApiError::malformed("body", format!("not valid JSON: {error}"));
        Ok((serde_json::from_str(&self.0).map_err(refuse)?, self.1))
    }
}

/// JSON that came inside a string, or from an earlier request.
pub fn parse_inner<T: serde::de::DeserializeOwned>(param: &str, text: &str) -> ApiResult<T> {
    Census::default()
        .add(text.as_bytes())
        .map_err(|limit| ApiError::invalid(param, format!("In {param}, {limit}.")))?;
    serde_json::from_str(text).map_err(|error| ApiError::invalid(param, format!("{param} is not valid JSON: {error}")))
}
