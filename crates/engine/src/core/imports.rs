//! Lengthening the cache hits of new sequences from the disk. Each is paused meanwhile, and the others run on.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokenmill_scheduler::{CacheEntry, Part, SequenceId};

use super::EngineCore;
use super::runner::model;
use crate::disk::{BUFFER_BYTES, Extra, Found, Query, Store};
use crate::guard::guard_model;

/// How long a step waits for the disk. A lookup seldom takes longer, and so seldom costs its sequence a step.
const WAIT: Duration = Duration::from_millis(1);

pub struct Import {
    id: SequenceId,
    /// Whether its hit counts as the request's, and is not one after a preemption.
    is_first: bool,
    lookup: Option<Receiver<Found>>,
    unread: VecDeque<CacheEntry>,
    reads: VecDeque<(CacheEntry, Receiver<Option<Vec<u8>>>)>,
}

impl EngineCore {
    /// For a sequence that was just admitted.
    pub(super) fn begin_import(&mut self, id: SequenceId, is_first: bool) {
        let request = &self.requests[&id.request];
        let Some(store) = self.store().filter(|store| request.is_storable && store.can_read()) else { return };
        let config = self.scheduler.config();
        let is_essential =
            |entry: &CacheEntry| matches!(entry.part, Part::Keys(group) if config.windows[group].is_none());
        let entries = self.scheduler.missing_entries(id).into_iter().map(|entry| (entry, is_essential(&entry)));
        let keys = self.scheduler.sequence(id).keys();
        let from = |position: usize| keys.get(position / config.block_size..).unwrap_or_default().to_vec();
        let scores = request.first_unscored().map(|position| (Extra::Scores(self.logprobs_mode), from(position + 1)));
        let experts = request.positions_with_experts(id.sample).map(|known| (Extra::Experts, from(known)));
        let extras = scores.into_iter().chain(experts).filter(|(_, keys)| !keys.is_empty());
        let query = Query { entries: entries.collect(), extras: extras.collect() };
        if query.entries.is_empty() && query.extras.is_empty() {
            return self.offer_hit(id);
        }
        self.scheduler.pause(id);
        let (unread, reads) = Default::default();
        self.imports.push(Import { id, is_first, lookup: Some(store.find(query)), unread, reads });
    }

    /// Forgets the imports of sequences that have ended or were preempted.
    pub(super) fn drop_stale_imports(&mut self) {
        self.imports.retain(|import| self.scheduler.is_paused(import.id));
    }

    pub(super) fn advance_imports(&mut self) {
        self.drop_stale_imports();
        let Some(store) = self.store().filter(|_| !self.imports.is_empty()) else { return };
        let deadline = Instant::now() + WAIT;
        let buffer_bytes = BUFFER_BYTES / self.imports.len();
        for mut import in std::mem::take(&mut self.imports) {
            if self.receive(&mut import, deadline) && store.can_read() {
                import.read_ahead(&store, buffer_bytes);
                self.imports.push(import);
            } else {
                self.end_import(&import);
            }
        }
    }

    pub(super) fn end_imports(&mut self) {
        self.drop_stale_imports();
        for import in std::mem::take(&mut self.imports) {
            self.end_import(&import);
        }
    }

    /// Takes what has arrived, and tells whether more is to come.
    fn receive(&mut self, import: &mut Import, deadline: Instant) -> bool {
        let time_left = || deadline.saturating_duration_since(Instant::now());
        if let Some(lookup) = &import.lookup {
            let found = match lookup.recv_timeout(time_left()) {
                Err(RecvTimeoutError::Timeout) => return true,
                found => found.unwrap_or_default(),
            };
            for (key, extra, bytes) in found.extras {
                match extra {
                    Extra::Scores(_) => self.score_cache.import(key, &bytes),
                    Extra::Experts => self.expert_cache.import(key, &bytes),
                }
            }
            self.limit_reuse(import.id);
            import.unread = self.scheduler.plan_import(import.id, |entry| found.entries.contains(&entry)).into();
            import.lookup = None;
        }
        while let Some((entry, read)) = import.reads.front() {
            let bytes = match read.recv_timeout(time_left()) {
                Err(RecvTimeoutError::Timeout) => return true,
                bytes => bytes.ok().flatten(),
            };
            let Some(bytes) = bytes else {
                self.requests.get_mut(&import.id.request).expect("the request is active").overwrites_files = true;
                return false;
            };
            let write = |blocks: &[u32]| guard_model(|| model(&mut self.runner).import_blocks(blocks, &bytes)).is_ok();
            if !self.scheduler.import(import.id, *entry, write) {
                return false;
            }
            import.reads.pop_front();
        }
        !import.unread.is_empty()
    }

    fn end_import(&mut self, &Import { id, is_first, .. }: &Import) {
        let cached = self.scheduler.resume(id);
        let request = self.requests.get_mut(&id.request).expect("the request is active");
        if is_first {
            request.imported_tokens = cached.saturating_sub(request.cached_tokens);
            self.stats.disk_lookups.push((request.prompt_len - request.cached_tokens, request.imported_tokens));
            request.cached_tokens = cached;
        }
        self.offer_hit(id);
    }
}

impl Import {
    fn read_ahead(&mut self, store: &Store, buffer_bytes: usize) {
        let mut bytes: usize = self.reads.iter().map(|read| store.bytes_of(read.0)).sum();
        while let Some(entry) = self.unread.pop_front_if(|_| bytes < buffer_bytes) {
            bytes += store.bytes_of(entry);
            self.reads.push_back((entry, store.read(entry)));
        }
    }
}
