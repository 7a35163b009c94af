//! Products in f32, for operands that change too often to be worth quantising.

use crate::memory::Line;
use crate::simd::{Isa, Simd, with_simd};

/// The most rows multiplied at once.
const TILE_ROWS: usize = 8;

/// A left operand. It is read a value at a time, so its transpose costs nothing.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    rows: usize,
    steps: usize,
    row_stride: usize,
    step_stride: usize,
}

impl<'a> Left<'a> {
    /// `rows` of `steps` values, which begin `stride` values apart.
    pub fn new(values: &'a [f32], rows: usize, steps: usize, stride: usize) -> Self {
        assert!(rows > 0 && steps > 0 && (rows - 1) * stride + steps <= values.len());
        Self { values, rows, steps, row_stride: stride, step_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.steps, steps: self.rows, row_stride: self.step_stride, step_stride: self.row_stride, ..self }
    }
}

/// `out += left * right`, summed in the order of the steps. The rows of `right` and `out` have one length.
pub fn multiply_add(isa: Isa, left: Left, right: &[Line], out: &mut [Line]) {
    let lines = out.len() / left.rows;
    assert_eq!((right.len(), out.len()), (left.steps * lines, left.rows * lines));
    with_simd!(isa, S => for row in (0..left.rows).step_by(tile_rows::<S>()) {
        let wide = if S::WIDE_TILE_ROWS >= tile_rows::<S>() { lines - lines % 2 } else { 0 };
        for line in (0..wide).step_by(2) {
            tile::<S, 2>(left, row, &right[line..], &mut out[line..], lines);
        }
        for line in wide..lines {
            tile::<S, 1>(left, row, &right[line..], &mut out[line..], lines);
        }
    });
}

#[inline(always)]
fn tile_rows<S: Simd>() -> usize {
    S::TILE_ROWS.min(TILE_ROWS)
}

/// Some rows from `first` on, by `WIDTH` lines. A short tile repeats the last row, which gets the same result twice.
#[inline(always)]
fn tile<S: Simd, const WIDTH: usize>(left: Left, first: usize, right: &[Line], out: &mut [Line], stride: usize) {
    assert!((left.steps - 1) * stride + WIDTH <= right.len());
    let mut rows = [0; TILE_ROWS];
    let mut sums = [[S::zero(); WIDTH]; TILE_ROWS];
    for r in 0..tile_rows::<S>() {
        rows[r] = (first + r).min(left.rows - 1);
        for v in 0..WIDTH {
            sums[r][v] = S::read(&out[rows[r] * stride + v].0);
        }
    }
    for step in 0..left.steps {
        let mut b = [S::zero(); WIDTH];
        for v in 0..WIDTH {
            // SAFETY: checked above.
            b[v] = S::read(unsafe { &right.get_unchecked(step * stride + v).0 });
        }
        for r in 0..tile_rows::<S>() {
            // SAFETY: `Left::new` checked every row and step.
            let a =
                S::splat(unsafe { *left.values.get_unchecked(rows[r] * left.row_stride + step * left.step_stride) });
            for v in 0..WIDTH {
                sums[r][v] = a.fma(b[v], sums[r][v]);
            }
        }
    }
    for r in 0..tile_rows::<S>() {
        for v in 0..WIDTH {
            sums[r][v].write(&mut out[rows[r] * stride + v].0);
        }
    }
}
