//! Guessing which weights come next, so that threads can fetch them while they wait for each other.
//!
//! Products of a few rows are bound by memory, which idles between them. Every step runs them in the same order, so what
//! followed one the last two times will likely follow it again. A wrong guess only wastes a prefetch.

use std::collections::HashMap;
use std::ops::Range;

/// The most that a thread fetches, which leaves most of its second-level cache alone.
const MAX_BYTES: usize = 256 << 10;

/// Weights may be replaced by others at new addresses, so all is forgotten beyond this many regions.
const MAX_REGIONS: usize = 1 << 16;

/// Regions are named by the address of their first matrix.
#[derive(Default)]
pub struct Forecast {
    last: usize,
    successors: HashMap<usize, Successor>,
}

#[derive(Default)]
struct Successor {
    region: usize,
    /// Each thread's first weights. It is empty until the region has followed twice in a row.
    weights: Vec<Range<usize>>,
}

impl Forecast {
    /// Notes that `region` is about to run, where each of `threads` starts on `weights(thread)`. Returns the same for
    /// the region that is likely to follow, if any is.
    pub fn begin(&mut self, region: usize, threads: usize, weights: impl Fn(usize) -> Range<usize>) -> &[Range<usize>] {
        if self.successors.len() >= MAX_REGIONS {
            self.successors.clear();
        }
        let successor = self.successors.entry(std::mem::replace(&mut self.last, region)).or_default();
        if successor.region != region {
            successor.region = region;
            successor.weights.clear();
        } else if successor.weights.is_empty() {
            let first_part = |all: Range<usize>| all.start..all.end.min(all.start + MAX_BYTES);
            successor.weights.extend((0..threads).map(weights).map(first_part));
        }
        self.successors.get(&region).map_or(&[], |next| &next.weights)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The region that each of `regions` expects next.
    fn guesses(regions: &[usize]) -> Vec<Option<usize>> {
        let mut forecast = Forecast::default();
        let mut guess = |&region: &usize| {
            let weights = forecast.begin(region, 2, |_| region..usize::MAX);
            assert!(weights.iter().all(|range| range.len() == MAX_BYTES));
            weights.get(1).map(|range| range.start)
        };
        regions.iter().map(&mut guess).collect()
    }

    #[test]
    fn a_fixed_order_is_known_from_its_third_round() {
        let found = guesses(&[1, 2, 3].repeat(3));
        assert_eq!(found[..6], [None; 6]);
        assert_eq!(found[6..], [Some(2), Some(3), Some(1)]);
    }

    #[test]
    fn changing_experts_are_not_guessed() {
        assert_eq!(guesses(&[1, 10, 1, 11, 1, 12, 1, 13, 1]), [None; 9]);
    }
}
