//! Errors as clients see them.

use schemars::JsonSchema;
use serde::Serialize;
use tokenmill_engine::{Finish, Refusal};
use tokenmill_text::sandbox::Busy;

// vLLM's error bodies carry an HTTP status, with or without a server.
pub const BAD_REQUEST: u16 = 400;
pub const NOT_FOUND: u16 = 404;
pub const REQUEST_TIMEOUT: u16 = 408;
pub const TOO_MANY_REQUESTS: u16 = 429;
const CLIENT_CLOSED_REQUEST: u16 = 499;
pub const INTERNAL_SERVER_ERROR: u16 = 500;
pub const SERVICE_UNAVAILABLE: u16 = 503;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug, Serialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub message: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub param: Option<String>,
    /// The HTTP status.
    pub code: u16,
    /// The least length of a prompt that is too long, for a dialect that has its own words for that.
    #[serde(skip)]
    pub prompt_tokens: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorResponse {
    pub error: ApiError,
}

impl ApiError {
    pub fn new(status: impl Into<u16>, kind: &'static str, message: impl Into<String>) -> Self {
        Self { message: message.into(), kind, param: None, code: status.into(), prompt_tokens: None }
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    /// A value that is of the right type and cannot be used.
    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self::new(BAD_REQUEST, "BadRequestError", message).about(param)
    }

    /// A body that does not fit the schema.
    pub fn malformed(location: &str, cause: impl std::fmt::Display) -> Self {
        let message = format!("1 validation error:\n  {location}: {cause}");
        Self::new(BAD_REQUEST, "Bad Request", message).about(location)
    }

    pub fn unsupported(param: &str) -> Self {
        Self::invalid(param, format!("`{param}` is not supported by this server."))
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(NOT_FOUND, "NotFoundError", message)
    }

    pub fn late(message: impl Into<String>) -> Self {
        Self::new(REQUEST_TIMEOUT, "Request Timeout", message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(SERVICE_UNAVAILABLE, "Service Unavailable", message)
    }

    /// With nginx's status for a request that was given up. Clients would send it again after a 503.
    pub fn cancelled(message: impl Into<String>) -> Self {
        Self::new(CLIENT_CLOSED_REQUEST, "Aborted", message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(INTERNAL_SERVER_ERROR, "InternalServerError", message)
    }

    /// The request's own work went wrong.
    pub fn failed(cause: String) -> Self {
        Self::internal(format!("The request failed: {cause}"))
    }

    /// `None` unless the sample failed.
    pub(crate) fn of_finish(finish: &Finish) -> Option<Self> {
        match finish {
            Finish::Error(cause) => Some(Self::failed(cause.clone())),
            Finish::OutOfMemory(cause) => Some(Self::out_of_memory(cause)),
            Finish::Unsatisfiable(cause) => {
                Some(Self { param: None, ..Self::invalid("", format!("The request cannot be met: {cause}")) })
            }
            _ => None,
        }
    }

    pub fn out_of_memory(cause: impl std::fmt::Display) -> Self {
        Self::new(SERVICE_UNAVAILABLE, OUT_OF_MEMORY, format!("The request cannot be served now: {cause}."))
    }
}

pub fn require(valid: bool, param: &str, message: impl Into<String>) -> ApiResult<()> {
    if valid { Ok(()) } else { Err(ApiError::invalid(param, message)) }
}

/// For `map_err`: blames a field for an error and all of its causes.
pub fn blame(param: &str) -> impl Fn(anyhow::Error) -> ApiError {
    move |error| match error.downcast_ref::<Busy>() {
        Some(busy) => ApiError::unavailable(busy.to_string()),
        None => ApiError::invalid(param, format!("{error:#}")),
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid { param, message } => Self { param: param.map(Into::into), ..Self::invalid("", message) },
            Refusal::QueueFull { .. } | Refusal::Stopped => Self::unavailable(refusal.to_string()),
        }
    }
}

/// The `type` of an error that more memory would have avoided.
pub const OUT_OF_MEMORY: &str = "OutOfMemoryError";

impl From<tokenmill_memory::Error> for ApiError {
    fn from(error: tokenmill_memory::Error) -> Self {
        Self::out_of_memory(error)
    }
}
