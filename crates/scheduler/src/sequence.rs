//! A sequence's tokens and the blocks that hold their keys and values.

use std::ops::Range;

use crate::images::{ImageSpan, Images};
use crate::imports::Pins;
use crate::pool::BlockPool;
use crate::recurrence::{REWRITTEN_TOKENS, Recurrence};
use crate::{BlockKey, CacheChange, CacheEntry, Config, NO_BLOCK, Part};

/// Of the sliding windows that a sequence leaves behind, one in so many is cached like its other blocks.
const KEPT_WINDOW_INTERVAL: usize = 8;

/// Always `computed <= tokens.len()`, and the tables cover at least `computed` positions.
pub struct Sequence {
    request: u64,
    tokens: Vec<u32>,
    /// How many tokens it came with.
    prompt_len: usize,
    computed: usize,
    /// Without a scope the sequence neither finds blocks nor publishes them.
    scope: Option<BlockKey>,
    /// One for each full block of `tokens`.
    keys: Vec<BlockKey>,
    /// One for each cache group.
    tables: Vec<Vec<u32>>,
    /// In blocks: where its cache hit ended, and where one would have if no window had been evicted.
    junctions: [usize; 2],
    pub(crate) recurrence: Recurrence,
    pub(crate) images: Images,
    /// Positions from here on are computed even if the cache has them.
    pub(crate) reuse_limit: usize,
    pub(crate) adapter: Option<u64>,
    /// Whether it was admitted ahead of a sequence that waited for memory, which may then preempt it.
    pub(crate) has_passed: bool,
    pub(crate) was_preempted: bool,
    /// Set while it is paused.
    pub(crate) pins: Option<Pins>,
}

impl Sequence {
    pub(crate) fn new(
        request: u64,
        tokens: Vec<u32>,
        images: Vec<ImageSpan>,
        scope: Option<BlockKey>,
        config: &Config,
    ) -> Self {
        let mut sequence = Self {
            request,
            prompt_len: tokens.len(),
            tokens,
            computed: 0,
            scope,
            keys: Vec::new(),
            tables: vec![Vec::new(); config.windows.len()],
            junctions: [0; 2],
            recurrence: Recurrence::default(),
            images: Images { spans: images, encoded: 0 },
            reuse_limit: usize::MAX,
            adapter: None,
            has_passed: false,
            was_preempted: false,
            pins: None,
        };
        sequence.extend_keys(config);
        sequence
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The positions that are still to be computed.
    pub fn uncomputed(&self) -> Range<usize> {
        self.computed..self.tokens.len()
    }

    /// Those of them that wait for no import, and for no image to be encoded.
    pub(crate) fn ready(&self) -> Range<usize> {
        if self.pins.is_some() { self.computed..self.computed } else { self.images.ready(self.uncomputed()) }
    }

    /// The image that a chunk or a cache hit would cut if it ended at `position`, unless images may be cut.
    pub(crate) fn whole_image_at(&self, position: usize, config: &Config) -> Option<Range<usize>> {
        self.images.cut_at(position).filter(|_| config.whole_image_tokens > 0)
    }

    pub fn tables(&self) -> &[Vec<u32>] {
        &self.tables
    }

    pub fn keys(&self) -> &[BlockKey] {
        &self.keys
    }

    pub(crate) fn append(&mut self, tokens: &[u32], config: &Config) {
        self.tokens.extend_from_slice(tokens);
        self.extend_keys(config);
    }

    pub(crate) fn set_scope(&mut self, scope: BlockKey, config: &Config) {
        self.scope = Some(scope);
        self.keys.clear();
        self.extend_keys(config);
    }

    fn entry(&self, index: usize, part: Part) -> CacheEntry {
        CacheEntry { key: self.keys[index], index, part }
    }

    /// All that the cache could hold for some of its blocks.
    pub(crate) fn entries(&self, blocks: Range<usize>, config: &Config) -> impl Iterator<Item = CacheEntry> {
        let parts = (0..config.windows.len()).map(Part::Keys).chain(config.is_recurrent().then_some(Part::State));
        let blocks = blocks.start..blocks.end.min(self.keys.len());
        blocks.flat_map(move |index| parts.clone().map(move |part| self.entry(index, part)))
    }

    pub(crate) fn note_stored(&self, index: usize, part: Part, pool: &mut BlockPool, config: &Config) {
        pool.note(|| CacheChange::Stored {
            entry: self.entry(index, part),
            request: self.request,
            parent: index.checked_sub(1).map(|before| self.keys[before]),
            tokens: self.tokens[index * config.block_size..][..config.block_size].to_vec(),
        });
    }

    fn extend_keys(&mut self, config: &Config) {
        let Some(scope) = self.scope else { return };
        for block in self.tokens[self.keys.len() * config.block_size..].chunks_exact(config.block_size) {
            let start = self.keys.len() * config.block_size;
            let images = self.images.identity(start..start + config.block_size);
            self.keys.push(self.keys.last().unwrap_or(&scope).followed_by(block, &images));
        }
    }

    /// How many leading blocks it can share with `other`. Keys are chained, so a binary search finds the end.
    pub(crate) fn common_blocks(&self, other: &Self) -> usize {
        let mut common = 0;
        let mut limit = self.keys.len().min(other.keys.len());
        while common < limit {
            let middle = common.midpoint(limit);
            if self.keys[middle] == other.keys[middle] {
                common = middle + 1;
            } else {
                limit = middle;
            }
        }
        common
    }

    /// How many blocks could come from the cache. The last token's logits are needed, so its block never does.
    pub(crate) fn reusable_blocks(&self, config: &Config) -> usize {
        self.keys.len().min((self.tokens.len() - 1) / config.block_size)
    }

    /// Whether it needs the results of positions that it could otherwise take from the cache.
    pub(crate) fn is_scored(&self) -> bool {
        self.reuse_limit < self.tokens.len() - 1
    }

    /// The longest cache hit of at most `limit` blocks. For a recurrent model it ends at a snapshot.
    pub(crate) fn cached_blocks(&self, limit: usize, pool: &BlockPool, config: &Config) -> usize {
        self.longest_hit(limit, config.is_recurrent(), |entry| pool.blocks_of(entry).is_some(), config)
    }

    /// The longest prefix of at most `limit` blocks whose keys and values a cache `has`, and perhaps its state.
    ///
    /// A sliding-window group needs only the blocks in its window.
    pub(crate) fn longest_hit(
        &self,
        limit: usize,
        needs_state: bool,
        has: impl Fn(CacheEntry) -> bool,
        config: &Config,
    ) -> usize {
        let mut runs = vec![0; config.windows.len()];
        let mut longest = 0;
        for index in 0..limit.min(self.reusable_blocks(config)) {
            let mut usable = !needs_state || has(self.entry(index, Part::State));
            for (group, (run, &window)) in runs.iter_mut().zip(&config.windows).enumerate() {
                *run = if has(self.entry(index, Part::Keys(group))) { *run + 1 } else { 0 };
                if *run == 0 && window.is_none() {
                    return longest;
                }
                usable &= *run >= index + 1 - config.first_visible_block(window, (index + 1) * config.block_size);
            }
            if usable && self.whole_image_at((index + 1) * config.block_size, config).is_none() {
                longest = index + 1;
            }
        }
        longest
    }

    /// Starts from a prefix that [`Self::cached_blocks`] found.
    pub(crate) fn reuse(&mut self, blocks: usize, pool: &mut BlockPool, config: &Config) {
        self.computed = blocks * config.block_size;
        for (group, (table, &window)) in self.tables.iter_mut().zip(&config.windows).enumerate() {
            table.resize(config.first_visible_block(window, self.computed), NO_BLOCK);
            for &key in &self.keys[table.len()..blocks] {
                let block = pool.find((key, group)).expect("the prefix is cached");
                pool.add_ref(block);
                table.push(block);
            }
        }
        if config.windows.iter().any(Option::is_some) {
            let has = |entry: CacheEntry| {
                matches!(entry.part, Part::Keys(group) if config.windows[group].is_some())
                    || pool.blocks_of(entry).is_some()
            };
            self.junctions = [blocks, self.longest_hit(usize::MAX, false, has, config)];
        }
        if config.is_recurrent() {
            // Where the cached keys end, it parts from an earlier sequence. Others are likely to part there too.
            let is_cached = |entry| pool.blocks_of(entry).is_some();
            let junction = self.longest_hit(self.reuse_limit / config.block_size, false, is_cached, config);
            self.recurrence.resume(&self.keys[..blocks], pool);
            self.recurrence.mark(junction);
            self.recurrence.mark_prompt(self.prompt_len, self.is_scored(), config);
        }
    }

    /// Whether `other` is about to lengthen this sequence's hit of `cached` blocks.
    ///
    /// If so, a recurrent `other` is asked for a snapshot where the two part.
    pub(crate) fn wait_for(&self, other: &mut Self, cached: usize, config: &Config) -> bool {
        if other.keys.get(cached) != Some(&self.keys[cached]) {
            return false;
        }
        if !config.is_recurrent() {
            return other.computed < (cached + 1) * config.block_size;
        }
        // A scored sequence needs the logits of the last common token.
        let junction = (self.common_blocks(other) - usize::from(self.is_scored())).min(self.reusable_blocks(config));
        let waits = cached < junction && other.computed < junction * config.block_size;
        if waits {
            other.recurrence.mark(junction);
        }
        waits
    }

    /// How many more blocks it takes to compute all of its tokens.
    pub(crate) fn blocks_needed(&self, config: &Config) -> usize {
        let pinned = self.pins.as_ref().map_or(0, |pins| pins.blocks(config.state_blocks));
        let needed = |(table, &window): (&Vec<u32>, _)| {
            let held = table.len() - config.first_visible_block(window, self.computed);
            config.peak_blocks(window, self.uncomputed()).saturating_sub(held)
        };
        let keys: usize = self.tables.iter().zip(&config.windows).map(needed).sum();
        (keys + self.recurrence.blocks_needed(config)).saturating_sub(pinned)
    }

    /// The blocks that it holds alone, and those that it still needs.
    pub(crate) fn own_blocks(&self, pool: &BlockPool, config: &Config) -> usize {
        let keys = self.tables.iter().flatten().filter(|&&block| block != NO_BLOCK && pool.is_held_once(block)).count();
        let states = config.working_state_blocks() - self.recurrence.blocks_needed(config);
        keys + states + self.blocks_needed(config)
    }

    /// How many more blocks the tables need to cover `len` positions.
    pub(crate) fn growth(&self, len: usize, config: &Config) -> usize {
        len.div_ceil(config.block_size).saturating_sub(self.tables[0].len()) * self.tables.len()
    }

    /// Makes the tables cover `len` positions.
    pub(crate) fn grow(&mut self, len: usize, pool: &mut BlockPool, config: &Config) {
        for table in &mut self.tables {
            table.extend((table.len()..len.div_ceil(config.block_size)).map(|_| pool.allocate()));
        }
    }

    /// Takes all that a chunk up to `end` must have, if the pool allows.
    pub(crate) fn begin_chunk(&mut self, end: usize, pool: &mut BlockPool, config: &Config) -> bool {
        if self.growth(end, config) + self.recurrence.chunk_blocks(config) > pool.free() {
            return false;
        }
        self.grow(end, pool, config);
        if config.is_recurrent() {
            self.recurrence.begin_chunk(end, pool, config);
        }
        true
    }

    pub(crate) fn add_snapshots(&mut self, chunk: Range<usize>, pool: &mut BlockPool, config: &Config) {
        self.recurrence.add_snapshots(chunk, &self.keys, pool, config);
    }

    /// Appends final tokens, publishes the blocks that are now full, and releases those behind the windows.
    pub(crate) fn advance(&mut self, computed: usize, new_tokens: &[u32], pool: &mut BlockPool, config: &Config) {
        self.append(new_tokens, config);
        assert!((self.computed..=self.tokens.len()).contains(&computed), "a sequence only moves through its tokens");
        let before = std::mem::replace(&mut self.computed, computed);
        if config.is_recurrent() && computed > before {
            self.recurrence.advance(computed, &self.keys, pool, config);
        }
        let full = before / config.block_size..self.keys.len().min(computed / config.block_size);
        for index in full.clone().filter(|_| config.is_recurrent()) {
            if pool.keeps_snapshot(&self.keys[index]) {
                self.note_stored(index, Part::State, pool, config);
            }
        }
        for (group, &window) in config.windows.iter().enumerate() {
            for index in full.clone() {
                let own = self.tables[group][index];
                self.tables[group][index] = pool.publish(own, (self.keys[index], group));
                if self.tables[group][index] == own {
                    self.note_stored(index, Part::Keys(group), pool, config);
                }
            }
            let behind = config.first_visible_block(window, before)..config.first_visible_block(window, computed);
            for index in behind {
                let block = std::mem::replace(&mut self.tables[group][index], NO_BLOCK);
                if window.is_some_and(|window| self.precedes_likely_hit(index, window, config)) {
                    pool.release(block);
                } else {
                    pool.release_unlikely(block);
                }
            }
        }
    }

    /// Whether a block is in the window of a place where another sequence is likely to part from this one.
    fn precedes_likely_hit(&self, index: usize, window: usize, config: &Config) -> bool {
        let span = window.div_ceil(config.block_size);
        let is_within = |end: usize, blocks: usize| index < end && end <= index + blocks;
        // Two windows, since another question about the same text parts before the prompt's end.
        is_within(self.prompt_len / config.block_size, 2 * span)
            || self.junctions.iter().any(|&junction| is_within(junction, span))
            || (index / span + 1).is_multiple_of(KEPT_WINDOW_INTERVAL)
    }

    pub(crate) fn release(&mut self, pool: &mut BlockPool, config: &Config) {
        for blocks in &self.recurrence.rolling {
            self.note_stored(blocks - 1, Part::State, pool, config);
        }
        self.pins.take().unwrap_or_default().release(pool);
        self.recurrence.release(&self.keys, pool);
        self.touch_last_windows(pool, config);
        self.shrink(0, pool);
        self.computed = 0;
        self.images.encoded = 0;
    }

    /// A chat's next turn parts a little before the end, and so needs blocks that have just left the windows.
    fn touch_last_windows(&self, pool: &mut BlockPool, config: &Config) {
        let next_hit = self.computed.saturating_sub(REWRITTEN_TOKENS + config.block_size);
        for (group, &window) in config.windows.iter().enumerate() {
            let behind =
                config.first_visible_block(window, next_hit)..config.first_visible_block(window, self.computed);
            for &key in self.keys.get(behind).unwrap_or_default() {
                if let Some(block) = pool.find((key, group)) {
                    pool.add_ref(block);
                    pool.release(block);
                }
            }
        }
    }

    /// Releases all but the first `blocks`, last first, so that eviction shortens a cached prefix from its end.
    pub(crate) fn shrink(&mut self, blocks: usize, pool: &mut BlockPool) {
        while self.tables[0].len() > blocks {
            let last = self.tables.iter_mut().filter_map(Vec::pop);
            for block in last.filter(|&block| block != NO_BLOCK) {
                pool.release(block);
            }
        }
    }
}
