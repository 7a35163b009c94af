use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{AdaptedRows, Adapter, ChunkImages, ImageMask, ImageRows, rotary_lag};

/// One forward pass as a flat value: consecutive tokens from each of several sequences.
#[derive(Clone, Debug, Default)]
pub struct Step {
    tokens: Vec<u32>,
    chunks: Vec<Chunk>,
    blocks: Vec<u32>,
    /// Whether the model will be asked which experts each row used.
    pub records_experts: bool,
}

/// One sequence's share of a step.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Its rows among the step's.
    pub rows: Range<usize>,
    /// The position of its first token in the sequence.
    pub position: usize,
    pub adapter: Option<Adapter>,
    pub states: ChunkStates,
    pub images: ChunkImages,
    tables_start: usize,
    table_len: usize,
}

/// The recurrent states that a chunk reads and writes, each as its blocks.
///
/// A step never writes a state that it reads, so it can be dropped or run again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkStates {
    /// The state before the chunk's first token. It is empty at the start of a sequence, where the state is zero.
    pub initial: Vec<u32>,
    /// Where to store the state that follows the sequence's first so many tokens. These counts ascend within the chunk.
    pub outputs: Vec<(usize, Vec<u32>)>,
}

impl Step {
    /// Adds a chunk with one block table for each cache group.
    ///
    /// Each table covers the sequence up to the chunk's end. Entries behind a group's window are never read.
    pub fn push(&mut self, tokens: &[u32], position: usize, tables: &[Vec<u32>]) {
        self.push_adapted(tokens, position, tables, None);
    }

    /// As [`Self::push`], for a sequence that may have an adapter.
    pub fn push_adapted(&mut self, tokens: &[u32], position: usize, tables: &[Vec<u32>], adapter: Option<&Adapter>) {
        assert!(!tokens.is_empty(), "a chunk has tokens");
        let table_len = tables.first().map_or(0, Vec::len);
        assert!(tables.iter().all(|table| table.len() == table_len), "a sequence's tables have one length");
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.chunks.push(Chunk {
            rows,
            position,
            adapter: adapter.cloned(),
            states: ChunkStates::default(),
            images: ChunkImages::default(),
            tables_start: self.blocks.len(),
            table_len,
        });
        self.tokens.extend_from_slice(tokens);
        self.blocks.extend(tables.iter().flatten());
    }

    /// Gives the last chunk its recurrent states.
    pub fn set_states(&mut self, states: ChunkStates) {
        let chunk = self.chunks.last_mut().expect("a chunk was pushed");
        let ends = states.outputs.iter().map(|output| output.0);
        assert!(ends.clone().is_sorted_by(|a, b| a < b), "a chunk's states ascend");
        assert!(
            ends.into_iter().all(|end| chunk.positions().contains(&end.wrapping_sub(1))),
            "a state follows a token"
        );
        chunk.states = states;
    }

    /// Gives the last chunk its images.
    pub fn set_images(&mut self, images: ChunkImages) {
        self.chunks.last_mut().expect("a chunk was pushed").images = images;
    }

    /// Each image, with its rows in the step.
    pub fn images(&self) -> impl Iterator<Item = (Range<usize>, &ImageRows)> {
        self.chunks.iter().flat_map(|chunk| chunk.images.images.iter().map(|image| (chunk.rows_of(image), image)))
    }

    /// A step with a chunk for each of `rows`, for layers that only read the cache.
    pub fn select(&self, rows: &[usize]) -> Self {
        let mut step = Self { blocks: self.blocks.clone(), ..Self::default() };
        for (index, &row) in rows.iter().enumerate() {
            let chunk = &self.chunks[self.chunks.partition_point(|chunk| chunk.rows.end <= row)];
            let outline =
                |image: &ImageRows| ImageRows { positions: image.positions.clone(), values: Vec::new(), ..*image };
            step.tokens.push(self.tokens[row]);
            step.chunks.push(Chunk {
                rows: index..index + 1,
                position: chunk.position + row - chunk.rows.start,
                adapter: chunk.adapter.clone(),
                states: ChunkStates::default(),
                images: ChunkImages { images: chunk.images.images.iter().map(outline).collect(), ..chunk.images },
                ..*chunk
            });
        }
        step
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(Chunk::positions)
    }

    pub fn adapted_rows(&self) -> AdaptedRows {
        AdaptedRows::new(self.chunks.iter().flat_map(|chunk| chunk.rows.clone().map(|_| chunk.adapter.as_ref())))
    }

    pub fn table(&self, chunk: &Chunk, group: usize) -> &[u32] {
        &self.blocks[chunk.tables_start + group * chunk.table_len..][..chunk.table_len]
    }
}

impl Chunk {
    /// The positions that the token at `position` sees.
    pub fn visible(&self, position: usize, window: Option<usize>) -> Range<usize> {
        let looks_ahead = match self.images.mask {
            ImageMask::Causal => false,
            ImageMask::Bidirectional => true,
            ImageMask::BidirectionalInWindows => window.is_some(),
        };
        let own = self.images.images.iter().find(|image| looks_ahead && image.positions.contains(&position));
        let start = window.map_or(0, |window| (position + 1).saturating_sub(window));
        start..own.map_or(position + 1, |image| image.positions.end)
    }

    /// The step's rows that belong to one of its images.
    pub fn rows_of(&self, image: &ImageRows) -> Range<usize> {
        let row = |position: usize| (self.rows.start + position.saturating_sub(self.position)).min(self.rows.end);
        row(image.positions.start)..row(image.positions.end)
    }

    /// A token's multimodal rotary positions: in time, by row and by column.
    pub fn grid_position(&self, position: usize) -> [usize; 3] {
        let mut lag = self.images.lag;
        for ImageRows { positions, columns, .. } in &self.images.images {
            if positions.contains(&position) {
                let first = positions.start - lag;
                let index = position - positions.start;
                return [first, first + index / columns, first + index % columns];
            }
            if positions.end <= position {
                lag += rotary_lag(positions.len(), *columns);
            }
        }
        [position - lag; 3]
    }

    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }
}
