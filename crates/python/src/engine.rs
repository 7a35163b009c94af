//! A model and its one session.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenmill::{ContentFormat, Error, Llm, Options, PauseMode, Prompt, Request, Session, Tokenizer};
use tokenmill_common::lock;

use crate::guard::{detached, exception, interruptible, invalid};
use crate::mailbox::Mailbox;
use crate::output::{Update, update};
use crate::pooling::{self, CheckedPooling, Values};

/// So that Python soon gets to its signals and its other tasks.
const LONGEST_POLL: Duration = Duration::from_millis(5);

#[pyclass(frozen, module = "tokenmill._native")]
pub struct Engine {
    /// `None` once it is shut down.
    loaded: Mutex<Option<(Llm, Session)>>,
    mailbox: Arc<Mailbox>,
    /// A forked child has none of the threads.
    process: u32,
}

#[pyclass(frozen, module = "tokenmill._native")]
pub struct Checked(Mutex<Option<tokenmill::Checked>>);

/// Through a `Value`, so that numbers are rounded exactly as the server rounds them.
fn read<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_path_to_error::deserialize(serde_json::from_slice::<Value>(json).map_err(invalid)?).map_err(invalid)
}

impl Engine {
    fn with<T>(&self, work: impl FnOnce(&Llm, &mut Session) -> T) -> Result<T, Error> {
        if self.process != std::process::id() {
            return Err(Error::Failed(
                "This model was loaded before a fork. Load it in the process that uses it.".into(),
            ));
        }
        let mut loaded = lock(&self.loaded);
        let (llm, session) = loaded.as_mut().ok_or(Error::Failed("The engine has been shut down.".into()))?;
        Ok(work(llm, session))
    }

    fn llm(&self) -> Result<Llm, Error> {
        self.with(|llm, _| llm.clone())
    }

    fn quickly<T: Send>(&self, py: Python, work: impl FnOnce(Llm) -> Result<T, Error> + Send) -> PyResult<T> {
        detached(py, || work(self.llm()?))
    }

    fn slowly<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(Llm) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let llm = self.quickly(py, Ok)?;
        interruptible(py, || work(llm))
    }

    fn with_tokenizer<T: Send>(&self, py: Python, work: impl FnOnce(&Tokenizer) -> T + Send) -> PyResult<T> {
        self.quickly(py, |llm| Ok(work(llm.tokenizer().ok_or(invalid("skip_tokenizer_init left no tokenizer."))?)))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn load(py: Python, model: &str, settings: &[u8], log_statistics: bool) -> PyResult<Self> {
        let settings: Map<String, Value> = read(settings).map_err(exception)?;
        let options =
            settings.into_iter().fold(Options::new(model), |options, (flag, value)| options.set(&flag, value));
        let loaded = interruptible(py, move || {
            let llm = options.print_log().load().map_err(invalid)?;
            if log_statistics {
                llm.log_statistics();
            }
            Ok((llm.clone(), llm.session()))
        })?;
        Ok(Self { loaded: Mutex::new(Some(loaded)), mailbox: Arc::new(Mailbox::new()?), process: std::process::id() })
    }

    /// Facts that never change, as JSON.
    fn describe(&self, py: Python) -> PyResult<String> {
        self.quickly(py, |llm| {
            // As text, 0.7 stays 0.7. A `Value` would widen it to 0.699999988.
            let defaults = serde_json::to_vec(llm.sampling_defaults()).map_err(invalid)?;
            let facts = json!({
                "max_model_len": llm.limits().max_model_len,
                "sampling_defaults": read::<Value>(&defaults)?,
                "tokenizer_size": llm.tokenizer().map(|tokenizer| tokenizer.size()),
                "special_tokens": llm.special_tokens(),
                "chat_template": llm.chat_template(),
            });
            Ok(facts.to_string())
        })
    }

    fn check(&self, py: Python, request: &[u8], content_format: &str) -> PyResult<Checked> {
        self.quickly(py, |llm| {
            let mut request: Request = read(request)?;
            if let Prompt::Chat(chat) = &mut request.prompt {
                chat.content_format = match content_format {
                    "string" => Some(ContentFormat::String),
                    "openai" => Some(ContentFormat::Parts),
                    _ => None,
                };
            }
            Ok(Checked(Mutex::new(Some(llm.check(request)?))))
        })
    }

    /// Returns the first request's id. The others follow it.
    fn start(&self, py: Python, requests: Vec<Py<Checked>>) -> PyResult<u64> {
        let taken: Option<Vec<_>> = requests.iter().map(|request| lock(&request.get().0).take()).collect();
        detached(py, || {
            let requests = taken.ok_or(invalid("A request can only start once."))?;
            let ids = self.with(|_, session| session.start(requests))?;
            // Only a poll makes their outputs ring.
            self.mailbox.ring();
            Ok(ids.start)
        })
    }

    fn check_pooling(&self, py: Python, request: &[u8]) -> PyResult<CheckedPooling> {
        self.quickly(py, |llm| Ok(CheckedPooling(Mutex::new(Some(llm.check_pooling(read(request)?)?)))))
    }

    /// Runs the requests together, and returns each input's token ids and result.
    fn pool(&self, py: Python, requests: Vec<Py<CheckedPooling>>) -> PyResult<Vec<(Vec<u32>, Values)>> {
        let taken: Option<Vec<_>> = requests.iter().map(|request| lock(&request.get().0).take()).collect();
        let pooled =
            self.slowly(py, |llm| llm.pool_checked(taken.ok_or(invalid("A request can only start once."))?))?;
        Ok(pooled.into_iter().map(pooling::result).collect())
    }

    fn abort(&self, py: Python, ids: BTreeSet<u64>) -> PyResult<()> {
        detached(py, || self.with(|_, session| session.abort(&ids)).map(|()| self.mailbox.ring()))
    }

    /// Aborts every request, and gives no further output of any.
    fn clear(&self, py: Python) -> PyResult<()> {
        detached(py, || self.with(|llm, session| *session = llm.session()))
    }

    /// Readable when [`Self::poll`] may have something.
    fn fileno(&self) -> RawFd {
        self.mailbox.descriptor()
    }

    /// The outputs that have come, and the steps' records as JSON if there are any. It never waits.
    fn poll(&self, py: Python) -> PyResult<(Vec<Update>, Option<String>)> {
        detached(py, || {
            let (waker, began, mut updates) = (Waker::from(self.mailbox.clone()), Instant::now(), Vec::new());
            self.with(|llm, session| {
                self.mailbox.silence();
                while let Poll::Ready(Some(output)) = session.poll_next(&mut Context::from_waker(&waker)) {
                    updates.push(update(output, llm.tokenizer().map(|tokenizer| &**tokenizer)));
                    if began.elapsed() > LONGEST_POLL {
                        return self.mailbox.ring();
                    }
                }
            })?;
            // After the outputs, so that none comes before the record of its step.
            let steps = self.mailbox.take_steps();
            Ok((updates, (!steps.is_empty()).then(|| json!(steps).to_string())))
        })
    }

    fn record_steps(&self, py: Python) -> PyResult<()> {
        let mailbox = self.mailbox.clone();
        let post = move |step| {
            mailbox.post(step);
            ControlFlow::Continue(())
        };
        self.quickly(py, |llm| Ok(llm.service().on_step(post)?))
    }

    fn load_adapter(&self, py: Python, name: String, folder: PathBuf) -> PyResult<()> {
        self.slowly(py, move |llm| llm.load_adapter(&name, folder))
    }

    fn unload_adapter(&self, py: Python, name: &str) -> PyResult<()> {
        self.quickly(py, |llm| llm.unload_adapter(name))
    }

    fn reset_prefix_cache(&self, py: Python, clears_disk: bool) -> PyResult<()> {
        self.quickly(py, |llm| if clears_disk { llm.reset_prefix_cache() } else { llm.reset_prefix_cache_in_memory() })
    }

    fn sleep(&self, py: Python, level: u8, mode: &str) -> PyResult<()> {
        let mode = match mode {
            "wait" => PauseMode::Wait,
            "keep" => PauseMode::Keep,
            _ => PauseMode::Abort,
        };
        if mode != PauseMode::Keep {
            detached(py, || self.with(|_, session| session.submit_all()).map(|()| self.mailbox.ring()))?;
        }
        self.slowly(py, move |llm| llm.sleep(level, mode))
    }

    fn wake(&self, py: Python) -> PyResult<()> {
        self.slowly(py, |llm| llm.wake())
    }

    fn is_sleeping(&self, py: Python) -> PyResult<bool> {
        self.quickly(py, |llm| Ok(llm.is_sleeping()))
    }

    fn check_health(&self, py: Python) -> PyResult<()> {
        self.quickly(py, |llm| llm.check_health())
    }

    fn metrics(&self, py: Python) -> PyResult<String> {
        self.quickly(py, |llm| llm.metrics())
    }

    fn render(&self, py: Python, chat: &[u8]) -> PyResult<String> {
        self.quickly(py, |llm| llm.render(read(chat)?))
    }

    fn encode(&self, py: Python, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let ids = self.with_tokenizer(py, |tokenizer| tokenizer.encode(text, add_special_tokens))?;
        ids.map_err(|error| exception(invalid(error)))
    }

    fn decode(&self, py: Python, mut ids: Vec<u32>, skip_special_tokens: bool) -> PyResult<String> {
        self.with_tokenizer(py, |tokenizer| {
            ids.retain(|&id| !(skip_special_tokens && tokenizer.is_special(id)));
            tokenizer.decode(&ids)
        })
    }

    fn spelling_of(&self, py: Python, id: u32) -> PyResult<Option<String>> {
        self.with_tokenizer(py, |tokenizer| tokenizer.spelling_of(id))
    }

    fn id_of(&self, py: Python, spelling: &str) -> PyResult<Option<u32>> {
        self.with_tokenizer(py, |tokenizer| tokenizer.id_of(spelling))
    }

    /// Aborts what runs, waits for the step in progress, and frees the model.
    fn shutdown(&self, py: Python) -> PyResult<()> {
        detached(py, || {
            self.release();
            Ok(())
        })
    }
}

impl Engine {
    fn release(&self) {
        if self.process == std::process::id() {
            drop(lock(&self.loaded).take());
            self.mailbox.ring();
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.release();
        // What is left belongs to a forked child, which would wait for ever for threads that it lacks.
        std::mem::forget(std::mem::take(&mut self.loaded));
    }
}
