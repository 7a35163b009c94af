//! Guessing which weights come next, so that threads can fetch them while they wait for each other.
//!
//! Products of a few rows are bound by memory, which idles between them. Every step runs them in the same order, so what
//! followed one the last two times will likely follow it again. A wrong guess only wastes a prefetch.

use std::collections::HashMap;
use std::ops::Range;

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
    /// Notes that `region` is about to run, where each thread starts on its item of `weights`.
    pub fn begin(&mut self, region: usize, weights: impl Iterator<Item = Range<usize>>) {
        if self.successors.len() >= MAX_REGIONS {
            self.successors.clear();
        }
        let successor = self.successors.entry(std::mem::replace(&mut self.last, region)).or_default();
        if successor.region != region {
            successor.region = region;
            successor.weights.clear();
        } else if successor.weights.is_empty() {
            successor.weights.extend(weights);
        }
    }

    /// Each thread's likely next weights, if any are. One with no part in the next region, as in a router, looks further.
    pub fn next(&self) -> impl Iterator<Item = Range<usize>> {
        let next = self.successors.get(&self.last);
        let later = next.and_then(|next| self.successors.get(&next.region));
        let [next, later] = [next, later].map(|successor| successor.map_or(&[][..], |successor| &successor.weights));
        let choose = move |(thread, own): (usize, &Range<usize>)| match later.get(thread) {
            Some(later) if own.is_empty() => later.clone(),
            _ => own.clone(),
        };
        next.iter().enumerate().map(choose)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTER: usize = 9;

    /// The region that the second thread expects after each of `regions`.
    fn guesses(regions: &[usize]) -> Vec<Option<usize>> {
        let mut forecast = Forecast::default();
        let mut guess = |&region: &usize| {
            let own = if region == ROUTER { 0..0 } else { region..region + 1 };
            forecast.begin(region, [region..region + 1, own].into_iter());
            forecast.next().nth(1).map(|range| range.start)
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
    fn a_thread_looks_past_a_region_that_has_no_work_for_it() {
        assert_eq!(guesses(&[1, ROUTER, 3].repeat(3))[6..], [Some(3), Some(3), Some(1)]);
    }

    #[test]
    fn a_changing_order_is_not_guessed() {
        assert_eq!(guesses(&[1, 10, 1, 11, 1, 12, 1, 13, 1]), [None; 9]);
    }
}
