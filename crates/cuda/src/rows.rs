//! Activations, and the host's side of `rows.cu` and `prepare.cu`.

use std::cell::OnceCell;

use tokenmill_backend::{Activation, Input, Map, Norm, PENDING_TOKEN, Rotations};

use crate::Cuda;
use crate::kernels::{Code, Tile, int, records};
use crate::matrix::{CHUNK, LayoutRecord, Matrix, Weights};
use crate::memory::{Address, Scratch};
use crate::queue::Queue;

/// Rows of `f32` without padding.
#[derive(Default)]
pub struct Rows {
    buffer: Scratch,
    pub(crate) len: usize,
    pub(crate) width: usize,
    /// Once they have been read.
    host: OnceCell<Vec<f32>>,
}

/// Rows of words, and the distance between them.
#[derive(Clone, Copy)]
pub struct Strided(pub Address, pub usize);

/// Where a product finds its input's rows.
#[derive(Clone, Copy)]
pub struct Slots {
    /// A multiple of 8.
    pub count: usize,
    /// The `copies` slots of each row, or null if each row has the slot of its own number.
    pub of_rows: Address,
    /// For each slot, which of all rows' copies it has, or -1. It is null with `of_rows`.
    pub rows: Address,
    pub copies: usize,
}

records! {
    pub struct Gating {
        pub activation: i32,
        has_one_gate: i32,
        alpha: f32,
        limit: f32,
    }

    struct PrepareArgs {
        values: Address,
        gates: Address,
        norm: Address,
        row_slots: Address,
        slot_rows: Address,
        out: Address,
        scales: Address,
        gating: Gating,
        eps: f32,
        code: i32,
        width: i32,
        copies: i32,
        strides: [i32; 2],
        rows: i32,
        padding: i32,
    }

    struct AddNormedArgs {
        values: Address,
        norm: Address,
        sums: Address,
        eps: f32,
        width: i32,
    }

    struct AddArgs {
        values: Address,
        sums: Address,
        len: usize,
    }

    struct MapArgs {
        values: Address,
        len: usize,
        operands: [f32; 2],
        kind: usize,
    }

    pub struct CopyArgs {
        pub from: Address,
        pub to: Address,
        pub indices: Address,
        pub from_stride: usize,
        pub to_stride: usize,
        pub width: usize,
    }

    struct FiniteArgs {
        values: Address,
        flags: Address,
        width: usize,
    }

    struct RotationArgs {
        frequencies: Address,
        places: Address,
        out: Address,
        sections: [i32; 2],
        pairs: i32,
        amplitude: f32,
    }

    struct EmbedArgs {
        table: Weights,
        tokens: Address,
        sampled: Address,
        out: Address,
        layout: LayoutRecord,
        code: i32,
        scale: f32,
    }
}

impl Rows {
    pub(crate) fn address(&self, queue: &mut Queue) -> Address {
        self.buffer.0.as_ref().map_or(Address::default(), |buffer| queue.address(buffer))
    }

    /// For an operation that replaces them.
    pub(crate) fn reshape(&mut self, queue: &mut Queue, len: usize, width: usize) -> Address {
        self.host.take();
        let address = queue.reserve(&mut self.buffer, 4 * len * width);
        self.len = len;
        self.width = width;
        address
    }

    /// Cuts the same values into other rows.
    pub(crate) fn reinterpret(&mut self, len: usize, width: usize) {
        assert_eq!(len * width, self.len * self.width, "the values stay as many");
        self.len = len;
        self.width = width;
    }

    /// For an operation that adds to them.
    pub(crate) fn modify(&mut self, queue: &mut Queue, len: usize, width: usize) -> Address {
        assert_eq!((self.len, self.width), (len, width), "the sums have the shape of what is added");
        self.reshape(queue, len, width)
    }
}

impl Slots {
    pub fn in_order(rows: usize) -> Self {
        Self { count: rows.next_multiple_of(8), of_rows: Address::default(), rows: Address::default(), copies: 1 }
    }
}

impl Gating {
    pub fn new(activation: Activation, has_one_gate: bool) -> Self {
        let of = |activation| Self { activation, has_one_gate: has_one_gate.into(), ..Self::default() };
        match activation {
            Activation::Silu => of(0),
            Activation::GeluTanh => of(1),
            Activation::Sigmoid => of(2),
            Activation::Relu => of(3),
            Activation::Identity => of(4),
            Activation::ClampedSwiglu { alpha, limit } => Self { alpha, limit, ..of(5) },
        }
    }
}

/// The rows whose shape the input has.
pub fn source<'a>(input: &Input<'a, Cuda>) -> &'a Rows {
    match *input {
        Input::Plain(rows) | Input::Normed(rows, _) | Input::Gated { up: rows, .. } => rows,
    }
}

impl Cuda {
    pub(crate) fn copy_rows(&mut self, from: Strided, to: Strided, len: usize, width: usize) {
        self.copy_indexed(from, Address::default(), to, len, width);
    }

    fn copy_indexed(&mut self, from: Strided, indices: Address, to: Strided, len: usize, width: usize) {
        let args = CopyArgs { from: from.0, to: to.0, indices, from_stride: from.1, to_stride: to.1, width };
        self.queue.launch("copy_rows", [len, width.div_ceil(1024).min(1024), 1], args);
    }

    /// Copies host values to where they outlast the batch.
    pub(crate) fn write_words<T: bytemuck::Pod>(&mut self, values: &[T], to: Address) {
        let from = self.queue.stage(values);
        self.copy_rows(Strided(from, 0), Strided(to, 0), 1, size_of_val(values) / 4);
    }

    pub(crate) fn write_rows(&mut self, values: &[f32], width: usize, out: &mut Rows) {
        let to = out.reshape(&mut self.queue, values.len().checked_div(width).unwrap_or(0), width);
        self.write_words(values, to);
    }

    pub(crate) fn place_rows(&mut self, values: &[f32], first: usize, adds: bool, rows: &mut Rows) {
        assert!(first * rows.width + values.len() <= rows.len * rows.width, "the rows exist");
        let sums = rows.modify(&mut self.queue, rows.len, rows.width).offset(4 * first * rows.width);
        if !adds {
            return self.write_words(values, sums);
        }
        let args = AddArgs { values: self.queue.stage(values), sums, len: values.len() };
        self.queue.launch("add_values", [args.len.div_ceil(256), 1, 1], args);
    }

    pub(crate) fn read_rows<'a>(&mut self, rows: &'a Rows) -> Vec<&'a [f32]> {
        let values = rows.host.get_or_init(|| {
            let from = rows.address(&mut self.queue);
            self.download(from, rows.len * rows.width)
        });
        (0..rows.len).map(|row| &values[row * rows.width..][..rows.width]).collect()
    }

    pub(crate) fn finite_rows(&mut self, rows: &Rows) -> Vec<bool> {
        let flags = self.queue.reserve(&mut self.flags, 4 * rows.len);
        let args = FiniteArgs { values: rows.address(&mut self.queue), flags, width: rows.width };
        self.queue.launch("finite_rows", [rows.len, 1, 1], args);
        self.download::<u32>(flags, rows.len).into_iter().map(|flag| flag != 0).collect()
    }

    pub(crate) fn gather_rows(&mut self, rows: &Rows, indices: &[usize], out: &mut Rows) {
        assert!(indices.iter().all(|&index| index < rows.len), "the rows exist");
        let from = Strided(rows.address(&mut self.queue), rows.width);
        let to = Strided(out.reshape(&mut self.queue, indices.len(), rows.width), rows.width);
        let staged = self.queue.stage(&Vec::from_iter(indices.iter().copied().map(int)));
        self.copy_indexed(from, staged, to, indices.len(), rows.width);
    }

    pub(crate) fn embed_rows(&mut self, table: &Matrix, tokens: &[u32], scale: f32, out: &mut Rows) {
        let (sampled, pending) = self.sampler.tokens(&mut self.queue);
        let exists = |&token: &u32| match token.checked_sub(PENDING_TOKEN) {
            Some(index) => (index as usize) < pending,
            None => (token as usize) < table.outputs,
        };
        assert!(tokens.iter().all(exists), "the tokens exist");
        let width = table.layout.inputs;
        let args = EmbedArgs {
            table: table.weights(self.queue.address(&table.buffer), Address::default()),
            tokens: self.queue.stage(tokens),
            sampled,
            out: out.reshape(&mut self.queue, tokens.len(), width),
            layout: table.layout.record(),
            code: table.layout.code as i32,
            scale,
        };
        self.queue.launch("embed", [tokens.len(), width.div_ceil(256), 1], args);
    }

    pub(crate) fn compute_rotations(&mut self, rotations: &Rotations, places: &[[u32; 3]], out: &mut Rows) {
        let args = RotationArgs {
            frequencies: self.queue.stage(&rotations.frequencies),
            places: self.queue.stage(places),
            out: out.reshape(&mut self.queue, places.len(), rotations.width()),
            sections: rotations.sections.unwrap_or_default().map(int),
            pairs: int(rotations.frequencies.len()),
            amplitude: rotations.amplitude,
        };
        self.queue.launch("compute_rotations", [places.len(), rotations.frequencies.len().div_ceil(64), 1], args);
    }

    pub(crate) fn add_normed_rows(&mut self, rows: &Rows, norm: &Norm<Self>, residual: &mut Rows) {
        let args = AddNormedArgs {
            values: rows.address(&mut self.queue),
            norm: self.vector(&norm.weight, rows.width),
            sums: residual.modify(&mut self.queue, rows.len, rows.width),
            eps: norm.eps,
            width: int(rows.width),
        };
        self.queue.launch("add_normed", [rows.len, 1, 1], args);
    }

    pub(crate) fn add_rows(&mut self, rows: &Rows, sum: &mut Rows) {
        let args = AddArgs {
            values: rows.address(&mut self.queue),
            sums: sum.modify(&mut self.queue, rows.len, rows.width),
            len: rows.len * rows.width,
        };
        self.queue.launch("add_values", [args.len.div_ceil(256), 1, 1], args);
    }

    pub(crate) fn map_rows(&mut self, rows: &mut Rows, map: Map) {
        match map {
            Map::Scale(factor) => self.launch_map(rows, 0, [factor; 2]),
            Map::SoftCap(cap) => self.launch_map(rows, 1, [cap; 2]),
            Map::Clamp(bounds) => self.launch_map(rows, 2, bounds),
        }
    }

    pub(crate) fn gelu_rows(&mut self, rows: &mut Rows, is_exact: bool) {
        self.launch_map(rows, if is_exact { 3 } else { 4 }, [0.0; 2]);
    }

    /// `kind` is a `MapKind`.
    fn launch_map(&mut self, rows: &mut Rows, kind: usize, operands: [f32; 2]) {
        let values = rows.modify(&mut self.queue, rows.len, rows.width);
        let args = MapArgs { values, len: rows.len * rows.width, operands, kind };
        self.queue.launch("map_values", [args.len.div_ceil(256), 1, 1], args);
    }

    pub(crate) fn vector(&mut self, vector: &crate::Vector, len: usize) -> Address {
        assert_eq!(vector.0.bytes, 4 * len, "the vector has a value for each column");
        self.queue.address(&vector.0)
    }

    /// Stores an input as plain rows.
    pub(crate) fn prepare_plain(&mut self, input: &Input<Self>, out: Address) {
        self.launch_prepare(input, Code::F32, Slots::in_order(source(input).len), false, [out, Address::default()]);
    }

    /// Stores an input for weights of this code, and returns its values and scales.
    pub(crate) fn prepare(&mut self, input: &Input<Self>, code: Code, slots: Slots, is_narrow: bool) -> [Address; 2] {
        let &Rows { len, width, .. } = source(input);
        // Many rows are gathered into their slots, by a kernel that takes no norm.
        if slots.copies > 1 && matches!(input, Input::Normed(..)) && self.fills_card(len * slots.copies) {
            let mut normed = std::mem::take(&mut self.normed);
            let address = normed.reshape(&mut self.queue, len, width);
            self.prepare_plain(input, address);
            let operand = self.prepare(&Input::Plain(&normed), code, slots, is_narrow);
            self.normed = normed;
            return operand;
        }
        // The last tile reads past the last slot.
        let row_chunks = width.div_ceil(CHUNK) * slots.count + Tile::MAX_ROWS;
        let bytes = match code {
            Code::F32 => 4 * width * slots.count,
            Code::Fp8Native => CHUNK * row_chunks,
            _ => 2 * CHUNK * row_chunks,
        };
        let [values, scales] = &mut self.operand;
        let operand = [self.queue.reserve(values, bytes), self.queue.reserve(scales, 2 * row_chunks)];
        self.launch_prepare(input, code, slots, is_narrow, operand);
        operand
    }

    fn fills_card(&self, rows: usize) -> bool {
        rows > 8 * self.settings.processors
    }

    fn launch_prepare(
        &mut self,
        input: &Input<Self>,
        code: Code,
        slots: Slots,
        is_narrow: bool,
        [out, scales]: [Address; 2],
    ) {
        let rows = source(input);
        let mut args = PrepareArgs {
            values: rows.address(&mut self.queue),
            row_slots: slots.of_rows,
            slot_rows: slots.rows,
            out,
            scales,
            code: code as i32,
            width: int(rows.width),
            copies: int(slots.copies),
            strides: if is_narrow { [1, rows.width.div_ceil(CHUNK)] } else { [slots.count / 8, 1] }.map(int),
            rows: int(rows.len),
            ..Default::default()
        };
        match *input {
            Input::Plain(_) => {}
            Input::Normed(_, norm) => {
                args.norm = self.vector(&norm.weight, rows.width);
                args.eps = norm.eps;
            }
            Input::Gated { gate, activation, .. } => {
                assert!(gate.len == rows.len && [1, rows.width].contains(&gate.width), "the gate fits what it gates");
                args.gates = gate.address(&mut self.queue);
                args.gating = Gating::new(activation, gate.width < rows.width);
            }
        }
        let (processors, most_blocks) = (self.settings.processors, rows.width.div_ceil(8 * CHUNK));
        if self.fills_card(rows.len * slots.copies) && code != Code::F32 && args.norm == Address::default() {
            self.queue.launch("prepare_groups", [slots.count / 8, most_blocks, 1], args);
        } else {
            // Each block of a row sums its squares anew, so a row gets several only while the card has room for them.
            let blocks = most_blocks.min((8 * processors).div_ceil(rows.len.max(1)));
            self.queue.launch("prepare", [rows.len, blocks, 1], args);
        }
    }
}
