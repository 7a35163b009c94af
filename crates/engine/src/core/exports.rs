//! Copying the prefix cache to the disk.
//!
//! The engine first offers items by name, and copies only those that the disk lacks, as fast as it takes them. An item
//! that is evicted before its turn is lost, so a slow disk never holds up a step.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use tokenmill_scheduler::{CacheEntry, SequenceId};

use super::EngineCore;
use super::request_state::RequestState;
use crate::disk::{Extra, Item, Stamped, Store};
use crate::guard::guard_model;

/// How long a stop, a sleep or a weight update waits for a slow disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub struct Exports {
    /// They are carried out in order.
    queue: VecDeque<Export>,
    /// Barriers whose earlier writes are all with the disk's thread.
    flushing: VecDeque<(Option<Box<RequestState>>, Receiver<()>)>,
    /// What was written since the last offer was answered, so that requests with one prefix write it once.
    written: HashSet<Item>,
}

enum Export {
    Offered(Receiver<VecDeque<Stamped>>),
    Wanted {
        items: VecDeque<Stamped>,
        overwrites: bool,
    },
    /// A wait for all earlier writes, after which a request that has ended may answer.
    Barrier(Option<Box<RequestState>>),
}

impl Exports {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.flushing.is_empty()
    }

    pub fn answer_once_written(&mut self, request: RequestState) {
        self.queue.push_back(Export::Barrier(Some(request.into())));
    }

    fn answer_flushed(&mut self) {
        let is_done = |(_, flushed): &mut (_, Receiver<()>)| flushed.try_recv() != Err(TryRecvError::Empty);
        while let Some((request, _)) = self.flushing.pop_front_if(is_done) {
            if let Some(request) = request {
                request.answer();
            }
        }
    }
}

impl EngineCore {
    pub(super) fn store(&self) -> Option<Arc<Store>> {
        self.runner.as_ref()?.store.clone()
    }

    fn writable_store(&self) -> Option<Arc<Store>> {
        self.store().filter(|store| store.is_writable())
    }

    fn offer(&mut self, items: VecDeque<Stamped>, overwrites: bool) {
        if let Some(store) = self.writable_store().filter(|_| !items.is_empty()) {
            self.exports.queue.push_back(if overwrites {
                Export::Wanted { items, overwrites }
            } else {
                Export::Offered(store.touch(items))
            });
        }
    }

    /// Each entry comes with its request.
    pub(super) fn offer_entries(&mut self, entries: impl IntoIterator<Item = (u64, CacheEntry)>) {
        let mut offered = VecDeque::new();
        let mut forced = VecDeque::new();
        for (id, entry) in entries {
            if let Some(request) = self.requests.get(&id).filter(|request| request.is_storable) {
                let items = if request.overwrites_files { &mut forced } else { &mut offered };
                items.push_back((Item::Cache(entry), request.time_of_use(entry.index)));
            }
        }
        self.offer(offered, false);
        self.offer(forced, true);
    }

    /// What was just computed replaces a file, which may have fewer alternatives.
    pub(super) fn offer_extras(&mut self, id: SequenceId, extra: Extra, blocks: Range<usize>, is_new: bool) {
        let request = &self.requests[&id.request];
        let keys = self.scheduler.sequence(id).keys().iter().enumerate().take(blocks.end).skip(blocks.start);
        let items = keys.map(|(index, &key)| (Item::Extra(key, extra), request.time_of_use(index)));
        if request.is_storable {
            self.offer(items.collect(), is_new);
        }
    }

    /// Keeps what a sequence found in the cache on the disk too, and recently used.
    pub(super) fn offer_hit(&mut self, id: SequenceId) {
        let entries = self.scheduler.cached_entries(id);
        self.offer_entries(entries.into_iter().map(|entry| (id.request, entry)));
        let request = &self.requests[&id.request];
        let size = self.scheduler.config().block_size;
        let scored = 0..(request.prompt_scores.len() + 1) / size;
        let routed = 0..request.positions_with_experts(id.sample).unwrap_or(0) / size;
        self.offer_extras(id, Extra::Scores(self.logprobs_mode), scored, false);
        self.offer_extras(id, Extra::Experts, routed, false);
    }

    /// Copies what the disk is ready for, and waits for nothing.
    pub(super) fn advance_exports(&mut self) {
        let Some(store) = self.writable_store().filter(|_| !self.exports.is_empty()) else {
            return self.drop_exports();
        };
        // A step may have run on weights whose file was being overwritten.
        if !self.has_intact_weights() {
            return self.drop_exports();
        }
        self.exports.answer_flushed();
        while let Some(export) = self.exports.queue.pop_front() {
            let (next, must_wait) = match export {
                Export::Offered(reply) => match reply.try_recv() {
                    Err(TryRecvError::Empty) => (Export::Offered(reply), true),
                    wanted => (Export::Wanted { items: wanted.unwrap_or_default(), overwrites: false }, false),
                },
                Export::Wanted { mut items, overwrites } => {
                    while let Some(stamped) = items.pop_front_if(|_| store.can_write()) {
                        let is_due = overwrites || !self.exports.written.contains(&stamped.0);
                        if let Some(bytes) = is_due.then(|| self.bytes_of(stamped.0, &store)).flatten() {
                            self.exports.written.insert(stamped.0);
                            store.write(stamped, bytes);
                        }
                    }
                    if items.is_empty() {
                        continue;
                    }
                    (Export::Wanted { items, overwrites }, true)
                }
                Export::Barrier(request) => {
                    self.exports.flushing.push_back((request, store.flush()));
                    continue;
                }
            };
            self.exports.queue.push_front(next);
            if must_wait {
                break;
            }
        }
        // A later offer reaches the disk's thread after these writes, and so finds their files.
        if self.exports.queue.is_empty() || self.exports.written.len() > MAX_REMEMBERED {
            self.exports.written.clear();
        }
    }

    /// Returns once the disk has all that it was offered, or has failed, stalled or taken too long.
    pub fn flush_exports(&mut self) {
        let began = Instant::now();
        self.drain_journal();
        self.exports.queue.push_back(Export::Barrier(None));
        self.advance_exports();
        while !self.exports.is_empty() && began.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
            self.advance_exports();
        }
        self.drop_exports();
    }

    pub(super) fn drop_exports(&mut self) {
        let Exports { queue, flushing, .. } = std::mem::take(&mut self.exports);
        let queued = queue.into_iter().map(|export| if let Export::Barrier(request) = export { request } else { None });
        for request in flushing.into_iter().map(|barrier| barrier.0).chain(queued).flatten() {
            request.answer();
        }
    }

    fn bytes_of(&mut self, item: Item, store: &Store) -> Option<Vec<u8>> {
        match item {
            Item::Cache(entry) => {
                let blocks = self.scheduler.blocks_of(entry)?;
                let model = &mut self.runner.as_mut()?.model;
                let _reserved =
                    tokenmill_memory::reserve_unless_small(store.bytes_of(entry), "a block for the disk").ok()?;
                guard_model(|| model.export_blocks(blocks)).ok()
            }
            Item::Extra(key, Extra::Scores(_)) => self.score_cache.export(&key),
            Item::Extra(key, Extra::Experts) => self.expert_cache.export(&key),
        }
    }
}
