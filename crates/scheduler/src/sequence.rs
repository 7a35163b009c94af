//! A sequence's tokens and the blocks that hold their keys and values.

use std::ops::Range;

use crate::images::{ImageSpan, Images};
use crate::pool::BlockPool;
use crate::recurrence::Recurrence;
use crate::{BlockKey, Config, NO_BLOCK};

/// Always `computed <= tokens.len()`, and the tables cover at least `computed` positions.
pub struct Sequence {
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
    pub(crate) recurrence: Recurrence,
    pub(crate) images: Images,
    /// Positions from here on are computed even if the cache has them.
    pub(crate) reuse_limit: usize,
    pub(crate) adapter: Option<u64>,
}

impl Sequence {
    pub(crate) fn new(tokens: Vec<u32>, images: Vec<ImageSpan>, scope: Option<BlockKey>, config: &Config) -> Self {
        let mut sequence = Self {
            prompt_len: tokens.len(),
            tokens,
            computed: 0,
            scope,
            keys: Vec::new(),
            tables: vec![Vec::new(); config.windows.len()],
            recurrence: Recurrence::default(),
            images: Images { spans: images, encoded: 0 },
            reuse_limit: usize::MAX,
            adapter: None,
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

    /// Those of them that wait for no image to be encoded.
    pub(crate) fn ready(&self) -> Range<usize> {
        self.images.ready(self.uncomputed())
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
        self.cached_keys(limit, |key| !config.is_recurrent() || pool.has_snapshot(key), pool, config)
    }

    /// The longest prefix of at most `limit` blocks whose keys and values are cached, and whose last block `may_end` it.
    ///
    /// A sliding-window group needs only the blocks in its window.
    fn cached_keys(
        &self,
        limit: usize,
        may_end: impl Fn(&BlockKey) -> bool,
        pool: &BlockPool,
        config: &Config,
    ) -> usize {
        let mut runs = vec![0; config.windows.len()];
        let mut longest = 0;
        for (index, &key) in self.keys[..limit.min(self.reusable_blocks(config))].iter().enumerate() {
            let mut usable = true;
            for (group, (run, &window)) in runs.iter_mut().zip(&config.windows).enumerate() {
                *run = if pool.find((key, group)).is_some() { *run + 1 } else { 0 };
                if *run == 0 && window.is_none() {
                    return longest;
                }
                usable &= *run >= index + 1 - config.first_visible_block(window, (index + 1) * config.block_size);
            }
            if usable && may_end(&key) && self.whole_image_at((index + 1) * config.block_size, config).is_none() {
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
        if config.is_recurrent() {
            // Where the cached keys end, it parts from an earlier sequence. Others are likely to part there too.
            let junction = self.cached_keys(self.reuse_limit / config.block_size, |_| true, pool, config);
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
        let needed = |(table, &window): (&Vec<u32>, _)| {
            let held = table.len() - config.first_visible_block(window, self.computed);
            config.peak_blocks(window, self.uncomputed()).saturating_sub(held)
        };
        let keys: usize = self.tables.iter().zip(&config.windows).map(needed).sum();
        keys + self.recurrence.blocks_needed(config)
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
        let full = before / config.block_size..computed / config.block_size;
        for (group, (table, &window)) in self.tables.iter_mut().zip(&config.windows).enumerate() {
            for (block, &key) in table[full.clone()].iter_mut().zip(self.keys.iter().skip(full.start)) {
                *block = pool.publish(*block, (key, group));
            }
            let behind = config.first_visible_block(window, before)..config.first_visible_block(window, computed);
            for block in &mut table[behind] {
                pool.release(*block);
                *block = NO_BLOCK;
            }
        }
    }

    pub(crate) fn release(&mut self, pool: &mut BlockPool) {
        self.recurrence.release(&self.keys, pool);
        self.shrink(0, pool);
        self.computed = 0;
        self.images.encoded = 0;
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
