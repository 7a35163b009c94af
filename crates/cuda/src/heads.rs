//! The host's side of `heads.cu`: operations on rows whose columns are a run of heads.

use tokenmill_backend::{Columns, Linear, Norm};

use crate::kernels::{int, records};
use crate::memory::Address;
use crate::rows::Strided;
use crate::{Cuda, Rows};

/// A larger group gets a block of 8 warps.
const MAX_WARP_GROUP: usize = 256;

records! {
    struct NormalizeArgs {
        values: Address,
        norm: Address,
        out: Address,
        groups: usize,
        row_groups: i32,
        size: i32,
        eps: f32,
        is_wide: i32,
    }
}

impl Cuda {
    pub(crate) fn normalize_groups(&mut self, rows: &Rows, norm: &Norm<Self>, size: usize, out: &mut Rows) {
        assert!(rows.width.is_multiple_of(size), "the groups fill a row");
        let is_wide = size > MAX_WARP_GROUP;
        let groups = rows.len * rows.width / size;
        let args = NormalizeArgs {
            values: rows.address(&mut self.queue),
            norm: self.vector(&norm.weight, rows.width),
            out: out.reshape(&mut self.queue, rows.len, rows.width),
            groups,
            row_groups: int(rows.width / size),
            size: int(size),
            eps: norm.eps,
            is_wide: is_wide.into(),
        };
        self.queue.launch("normalize_groups", [if is_wide { groups } else { groups.div_ceil(8) }, 1, 1], args);
    }

    pub(crate) fn concatenate_heads(&mut self, parts: &[Columns<Self>], heads: usize, out: &mut Rows) {
        let len = parts[0].rows.len;
        let joined_size = parts.iter().map(|part| part.range.len()).sum();
        let mut to = out.reshape(&mut self.queue, len, heads * joined_size);
        for Columns { rows, range } in parts {
            let size = rows.width / heads;
            assert!(rows.len == len && rows.width == heads * size && range.end <= size, "each head has the columns");
            let from = Strided(rows.address(&mut self.queue).offset(4 * range.start), size);
            self.copy_rows(from, Strided(to, joined_size), len * heads, range.len());
            to = to.offset(4 * range.len());
        }
    }

    pub(crate) fn apply_by_head(&mut self, input: Columns<Self>, layers: &[&Linear<Self>], out: &mut Rows) {
        let heads = layers.len();
        let tokens = input.rows.len;
        let size = input.range.len();
        let mut by_head = std::mem::take(&mut self.temporary);
        self.concatenate_heads(&[input], heads, &mut by_head);
        by_head.reinterpret(tokens * heads, size);
        self.multiply_heads(&by_head, layers, out);
        out.reinterpret(tokens, heads * out.width);
        self.temporary = by_head;
    }
}
