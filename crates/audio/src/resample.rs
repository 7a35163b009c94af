//! Any rate to [`RATE`] by a windowed sinc, a packet at a time, so that the input is never held whole.

use std::f64::consts::PI;

use crate::{AudioError, RATE};

const MAX_RATE: usize = 768_000;
/// Half of the filter, in samples at the lower of the two rates.
const REACH: usize = 32;
/// Where the filter passes half, as a share of the lower rate's Nyquist frequency.
const CUTOFF: f64 = 0.96;
/// Of the Kaiser window. It keeps aliases 80 dB down.
const BETA: f64 = 8.0;
/// Every common rate needs fewer. With the others, an output's time is rounded to this fraction of an input.
const MAX_PHASES: usize = 1024;
const LANES: usize = 16;

#[derive(Default)]
pub struct Resampler {
    rate: usize,
    /// A filter of `taps` for each time between two inputs at which an output can lie.
    filters: Vec<f32>,
    taps: usize,
    /// The input that outputs still need, after silence that stands for the time before it.
    pending: Vec<f32>,
    dropped: usize,
    received: usize,
    produced: usize,
}

impl Resampler {
    /// A change ends the stream at the old rate.
    pub fn set_rate(&mut self, rate: usize, out: &mut Vec<f32>) -> Result<(), AudioError> {
        if !(1..=MAX_RATE).contains(&rate) {
            return Err(AudioError::Unsupported(format!("its rate is {rate} Hz, and must be from 1 to {MAX_RATE}")));
        }
        if rate != self.rate {
            self.finish(out);
            *self = if rate == RATE { Self { rate, ..Self::default() } } else { Self::filtering(rate) };
        }
        Ok(())
    }

    fn filtering(rate: usize) -> Self {
        let phases = (1..MAX_PHASES).find(|phases| (phases * rate).is_multiple_of(RATE)).unwrap_or(MAX_PHASES);
        let stretch = (rate as f64 / RATE as f64).max(1.0);
        let taps = (2 * (REACH as f64 * stretch).ceil() as usize).next_multiple_of(LANES);
        let mut filters = Vec::with_capacity(phases * taps);
        for phase in 0..phases {
            let center = (taps / 2 - 1) as f64 + phase as f64 / phases as f64;
            let filter: Vec<_> = (0..taps).map(|tap| kernel((tap as f64 - center) / stretch)).collect();
            let gain: f64 = filter.iter().sum();
            filters.extend(filter.iter().map(|weight| (weight / gain) as f32));
        }
        Self { rate, filters, taps, pending: vec![0.0; taps / 2 - 1], ..Self::default() }
    }

    /// How long the input lasts that has no output yet, with `more` samples to come.
    pub fn seconds(&self, more: usize) -> f64 {
        (self.received + more) as f64 / self.rate.max(1) as f64 - self.produced as f64 / RATE as f64
    }

    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        if self.taps == 0 {
            return out.extend_from_slice(samples);
        }
        self.received += samples.len();
        self.pending.extend_from_slice(samples);
        self.drain(out);
    }

    pub fn finish(&mut self, out: &mut Vec<f32>) {
        if self.taps > 0 {
            self.pending.resize(self.pending.len() + self.taps, 0.0);
            self.drain(out);
        }
    }

    fn drain(&mut self, out: &mut Vec<f32>) {
        let phases = self.filters.len() / self.taps;
        loop {
            let time = self.produced * self.rate;
            let (first, phase) = (time / RATE - self.dropped, time % RATE * phases / RATE);
            let Some(inputs) = self.pending.get(first..first + self.taps).filter(|_| time < self.received * RATE)
            else {
                self.pending.drain(..first);
                self.dropped += first;
                return;
            };
            let mut sums = [0.0; LANES];
            let filter = &self.filters[phase * self.taps..];
            for (inputs, weights) in inputs.as_chunks::<LANES>().0.iter().zip(filter.as_chunks::<LANES>().0) {
                sums = std::array::from_fn(|lane| sums[lane] + inputs[lane] * weights[lane]);
            }
            out.push(sums.iter().sum());
            self.produced += 1;
        }
    }
}

/// The filter's shape, `distance` samples of the lower rate from its center.
fn kernel(distance: f64) -> f64 {
    let (inside, angle) = (1.0 - (distance / REACH as f64).powi(2), PI * CUTOFF * distance);
    if inside <= 0.0 {
        return 0.0;
    }
    // The Bessel function I0 of `BETA * sqrt(inside)`, by its series.
    let quarter_square = BETA * BETA * inside / 4.0;
    let window = (1..24).rfold(1.0, |sum, k| 1.0 + sum * quarter_square / f64::from(k * k));
    window * if angle == 0.0 { 1.0 } else { angle.sin() / angle }
}
