//! The activations of a factored product.

use bytemuck::{Pod, Zeroable, cast, cast_slice};

use crate::matrix::compact::MIN_SPAN;
use crate::matrix::narrow::OUTLIERS;
use crate::memory::Line;
use crate::product::GROUP;
use crate::simd::Simd;
use crate::simd::tiles::low_bytes;

/// The largest value whose high part fits a byte.
pub const MAX_INPUT: f32 = 16_300.0;
/// An outlier's high byte counts this many bits higher. With eight, low bytes of -128 could overflow a run's sum.
pub(super) const HIGH_SHIFT: u32 = 7;
const PARTS: usize = GROUP / MIN_SPAN;

/// One group of one row. Each value is its low byte, plus a high byte that only outliers have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FactoredRow {
    pub(super) low: [u32; GROUP / 4],
    pub(super) high: [u32; OUTLIERS],
    pub(super) outliers: [u32; OUTLIERS],
    /// Minus the sums of the values in each span. Those of a group of `n` spans start at `n`, or at 0 for one.
    pub(super) sums: [i16; 2 * PARTS],
    /// What centres the sums of six-bit codes and each 16 low bytes, so that they fit.
    pub(super) centres: [[i16; 2]; PARTS],
    /// The same for each outlier's high bytes.
    pub(super) high_centres: [[i16; 2]; OUTLIERS],
}

/// The smallest unit in which any sum of the values fits an `i16`.
#[inline(always)]
pub fn step_for_sums<S: Simd>(values: &[Line]) -> f32 {
    let mut total = S::zero();
    for line in values {
        total = total.add(S::read(&line.0).abs());
    }
    total.sum() / 32_600.0
}

impl FactoredRow {
    /// `quads` are the `i16` values, which exceed a byte only in `outliers`. Sums wrap for a row that is not finite.
    #[inline(always)]
    pub fn fill(&mut self, quads: &[u64], outliers: [usize; OUTLIERS]) {
        // The sums of the inputs that share each half of a lane.
        let mut halves = [[0i16; 2]; PARTS];
        for (word, &quad) in self.low.iter_mut().zip(quads) {
            *word = low_bytes(quad);
        }
        for (halves, values) in halves.iter_mut().zip(cast_slice::<_, [[i16; 2]; MIN_SPAN / 2]>(quads)) {
            *halves =
                values.iter().fold([0, 0], |[even, odd], pair| [pair[0].wrapping_add(even), pair[1].wrapping_add(odd)]);
        }
        for (sum, [even, odd]) in self.sums[PARTS..].iter_mut().zip(halves) {
            *sum = even.wrapping_add(odd).wrapping_neg();
        }
        for span in (1..PARTS).rev() {
            self.sums[span] = self.sums[2 * span].wrapping_add(self.sums[2 * span + 1]);
        }
        self.sums[0] = self.sums[1];
        for (slot, quad) in outliers.into_iter().enumerate() {
            let values: [i16; 4] = cast(quads[quad]);
            let high = values.map(|value| value.wrapping_add(1 << (HIGH_SHIFT - 1)) >> HIGH_SHIFT);
            let low: [i16; 4] = std::array::from_fn(|input| values[input].wrapping_sub(high[input] << HIGH_SHIFT));
            (self.low[quad], self.high[slot]) = (low_bytes(cast(low)), low_bytes(cast(high)));
            self.high_centres[slot] = [0, 1].map(|half| (high[half] + high[half + 2]) * -32);
            self.outliers[slot] = quad as u32;
            for (input, high) in high.into_iter().enumerate() {
                let half = &mut halves[quad / 4][input % 2];
                *half = half.wrapping_sub(high << HIGH_SHIFT);
            }
        }
        self.centres = halves.map(|halves| halves.map(|sum| sum.wrapping_mul(-32)));
    }
}
