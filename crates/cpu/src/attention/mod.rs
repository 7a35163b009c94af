//! Paged attention. The query heads of one KV head are rows of one small product with keys read back from the cache.

mod cache;
mod fp8_pages;
mod paired;
mod partial;
mod plan;
mod prepare;
mod softmax;
mod split;
mod tile;
mod unmasked;

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::iter::repeat_n;
use std::ops::Range;

use bytemuck::cast_slice_mut;
pub use cache::Cache;
pub use plan::Plan;
pub use prepare::rotate;
use tokenmill_backend::{Attention, CacheFormat, HeadShape};
pub use unmasked::{Memory, attend};

use self::cache::{PAGE, PageShape};
use self::partial::partial_lines;
use self::plan::{GroupPlan, Task};
use self::prepare::Prepared;
use self::tile::{MAX_BLOCK_ROWS, Pages, Queries, TILE, TILE_PAGES, Tile, Workspace};
use crate::memory::{Buffer, Line};
use crate::pool::SharedMut;
use crate::product::{GROUP, Product, with_product};
use crate::rows::{Rows, padded_lines};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Cpu, Machine, Precision};

/// A buffer for any head.
pub type Head = [Line; HeadShape::MAX_SIZE / LANES];

pub fn empty_heads<const N: usize>() -> [Head; N] {
    [[Line::default(); _]; N]
}

#[derive(Default)]
pub struct Scratch {
    queries: Prepared,
    partials: Buffer,
}

/// What one thread needs for a task.
#[derive(Default)]
struct TaskScratch {
    work: Box<Workspace>,
    queries: Buffer,
    scales: Vec<f32>,
    visible: Vec<Range<usize>>,
    states: Buffer,
    partials: Buffer,
    /// Where the rows' partial results go, if they are merged in a later region.
    slots: Vec<*mut Line>,
    widened: Buffer,
}

thread_local! {
    static TASK: RefCell<TaskScratch> = RefCell::default();
}

/// One layer's attention in one step.
pub struct Pass<'a> {
    layer: &'a Attention<Cpu>,
    plan: &'a GroupPlan,
    cache: &'a Cache,
    heads: HeadShape,
    page: PageShape,
    precision: Precision,
    machine: &'a Machine,
    rows: usize,
}

/// Where a pass's tasks read their queries and write their results.
#[derive(Clone, Copy)]
struct Buffers<'a> {
    queries: &'a Prepared,
    /// By slot and then by query head.
    partials: SharedMut<Line>,
    out: SharedMut<f32>,
}

impl<'a> Pass<'a> {
    pub fn new(
        layer: &'a Attention<Cpu>,
        plan: &'a Plan,
        cache: &'a mut Cache,
        precision: Precision,
        machine: &'a Machine,
    ) -> Self {
        assert!(plan.cache == cache.id, "the plan is for another cache");
        let heads = cache.layout.groups[layer.group].heads;
        let page = cache.pages[layer.group];
        assert_eq!(page.widened().element, precision.bytes(), "the cache is from another back end");
        Self { layer, plan: &plan.groups[layer.group], cache, heads, page, precision, machine, rows: plan.rows }
    }

    pub fn run(&self, query_key_value: [&Rows; 3], rotations: &Rows, scratch: &mut Scratch, out: &mut Rows) {
        let Self { heads, plan, machine, .. } = *self;
        self.clear_new_pages();
        self.prepare(query_key_value, rotations, &mut scratch.queries);

        let width = heads.query_heads * heads.head_size;
        let out: &mut [f32] = cast_slice_mut(out.reshape(self.rows, width));
        out.chunks_exact_mut(padded_lines(width) * LANES).for_each(|row| row[width..].fill(0.0));
        let partials = scratch.partials.reserve(plan.slots * heads.query_heads * self.lines() * size_of::<Line>());
        let buffers = Buffers {
            queries: &scratch.queries,
            partials: SharedMut::new(partials.as_mut_ptr()),
            out: SharedMut::new(out.as_mut_ptr()),
        };
        let run_tasks = |indices: Range<usize>| {
            TASK.with_borrow_mut(|scratch| {
                with_product!(self.precision, P => with_simd!(machine.isa, S => for index in indices {
                    self.task::<S, P>(index, buffers, scratch);
                }))
            });
        };
        let tasks = plan.tasks.len() * heads.kv_heads;
        if plan.tasks.iter().all(|task| task.tokens.len() == 1 && task.tiles.len() == 1) {
            machine.pool.run_even(tasks, &run_tasks);
        } else {
            machine.pool.run(tasks, &|index| run_tasks(index..index + 1));
        }
        let merge_work = plan.slots.div_ceil(plan.merges.len().max(1)) * width;
        machine.for_rows(
            plan.merges.len() * heads.query_heads,
            merge_work / heads.query_heads,
            &|range| with_simd!(machine.isa, S => for index in range { self.merge::<S>(index, buffers) }),
        );
    }

    /// Lines in a partial result.
    #[inline(always)]
    fn lines(&self) -> usize {
        partial_lines(self.page.dimensions)
    }

    #[inline(always)]
    fn rows_per_token(&self) -> usize {
        self.heads.query_heads / self.heads.kv_heads
    }

    #[inline(always)]
    fn fp8_scales(&self, kv_head: usize) -> Option<[f32; 2]> {
        (self.cache.layout.format == CacheFormat::Fp8).then(|| self.layer.fp8_scales[kv_head])
    }

    /// A task and its KV head. Heads come first, so that each thread's run of tasks is about as long as any other's.
    #[inline(always)]
    fn task_at(&self, index: usize) -> (&Task, usize) {
        let tasks = &self.plan.tasks;
        (&tasks[index % tasks.len()], index / tasks.len() % self.heads.kv_heads)
    }

    /// A tile's pages. Those that the chunk lacks are masked, so its nearest page stands in.
    #[inline(always)]
    fn pages(&self, (task, kv_head): (&Task, usize), tile: usize) -> Pages {
        let (base, pages) = (self.cache.head_base(self.layer, kv_head), &self.plan.pages[task.chunk]);
        let mut found = [base.cast_const(); TILE_PAGES];
        for (page, found) in (tile * TILE_PAGES..).zip(&mut found) {
            *found = base.wrapping_add(pages.offsets[page.saturating_sub(pages.first).min(pages.offsets.len() - 1)]);
        }
        found
    }

    #[inline(always)]
    fn task<S: Simd, P: Product>(&self, index: usize, buffers: Buffers, scratch: &mut TaskScratch) {
        let (task, kv_head) = self.task_at(index);
        let (per_token, lines, shape) = (self.rows_per_token(), self.lines(), self.page);
        let rows = task.tokens.len() * per_token;
        // Each row's token and query head.
        let members =
            task.tokens.iter().flat_map(|token| (0..per_token).map(move |i| (token, kv_head * per_token + i)));

        let group_stride = rows * P::ROW_BYTES;
        let queries = scratch.queries.reserve(shape.dimensions.div_ceil(GROUP) * group_stride);
        scratch.scales.clear();
        for (row, (token, head)) in members.clone().enumerate() {
            let to = &mut queries[row * P::ROW_BYTES / size_of::<Line>()..];
            scratch.scales.push(buffers.queries.copy::<P>(token.row, head, to, group_stride));
        }
        let cap = self.layer.score_cap.map(|cap| cap * LOG2_E);
        let swept = task.tokens[0].slot.is_none();
        let states = scratch.states.reserve(if swept { rows * lines * size_of::<Line>() } else { 0 });
        states.chunks_exact_mut(lines).for_each(partial::clear);
        let own_partials = scratch.partials.reserve(MAX_BLOCK_ROWS * lines * size_of::<Line>()).as_mut_ptr();
        let own_partials: [_; MAX_BLOCK_ROWS] = std::array::from_fn(|r| own_partials.wrapping_add(r * lines));
        scratch.slots.clear();
        scratch
            .slots
            .extend(members.clone().filter_map(|(token, head)| Some(self.partial(buffers, token.slot?, head))));

        for number in task.tiles.clone() {
            let within = |position: usize| position.saturating_sub(number * TILE).min(TILE);
            scratch.visible.clear();
            for token in &task.tokens {
                scratch.visible.extend(repeat_n(within(token.keys.start)..within(token.keys.end), per_token));
            }
            let pages = self.pages((task, kv_head), number);
            let next_pages = if number + 1 < task.tiles.end {
                self.pages((task, kv_head), number + 1)
            } else {
                let next = self.task_at(index + 1);
                self.pages(next, next.0.tiles.start)
            };
            let mut tile = Tile { pages, next_pages, shape: shape.widened(), rows };
            if P::INTEGER && shape.is_fp8() && fp8_pages::suits(self.machine.isa, rows, shape.dimensions) {
                tile.shape = shape;
            } else if P::INTEGER && shape.is_fp8() {
                let widened = scratch.widened.reserve(TILE_PAGES * tile.shape.bytes()).as_mut_ptr().cast::<u8>();
                tile.pages = std::array::from_fn(|page| widened.wrapping_add(page * tile.shape.bytes()).cast_const());
                tile.next_pages = tile.pages;
                for page in pages_seen(&scratch.visible) {
                    // SAFETY: the plan checked the page, and `widened` has room for a tile.
                    unsafe { shape.widen::<S>(pages[page], tile.pages[page].cast_mut(), next_pages[page]) };
                }
            }

            let kernels = (self.machine.isa, self.precision);
            // SAFETY: the plan checked the pages.
            for part in unsafe { tile.begin(kernels, pages_seen(&scratch.visible), &mut scratch.work) } {
                let partials = if swept { &own_partials[..] } else { &scratch.slots[part.clone()] };
                let visible = &scratch.visible[part.clone()];
                let pages = pages_seen(visible);
                if pages.is_empty() {
                    continue;
                }
                let values = queries[part.start * P::ROW_BYTES / size_of::<Line>()..].as_ptr().cast();
                let scales = &scratch.scales[part.clone()];
                let queries = Queries {
                    values,
                    group_stride,
                    scales,
                    cap,
                    bias: None,
                    visible,
                    partials,
                    earlier_rows: part.start,
                };
                // SAFETY: the plan checked the pages, and gave each slot to one token of one task.
                unsafe { tile.attend(kernels, &queries, pages, &mut scratch.work) };
                for (r, row) in part.enumerate().filter(|&(r, _)| swept && !visible[r].is_empty()) {
                    // SAFETY: the tile just wrote this partial result.
                    let partial = unsafe { std::slice::from_raw_parts(partials[r], lines) };
                    partial::merge::<S>(partial, &mut states[row * lines..][..lines]);
                }
            }
        }
        for ((token, head), state) in members.zip(states.chunks_exact_mut(lines)) {
            self.finish::<S>(state, token.row, head, buffers);
        }
    }

    #[inline(always)]
    fn partial(&self, buffers: Buffers, slot: usize, head: usize) -> *mut Line {
        buffers.partials.get().wrapping_add((slot * self.heads.query_heads + head) * self.lines())
    }

    /// Merges the tiles of one head of a token whose tiles had tasks of their own.
    #[inline(always)]
    fn merge<S: Simd>(&self, index: usize, buffers: Buffers) {
        let heads = self.heads.query_heads;
        let ((row, slots), head) = (&self.plan.merges[index / heads], index % heads);
        let mut state = [Line::default(); HeadShape::MAX_SIZE / LANES + 2];
        let state = &mut state[..self.lines()];
        partial::clear(state);
        for slot in slots.clone() {
            // SAFETY: the region before this one wrote the slot.
            partial::merge::<S>(
                unsafe { std::slice::from_raw_parts(self.partial(buffers, slot, head), state.len()) },
                state,
            );
        }
        self.finish::<S>(state, *row, head, buffers);
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, state: &mut [Line], row: usize, head: usize, buffers: Buffers) {
        let heads = self.heads;
        let at = row * padded_lines(heads.query_heads * heads.head_size) * LANES + head * heads.head_size;
        // SAFETY: the output has every row of the plan, and each head of a row is finished once.
        let out = unsafe { std::slice::from_raw_parts_mut(buffers.out.get().add(at), heads.head_size) };
        if let Some(sink) = self.layer.sinks.get(head) {
            partial::add_sink(state, sink * LOG2_E);
        }
        partial::finish::<S>(state, self.fp8_scales(head / self.rows_per_token()).map_or(1.0, |scales| scales[1]), out);
    }
}

/// The pages of a tile that hold what any of the rows sees.
#[inline(always)]
fn pages_seen(visible: &[Range<usize>]) -> Range<usize> {
    let seen = visible.iter().filter(|keys| !keys.is_empty());
    let (start, end) = seen.fold((TILE, 0), |(start, end), keys| (start.min(keys.start), end.max(keys.end)));
    start / PAGE..end.div_ceil(PAGE)
}
