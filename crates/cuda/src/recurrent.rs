//! The host's side of `recurrent.cu`.

use tokenmill_backend::{Backend, Chunk, Convolution, Scan, ScanInput, ScanRule, ScanShape, Step, convolution_state};

use crate::attention::StatePlan;
use crate::kernels::{int, records};
use crate::memory::{Address, Scratch};
use crate::{Cache, Cuda, Plan, Rows};

const MAX_TAPS: usize = 16;
/// The columns of a state that one block has.
const BLOCK_COLUMNS: usize = 32;
const NO_STATE: i32 = -1;

#[derive(Default)]
pub struct Buffers {
    plan: Scratch,
    prepared: Scratch,
    gates: Scratch,
}

records! {
    struct StateRow {
        first_row: i32,
        initial: i32,
        output: i32,
    }

    struct States {
        cache: Address,
        rows: Address,
        tables: Address,
        block_bytes: usize,
        block_values: i32,
        offset: i32,
    }

    struct ConvolutionArgs {
        states: States,
        taps: [Address; MAX_TAPS],
        bias: Address,
        inputs: Address,
        out: Address,
        width: usize,
        rows: i32,
        block_rows: i32,
        tap_count: i32,
        has_silu: i32,
    }

    struct ScanArgs {
        states: States,
        chunk_starts: Address,
        inputs: [Address; 3],
        time_steps: Address,
        rates: Address,
        time_bias: Address,
        betas: Address,
        skip: Address,
        prepared: Address,
        gates: Address,
        out: Address,
        time_limits: [f32; 2],
        key_heads: i32,
        value_heads: i32,
        key_size: i32,
        value_size: i32,
        padded_size: usize,
    }
}

/// The smallest key size that has a kernel, and takes this one.
pub fn padded_key_size(key_size: usize) -> usize {
    assert!(key_size <= ScanShape::MAX_KEY_SIZE, "a kernel takes the keys");
    key_size.next_power_of_two().max(128)
}

impl Plan {
    fn states(&self) -> &StatePlan {
        self.states.as_ref().expect("the step names its states")
    }
}

impl Cuda {
    /// A step that only attends names no states, and gets no plan.
    pub(crate) fn plan_states(&mut self, cache: &Cache, step: &Step) -> Option<StatePlan> {
        let lacks_state = |chunk: &Chunk| chunk.position > 0 && chunk.states.initial.is_empty();
        if cache.layout.state.blocks == 0 || step.chunks().iter().any(lacks_state) {
            return None;
        }
        let mut tables = Vec::<u32>::new();
        let mut add_state = |blocks: &[u32]| {
            assert_eq!(blocks.len(), cache.layout.state.blocks, "a state has the layout's blocks");
            assert!(blocks.iter().all(|&block| (block as usize) < cache.blocks), "the blocks exist");
            tables.extend(blocks);
            int(tables.len() - blocks.len())
        };
        let mut rows = Vec::new();
        for chunk in step.chunks() {
            let initial = if chunk.position == 0 { NO_STATE } else { add_state(&chunk.states.initial) };
            rows.resize(chunk.rows.end, StateRow { first_row: int(chunk.rows.start), initial, output: NO_STATE });
            for (end, blocks) in &chunk.states.outputs {
                rows[chunk.rows.start + end - 1 - chunk.position].output = add_state(blocks);
            }
        }

        let starts = step.chunks().iter().map(|chunk| chunk.rows.start).chain([rows.len()]);
        let mut words = Vec::from_iter(starts.map(int));
        words.extend(bytemuck::cast_slice::<_, i32>(&rows));
        words.extend(bytemuck::cast_slice::<_, i32>(&tables));
        // A size that changes seldom lets a decode step replay the graph of the one before.
        words.resize(words.len().next_power_of_two(), 0);
        let buffer = self.recurrent.plan.reserve(self.queue.context, 4 * words.len()).clone();
        let address = self.queue.address(&buffer);
        self.write_words(&words, address);
        Some(StatePlan { buffer, chunks: step.chunks().len(), rows: rows.len() })
    }

    /// For a layer whose `len` values start at `offset`.
    fn states(&mut self, plan: &StatePlan, cache: &Cache, offset: usize, len: usize) -> States {
        let layout = cache.layout.state;
        assert!(offset + len <= layout.blocks * layout.block_values, "the state has the layer's values");
        let rows = self.queue.address(&plan.buffer).offset(4 * (plan.chunks + 1));
        States {
            cache: self.queue.address(&cache.buffer),
            rows,
            tables: rows.offset(size_of::<StateRow>() * plan.rows),
            block_bytes: self.block_bytes(&cache.layout),
            block_values: int(layout.block_values),
            offset: int(offset),
        }
    }

    pub(crate) fn run_convolution(
        &mut self,
        layer: &Convolution<Self>,
        plan: &Plan,
        rows: &Rows,
        cache: &Cache,
        out: &mut Rows,
    ) {
        let plan = plan.states();
        let width = rows.width;
        assert_eq!(rows.len, plan.rows, "the rows are the step's");
        // Neighbouring rows share inputs, which a block then finds in its L1 cache.
        let block_rows = if rows.len > 4 * self.settings.processors { 8 } else { 1 };
        let mut args = ConvolutionArgs {
            states: self.states(plan, cache, layer.offset, convolution_state(width, layer.taps.len())),
            taps: Default::default(),
            bias: layer.bias.as_ref().map(|bias| self.vector(bias, width)).unwrap_or_default(),
            inputs: rows.address(&mut self.queue),
            out: out.reshape(&mut self.queue, rows.len, width),
            width,
            rows: int(rows.len),
            block_rows: int(block_rows),
            tap_count: int(layer.taps.len()),
            has_silu: layer.silu.into(),
        };
        for (index, weights) in layer.taps.iter().enumerate() {
            args.taps[index] = self.vector(weights, width);
        }
        let is_aligned = [width, layer.offset, cache.layout.state.block_values].iter().all(|count| count % 4 == 0);
        let (kernel, columns) = if is_aligned { ("convolve_4", 512) } else { ("convolve_1", 128) };
        self.queue.launch(kernel, [rows.len.div_ceil(block_rows), width.div_ceil(columns), 1], args);
    }

    pub(crate) fn run_scan(
        &mut self,
        layer: &Scan<Self>,
        plan: &Plan,
        input: &ScanInput<Self>,
        cache: &Cache,
        out: &mut Rows,
    ) {
        let plan = plan.states();
        let shape = layer.shape;
        let ScanShape { key_heads, value_heads, key_size, value_size } = shape;
        let padded_size = padded_key_size(key_size);
        let mut address = |rows: &Rows, width: usize| {
            assert_eq!((rows.len, rows.width), (plan.rows, width), "the inputs have the layer's heads");
            rows.address(&mut self.queue)
        };
        let widths = [shape.key_width(), shape.key_width(), shape.value_width()];
        let inputs = [0, 1, 2].map(|part| address(input.query_key_value[part], widths[part]));
        let time_steps = address(input.time_steps, value_heads);
        let mut args = ScanArgs { inputs, time_steps, ..Default::default() };
        match &layer.rule {
            ScanRule::Delta => args.betas = address(input.betas.expect("the delta rule has betas"), value_heads),
            ScanRule::Mamba { skip, time_limits } => {
                args.skip = self.vector(skip, value_heads);
                args.time_limits = *time_limits;
            }
        }
        let args = ScanArgs {
            states: self.states(plan, cache, layer.offset, shape.state()),
            chunk_starts: self.queue.address(&plan.buffer),
            rates: self.vector(&layer.rates, value_heads),
            time_bias: self.vector(&layer.time_bias, value_heads),
            prepared: self.queue.reserve(&mut self.recurrent.prepared, 4 * plan.rows * 2 * key_heads * padded_size),
            gates: self.queue.reserve(&mut self.recurrent.gates, 4 * plan.rows * 2 * value_heads),
            out: out.reshape(&mut self.queue, plan.rows, shape.value_width()),
            key_heads: int(key_heads),
            value_heads: int(value_heads),
            key_size: int(key_size),
            value_size: int(value_size),
            padded_size,
            ..args
        };
        let row_blocks = (2 * key_heads).div_ceil(4).max(value_heads.div_ceil(128));
        self.queue.launch("prepare_scan", [plan.rows, row_blocks, 1], args);
        let kernel = if padded_size == 128 { "scan_128" } else { "scan_256" };
        self.queue.launch(kernel, [value_heads * value_size.div_ceil(BLOCK_COLUMNS), plan.chunks, 1], args);
    }
}
