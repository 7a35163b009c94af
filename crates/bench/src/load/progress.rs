//! A step's progress bar, which shows only on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::step::Step;
use super::tally::Tally;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(step: &Step, number: usize, steps: usize, shown: bool) -> Self {
        let bar = if shown { ProgressBar::new(step.duration.as_millis() as u64) } else { ProgressBar::hidden() };
        let style =
            ProgressStyle::with_template("{prefix} [{bar:20}] {elapsed} {wide_msg}").expect("it is well formed");
        let bar = bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
        Self(bar.with_prefix(format!("{number}/{steps} {}", step.id)))
    }

    pub fn show(&self, elapsed: Duration, tally: &Tally) {
        let (done, failed, dropped, in_flight) =
            (tally.replies.len(), tally.failures(), tally.dropped, tally.in_flight);
        self.0.set_position(elapsed.as_millis() as u64);
        self.0.set_message(format!("{done} done, {in_flight} in flight, {failed} failed, {dropped} dropped"));
    }
}
