//! Cutting a step's attention into tasks.
//!
//! Keys fall into tiles at fixed positions. A token's result is its tiles' partial results merged in order, whoever
//! computes them, so the plan affects speed and never bits. A long chunk sweeps its tiles in one task per block of
//! tokens. A short one gives each tile a task, which it shares with every sequence that has the same blocks there.
//! That takes another region to merge them, so short chunks are swept too if they share no tile and are many enough.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use tokenmill_backend::{CacheGroup, CacheLayout, Chunk, Step};

use super::cache::{Cache, PAGE};
use super::partial::partial_lines;
use super::tile::TILE;
use crate::memory::Line;
use crate::product::{MAX_TILE_ROWS, split};
use crate::recurrent::StatePlan;

/// Query rows that take turns at a tile while it is in the cache.
const TASK_ROWS: usize = 192;
/// The longest chunk whose tiles get tasks of their own.
const SHORT_CHUNK: usize = 8;
/// Short chunks are swept if each thread has work for this many of the longest, so that they end nearly together.
const SWEEPS_PER_THREAD: usize = 8;
/// Once partial results fill this, the other chunks are swept.
const MAX_PARTIAL_BYTES: usize = 32 << 20;

/// The tasks of one step, for each cache group.
pub struct Plan {
    pub(super) groups: Vec<GroupPlan>,
    pub(super) states: StatePlan,
    pub(super) rows: usize,
    /// The cache that the offsets were checked against.
    pub(super) cache: u64,
}

#[derive(Default)]
pub(super) struct GroupPlan {
    /// For each row, the offset of its page and its place in that page.
    pub writes: Vec<(usize, usize)>,
    /// For each chunk, the offsets of its pages from the first that any of its tokens sees.
    pub pages: Vec<ChunkPages>,
    /// Each runs once for every KV head.
    pub tasks: Vec<Task>,
    /// The rows whose tiles are merged afterwards, with their slots in order.
    pub merges: Vec<(usize, Range<usize>)>,
    pub slots: usize,
}

pub(super) struct ChunkPages {
    pub first: usize,
    pub offsets: Vec<usize>,
}

pub(super) struct Task {
    /// Whose pages to read.
    pub chunk: usize,
    pub tiles: Range<usize>,
    pub tokens: Vec<Token>,
}

pub(super) struct Token {
    pub row: usize,
    /// The positions that it sees.
    pub keys: Range<usize>,
    /// Where its partial result goes. Without one, the task has all its tiles and writes its output.
    pub slot: Option<usize>,
}

/// What tokens must have in common, besides the tile, to share a task.
#[derive(Hash, PartialEq, Eq)]
enum Pages<'a> {
    Shared(&'a [u32]),
    Own(usize),
}

fn tiles_of(keys: &Range<usize>) -> Range<usize> {
    keys.start / TILE..keys.end.div_ceil(TILE)
}

/// The positions that any token of a chunk sees.
fn keys_of(chunk: &Chunk, window: Option<usize>) -> Range<usize> {
    chunk.visible(chunk.position, window).start..chunk.visible(chunk.positions().end - 1, window).end
}

/// The blocks of a tile that `keys` cover. Only such a tile is shared, so that one sequence's pages serve all.
fn whole_tile<'a>(tile: usize, keys: &Range<usize>, table: &'a [u32], block_size: usize) -> Option<&'a [u32]> {
    let (start, end) = (tile * TILE, (tile + 1) * TILE);
    (keys.start <= start && end <= keys.end).then(|| &table[start / block_size..end.div_ceil(block_size)])
}

/// Whether the short chunks share no tile, and are each so small a part of the step that sweeps keep the threads even.
fn sweeps_all(step: &Step, (layout, group): (&CacheLayout, usize), threads: usize) -> bool {
    let CacheGroup { window, heads, .. } = layout.groups[group];
    let tiles = |chunk| tiles_of(&keys_of(chunk, window)).len();
    let all_tiles = heads.kv_heads * step.chunks().iter().map(tiles).sum::<usize>();
    let mut seen = HashSet::new();
    step.chunks().iter().filter(|chunk| chunk.rows.len() <= SHORT_CHUNK).all(|chunk| {
        let (keys, table) = (keys_of(chunk, window), step.table(chunk, group));
        let is_own =
            |tile| whole_tile(tile, &keys, table, layout.block_size).is_none_or(|blocks| seen.insert((tile, blocks)));
        tiles(chunk) * threads * SWEEPS_PER_THREAD <= all_tiles && tiles_of(&keys).all(is_own)
    })
}

impl Plan {
    pub(crate) fn new(cache: &Cache, step: &Step, threads: usize) -> Self {
        let groups = (0..cache.layout.groups.len()).map(|group| GroupPlan::new(cache, step, group, threads));
        let groups = Vec::from_iter(groups);
        let kv_blocks = groups.iter().flat_map(|group| &group.writes).map(|write| cache.block_start(write.0));
        let states = StatePlan::new(step, cache.layout.state, kv_blocks, |block| cache.block_offset(block));
        Self { groups, states, rows: step.tokens().len(), cache: cache.id }
    }
}

impl GroupPlan {
    fn new(cache: &Cache, step: &Step, group: usize, threads: usize) -> Self {
        let layout = &cache.layout;
        let CacheGroup { window, heads, .. } = layout.groups[group];
        let rows_per_token = heads.query_heads / heads.kv_heads;
        let max_tokens = (TASK_ROWS / rows_per_token).max(1);
        // Small enough that every thread has a few tasks, but at least a full tile of rows.
        let sweep_tokens = (step.tokens().len() * heads.kv_heads / (4 * threads))
            .next_multiple_of(MAX_TILE_ROWS.div_ceil(rows_per_token))
            .clamp(1, max_tokens);
        let slot_bytes = heads.query_heads * partial_lines(cache.pages[group].dimensions) * size_of::<Line>();

        let sweeps_all = sweeps_all(step, (layout, group), threads);

        let mut plan = Self::default();
        let mut open_tasks = HashMap::new();
        for (index, chunk) in step.chunks().iter().enumerate() {
            let table = step.table(chunk, group);
            let tokens = || chunk.rows.clone().zip(chunk.positions().map(|at| chunk.visible(at, window)));
            let keys = keys_of(chunk, window);
            let pages = keys.start / PAGE..keys.end.div_ceil(PAGE);
            let offsets: Vec<_> = pages.clone().map(|page| cache.page_offset(group, table, page * PAGE)).collect();
            plan.writes.extend(chunk.positions().map(|at| (offsets[at / PAGE - pages.start], at % PAGE)));
            plan.pages.push(ChunkPages { first: pages.start, offsets });

            let tiles = tiles_of(&keys).len();
            let fits = (plan.slots + tiles * chunk.rows.len()) * slot_bytes <= MAX_PARTIAL_BYTES;
            if sweeps_all || chunk.rows.len() > SHORT_CHUNK || tiles == 1 || !fits {
                // Deep sweeps are long, so one more for some thread than for another would keep the other waiting.
                let fewest = chunk.rows.len().div_ceil(sweep_tokens);
                let balanced = (fewest..2 * fewest).find(|parts| (parts * heads.kv_heads).is_multiple_of(threads));
                for part in split(chunk.rows.len(), balanced.unwrap_or(fewest).min(chunk.rows.len())) {
                    let tokens = tokens().skip(part.start).take(part.len());
                    let tokens: Vec<_> = tokens.map(|(row, keys)| Token { row, keys, slot: None }).collect();
                    let tiles = tiles_of(&(tokens[0].keys.start..tokens[tokens.len() - 1].keys.end));
                    plan.tasks.push(Task { chunk: index, tiles, tokens });
                }
                continue;
            }
            for (row, token_keys) in tokens() {
                let first_slot = plan.slots;
                for tile in tiles_of(&token_keys) {
                    let identity =
                        whole_tile(tile, &keys, table, layout.block_size).map_or(Pages::Own(index), Pages::Shared);
                    let fresh = plan.tasks.len();
                    let task = open_tasks.entry((tile, identity)).or_insert(fresh);
                    if plan.tasks.get(*task).is_none_or(|task| task.tokens.len() >= max_tokens) {
                        *task = fresh;
                        plan.tasks.push(Task { chunk: index, tiles: tile..tile + 1, tokens: Vec::new() });
                    }
                    plan.tasks[*task].tokens.push(Token { row, keys: token_keys.clone(), slot: Some(plan.slots) });
                    plan.slots += 1;
                }
                plan.merges.push((row, first_slot..plan.slots));
            }
        }
        let mut places = plan.writes.clone();
        places.sort_unstable();
        assert!(places.is_sorted_by(|a, b| a < b), "two rows of a step have one place in the cache");
        plan
    }
}

#[cfg(test)]
mod tests {
    use tokenmill_backend::{CacheFormat, HeadShape};

    use super::*;
    use crate::Precision;

    /// The plan for the last `tokens` of each table's blocks.
    fn plan(kv_heads: usize, tables: &[Vec<u32>], tokens: usize, threads: usize) -> GroupPlan {
        let heads = HeadShape { query_heads: 32, kv_heads, head_size: 128 };
        let groups = vec![CacheGroup { layers: 1, window: None, heads }];
        let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups, state: Default::default() };
        let mut step = Step::default();
        for table in tables {
            step.push(&vec![0; tokens], 16 * table.len() - tokens, std::slice::from_ref(table));
        }
        GroupPlan::new(&Cache::new(&layout, 256, Precision::Int16).unwrap(), &step, 0, threads)
    }

    #[test]
    fn decoding_is_swept_unless_it_shares_tiles_or_leaves_threads_idle() {
        // These share a short prefix, as the users of one chat template do.
        let own = [Vec::from_iter(0..33), Vec::from_iter((0..2).chain(102..133))];
        let shared = [Vec::from_iter(0..33), Vec::from_iter((0..32).chain([100]))];
        let counts = [(&own, 2), (&own, 16), (&shared, 2)].map(|(tables, threads)| {
            let plan = plan(8, tables, 1, threads);
            (plan.tasks.len(), plan.merges.len())
        });
        assert_eq!(counts, [(2, 0), (6, 2), (4, 2)]);
    }

    #[test]
    fn real_shapes_have_tasks_for_64_cores() {
        // Llama 3.1 8B's heads and Qwen3-30B-A3B's, for one user's decode, a crowd's, and a chunk of a prompt.
        for (kv_heads, users, tokens) in [8, 4].into_iter().flat_map(|kv| [(kv, 1, 1), (kv, 16, 1), (kv, 1, 512)]) {
            let blocks = 256 / users;
            let tables = Vec::from_iter((0..users).map(|user| Vec::from_iter(user * blocks..(user + 1) * blocks)));
            let plan = plan(kv_heads, &tables, tokens, 64);
            let tasks = plan.tasks.len() * kv_heads;
            assert!(tasks > 0 && tasks.is_multiple_of(64), "{tasks} tasks for {users} x {tokens} on {kv_heads} heads");
        }
    }
}
