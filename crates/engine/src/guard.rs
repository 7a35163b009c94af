//! Keeping a panic with the work that it came from.

pub use tokenmill_common::guarded;

/// For work whose failure changes no output. The panic hook logs it.
pub(crate) fn regardless(work: impl FnOnce()) {
    let _ = guarded(work);
}
