//! Where a step's recurrent states lie in the cache.

use std::ops::Range;

use tokenmill_backend::{Chunk, StateLayout, Step};

use crate::memory::Line;
use crate::pool::SharedMut;
use crate::simd::{LANES, prefetch};

/// A step's states, checked against a cache.
#[derive(Default)]
pub struct StatePlan {
    chunks: Vec<ChunkPlan>,
    /// Where the last block that is written starts.
    pub last_written: Option<usize>,
}

/// A state is the byte offset of each of its blocks.
pub(crate) struct ChunkPlan {
    pub rows: Range<usize>,
    pub initial: Vec<usize>,
    /// Each follows the row before the one that it names.
    pub outputs: Vec<(usize, Vec<usize>)>,
}

impl StatePlan {
    /// `kv_blocks` are those that the step writes keys to, and `offset_of` checks a block and says where it starts.
    pub fn new(
        step: &Step,
        layout: StateLayout,
        kv_blocks: impl Iterator<Item = usize>,
        offset_of: impl Fn(u32) -> usize,
    ) -> Self {
        // A step that only attends, as an MTP head's does, names no states. Recurrent layers refuse its empty plan.
        let lacks_state = |chunk: &Chunk| chunk.position > 0 && chunk.states.initial.is_empty();
        if layout.blocks == 0 || step.chunks().iter().any(lacks_state) {
            return Self::default();
        }
        let offsets = |blocks: &[u32]| {
            assert_eq!(blocks.len(), layout.blocks, "a state has the layout's blocks");
            Vec::from_iter(blocks.iter().map(|&block| offset_of(block)))
        };
        let chunks = Vec::from_iter(step.chunks().iter().map(|chunk| {
            let output = |(end, blocks): &(usize, Vec<u32>)| (chunk.rows.start + end - chunk.position, offsets(blocks));
            ChunkPlan {
                rows: chunk.rows.clone(),
                initial: if chunk.position == 0 { Vec::new() } else { offsets(&chunk.states.initial) },
                outputs: chunk.states.outputs.iter().map(output).collect(),
            }
        }));

        let outputs = chunks.iter().flat_map(|chunk| &chunk.outputs);
        let mut written = Vec::from_iter(outputs.flat_map(|output| &output.1).copied());
        written.sort_unstable();
        assert!(written.is_sorted_by(|a, b| a < b), "two states of a step have one block");
        let mut others = chunks.iter().flat_map(|chunk| &chunk.initial).copied().chain(kv_blocks);
        assert!(others.all(|block| written.binary_search(&block).is_err()), "a state overwrites what its step uses");
        Self { chunks, last_written: written.last().copied() }
    }
}

/// One operation's exclusive use of the states.
pub struct States<'a> {
    pub(crate) chunks: &'a [ChunkPlan],
    base: SharedMut<u8>,
    block_lines: usize,
}

impl<'a> States<'a> {
    /// # Safety
    /// `base` must be the start of the cache that `plan` was checked against, which nothing else uses meanwhile.
    pub unsafe fn new(plan: &'a StatePlan, base: *mut u8, layout: StateLayout) -> Self {
        assert!(layout.blocks > 0, "the cache has no states");
        Self { chunks: &plan.chunks, base: SharedMut::new(base), block_lines: layout.block_values / LANES }
    }

    /// Cuts `len` lines of a state, from its line `first` on, at its blocks' ends.
    fn runs(&self, state: &[usize], first: usize, len: usize) -> impl Iterator<Item = (*mut Line, Range<usize>)> {
        let size = self.block_lines;
        (first / size..(first + len).div_ceil(size)).map(move |block| {
            let start = first.max(block * size);
            let end = (first + len).min((block + 1) * size);
            let lines = self.base.get().wrapping_add(state[block]).cast::<Line>();
            (lines.wrapping_add(start - block * size), start - first..end - first)
        })
    }

    /// Reads a chunk's initial state from its line `first` on.
    pub(crate) fn load(&self, chunk: &ChunkPlan, first: usize, out: &mut [Line]) {
        if chunk.initial.is_empty() {
            return out.fill(Line::default());
        }
        for (from, lines) in self.runs(&chunk.initial, first, out.len()) {
            // SAFETY: the plan checked the block, and that the step does not write it.
            out[lines.clone()].copy_from_slice(unsafe { std::slice::from_raw_parts(from, lines.len()) });
        }
    }

    /// Asks for the lines that [`Self::store`] will overwrite, so that they arrive during the arithmetic.
    pub(super) fn prefetch(&self, state: &[usize], first: usize, len: usize) {
        for (to, lines) in self.runs(state, first, len) {
            for line in 0..lines.len() {
                prefetch(to.wrapping_add(line).cast());
            }
        }
    }

    /// Writes to one of a chunk's outputs from its line `first` on.
    ///
    /// # Safety
    /// No other task may write these lines.
    pub(super) unsafe fn store(&self, state: &[usize], first: usize, values: &[Line]) {
        for (to, lines) in self.runs(state, first, values.len()) {
            // SAFETY: the plan checked the block, and that it is of this state alone.
            unsafe { std::slice::from_raw_parts_mut(to, lines.len()) }.copy_from_slice(&values[lines]);
        }
    }
}
