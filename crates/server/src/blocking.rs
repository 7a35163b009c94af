//! Work that would stall the streams, if the threads that serve them did it.

use crate::error::{ApiError, ApiResult};

/// A panic in `work` fails this request alone.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::internal(format!("Internal error: {error}")))
}
