//! Passing the prefix cache's changes on to the disk, and to observers as events.

use tokenmill_scheduler::{BlockKey, CacheChange, CacheEntry, Part};

use super::EngineCore;
use crate::{CacheEvent, StoredBlocks};

impl EngineCore {
    /// Must come before the requests that have ended are dropped.
    pub(super) fn drain_journal(&mut self) {
        let changes = self.scheduler.take_changes();
        self.offer_entries(changes.iter().filter_map(|change| match change {
            CacheChange::Stored { request, entry, .. } => Some((*request, *entry)),
            _ => None,
        }));
        if !self.reports_cache_events {
            return;
        }
        for change in changes {
            match (change, self.stats.cache_events.last_mut()) {
                (CacheChange::Cleared, _) => self.stats.cache_events.push(CacheEvent::Cleared),
                (CacheChange::Evicted(key, own), Some(CacheEvent::Removed { keys, group })) if own == *group => {
                    keys.push(key)
                }
                (CacheChange::Evicted(key, group), _) => {
                    self.stats.cache_events.push(CacheEvent::Removed { keys: vec![key], group });
                }
                (CacheChange::Stored { entry, request, parent, tokens }, _) => {
                    self.report_stored(entry, request, parent, tokens)
                }
            }
        }
    }

    fn report_stored(&mut self, entry: CacheEntry, request: u64, parent: Option<BlockKey>, tokens: Vec<u32>) {
        let Part::Keys(group) = entry.part else { return };
        let Some(request) = self.requests.get(&request).filter(|request| request.shares_blocks) else { return };
        let start = entry.index * tokens.len();
        let images = request.images[request.images_before(start)..].iter().map(|(image, _)| image);
        let images = images.take_while(|image| image.positions.start < start + tokens.len());
        let images = images.map(|image| (image.digest, image.positions.start as i64 - start as i64)).collect();
        match self.stats.cache_events.last_mut() {
            Some(CacheEvent::Stored(run)) if run.group == group && run.keys.last() == parent.as_ref() => {
                run.keys.push(entry.key);
                run.tokens.extend(tokens);
                run.images.push(images);
            }
            _ => self.stats.cache_events.push(CacheEvent::Stored(StoredBlocks {
                keys: vec![entry.key],
                parent,
                tokens,
                images: vec![images],
                group,
                window: self.scheduler.config().windows[group],
                adapter: request.adapter.as_ref().map(|adapter| (adapter.version(), request.adapter_name.clone())),
                salt: request.cache_salt.clone().filter(|_| parent.is_none()),
            })),
        }
    }
}
