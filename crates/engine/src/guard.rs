//! Keeping a panic with the work that it came from.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Turns a panic into its message.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        format!("internal error: {}", text.unwrap_or("a panic"))
    })
}

/// For work whose failure changes no output. The panic hook logs it.
pub(crate) fn regardless(work: impl FnOnce()) {
    let _ = guarded(work);
}
