//! Parses the JSON that clients send, within the limits of a [`JsonStats`].

use serde_json::Value;
use tokenmill_common::files::decode_text;
use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_text::JsonStats;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::preprocessor::SHORT_BYTES;

/// The memory for all parsed bodies. A larger body takes all of it. Sizes round down to MiB, so most need no permit.
const PARSE_BUDGET_MIB: usize = 512;
static PARSE_BUDGET: Semaphore = Semaphore::const_new(PARSE_BUDGET_MIB);

/// To be kept for as long as the parsed values are.
pub type ParsePermit = Option<SemaphorePermit<'static>>;

pub async fn acquire_permit(parsed_bytes: usize) -> ParsePermit {
    match (parsed_bytes >> 20).min(PARSE_BUDGET_MIB) {
        0 => None,
        size => PARSE_BUDGET.acquire_many(size as u32).await.ok(),
    }
}

/// A body that is within the limits.
pub struct MeasuredBody {
    text: String,
    parsed_bytes: usize,
}

impl MeasuredBody {
    pub async fn body(bytes: Vec<u8>) -> ApiResult<Self> {
        let is_short = bytes.len() <= SHORT_BYTES;
        let count = move || {
            let _for_copy = tokenmill_memory::reserve_unless_small(bytes.len(), "a parsed body")?;
            let text =
                decode_text(&bytes).map_err(|error| ApiError::malformed("body", format!("not text: {error}")))?;
            let mut stats = JsonStats::default();
            stats.add_body(text.as_bytes()).map_err(|limit| ApiError::malformed("body", limit))?;
            Ok(Self { text, parsed_bytes: stats.parsed_bytes() })
        };
        if is_short { count() } else { off_thread(count).await? }
    }

    pub async fn acquire_permit(&self) -> ParsePermit {
        acquire_permit(self.parsed_bytes).await
    }

    /// The caller must hold a [`ParsePermit`].
    pub fn parse(&self) -> ApiResult<Value> {
        let _reserved = tokenmill_memory::reserve_unless_small(self.parsed_bytes, "a parsed body")?;
        serde_json::from_str(&self.text)
            .map_err(|error| ApiError::malformed("body", format!("not valid JSON: {error}")))
    }
}
