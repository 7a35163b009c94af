//! Parses the JSON that clients send, within the limits of a [`Census`].

use serde_json::Value;
use tokenmill_text::Census;

use crate::error::{ApiError, ApiResult};
use crate::intake::Holding;

/// Values that take less are not worth a refusal for want of room.
const UNCOUNTED_BYTES: usize = 1 << 20;

/// Adds what the values take to the body's `holding`.
pub fn parse_body(text: &[u8], holding: &mut Holding) -> ApiResult<Value> {
    let mut census = Census::default();
    census.add_body(text).map_err(|limit| ApiError::malformed("body", limit))?;
    holding.grow(census.parsed_bytes().saturating_sub(UNCOUNTED_BYTES))?;
    serde_json::from_slice(text).map_err(|error| ApiError::malformed("body", format!("not valid JSON: {error}")))
}

/// JSON that came inside a string, or from an earlier request.
pub fn parse_inner<T: serde::de::DeserializeOwned>(param: &str, text: &str) -> ApiResult<T> {
    Census::default()
        .add(text.as_bytes())
        .map_err(|limit| ApiError::invalid(param, format!("In {param}, {limit}.")))?;
    serde_json::from_str(text).map_err(|error| ApiError::invalid(param, format!("{param} is not valid JSON: {error}")))
}
