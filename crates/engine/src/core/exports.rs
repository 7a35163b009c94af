//! Copying the prefix cache to the disk.
//!
//! The engine first offers items by name, and copies only those that the disk lacks, as fast as it takes them. An item
//! that is evicted before its turn is lost, so a slow disk never holds up a step.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use tokenmill_scheduler::{CacheEntry, SequenceId};

use super::EngineCore;
use super::request_state::RequestState;
use crate::disk::{Extra, Item, Stamped, Store};
use crate::guard::guard_model;

/// They are carried out in order.
pub enum Export {
    Offered(Receiver<VecDeque<Stamped>>),
    Wanted(VecDeque<Stamped>),
    /// A wait for all earlier writes, after which a request that has ended may answer.
    Barrier(Option<Box<RequestState>>, Option<Receiver<()>>),
}

impl EngineCore {
    pub(super) fn store(&self) -> Option<Arc<Store>> {
        self.runner.as_ref()?.store.clone()
    }

    fn writable_store(&self) -> Option<Arc<Store>> {
        self.store().filter(|store| !store.options.is_read_only && !store.writer.is_stalled())
    }

    fn offer(&mut self, items: VecDeque<Stamped>, overwrites: bool) {
        if let Some(store) = self.writable_store().filter(|_| !items.is_empty()) {
            self.exports.push_back(if overwrites {
                Export::Wanted(items)
            } else {
                Export::Offered(store.touch(items))
            });
        }
    }

    /// Each entry comes with its request.
    pub(super) fn offer_entries(&mut self, entries: impl IntoIterator<Item = (u64, CacheEntry)>) {
        let (mut offered, mut forced) = (VecDeque::new(), VecDeque::new());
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
        let (request, size) = (&self.requests[&id.request], self.scheduler.config().block_size);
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
        while let Some(export) = self.exports.pop_front() {
            let (next, must_wait) = match export {
                Export::Offered(reply) => match reply.try_recv() {
                    Err(TryRecvError::Empty) => (Export::Offered(reply), true),
                    wanted => (Export::Wanted(wanted.unwrap_or_default()), false),
                },
                Export::Wanted(mut items) => {
                    while let Some(stamped) = items.pop_front_if(|_| store.can_write()) {
                        if let Some(bytes) = self.bytes_of(stamped.0, &store) {
                            store.write(stamped, bytes);
                        }
                    }
                    if items.is_empty() {
                        continue;
                    }
                    (Export::Wanted(items), true)
                }
                Export::Barrier(request, None) => (Export::Barrier(request, Some(store.flush())), true),
                Export::Barrier(request, Some(flushed)) if flushed.try_recv() == Err(TryRecvError::Empty) => {
                    (Export::Barrier(request, Some(flushed)), true)
                }
                passed => {
                    passed.end();
                    continue;
                }
            };
            self.exports.push_front(next);
            if must_wait {
                return;
            }
        }
    }

    /// Returns once the disk has all that it was offered, or has stalled.
    pub fn flush_exports(&mut self) {
        self.drain_journal();
        self.exports.push_back(Export::Barrier(None, None));
        self.advance_exports();
        while !self.exports.is_empty() {
            std::thread::sleep(Duration::from_millis(1));
            self.advance_exports();
        }
    }

    pub(super) fn drop_exports(&mut self) {
        self.exports.drain(..).for_each(Export::end);
    }

    fn bytes_of(&mut self, item: Item, store: &Store) -> Option<Vec<u8>> {
        match item {
            Item::Cache(entry) => {
                let (blocks, model) = (self.scheduler.blocks_of(entry)?, &mut self.runner.as_mut()?.model);
                let _reserved =
                    tokenmill_memory::reserve_unless_small(store.bytes_of(entry), "a block for the disk").ok()?;
                guard_model(|| model.export_blocks(blocks)).ok()
            }
            Item::Extra(key, Extra::Scores(_)) => self.score_cache.export(&key),
            Item::Extra(key, Extra::Experts) => self.expert_cache.export(&key),
        }
    }
}

impl Export {
    fn end(self) {
        if let Self::Barrier(Some(request), _) = self {
            request.answer();
        }
    }
}
