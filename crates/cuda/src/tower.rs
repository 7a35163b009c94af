//! The host's side of `tower.cu`, and a tower's attention, which is paged attention over one block.

use tokenmill_backend::{
    AdaptedRows, Attention, CacheFormat, CacheGroup, CacheLayout, ChunkImages, EncoderInput, HeadShape, ImageMask,
    ImageRows, Input, Keys, LayerNorm, Output, Scoring, Span, Step,
};
use tokenmill_common::or_unwind;

use crate::kernels::{int, records};
use crate::memory::Address;
use crate::rows::Strided;
use crate::{Cache, Cuda, Rows};

/// One sequence's keys and values.
#[derive(Default)]
pub struct Memory(Option<Cache>);

records! {
    struct LayerNormArgs {
        values: Address,
        weights: Address,
        biases: Address,
        out: Address,
        eps: f32,
        width: i32,
    }

    struct RotateArgs {
        values: Address,
        rotations: Address,
        width: i32,
        head_size: i32,
        group: usize,
    }
}

/// `rows` tokens from `position` on, which see all of the cache's one block.
fn step_within(cache: &Cache, position: usize, rows: usize) -> Step {
    let mut step = Step::default();
    step.push(&vec![0; rows], position, &[vec![0]]);
    let image = ImageRows { positions: 0..cache.layout.block_size, columns: 1, values: Vec::new() };
    step.set_images(ChunkImages { images: vec![image], mask: ImageMask::Bidirectional, lag: 0 });
    step
}

impl Cuda {
    pub(crate) fn project_rows(&mut self, input: EncoderInput<Self>, outputs: &mut [Output<Self>]) {
        let mut computed = std::mem::take(&mut self.temporary);
        let input = match input {
            EncoderInput::Plain(rows) => Input::Plain(rows),
            EncoderInput::Normed(rows, norm) => {
                let from = rows.address(&mut self.queue);
                let to = computed.reshape(&mut self.queue, rows.len, rows.width);
                self.launch_layer_norm([from, to], (rows.len, rows.width), norm);
                Input::Plain(&computed)
            }
            EncoderInput::Gelu(rows) | EncoderInput::GeluTanh(rows) => {
                let from = Strided(rows.address(&mut self.queue), rows.width);
                let to = Strided(computed.reshape(&mut self.queue, rows.len, rows.width), rows.width);
                self.copy_rows(from, to, rows.len, rows.width);
                self.gelu_rows(&mut computed, matches!(input, EncoderInput::Gelu(_)));
                Input::Plain(&computed)
            }
        };
        self.apply_layers(&input, outputs, &AdaptedRows::default());
        self.temporary = computed;
    }

    pub(crate) fn layer_norm_rows(&mut self, rows: &mut Rows, norm: &LayerNorm<Self>) {
        let address = rows.modify(&mut self.queue, rows.len, rows.width);
        self.launch_layer_norm([address; 2], (rows.len, rows.width), norm);
    }

    fn launch_layer_norm(&mut self, [values, out]: [Address; 2], (len, width): (usize, usize), norm: &LayerNorm<Self>) {
        let [weights, biases] = [&norm.weight, &norm.bias].map(|vector| self.vector(vector, width));
        let args = LayerNormArgs { values, weights, biases, out, eps: norm.eps, width: int(width) };
        self.queue.launch("layer_norm", [len, 1, 1], args);
    }

    pub(crate) fn rotate_rows(&mut self, rows: &mut Rows, rotations: &Rows, group: usize) {
        let fits = rows.width.is_multiple_of(rotations.width) && rotations.width.is_multiple_of(group);
        assert!(fits && rotations.len == rows.len, "each row has the rotations of a head");
        let args = RotateArgs {
            values: rows.modify(&mut self.queue, rows.len, rows.width),
            rotations: rotations.address(&mut self.queue),
            width: int(rows.width),
            head_size: int(rotations.width),
            group,
        };
        self.queue.launch("rotate_pairs", [rows.len, (rows.width / 2).div_ceil(256), 1], args);
    }

    pub(crate) fn memorize_rows(&mut self, [keys, values]: [&Rows; 2], place: Keys, Memory(memory): &mut Memory) {
        let [sequence] = place.sequences else { panic!("a tower has one sequence") };
        let heads = HeadShape { query_heads: place.heads, kv_heads: place.heads, head_size: keys.width / place.heads };
        let groups = vec![CacheGroup { layers: 1, window: None, heads }];
        let layout =
            CacheLayout { block_size: sequence.len(), format: CacheFormat::Native, groups, state: Default::default() };
        memory.take_if(|cache| cache.layout != layout);
        let cache = memory.get_or_insert_with(|| or_unwind(Cache::new(self.queue.context, &layout, self.settings, 1)));
        let plan = self.plan_attention(cache, &step_within(cache, place.first_row, keys.len));
        self.store_heads(&Attention::plain(0, 0, 1.0), &plan, [keys, keys, values], &Rows::default(), cache);
    }

    pub(crate) fn attend_to_memory(&mut self, queries: &Rows, spans: &[Span<Self>], scoring: Scoring, out: &mut Rows) {
        let [Span { position, memory: Memory(Some(stored)), .. }] = spans else { panic!("a tower has one sequence") };
        assert!(scoring.radius.is_none() && scoring.bias.is_empty(), "a tower's patches all see each other alike");
        let mut cache = Cache { buffer: stored.buffer.clone(), layout: stored.layout.clone(), blocks: 1 };
        let heads = &mut cache.layout.groups[0].heads;
        heads.query_heads = queries.width / heads.head_size;
        let plan = self.plan_attention(&cache, &step_within(&cache, *position, queries.len));
        let layer = Attention { reader: 1, ..Attention::plain(0, 0, scoring.scale) };
        self.paged_attention(&layer, &plan, [queries; 3], &Rows::default(), &cache, out);
    }
}
