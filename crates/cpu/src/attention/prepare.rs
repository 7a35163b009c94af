//! What comes before the products: heads are normalised and rotated, queries quantised, and keys and values cached.

use std::f32::consts::LOG2_E;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{HeadShape, Norm};

use super::cache::MAX_KEY;
use super::{Pass, empty_heads};
use crate::Cpu;
use crate::memory::{Buffer, Line};
use crate::pool::SharedMut;
use crate::product::{Product, with_product};
use crate::rows::{Rows, copy_padded, normalize};
use crate::simd::{LANES, Simd, with_simd};

const PREFETCH_HEADS: usize = 2;

/// A step's quantised queries, by row and then by head.
#[derive(Default)]
pub struct Prepared {
    values: Buffer,
    scales: Vec<f32>,
    heads: usize,
    head_lines: usize,
}

impl Prepared {
    /// Copies a head to the front of `to`, with `group_stride` bytes between its groups, and returns its scale.
    #[inline(always)]
    pub fn copy<P: Product>(&self, row: usize, head: usize, to: &mut [Line], group_stride: usize) -> f32 {
        let index = row * self.heads + head;
        let lines = &self.values.lines()[index * self.head_lines..][..self.head_lines];
        for (group, lines) in lines.chunks(P::ROW_BYTES / size_of::<Line>()).enumerate() {
            to[group * group_stride / size_of::<Line>()..][..lines.len()].copy_from_slice(lines);
        }
        self.scales[index]
    }
}

impl Pass<'_> {
    /// Zeroes the pages that this step begins, if a state or a page of another shape could have been there.
    ///
    /// The values of a page's unwritten tokens are multiplied by zero, so they must be finite.
    pub(super) fn clear_new_pages(&self) {
        let is_uniform = self.cache.pages.iter().all(|page| page.dimensions == self.page.dimensions);
        if self.layer.reader > 0 || (is_uniform && self.cache.layout.state.blocks == 0) {
            return;
        }
        for (offset, _) in self.plan.writes.iter().filter(|(_, token)| *token == 0) {
            for head in 0..self.heads.kv_heads {
                // SAFETY: the plan checked the page, and the pass has the cache to itself.
                unsafe { self.cache.head_base(self.layer, head).add(*offset).write_bytes(0, self.page.bytes()) };
            }
        }
    }

    pub(super) fn prepare(&self, [queries, keys, values]: [&Rows; 3], rotations: &Rows, out: &mut Prepared) {
        let Self { page: shape, layer, .. } = *self;
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        let used = if layer.reader == 0 { 3 } else { 1 };
        for (rows, heads) in &[(queries, query_heads), (keys, kv_heads), (values, kv_heads)][..used] {
            assert_eq!((rows.len(), rows.width()), (self.rows, heads * head_size));
        }
        let (heads, head_bytes) = (query_heads, shape.dimensions * self.precision.bytes());
        (out.heads, out.head_lines) = (heads, head_bytes / size_of::<Line>());
        out.scales.resize(self.rows * heads, 0.0);
        let quantized = SharedMut::new(out.values.reserve(self.rows * heads * head_bytes).as_mut_ptr().cast::<u8>());
        let scales = SharedMut::new(out.scales.as_mut_ptr());

        let (size, per_token) = (head_size, self.rows_per_token());
        // By head first, so that threads write to different pages.
        self.machine.for_rows(kv_heads * self.rows, 2 * (per_token + 4) * size, &|range| {
            let [first, second] = &mut empty_heads();
            let encoded = &mut empty_heads();
            let (first, second) = (&mut first[..shape.dimensions / LANES], &mut second[..shape.dimensions / LANES]);
            with_product!(self.precision, P => with_simd!(self.machine.isa, S => for index in range {
                let (kv_head, row) = (index / self.rows, index % self.rows);
                // A head's part of each row lies too far from the next for the processor to foresee, as do the pages.
                let ahead = (index + PREFETCH_HEADS).min(kv_heads * self.rows - 1);
                let (next_head, next_row) = (ahead / self.rows, ahead % self.rows);
                for &(rows, width) in &[(queries, per_token * size), (keys, size), (values, size)][..used] {
                    rows.prefetch(next_row, next_head * width..(next_head + 1) * width);
                }
                if layer.reader == 0 {
                    let (offset, token) = self.plan.writes[next_row];
                    let is_new = next_row == 0 || self.plan.writes[next_row - 1].0 != offset;
                    shape.prefetch(self.cache.head_base(layer, next_head).wrapping_add(offset), token, is_new);
                }
                let (rotation, fp8_scales) = (rotations.values(row), self.fp8_scales(kv_head));
                let factor = layer.scale * LOG2_E * fp8_scales.map_or(1.0, |scales| scales[0]);
                for head in kv_head * per_token..(kv_head + 1) * per_token {
                    rotate::<S>(&queries.values(row)[head * size..][..size], &layer.query_norm, rotation, first);
                    let index = row * heads + head;
                    // SAFETY: there is room for every head of every row, and this one is ours alone.
                    unsafe {
                        let step = P::quantize::<S>(first, MAX_KEY, quantized.get().add(index * head_bytes));
                        scales.get().add(index).write(step * factor);
                    }
                }
                if layer.reader > 0 {
                    continue;
                }
                rotate::<S>(&keys.values(row)[kv_head * size..][..size], &layer.key_norm, rotation, first);
                copy_padded(&values.values(row)[kv_head * size..][..size], second);
                let (offset, token) = self.plan.writes[row];
                let page = self.cache.head_base(layer, kv_head).wrapping_add(offset);
                // SAFETY: the plan checked the page, the pass has the cache to itself, and a step's rows have distinct
                // places in it.
                unsafe { shape.write::<S, P>(page, token, [first, second], fp8_scales, encoded) };
            }))
        });
    }
}

/// Normalises a head if the layer does, and rotates each of its first dimensions with the one half a rotation on.
#[inline(always)]
pub fn rotate<S: Simd>(head: &[f32], norm: &Option<Norm<Cpu>>, rotation: &[f32], out: &mut [Line]) {
    copy_padded(head, out);
    if let Some(norm) = norm {
        normalize::<S>(out, &norm.weight, norm.eps);
    }
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (low, high) = cast_slice_mut::<_, f32>(out)[..rotation.len()].split_at_mut(cosines.len());
    let whole = cosines.len() / LANES;
    for line in 0..whole {
        let (cos, sin) = (S::read(&cosines.as_chunks().0[line]), S::read(&sines.as_chunks().0[line]));
        let (low, high) = (&mut low.as_chunks_mut().0[line], &mut high.as_chunks_mut().0[line]);
        let (x, y) = (S::read(low), S::read(high));
        x.mul(cos).sub(y.mul(sin)).write(low);
        y.mul(cos).add(x.mul(sin)).write(high);
    }
    for i in whole * LANES..cosines.len() {
        (low[i], high[i]) = (low[i] * cosines[i] - high[i] * sines[i], high[i] * cosines[i] + low[i] * sines[i]);
    }
}
