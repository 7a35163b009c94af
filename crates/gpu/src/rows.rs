//! Activations, and the operations on whole rows.

use std::cell::OnceCell;
use std::sync::Arc;

use tokenmill_backend::{Activation, Input, Norm, PENDING_TOKEN};
use tokenmill_common::or_unwind;

use crate::kernels::rows::{AddNormed, Embed, Gather, Prepare, Squares, Step};
use crate::kernels::widen::PIECE;
use crate::queue::Buffer;
use crate::{Gpu, Matrix};

/// Several may lie side by side in one buffer. What lies between a row's end and the next row is undefined.
#[derive(Default)]
pub struct Rows {
    buffer: Option<Buffer>,
    pub(crate) start: usize,
    pub(crate) stride: usize,
    pub(crate) len: usize,
    pub(crate) width: usize,
    /// The whole buffer, once it has been read.
    on_host: OnceCell<Vec<u32>>,
}

/// Columns begin at multiples of this.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(PIECE)
}

impl Rows {
    pub(crate) fn within(buffer: Buffer, start: usize, stride: usize, (len, width): (usize, usize)) -> Self {
        assert!(start + width <= stride && len * stride <= buffer.words, "the rows lie within their buffer");
        Self { buffer: Some(buffer), start, stride, len, width, on_host: OnceCell::new() }
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("the rows were written")
    }

    /// For a kernel that adds to rows of this shape.
    pub(crate) fn buffer_to_change(&mut self, shape: (usize, usize)) -> Buffer {
        assert_eq!((self.len, self.width), shape, "the sum has another shape");
        self.on_host.take();
        self.buffer().clone()
    }
}

/// A product's input: rows of whole pieces, one after another.
pub struct Prepared {
    pub values: Buffer,
    /// Each row's power of two, if the values are in half precision.
    pub magnitudes: Option<Buffer>,
    pub len: usize,
    pub width: usize,
}

impl Gpu {
    /// Replaces `rows` with undefined ones. Theirs go first, so that the same memory can serve again.
    pub(crate) fn renew(&self, rows: &mut Rows, (len, width): (usize, usize)) {
        *rows = Rows::default();
        *rows = Rows::within(self.queue.scratch(len * padded(width)), 0, padded(width), (len, width));
    }

    pub(crate) fn write_rows(&self, values: &[f32], width: usize, out: &mut Rows) {
        self.renew(out, (values.len().checked_div(width).unwrap_or(0), width));
        let mut words = vec![0; out.len * out.stride];
        for row in 0..out.len {
            words[row * out.stride..][..width].copy_from_slice(bytemuck::cast_slice(&values[row * width..][..width]));
        }
        self.queue.write(out.buffer(), 0, words);
    }

    pub(crate) fn read_rows<'a>(&self, rows: &'a Rows) -> Vec<&'a [f32]> {
        let row = |row| {
            let words = rows.on_host.get_or_init(|| or_unwind(self.queue.read(rows.buffer())));
            bytemuck::cast_slice(&words[rows.start + row * rows.stride..][..rows.width])
        };
        (0..rows.len).map(row).collect()
    }

    pub(crate) fn finite_rows(&self, rows: &Rows) -> Vec<bool> {
        let sums = self.queue.scratch(rows.len);
        self.queue.launch(Squares, [rows.len, 1, 1], &[rows.buffer(), &sums], &[rows.start, rows.stride, rows.width]);
        or_unwind(self.queue.read(&sums)).into_iter().map(|sum| f32::from_bits(sum).is_finite()).collect()
    }

    pub(crate) fn gather_rows(&self, rows: &Rows, indices: &[usize], out: &mut Rows) {
        self.renew(out, (indices.len(), rows.width));
        self.copy(rows, indices, out);
    }

    /// The same rows in one buffer. Those that one operation made are there already.
    pub(crate) fn side_by_side(&self, all: [&Rows; 3]) -> [Rows; 3] {
        if all.iter().all(|rows| rows.buffer().is(all[0].buffer())) {
            return all
                .map(|rows| Rows::within(rows.buffer().clone(), rows.start, rows.stride, (rows.len, rows.width)));
        }
        let (len, stride, mut end) = (all[0].len, all.iter().map(|rows| padded(rows.width)).sum(), 0);
        let (buffer, indices) = (self.queue.scratch(len * stride), Vec::from_iter(0..len));
        all.map(|rows| {
            let out = Rows::within(buffer.clone(), end, stride, (len, rows.width));
            end += padded(rows.width);
            self.copy(rows, &indices, &out);
            out
        })
    }

    fn copy(&self, rows: &Rows, indices: &[usize], out: &Rows) {
        assert!(indices.iter().all(|&index| index < rows.len), "the rows exist");
        let indices = self.queue.upload(indices.iter().map(|&index| index as u32).collect());
        let numbers = [rows.start, rows.stride, out.start, out.stride, rows.width];
        self.queue.launch(Gather, [out.len, 1, 1], &[rows.buffer(), &indices, out.buffer()], &numbers);
    }

    pub(crate) fn embed_rows(&self, table: &Matrix, tokens: &[u32], scale: f32, out: &mut Rows) {
        let (layout, draws) = (table.layout, self.draws.as_ref());
        let exists = |&token: &u32| match token.checked_sub(PENDING_TOKEN) {
            Some(draw) => draws.is_some_and(|draws| (draw as usize) < draws.len()),
            None => (token as usize) < table.outputs,
        };
        assert!(tokens.iter().all(exists), "the tokens exist");
        self.renew(out, (tokens.len(), layout.inputs));
        let tokens = self.queue.upload(tokens.to_vec());
        let (drawn, drawn_stride) = draws.map_or((&tokens, 0), |draws| (&draws.results, draws.stride));
        for (extent, rows) in &table.parts {
            let weights = or_unwind(extent.segment.buffer(&self.queue));
            let panels = [extent.start / 4, layout.panel_words() / 4, layout.pieces(), layout.span_shift];
            let numbers = [panels, [rows.start, rows.len(), drawn_stride, scale.to_bits() as usize]];
            let buffers = [&weights, &weights, &tokens, drawn, out.buffer()];
            self.queue.launch(Embed(layout.format), [out.len, 1, 1], &buffers, numbers.as_flattened());
        }
    }

    pub(crate) fn add_normed_rows(&mut self, rows: &Rows, norm: &Norm<Self>, sums: &mut Rows) {
        let (norm, out) = (self.norm_table(norm, rows.width), sums.buffer_to_change((rows.len, rows.width)));
        let numbers = [rows.start, rows.stride, sums.start, sums.stride, rows.width];
        self.queue.launch(AddNormed, [rows.len, 1, 1], &[rows.buffer(), &norm, &out], &numbers);
    }

    fn norm_table(&mut self, norm: &Norm<Self>, width: usize) -> Arc<Buffer> {
        assert_eq!(norm.weight.values.len(), width, "the norm is as wide as its input");
        self.norms.get((norm.weight.identity, norm.eps.to_bits()), || {
            let mut words: Vec<_> = norm.weight.words().collect();
            words.resize(width.next_multiple_of(4), 0);
            self.queue.upload([words, vec![norm.eps.to_bits(); 4]].concat())
        })
    }

    pub(crate) fn prepare(&mut self, input: &Input<Self>, halves: bool) -> Prepared {
        let (step, first, second, [second_start, second_stride]) = match *input {
            Input::Plain(rows) => (Step::Copy, rows, rows.buffer().clone(), [0; 2]),
            Input::Normed(rows, norm) => (Step::Normalize, rows, (*self.norm_table(norm, rows.width)).clone(), [0; 2]),
            Input::Gated { gate, up, activation } => {
                assert_eq!((gate.len, gate.width), (up.len, up.width), "the gate has the shape of what it gates");
                let step = match activation {
                    Activation::Silu => Step::Silu,
                    Activation::GeluTanh => Step::GeluTanh,
                    _ => unreachable!("the device refuses {activation:?}"),
                };
                (step, gate, up.buffer().clone(), [up.start, up.stride])
            }
        };
        let Rows { start, stride, len, width, .. } = *first;
        if step == Step::Copy && !halves && stride == width {
            return Prepared { values: second, magnitudes: None, len, width };
        }
        let values = self.queue.scratch((len * padded(width)) >> usize::from(halves));
        let magnitudes = halves.then(|| self.queue.scratch(len));
        let buffers = [first.buffer(), &second, &values, &values, magnitudes.as_ref().unwrap_or(&values)];
        let numbers = [start, stride, second_start, second_stride, width];
        self.queue.launch(Prepare { step, halves }, [len, 1, 1], &buffers, &numbers);
        Prepared { values, magnitudes, len, width }
    }
}
