//! What goes to services that the operator names. Each has a thread of its own, so a slow one delays no request.

mod event_format;
mod events;
mod traces;
mod zmtp;

pub use events::{EventOptions, EventPublisher};
use tokio::runtime::{Builder, Runtime};
pub use traces::{RequestSpan, TraceHeaders, Tracer};

/// Unlike a bare runtime, it may be made and dropped in async code.
struct Background(Option<Runtime>);

impl Background {
    fn start(name: &str) -> std::io::Result<Self> {
        Ok(Self(Some(Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build()?)))
    }

    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("only dropping takes it")
    }

    fn wait_for<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> anyhow::Result<T> {
        let (sender, result) = std::sync::mpsc::channel();
        self.runtime().spawn(async move { _ = sender.send(work.await) });
        Ok(result.recv()?)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
