//! The paged cache, and the host's side of `cache.cu` and the attention kernels.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use tokenmill_backend::{Attention, CacheFormat, CacheGroup, CacheLayout, HeadShape, Step};

use crate::attention_plan::{Tables, kernels, padded_size};
use crate::context::Context;
use crate::kernels::{AttentionKernel, Kernel, Products, int, records};
use crate::memory::{Address, Buffer, Scratch};
use crate::{Cuda, Rows, Settings};

#[derive(Clone, Copy, PartialEq)]
enum CacheType {
    F16,
    Fp8,
    F32,
}

/// A block has its layers one after another. A layer has keys and then values, each by head and then by token.
///
/// A block may instead hold a part of a recurrent state.
pub struct Cache {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) layout: CacheLayout,
    pub(crate) blocks: usize,
}

/// A step's tables, which stay on the card until the back end's next plan.
pub struct Plan {
    rows: usize,
    groups: Vec<GroupPlan>,
    pub(crate) states: Option<StatePlan>,
}

/// Where a step's states lie. No launch has a state's address among its arguments, so a graph serves any blocks.
pub(crate) struct StatePlan {
    /// The chunks' starts, a record for each row, and the states' blocks.
    pub buffer: Arc<Buffer>,
    pub chunks: usize,
    pub rows: usize,
}

struct GroupPlan {
    buffer: Arc<Buffer>,
    /// Where the places, the block tables, the two lists of items and the merges start in it.
    starts: [usize; 5],
    items: [usize; 2],
    merges: usize,
    partial_rows: usize,
}

#[derive(Default)]
pub struct Buffers {
    /// For each cache group.
    plans: Vec<Scratch>,
    queries: Scratch,
    partials: Scratch,
}

records! {
    pub struct AttentionArgs {
        inputs: [Address; 3],
        norms: [Address; 2],
        rotations: Address,
        cache_scales: Address,
        sinks: Address,
        queries: Address,
        cache: Address,
        places: Address,
        tables: Address,
        items: Address,
        merges: Address,
        partials: Address,
        out: Address,
        block_bytes: usize,
        eps: [f32; 2],
        scale: f32,
        score_cap: f32,
        cache_type: i32,
        block_size: i32,
        head_bytes: i32,
        query_heads: i32,
        kv_heads: i32,
        stored_heads: i32,
        head_size: i32,
        padded_size: i32,
        rotated: i32,
        window: i32,
    }
}

impl CacheType {
    fn of(layout: &CacheLayout, settings: Settings) -> Self {
        match layout.format {
            CacheFormat::Fp8 => Self::Fp8,
            CacheFormat::Native if settings.wide_cache => Self::F32,
            CacheFormat::Native => Self::F16,
        }
    }

    /// Copies move 16 bytes at a time.
    fn head_bytes(self, heads: HeadShape) -> usize {
        let element_bytes = match self {
            Self::Fp8 => 1,
            Self::F16 => 2,
            Self::F32 => 4,
        };
        (heads.head_size * element_bytes).next_multiple_of(16)
    }
}

fn layer_bytes(layout: &CacheLayout, heads: HeadShape, settings: Settings) -> usize {
    2 * heads.kv_heads * layout.block_size * CacheType::of(layout, settings).head_bytes(heads)
}

pub fn block_bytes(layout: &CacheLayout, settings: Settings) -> usize {
    let keys_and_values = layout.largest(|group| group.layers * layer_bytes(layout, group.heads, settings));
    keys_and_values.max(4 * layout.state.block_values)
}

impl Cache {
    pub(crate) fn new(
        context: &'static Context,
        layout: &CacheLayout,
        settings: Settings,
        blocks: usize,
    ) -> Result<Self> {
        assert!(layout.block_size.is_multiple_of(16) || blocks == 1, "the kernels copy runs of 16 keys");
        let state_values = layout.state.blocks * layout.state.block_values;
        ensure!(i32::try_from(state_values).is_ok(), "CUDA takes a recurrent state of up to 8 GiB");
        let buffer = Buffer::new(context, blocks.saturating_mul(block_bytes(layout, settings)));
        Ok(Self { buffer: buffer.context("the KV cache does not fit")?, layout: layout.clone(), blocks })
    }
}

impl Cuda {
    pub(crate) fn plan_attention(&mut self, cache: &Cache, step: &Step) -> Plan {
        self.attention.plans.resize_with(cache.layout.groups.len(), Scratch::default);
        let mut groups = Vec::new();
        for index in 0..cache.layout.groups.len() {
            let Tables { places, blocks, items, merges, partial_rows } =
                Tables::new(&cache.layout, cache.blocks, index, step, self.settings);
            let mut words = Vec::<u32>::new();
            let sections = [
                bytemuck::cast_slice(&places),
                &blocks[..],
                bytemuck::cast_slice(&items[0]),
                bytemuck::cast_slice(&items[1]),
                bytemuck::cast_slice(&merges),
            ];
            let starts = sections.map(|section| {
                words.extend(section);
                4 * (words.len() - section.len())
            });
            let buffer =
                self.attention.plans[index].reserve(self.queue.context, (4 * words.len()).next_power_of_two()).clone();
            let address = self.queue.address(&buffer);
            self.write_words(&words, address);
            groups.push(GroupPlan {
                buffer,
                starts,
                items: items.map(|items| items.len()),
                merges: merges.len(),
                partial_rows,
            });
        }
        let states = self.plan_states(cache, step);
        // Kernels look up their work while those before them still run.
        self.queue.batch.push_fence();
        Plan { rows: step.tokens().len(), groups, states }
    }

    pub(crate) fn paged_attention(
        &mut self,
        layer: &Attention<Self>,
        plan: &Plan,
        inputs: [&Rows; 3],
        rotations: &Rows,
        cache: &Cache,
        out: &mut Rows,
    ) {
        let heads @ HeadShape { query_heads, kv_heads, head_size } = cache.layout.groups[layer.group].heads;
        let args = AttentionArgs {
            out: out.reshape(&mut self.queue, plan.rows, query_heads * head_size),
            ..self.store_heads(layer, plan, inputs, rotations, cache)
        };
        let (own, padded_size) = (&plan.groups[layer.group], args.padded_size as usize);
        if padded_size == 0 {
            return self.queue.launch("attention_f32", [plan.rows, query_heads, 1], args);
        }
        let tables = self.queue.address(&own.buffer);
        for (list, (kind, _)) in kernels(heads, self.settings.products).into_iter().enumerate() {
            let kernel = Kernel::Attention { kind, is_fp8: cache.layout.format == CacheFormat::Fp8, padded_size };
            let value_parts = if kind != AttentionKernel::Decode && padded_size == 256 { 2 } else { 1 };
            let args = AttentionArgs { items: tables.offset(own.starts[2 + list]), ..args };
            self.queue.launch(kernel, [own.items[list], kv_heads, value_parts], args);
        }
        self.queue.launch("merge_splits", [own.merges, query_heads, head_size.div_ceil(128)], args);
    }

    /// Readies the queries and stores the keys and values. The arguments that it returns lack the items and the output.
    pub(crate) fn store_heads(
        &mut self,
        layer: &Attention<Self>,
        plan: &Plan,
        inputs: [&Rows; 3],
        rotations: &Rows,
        cache: &Cache,
    ) -> AttentionArgs {
        let CacheGroup { layers, window, heads } = cache.layout.groups[layer.group];
        let HeadShape { query_heads, kv_heads, head_size } = heads;
        let rows = plan.rows;
        let shapes = [query_heads, kv_heads, kv_heads].map(|heads| (rows, heads * head_size));
        let used = if layer.reader == 0 { 3 } else { 1 };
        assert_eq!(inputs.map(|rows| (rows.len, rows.width))[..used], shapes[..used], "the inputs have the heads");
        assert!(rotations.width == 0 || rotations.len == rows, "each row has its rotations");
        assert!(layer.scale > 0.0, "attention's scale is positive");
        assert!(layer.slot < layers && head_size <= HeadShape::MAX_SIZE, "the cache has the layer");

        let cache_type = CacheType::of(&cache.layout, self.settings);
        let uses_tensor_cores = self.settings.products != Products::Fma;
        let padded_size = if uses_tensor_cores { padded_size(heads) } else { 0 };
        let stored_heads = (used - 1) * kv_heads;
        let norms = [&layer.query_norm, &layer.key_norm].map(Option::as_ref);
        let own = &plan.groups[layer.group];
        let tables = self.queue.address(&own.buffer);
        let [places, tables, .., merges] = own.starts.map(|start| tables.offset(start));
        let query_bytes = rows * query_heads * if uses_tensor_cores { 2 * padded_size } else { 4 * head_size };
        let partial_bytes = 4 * own.partial_rows.next_power_of_two() * query_heads * (head_size + 2);
        let args = AttentionArgs {
            inputs: inputs.map(|rows| rows.address(&mut self.queue)),
            norms: norms.map(|norm| norm.map(|norm| self.vector(&norm.weight, head_size)).unwrap_or_default()),
            rotations: rotations.address(&mut self.queue),
            cache_scales: self
                .queue
                .stage(&layer.fp8_scales[..if cache_type == CacheType::Fp8 { kv_heads } else { 0 }]),
            sinks: self.queue.stage_optional(&layer.sinks, query_heads),
            queries: self.queue.reserve(&mut self.attention.queries, query_bytes),
            cache: self
                .queue
                .address(&cache.buffer)
                .offset(layer.slot * layer_bytes(&cache.layout, heads, self.settings)),
            places,
            tables,
            items: Address::default(),
            merges,
            partials: self.queue.reserve(&mut self.attention.partials, partial_bytes),
            out: Address::default(),
            block_bytes: block_bytes(&cache.layout, self.settings),
            eps: norms.map(|norm| norm.map_or(0.0, |norm| norm.eps)),
            scale: layer.scale,
            score_cap: layer.score_cap.unwrap_or(0.0),
            cache_type: cache_type as i32,
            block_size: int(cache.layout.block_size),
            head_bytes: int(cache_type.head_bytes(heads)),
            query_heads: int(query_heads),
            kv_heads: int(kv_heads),
            stored_heads: int(stored_heads),
            head_size: int(head_size),
            padded_size: int(padded_size),
            rotated: int(rotations.width),
            window: window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX),
        };
        let all_heads = query_heads + stored_heads;
        let is_full = rows * all_heads > 64 * self.settings.processors;
        let (kernel, block_heads) = if is_full { ("rotate_and_store_8", 16) } else { ("rotate_and_store_32", 4) };
        self.queue.launch(kernel, [rows, all_heads.div_ceil(block_heads), 1], args);
        args
    }
}
