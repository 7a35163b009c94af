//! One model behind a validated interface: requests go in, and events come out. It knows nothing of HTTP.
//!
//! The server's dialects, the library and batches all make a [`Job`] here and read its [`Generation`], so they give the
//! same bits. [`observe`] has the metrics and the log lines.

pub mod blocking;
pub mod error;
pub mod lenient;
pub mod limits;
pub mod observe;
mod service;

pub use service::*;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of vLLM whose interface this is.
pub const VLLM_VERSION: &str = "0.36.0";

pub fn random_hex() -> String {
    format!("{:016x}", fastrand::u64(..))
}

pub fn unix_time() -> i64 {
    jiff::Timestamp::now().as_second()
}
