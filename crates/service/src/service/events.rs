//! A generation's events, on their way from the engine's thread to its reader.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokenmill_common::lock;
use tokenmill_engine::{Finish, PromptReport, SampleReport, Scores, Token};
use tokenmill_memory::Growth;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub enum Event {
    Prompt {
        index: usize,
        report: PromptReport,
        started: Instant,
    },
    Progress(PromptProgress),
    Piece(Piece),
    Preempted {
        choice: usize,
    },
    /// The last event of a reply that the memory budget has stopped.
    OutOfMemory(Box<tokenmill_memory::Error>),
}

/// How far a prefill has come, in llama.cpp's terms.
#[derive(Clone, Copy, serde::Serialize)]
pub struct PromptProgress {
    pub total: usize,
    pub cache: usize,
    /// With the cached tokens.
    pub processed: usize,
    pub time_ms: u128,
}

/// A choice's next token, its end, or both.
pub struct Piece {
    pub choice: usize,
    pub token: Option<Token>,
    pub text: String,
    pub finish: Option<Finish>,
    pub stop_string: Option<String>,
    pub at: Instant,
    /// With the end.
    pub report: Option<Box<SampleReport>>,
}

pub fn bytes_of_report(report: Option<&SampleReport>) -> usize {
    report.and_then(|report| report.routed_experts.as_ref()).map_or(0, |experts| size_of_val(&experts.ids[..]))
}

/// The bytes that a generation holds for its reader. The engine never waits for one, so whoever serves it bounds them.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

#[derive(Clone)]
pub struct Outbox {
    sender: UnboundedSender<Vec<Event>>,
    backlog: Backlog,
    growth: Arc<Mutex<Growth>>,
    is_closed: Arc<AtomicBool>,
}

pub struct Inbox {
    receiver: UnboundedReceiver<Vec<Event>>,
    pending: VecDeque<Event>,
    pub backlog: Backlog,
}

pub fn channel() -> (Outbox, Inbox) {
    let (sender, receiver) = unbounded_channel();
    let backlog = Backlog::default();
    let outbox = Outbox { sender, backlog: backlog.clone(), growth: Arc::default(), is_closed: Arc::default() };
    (outbox, Inbox { receiver, pending: VecDeque::new(), backlog })
}

fn alternatives(scores: &Scores) -> usize {
    size_of_val(&scores.top[..])
}

pub fn bytes_of(token: &Token) -> usize {
    size_of::<Token>() + token.scores.as_ref().map_or(0, alternatives)
}

impl Event {
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Prompt { report, .. } => {
                    report.scores.iter().flatten().map(|scores| size_of::<Scores>() + alternatives(scores)).sum()
                }
                Self::Piece(Piece { token, text, report, .. }) => {
                    text.capacity() + token.as_ref().map_or(0, bytes_of) + bytes_of_report(report.as_deref())
                }
                Self::Progress(_) | Self::Preempted { .. } | Self::OutOfMemory(_) => 0,
            }
    }
}

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes, Relaxed);
    }
}

impl Outbox {
    /// Whether the reply has failed, so that further tokens would be dropped.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub fn send(&self, mut events: Vec<Event>) {
        if self.is_closed() {
            return;
        }
        let held = self.backlog.bytes() + events.iter().map(Event::bytes).sum::<usize>();
        if let Err(error) = lock(&self.growth).grow_to(held, "a reply that has not been read yet") {
            self.is_closed.store(true, Relaxed);
            events = vec![Event::OutOfMemory(error.into())];
        }
        events.shrink_to_fit();
        self.backlog.add(events.iter().map(Event::bytes).sum());
        // A failed send needs nothing: dropping the reader has aborted the request.
        let _ = self.sender.send(events);
    }
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.receiver.is_empty()
    }

    /// `None` once the engine has let go of the request. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Event> {
        while self.pending.is_empty() {
            self.pending = self.receiver.recv().await?.into();
        }
        self.next_if(|_| true)
    }

    /// The next event, if it came together with the last and is wanted.
    pub fn next_if(&mut self, is_wanted: impl FnOnce(&Event) -> bool) -> Option<Event> {
        let event = self.pending.pop_front_if(|event| is_wanted(event))?;
        // A prompt's scores stay with the generation.
        if !matches!(event, Event::Prompt { .. }) {
            self.backlog.0.fetch_sub(event.bytes(), Relaxed);
        }
        Some(event)
    }
}
