//! Attention over whole sequences, whose keys and values lie in pages as the cache's do.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{Keys, MAX_ENCODER_HEAD_SIZE, Scoring, Span};

use super::cache::{MAX_KEY, PAGE, PageShape};
use super::partial::{self, partial_lines};
use super::softmax::Bias;
use super::tile::{self, MAX_BLOCK_ROWS, Queries, TILE, TILE_PAGES, Tile};
use super::{empty_heads, pages_seen};
use crate::memory::{Buffer, Line};
use crate::pool::SharedMut;
use crate::product::{Product, even_parts, with_product};
use crate::rows::{PADDING, Rows, copy_padded, padded_lines};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Cpu, Machine, Precision};

/// Query rows that take turns at a tile while it is in the cache.
const TASK_ROWS: usize = 96;

/// Pages by sequence, and then by head.
#[derive(Default)]
pub struct Memory {
    pages: Buffer,
    shape: PageShape,
    heads: usize,
    head_size: usize,
    sequences: Vec<Stored>,
}

struct Stored {
    first_page: usize,
    keys: usize,
}

#[derive(Default)]
struct TaskScratch {
    work: Box<tile::Workspace>,
    queries: Buffer,
    states: Buffer,
}

thread_local! {
    static TASK: RefCell<TaskScratch> = RefCell::default();
}

impl Memory {
    pub(crate) fn fill(
        &mut self,
        [keys, values]: [&Rows; 2],
        Keys { sequences, first_row, heads }: Keys,
        (precision, machine): (Precision, &Machine),
    ) {
        let size = keys.width() / heads;
        assert!(size <= MAX_ENCODER_HEAD_SIZE && [keys.width(), values.width()] == [heads * size; 2]);
        assert!(sequences.iter().all(|rows| !rows.is_empty()), "a sequence has keys");
        let shape = PageShape { dimensions: size.next_multiple_of(PADDING), element: precision.bytes() };
        assert!(first_row == 0 || (self.heads, self.head_size) == (heads, size), "the memory has the earlier rows");
        (self.shape, self.heads, self.head_size) = (shape, heads, size);
        let given = first_row..first_row + keys.len();

        // A page's rows are read once for all heads, since each head's part of a row is short.
        let (mut tasks, mut pages) = (Vec::new(), 0);
        self.sequences.clear();
        for rows in sequences {
            let count = rows.len().div_ceil(PAGE);
            let starts = rows.clone().step_by(PAGE).enumerate();
            let all = starts.map(|(page, start)| (start..rows.end.min(start + PAGE), pages + page, count));
            tasks.extend(all.filter(|(rows, ..)| rows.start < given.end && given.start < rows.end));
            self.sequences.push(Stored { first_page: pages, keys: rows.len() });
            pages += heads * count;
        }
        let base = SharedMut::new(self.pages.reserve(pages * shape.bytes()).as_mut_ptr().cast::<u8>());
        machine.pool.run(tasks.len(), &|task| {
            let (rows, first_page, pages_per_head) = &tasks[task];
            let [key, value] = &mut empty_heads();
            let encoded = &mut empty_heads();
            let (key, value) = (&mut key[..shape.dimensions / LANES], &mut value[..shape.dimensions / LANES]);
            with_product!(precision, P => with_simd!(machine.isa, S => for head in 0..heads {
                let page = base.get().wrapping_add((first_page + head * pages_per_head) * shape.bytes());
                if rows.len() < PAGE && given.contains(&rows.start) {
                    // SAFETY: the page was reserved, and is this task's alone.
                    unsafe { page.write_bytes(0, shape.bytes()) };
                }
                for (token, row) in rows.clone().enumerate().filter(|(_, row)| given.contains(row)) {
                    copy_padded(&keys.values(row - first_row)[head * size..][..size], key);
                    copy_padded(&values.values(row - first_row)[head * size..][..size], value);
                    // SAFETY: as above.
                    unsafe { shape.write::<S, P>(page, token, [key, value], None, encoded) };
                }
            }))
        });
    }

    /// A tile's pages. Those past the end are masked, so the last one stands in.
    #[inline(always)]
    fn tile(&self, sequence: &Stored, head: usize, tile: usize) -> [*const u8; TILE_PAGES] {
        let count = sequence.keys.div_ceil(PAGE);
        std::array::from_fn(|page| {
            let index = sequence.first_page + head * count + (tile * TILE_PAGES + page).min(count - 1);
            self.pages.as_ptr().wrapping_add(index * self.shape.bytes())
        })
    }
}

pub fn attend(
    queries: &Rows,
    spans: &[Span<Cpu>],
    scoring: Scoring,
    (precision, machine): (Precision, &Machine),
    out: &mut Rows,
) {
    let (width, mut tasks, mut covered) = (queries.width(), Vec::new(), 0);
    for Span { rows, position, memory, sequence } in spans {
        assert_eq!(rows.start, covered, "the spans cover the queries in order");
        assert!(width.is_multiple_of(memory.heads * memory.head_size) && memory.shape.element == precision.bytes());
        covered += rows.len();
        for head in 0..width / memory.head_size {
            tasks.extend(even_parts(rows.len(), TASK_ROWS).map(|part| Task {
                rows: rows.start + part.start..rows.start + part.end,
                position: position + part.start,
                memory,
                sequence: &memory.sequences[*sequence],
                head,
            }));
        }
    }
    assert_eq!(covered, queries.len(), "the spans cover the queries");
    let out: &mut [f32] = cast_slice_mut(out.reshape(covered, width));
    out.chunks_exact_mut(padded_lines(width) * LANES).for_each(|row| row[width..].fill(0.0));
    let pass = Pass { queries, scoring, out: SharedMut::new(out.as_mut_ptr()), precision, machine };
    machine.pool.run(tasks.len(), &|task| {
        TASK.with_borrow_mut(|scratch| {
            with_product!(precision, P => with_simd!(machine.isa, S => pass.run::<S, P>(&tasks[task], scratch)))
        })
    });
}

/// One head of some queries, over the keys of a sequence.
struct Task<'a> {
    rows: Range<usize>,
    position: usize,
    memory: &'a Memory,
    sequence: &'a Stored,
    head: usize,
}

struct Pass<'a> {
    queries: &'a Rows,
    scoring: Scoring<'a>,
    out: SharedMut<f32>,
    precision: Precision,
    machine: &'a Machine,
}

impl Pass<'_> {
    #[inline(always)]
    fn run<S: Simd, P: Product>(&self, task: &Task, scratch: &mut TaskScratch) {
        let &Task { memory, sequence, head, position, .. } = task;
        let kv_head = head * memory.heads * memory.head_size / self.queries.width();
        let factor = self.scoring.scale * LOG2_E;
        let (rows, size, shape) = (task.rows.len(), memory.head_size, memory.shape);
        let quantized = scratch.queries.reserve(rows * P::ROW_BYTES).as_mut_ptr().cast::<u8>();
        let mut scales = [0.0; TASK_ROWS];
        let [query] = &mut empty_heads();
        let query = &mut query[..shape.dimensions / LANES];
        for (r, row) in task.rows.clone().enumerate() {
            copy_padded(&self.queries.values(row)[head * size..][..size], query);
            // SAFETY: there is room for each of the task's rows.
            scales[r] = unsafe { P::quantize::<S>(query, MAX_KEY, quantized.add(r * P::ROW_BYTES)) } * factor;
        }

        let lines = partial_lines(shape.dimensions);
        let results = scratch.states.reserve((rows + MAX_BLOCK_ROWS) * lines * size_of::<Line>());
        let (states, later) = results.split_at_mut(rows * lines);
        states.chunks_exact_mut(lines).for_each(partial::clear);
        let radius = self.scoring.radius.unwrap_or(usize::MAX);
        let seen =
            |at: usize| at.saturating_sub(radius)..sequence.keys.min(at.saturating_add(radius).saturating_add(1));
        let kernels = (self.machine.isa, self.precision);
        let mut visible = [const { 0..0 }; TASK_ROWS];
        for number in seen(position).start / TILE..seen(position + rows - 1).end.div_ceil(TILE) {
            let within = |at: usize| at.saturating_sub(number * TILE).min(TILE);
            for (visible, keys) in visible.iter_mut().zip((position..position + rows).map(seen)) {
                *visible = within(keys.start)..within(keys.end);
            }
            let [pages, next_pages] = [number, number + 1].map(|number| memory.tile(sequence, kv_head, number));
            let tile = Tile { pages, next_pages, shape, rows };
            // SAFETY: the memory has these pages.
            for part in unsafe { tile.begin(kernels, pages_seen(&visible[..rows]), &mut scratch.work) } {
                let visible = &visible[part.clone()];
                let pages = pages_seen(visible);
                if pages.is_empty() {
                    continue;
                }
                let first = later.as_mut_ptr();
                let partials: [_; MAX_BLOCK_ROWS] = std::array::from_fn(|r| first.wrapping_add(r * lines));
                let offset = (number * TILE) as isize - (position + part.start) as isize;
                let queries = Queries {
                    cap: None,
                    bias: self.scoring.bias.get(head).map(|by_offset| Bias { by_offset, offset }),
                    values: quantized.wrapping_add(part.start * P::ROW_BYTES),
                    group_stride: 0,
                    scales: &scales[part.clone()],
                    visible,
                    partials: &partials,
                    earlier_rows: part.start,
                };
                // SAFETY: the memory has these pages, and `later` has room for any part.
                unsafe { tile.attend(kernels, &queries, pages, &mut scratch.work) };
                let results = later.chunks_exact(lines).zip(states.chunks_exact_mut(lines).skip(part.start));
                for ((partial, state), _) in results.zip(visible).filter(|(_, keys)| !keys.is_empty()) {
                    partial::merge::<S>(partial, state);
                }
            }
        }
        for (row, state) in task.rows.clone().zip(states.chunks_exact_mut(lines)) {
            let at = row * padded_lines(self.queries.width()) * LANES + head * size;
            // SAFETY: the output has the queries' shape, and each head of a row belongs to one task.
            partial::finish::<S>(state, 1.0, unsafe { std::slice::from_raw_parts_mut(self.out.get().add(at), size) });
        }
    }
}
