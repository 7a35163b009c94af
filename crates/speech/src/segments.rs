//! Cutting a window's tokens into segments. Times are in the encoder's positions, from the window's start.

use std::ops::Range;

use crate::rules::Rules;

#[derive(Debug, PartialEq)]
pub struct Cut {
    pub tokens: Range<usize>,
    pub time: Range<usize>,
}

/// The segments, and where the next window starts if that is before this one's end, `len`.
///
/// A segment that the window broke off is left for the next one, unless this is the `last`.
pub fn cut(rules: &Rules, tokens: &[u32], len: usize, last: bool) -> (Vec<Cut>, Option<usize>) {
    let time = |at: usize| rules.time(tokens[at]);
    let (mut cuts, mut from) = (Vec::new(), 0);
    for at in 1..tokens.len() {
        if let (Some(end), Some(_)) = (time(at - 1), time(at)) {
            cuts.push(Cut { tokens: from..at, time: time(from).unwrap_or(0)..end });
            from = at;
        }
    }
    let end = (from + 1..tokens.len()).rev().find_map(time);
    let resume = cuts.last().map(|whole| whole.time.end).filter(|&resume| resume > 0 && end.is_none() && !last);
    if resume.is_none() && from < tokens.len() {
        cuts.push(Cut { tokens: from..tokens.len(), time: time(from).unwrap_or(0)..end.unwrap_or(len) });
    }
    (cuts, resume)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::tests::{babble, rules};

    #[test]
    fn only_a_segment_that_was_broken_off_is_heard_again() {
        let cuts = |tokens: &[u32], last| {
            let (cuts, resume) = cut(&rules(), tokens, 29, last);
            (cuts.into_iter().map(|cut| (cut.tokens, cut.time)).collect::<Vec<_>>(), resume)
        };
        assert_eq!(cuts(&[], false), (vec![], None));
        assert_eq!(cuts(&[1, 2], false), (vec![(0..2, 0..29)], None));
        assert_eq!(cuts(&[21, 1, 25], false), (vec![(0..3, 1..5)], None));
        assert_eq!(cuts(&[20, 1, 25, 26, 2, 28], false), (vec![(0..3, 0..5), (3..6, 6..8)], None));
        assert_eq!(cuts(&[20, 1, 25, 26], false), (vec![(0..3, 0..5)], Some(5)));
        assert_eq!(cuts(&[20, 1, 25, 26, 2], false), (vec![(0..3, 0..5)], Some(5)));
        assert_eq!(cuts(&[20, 1, 25, 26, 2], true), (vec![(0..3, 0..5), (3..5, 6..29)], None));
    }

    #[test]
    fn whatever_the_rules_allow_is_in_order_and_moves_on() {
        let mut resumed = 0;
        for seed in 0..500 {
            let tokens = babble(seed);
            let (cuts, resume) = cut(&rules(), &tokens, 29, false);
            let (mut token, mut time) = (0, 0);
            for cut in cuts {
                assert!(
                    cut.tokens.start == token && time <= cut.time.start && cut.time.start <= cut.time.end,
                    "{tokens:?}"
                );
                (token, time) = (cut.tokens.end, cut.time.end);
            }
            assert!(resume.map_or(token == tokens.len(), |resume| resume == time && time > 0), "{tokens:?}");
            resumed += usize::from(resume.is_some());
        }
        assert!((50..450).contains(&resumed), "{resumed}");
    }
}
