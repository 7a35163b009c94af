//! Attention over whole sequences, whose keys and values lie in pages as the cache's do.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{MAX_ENCODER_HEAD_SIZE, Span};

use super::cache::{PAGE, PageShape};
use super::empty_heads;
use super::tile::{self, MAX_BLOCK_ROWS, Queries, TILE, TILE_PAGES, Tile, partial_lines};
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
        sequences: &[Range<usize>],
        heads: usize,
        (precision, machine): (Precision, &Machine),
    ) {
        let size = keys.width() / heads;
        assert!(size <= MAX_ENCODER_HEAD_SIZE && [keys.width(), values.width()] == [heads * size; 2]);
        assert!(sequences.iter().all(|rows| !rows.is_empty()), "a sequence has keys");
        let shape = PageShape { dimensions: size.next_multiple_of(PADDING), element: precision.bytes() };
        (self.shape, self.heads, self.head_size) = (shape, heads, size);

        // A page's rows are read once for all heads, since each head's part of a row is short.
        let (mut tasks, mut pages) = (Vec::new(), 0);
        self.sequences.clear();
        for rows in sequences {
            let count = rows.len().div_ceil(PAGE);
            let starts = rows.clone().step_by(PAGE).enumerate();
            tasks.extend(starts.map(|(page, start)| (start..rows.end.min(start + PAGE), pages + page, count)));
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
                if rows.len() < PAGE {
                    // SAFETY: the page was reserved, and is this task's alone.
                    unsafe { page.write_bytes(0, shape.bytes()) };
                }
                for (token, row) in rows.clone().enumerate() {
                    copy_padded(&keys.values(row)[head * size..][..size], key);
                    copy_padded(&values.values(row)[head * size..][..size], value);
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
    scale: f32,
    (precision, machine): (Precision, &Machine),
    out: &mut Rows,
) {
    let (width, mut tasks, mut covered) = (queries.width(), Vec::new(), 0);
    for Span { rows, memory, sequence } in spans {
        assert_eq!(rows.start, covered, "the spans cover the queries in order");
        assert_eq!((memory.heads * memory.head_size, memory.shape.element), (width, precision.bytes()));
        covered += rows.len();
        for head in 0..memory.heads {
            tasks.extend(even_parts(rows.len(), TASK_ROWS).map(|part| Task {
                rows: rows.start + part.start..rows.start + part.end,
                memory,
                sequence: &memory.sequences[*sequence],
                head,
            }));
        }
    }
    assert_eq!(covered, queries.len(), "the spans cover the queries");
    let out: &mut [f32] = cast_slice_mut(out.reshape(covered, width));
    out.chunks_exact_mut(padded_lines(width) * LANES).for_each(|row| row[width..].fill(0.0));
    let pass = Pass { queries, factor: scale * LOG2_E, out: SharedMut::new(out.as_mut_ptr()), precision, machine };
    machine.pool.run(tasks.len(), &|task| {
        TASK.with_borrow_mut(|scratch| {
            with_product!(precision, P => with_simd!(machine.isa, S => pass.run::<S, P>(&tasks[task], scratch)))
        })
    });
}

/// One head of some queries, over all of a sequence's keys.
struct Task<'a> {
    rows: Range<usize>,
    memory: &'a Memory,
    sequence: &'a Stored,
    head: usize,
}

struct Pass<'a> {
    queries: &'a Rows,
    /// Makes a dot product a base-2 score.
    factor: f32,
    out: SharedMut<f32>,
    precision: Precision,
    machine: &'a Machine,
}

impl Pass<'_> {
    #[inline(always)]
    fn run<S: Simd, P: Product>(&self, task: &Task, scratch: &mut TaskScratch) {
        let &Task { memory, sequence, head, .. } = task;
        let (rows, size, shape) = (task.rows.len(), memory.head_size, memory.shape);
        let quantized = scratch.queries.reserve(rows * P::ROW_BYTES).as_mut_ptr().cast::<u8>();
        let mut scales = [0.0; TASK_ROWS];
        let [query] = &mut empty_heads();
        let query = &mut query[..shape.dimensions / LANES];
        for (r, row) in task.rows.clone().enumerate() {
            copy_padded(&self.queries.values(row)[head * size..][..size], query);
            // SAFETY: there is room for each of the task's rows.
            scales[r] = unsafe { P::quantize::<S>(query, 32_767.0, quantized.add(r * P::ROW_BYTES)) } * self.factor;
        }

        let lines = partial_lines(shape.dimensions);
        let results = scratch.states.reserve((rows + MAX_BLOCK_ROWS) * lines * size_of::<Line>());
        let (states, later) = results.split_at_mut(rows * lines);
        for number in 0..sequence.keys.div_ceil(TILE) {
            let (pages, next_pages) = (memory.tile(sequence, head, number), memory.tile(sequence, head, number + 1));
            let (tile, keys) = (Tile { pages, next_pages, shape, rows }, (sequence.keys - number * TILE).min(TILE));
            let visible = [(); MAX_BLOCK_ROWS].map(|()| 0..keys);
            let (kernels, pages) = ((self.machine.isa, self.precision), 0..keys.div_ceil(PAGE));
            // SAFETY: the memory has these pages.
            for part in unsafe { tile.begin(kernels, pages.clone(), &mut scratch.work) } {
                let first = later.as_mut_ptr();
                let partials: [_; MAX_BLOCK_ROWS] = std::array::from_fn(|r| first.wrapping_add(r * lines));
                let queries = Queries {
                    cap: None,
                    values: quantized.wrapping_add(part.start * P::ROW_BYTES),
                    group_stride: 0,
                    scales: &scales[part.clone()],
                    visible: &visible[..part.len()],
                    partials: &partials,
                    earlier_rows: part.start,
                };
                // SAFETY: the memory has these pages, and `later` has room for any part.
                unsafe { tile.attend(kernels, &queries, pages.clone(), &mut scratch.work) };
                for (partial, state) in
                    later.chunks_exact(lines).zip(states.chunks_exact_mut(lines).skip(part.start)).take(part.len())
                {
                    if number == 0 {
                        tile::clear(state);
                    }
                    tile::merge::<S>(partial, state);
                }
            }
        }
        for (row, state) in task.rows.clone().zip(states.chunks_exact_mut(lines)) {
            let at = row * padded_lines(self.queries.width()) * LANES + head * size;
            // SAFETY: the output has the queries' shape, and each head of a row belongs to one task.
            tile::finish::<S>(state, 1.0, unsafe { std::slice::from_raw_parts_mut(self.out.get().add(at), size) });
        }
    }
}
