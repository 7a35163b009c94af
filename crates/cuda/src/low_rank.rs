//! The host's side of `low_rank.cu`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokenmill_backend::{AdaptedRows, Input, Linear, LowRankSource};
use tokenmill_common::or_unwind;

use crate::Cuda;
use crate::kernels::{int, records};
use crate::matrix::{MAX_PARTS, NOT_FINITE, Part, largest_magnitude};
use crate::memory::{Address, Buffer, Uploader};
use crate::rows::{Slots, source};

const SEGMENT: usize = 1024;

pub struct LowRank {
    /// `a`, and from the next multiple of 16 bytes on `b`, transposed and scaled.
    buffer: Arc<Buffer>,
    rank: usize,
    shape: (usize, usize),
}

/// The layers of one product.
pub struct AdaptedLayers<'a> {
    /// By expert, from `first_expert` on, and by part. A plain product has one expert.
    pub layers: &'a [&'a Linear<Cuda>],
    pub first_expert: usize,
    pub experts: usize,
    pub parts: &'a [Part],
}

/// How the rows of a product's results belong to tokens and experts.
#[derive(Clone, Copy)]
pub struct Choices {
    pub experts: Address,
    pub per_token: usize,
    pub per_input: usize,
}

impl Choices {
    pub const NONE: Self = Self { experts: Address(0), per_token: 1, per_input: 1 };
}

records! {
    struct Update {
        a: Address,
        b: Address,
        rank: usize,
    }

    struct LowRankArgs {
        results: [Address; MAX_PARTS],
        outputs: [usize; MAX_PARTS],
        updates: Address,
        token_adapters: Address,
        chosen: Address,
        slot_rows: Address,
        inputs: Address,
        shrunk: Address,
        width: i32,
        max_rank: i32,
        experts: i32,
        per_token: i32,
        per_input: i32,
        parts: i32,
        slots: i32,
        segments: i32,
    }
}

impl LowRank {
    pub(crate) fn pack(LowRankSource { rank, a, b, scale }: LowRankSource, uploader: &Uploader) -> Result<Self> {
        let mut values = Vec::with_capacity(a.len() + 3 + b.len());
        values.extend_from_slice(a);
        values.resize(a.len().next_multiple_of(4), 0.0);
        for column in 0..rank {
            values.extend(b.chunks_exact(rank).map(|row| row[column] * scale));
        }
        ensure!(largest_magnitude(values.iter().copied()).is_finite(), NOT_FINITE);
        Ok(Self { buffer: uploader.upload(&values)?, rank, shape: (b.len() / rank, a.len() / rank) })
    }
}

impl Cuda {
    /// Adds each row's adapter to the results of a product.
    pub(crate) fn adapt(
        &mut self,
        input: &Input<Self>,
        layers: &AdaptedLayers,
        (choices, slots): (Choices, Slots),
        adapted: &AdaptedRows,
    ) {
        if adapted.groups().is_empty() {
            return;
        }
        let source = source(input);
        let rows = source.len * choices.per_input;
        let parts = layers.parts.len();
        let mut token_adapters = vec![-1; rows / choices.per_token];
        let mut updates = vec![Update::default(); adapted.groups().len() * layers.experts * parts];
        for (index, (adapter, tokens)) in adapted.groups().iter().enumerate() {
            self.queue.hold(Arc::new(adapter.clone()));
            for &token in tokens {
                token_adapters[token] = int(index);
            }
            let own = &mut updates[(index * layers.experts + layers.first_expert) * parts..];
            for (update, layer) in own.iter_mut().zip(layers.layers) {
                let Some(&LowRank { ref buffer, rank, shape }) = adapter.update(layer) else { continue };
                assert_eq!(shape, (layer.matrix.outputs, source.width), "the update has its layer's shape");
                let a = or_unwind(buffer.address());
                *update = Update { a, b: a.offset((4 * rank * source.width).next_multiple_of(16)), rank };
            }
        }
        let max_rank = updates.iter().map(|update| update.rank).max().unwrap_or(0);
        if max_rank == 0 {
            return;
        }

        let inputs = if let Input::Plain(rows) = input {
            rows.address(&mut self.queue)
        } else {
            let plain = self.queue.reserve(&mut self.low_rank[0], 4 * source.len * source.width);
            self.prepare_plain(input, plain);
            plain
        };
        let part = |index: usize| layers.parts.get(index).copied().unwrap_or_default();
        let segments = source.width.div_ceil(SEGMENT);
        // Groups of 8 slots share their loads, but would leave a card with few rows idle.
        let is_grouped =
            source.width.is_multiple_of(4) && rows > (2 * self.settings.processors).max(8 * updates.len() / parts);
        let (slot_rows, slots) = if is_grouped && slots.rows != Address::default() {
            (slots.rows, slots.count)
        } else {
            (Address::default(), rows)
        };
        let args = LowRankArgs {
            results: std::array::from_fn(|index| part(index).results),
            outputs: std::array::from_fn(|index| part(index).weights.outputs),
            updates: self.queue.stage(&updates),
            token_adapters: self.queue.stage(&token_adapters),
            chosen: choices.experts,
            slot_rows,
            inputs,
            shrunk: self.queue.reserve(&mut self.low_rank[1], 4 * rows * parts * segments * max_rank),
            width: int(source.width),
            max_rank: int(max_rank),
            experts: int(layers.experts),
            per_token: int(choices.per_token),
            per_input: int(choices.per_input),
            parts: int(parts),
            slots: int(slots),
            segments: int(segments),
        };
        let most_outputs = args.outputs.into_iter().max().unwrap_or(0);
        let (side, shrink, expand) = match is_grouped {
            true => (8, "low_rank_shrink_8", "low_rank_expand_8"),
            false => (1, "low_rank_shrink_1", "low_rank_expand_1"),
        };
        self.queue.launch(shrink, [slots.div_ceil(2 * side), max_rank.div_ceil(2 * side), parts * segments], args);
        self.queue.launch(expand, [slots.div_ceil(side), most_outputs.div_ceil(512), parts], args);
    }
}
