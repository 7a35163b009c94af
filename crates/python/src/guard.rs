//! Running Rust for Python: without the GIL, open to Ctrl-C, and with a panic as an ordinary exception.

use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tokenmill::Error;
use tokenmill_common::{catch_panic, lock};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::Invalid { .. } => PyValueError::new_err(error.to_string()),
        Error::Failed(message) => PyRuntimeError::new_err(message),
    }
}

pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::Invalid { param: None, message: format!("{cause:#}") }
}

/// PyO3's own exception for a panic is no `Exception`, and so would pass through a program's handlers and end it.
fn caught<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_panic(work).map_err(|cause| Error::Failed(format!("internal error: {cause}")))?
}

pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    py.detach(|| caught(work)).map_err(exception)
}

/// For work that may take long. After Ctrl-C it runs on to its end, and its result is dropped.
pub fn interruptible<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    std::thread::Builder::new().name("python".into()).spawn(move || drop(sender.send(caught(work))))?;
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| lock(&receiver).recv_timeout(SIGNAL_INTERVAL)) {
            Ok(result) => return result.map_err(exception),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(PyRuntimeError::new_err("internal error: no result")),
        }
    }
}

/// No input is known to cause a panic, so the tests call this.
#[pyfunction]
pub fn panic_on_purpose(py: Python, on_a_thread: bool) -> PyResult<()> {
    let work = || panic!("on purpose");
    if on_a_thread { interruptible(py, work) } else { detached(py, work) }
}
