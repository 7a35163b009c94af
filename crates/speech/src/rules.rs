//! Which tokens may come next. With timestamps, a text is segments of a start, some words and a later end.

use tokenmill_cpu::logits::run_maxima;
use tokenmill_engine::{Isa, log_normalizer};

const BANNED: f32 = f32::NEG_INFINITY;

/// Ids run from text to the end of a text, through the other special tokens, to the timestamps.
pub struct Rules {
    pub end: u32,
    pub first_timestamp: u32,
    pub latest_start: Option<u32>,
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
}

impl Rules {
    /// A timestamp's time in the window, in the encoder's positions.
    pub fn time(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.first_timestamp).map(|time| time as usize)
    }

    /// Bans what may not follow `written`.
    pub fn apply(&self, isa: Isa, written: &[u32], timestamps: bool, logits: &mut [f32]) {
        let first = self.suppressed_first.iter().filter(|_| written.is_empty());
        self.suppressed.iter().chain(first).for_each(|&id| logits[id as usize] = BANNED);
        if !timestamps {
            return;
        }
        let (others, times) = logits.split_at_mut(self.first_timestamp as usize);
        others[self.first_timestamp as usize - 1] = BANNED;
        let is_time = |back: usize| written.len().checked_sub(back).is_none_or(|at| self.time(written[at]).is_some());
        let latest = written.iter().rev().find_map(|&token| self.time(token)).unwrap_or(0);
        let allowed = if written.is_empty() {
            others.fill(BANNED);
            0..self.latest_start.map_or(usize::MAX, |time| time as usize + 1)
        } else if !is_time(1) {
            latest + 1..usize::MAX
        } else if is_time(2) {
            0..0
        } else {
            others[..self.end as usize].fill(BANNED);
            latest..usize::MAX
        };
        (0..).zip(&mut *times).filter(|(time, _)| !allowed.contains(time)).for_each(|(_, logit)| *logit = BANNED);

        // Neighbouring times share their probability, so they compete as one.
        let best_other = run_maxima(isa, others).into_iter().flatten().fold(BANNED, f32::max);
        if log_normalizer(isa, times).is_ok_and(|any_time| any_time > best_other.into()) {
            others.fill(BANNED);
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Ten words, the end at 10, and the times 0 to 29 from 20 on.
    pub fn rules() -> Rules {
        let suppressed = (11..19).chain([3]).collect();
        Rules { end: 10, first_timestamp: 20, latest_start: Some(2), suppressed, suppressed_first: vec![4, 10] }
    }

    /// What a model with random logits writes, without its end.
    pub fn babble(seed: u64) -> Vec<u32> {
        let (mut random, mut written) = (fastrand::Rng::with_seed(seed), Vec::new());
        while written.len() < 30 {
            let mut logits: Vec<_> = (0..50).map(|id| random.f32() * if id < 20 { 40.0 } else { 37.0 }).collect();
            rules().apply(Isa::best(), &written, true, &mut logits);
            match (0..50).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize])).unwrap() {
                10 => break,
                token => written.push(token),
            }
        }
        written
    }

    fn allowed(written: &[u32], timestamps: bool, time_logit: f32) -> Vec<usize> {
        let mut logits = [vec![0.0; 20], vec![time_logit; 30]].concat();
        rules().apply(Isa::best(), written, timestamps, &mut logits);
        (0..50).filter(|&id| logits[id] != BANNED).collect()
    }

    #[test]
    fn a_segment_is_a_start_some_words_and_a_later_end() {
        let words = [0, 1, 2, 4, 5, 6, 7, 8, 9, 10];
        assert_eq!(allowed(&[], true, -9.0), [20, 21, 22]);
        assert_eq!(allowed(&[21], true, -9.0), words);
        assert_eq!(allowed(&[21, 5, 47, 47], true, -9.0), words);
        assert_eq!(allowed(&[21, 5, 47, 47, 6], true, -9.0), [&words[..], &[48, 49]].concat());
        assert_eq!(allowed(&[21, 5, 47], true, -9.0), [10, 47, 48, 49]);
        assert_eq!(allowed(&[], false, -9.0)[..8], [0, 1, 2, 5, 6, 7, 8, 9]);
    }

    #[test]
    fn times_that_together_beat_every_word_win() {
        assert_eq!(allowed(&[21, 5, 47, 47, 6], true, -0.6), [48, 49]);
        assert_eq!(allowed(&[21, 5, 47, 47, 6], true, -0.8).len(), 12);
    }
}
