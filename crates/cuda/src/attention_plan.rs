//! Divides a step's attention among blocks.

use std::ops::Range;

use tokenmill_backend::{CacheGroup, CacheLayout, Chunk, HeadShape, Step};

use crate::Settings;
use crate::kernels::{AttentionKernel, Products, int, records};

const SPLIT: usize = 512;
/// The head sizes that have kernels. A smaller head is padded to the next.
const PADDED_SIZES: [usize; 5] = [64, 128, 256, 512, HeadShape::MAX_SIZE];
/// A chunk with so many queries for each KV head still gets a block for each split.
const MAX_SPLIT_QUERIES: usize = 64;
/// Past so many partial results the card is full anyway, and a block takes all of a chunk's splits.
const MAX_PARTIAL_VALUES: usize = 64 << 20;
/// Of a shared prefix, in one block.
const MAX_ITEM_SPLITS: usize = 16;

records! {
    pub struct RowPlace {
        position: i32,
        table: i32,
        last: i32,
    }

    pub struct AttentionItem {
        first_row: i32,
        first_query: i32,
        queries: i32,
        split: i32,
        splits: i32,
        partial_row: i32,
        merge: i32,
    }

    pub struct MergeItem {
        row: i32,
        partial_row: i32,
        stride: i32,
        splits: i32,
    }
}

pub fn padded_size(heads: HeadShape) -> usize {
    PADDED_SIZES.into_iter().find(|&size| size >= heads.head_size).expect("no head is larger")
}

/// The kernel for items that take several splits and the one for those that take one, each with a block's queries.
pub fn kernels(heads: HeadShape, products: Products) -> [(AttentionKernel, usize); 2] {
    match padded_size(heads) {
        512 if heads.query_heads <= 16 * heads.kv_heads => [(AttentionKernel::Mma, 32), (AttentionKernel::Decode, 16)],
        257.. => [(AttentionKernel::Mma, 32); 2],
        _ if products == Products::Wgmma => [(AttentionKernel::Wgmma, 128), (AttentionKernel::Decode, 16)],
        _ => [(AttentionKernel::Mma, 64), (AttentionKernel::Decode, 16)],
    }
}

/// One cache group's plan.
#[derive(Default)]
pub struct Tables {
    pub places: Vec<RowPlace>,
    pub blocks: Vec<u32>,
    /// For each of [`kernels`].
    pub items: [Vec<AttentionItem>; 2],
    pub merges: Vec<MergeItem>,
    pub partial_rows: usize,
}

/// A chunk whose splits are computed apart, and then merged.
struct ShortChunk<'a> {
    chunk: &'a Chunk,
    table: &'a [u32],
    /// Those that no shared prefix covers.
    splits: Range<usize>,
    /// Its first row's.
    merge: usize,
}

/// Some splits that neighbouring short chunks all have in the same blocks.
#[derive(Debug, PartialEq)]
struct SharedPrefix {
    chunks: Range<usize>,
    splits: Range<usize>,
}

impl ShortChunk<'_> {
    fn common_splits(&self, other: &Self, block_size: usize) -> usize {
        let blocks = |split: usize| split * SPLIT / block_size..((split + 1) * SPLIT).div_ceil(block_size);
        let whole_splits = self.chunk.position.min(other.chunk.position) / SPLIT;
        (0..whole_splits).take_while(|&split| self.table[blocks(split)] == other.table[blocks(split)]).count()
    }
}

/// The prefixes that spare at least `least_saving` readings of a split. `common` has the splits that each chunk shares with the next.
fn shared_prefixes(common: &[usize], least_saving: usize) -> Vec<SharedPrefix> {
    let mut prefixes = Vec::new();
    let mut pending = vec![(0..common.len() + 1, 0)];
    while let Some((chunks, mut covered)) = pending.pop() {
        let between = &common[chunks.start..chunks.end - 1];
        let Some(&depth) = between.iter().min() else { continue };
        if between.len() * (depth - covered) >= least_saving.max(1) {
            prefixes.push(SharedPrefix { chunks: chunks.clone(), splits: covered..depth });
            covered = depth;
        }
        let mut start = chunks.start;
        for deeper in between.split(|&splits| splits == depth) {
            pending.push((start..start + deeper.len() + 1, covered));
            start += deeper.len() + 1;
        }
    }
    prefixes
}

/// Items for some tokens' queries. The last queries of a chunk have the most keys, so they start first.
fn items(queries: usize, block_queries: usize, item: AttentionItem) -> impl Iterator<Item = AttentionItem> {
    let firsts = (0..queries).step_by(block_queries).rev();
    firsts.map(move |first| AttentionItem {
        first_query: int(first),
        queries: int(block_queries.min(queries - first)),
        ..item
    })
}

fn whole_item(chunk: &Chunk) -> AttentionItem {
    AttentionItem { first_row: int(chunk.rows.start), merge: -1, ..Default::default() }
}

impl Tables {
    pub(crate) fn new(
        layout: &CacheLayout,
        cache_blocks: usize,
        index: usize,
        step: &Step,
        settings: Settings,
    ) -> Self {
        let CacheGroup { window, heads, .. } = layout.groups[index];
        let block_size = layout.block_size;
        let sharing = heads.query_heads / heads.kv_heads;
        let [(_, whole_queries), (_, split_queries)] = kernels(heads, settings.products);
        // A block of the widest heads must see some key of its split, as it does if it has all of a chunk or one token.
        let most_queries = if padded_size(heads) <= 256 { MAX_SPLIT_QUERIES } else { split_queries };
        let mut spare_partial_rows = MAX_PARTIAL_VALUES / (heads.query_heads * heads.head_size);
        let mut tables = Self::default();
        let mut short = Vec::new();
        for chunk in step.chunks() {
            let (positions, rows, table) = (chunk.positions(), chunk.rows.len(), step.table(chunk, index));
            let keys = chunk.visible(positions.start, window).start..chunk.visible(positions.end - 1, window).end;
            let first_block = keys.start / block_size;
            let blocks = &table[first_block..keys.end.div_ceil(block_size)];
            assert!(blocks.iter().all(|&block| (block as usize) < cache_blocks), "the blocks exist");
            // The table is indexed from position zero, though it starts at the window.
            let start = int(tables.blocks.len()) - int(first_block);
            tables.blocks.extend(blocks);
            let place = |at| RowPlace { position: int(at), table: start, last: int(chunk.visible(at, window).end - 1) };
            tables.places.extend(positions.map(place));

            let splits = keys.start / SPLIT..keys.end.div_ceil(SPLIT);
            if (rows * sharing <= most_queries || rows == 1) && rows * splits.len() <= spare_partial_rows {
                spare_partial_rows -= rows * splits.len();
                short.push(ShortChunk { chunk, table, splits, merge: 0 });
            } else {
                tables.items[0].extend(items(rows * sharing, whole_queries, whole_item(chunk)));
            }
        }

        // Chunks with the same prefix become neighbours.
        let stride = SPLIT.div_ceil(block_size);
        short.sort_by(|a, b| a.table.iter().step_by(stride).cmp(b.table.iter().step_by(stride)));
        for own in &mut short {
            tables.add_merges(own);
        }
        if window.is_none() {
            tables.add_shared_items(&mut short, heads, block_size, settings);
        }
        for own in &short {
            let MergeItem { partial_row, stride, splits, .. } = tables.merges[own.merge];
            for split in own.splits.clone() {
                let partial_row = partial_row + (splits - int(own.splits.end - split)) * stride;
                let item = AttentionItem { split: int(split), splits: 1, partial_row, ..whole_item(own.chunk) };
                tables.items[1].extend(items(own.chunk.rows.len() * sharing, split_queries, item));
            }
        }

        // Sizes that change seldom let a decode step replay the graph of the one before.
        tables.blocks.resize(tables.blocks.len().next_power_of_two().max(64), 0);
        for items in tables.items.iter_mut().filter(|items| !items.is_empty()) {
            items.resize(items.len().next_multiple_of(items.len().next_power_of_two().div_ceil(8)), Default::default());
        }
        tables
    }

    fn add_merges(&mut self, own: &mut ShortChunk) {
        let (rows, splits) = (own.chunk.rows.clone(), own.splits.len());
        own.merge = self.merges.len();
        self.merges.extend(rows.clone().zip(self.partial_rows..).map(|(row, partial_row)| MergeItem {
            row: int(row),
            partial_row: int(partial_row),
            stride: int(rows.len()),
            splits: int(splits),
        }));
        self.partial_rows += rows.len() * splits;
    }

    /// Takes shared prefixes from the chunks, and gives them items that read each key once for many queries.
    fn add_shared_items(&mut self, short: &mut [ShortChunk], heads: HeadShape, block_size: usize, settings: Settings) {
        let common = Vec::from_iter(short.windows(2).map(|pair| pair[0].common_splits(&pair[1], block_size)));
        let [(_, block_queries), _] = kernels(heads, settings.products);
        let mut shared = Vec::new();
        // A smaller saving would not pay for the further launch.
        for SharedPrefix { chunks, splits } in shared_prefixes(&common, 2 * settings.processors / heads.kv_heads) {
            let chunks = &mut short[chunks];
            let tokens: usize = chunks.iter().map(|own| own.chunk.rows.len()).sum();
            let item = AttentionItem { merge: int(chunks[0].merge), ..whole_item(chunks[0].chunk) };
            let queries = tokens * heads.query_heads / heads.kv_heads;
            shared.extend(items(queries, block_queries, item).map(|item| (item, splits.clone())));
            chunks.iter_mut().for_each(|own| own.splits.start = splits.end);
        }
        // A block's start takes about as long as a split.
        let duration = |&item_splits: &usize| {
            let items: usize = shared.iter().map(|(_, splits)| splits.len().div_ceil(item_splits)).sum();
            (items * heads.kv_heads).div_ceil(settings.processors) * (item_splits + 1)
        };
        let item_splits = (1..=MAX_ITEM_SPLITS).min_by_key(duration).expect("the range is not empty");
        for (item, splits) in shared {
            self.items[0].extend(splits.clone().step_by(item_splits).map(|split| AttentionItem {
                split: int(split),
                splits: int(item_splits.min(splits.end - split)),
                ..item
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokenmill_backend::CacheFormat;

    use super::*;

    #[test]
    fn samples_of_one_prompt_read_it_once() {
        let heads = HeadShape { query_heads: 32, kv_heads: 4, head_size: 128 };
        let groups = vec![CacheGroup { layers: 1, window: None, heads }];
        let layout = CacheLayout { block_size: 16, format: CacheFormat::Fp8, groups, state: Default::default() };
        let settings = Settings {
            products: Products::Wgmma,
            fp8_activations: false,
            wide_cache: false,
            uses_graphs: true,
            processors: 132,
        };
        let mut step = Step::default();
        for sample in 0..64 {
            let prompt = sample % 8 * 1000;
            step.push(&[0], 20 * SPLIT + 3, &[Vec::from_iter((prompt..prompt + 640).chain([8000 + sample]))]);
        }
        let Tables { items, .. } = Tables::new(&layout, 9000, 0, &step, settings);
        let splits_read = items.map(|items| items.iter().map(|item| item.splits).sum::<i32>());
        assert_eq!(splits_read, [8 * 20, 64]);
    }

    #[test]
    fn a_chunks_prefixes_follow_one_another_and_are_really_shared() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let common = Vec::from_iter((0..rng.usize(..12)).map(|_| rng.usize(..6)));
            let least_saving = rng.usize(..8);
            let mut covered = vec![0; common.len() + 1];
            for SharedPrefix { chunks, splits } in shared_prefixes(&common, least_saving) {
                assert!((chunks.len() - 1) * splits.len() >= least_saving.max(1));
                assert!(common[chunks.start..chunks.end - 1].iter().all(|&common| common >= splits.end));
                for covered in &mut covered[chunks] {
                    assert_eq!(std::mem::replace(covered, splits.end), splits.start);
                }
            }
            let is_complete =
                common.iter().zip(covered.windows(2)).all(|(&common, pair)| pair[0].min(pair[1]) >= common);
            assert!(is_complete || least_saving > 1, "{common:?} leaves shared splits out");
        }
    }
}
