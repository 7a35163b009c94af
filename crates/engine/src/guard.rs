//! Keeping a panic with the work that it came from.

use tokenmill_common::catch_panic;

/// Turns a panic into its message.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_panic(work).map_err(|cause| format!("internal error: {cause}"))
}

/// For work whose failure changes no output. The panic hook logs it.
pub(crate) fn regardless(work: impl FnOnce()) {
    let _ = guarded(work);
}
