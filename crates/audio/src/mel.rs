//! Whisper's features: the logarithm of the power in mel bands, for each 10 ms.

use std::f64::consts::TAU;

use crate::RATE;

/// Samples from one frame to the next.
pub const FRAME_SAMPLES: usize = 160;
/// The transform is two rounds of sums over this many values.
const RADIX: usize = 20;
const WINDOW: usize = RADIX * RADIX;
const BINS: usize = WINDOW / 2 + 1;
/// Decades of power below the loudest that are told apart.
const RANGE: f32 = 8.0;
const MIN_POWER: f32 = 1e-10;

/// One value of each of several frames, which are transformed side by side.
type Lanes = [f32; 16];

pub struct Spectrogram {
    bands: usize,
    /// Frame by frame. The silence that pads a short clip is left out.
    values: Vec<f32>,
    silence: f32,
    frames: usize,
}

impl Spectrogram {
    /// Sound that is shorter than `min_frames` goes on as silence.
    pub fn new(samples: &[f32], bands: usize, min_frames: usize) -> Self {
        let len = samples.len().max(min_frames * FRAME_SAMPLES).max(WINDOW);
        let frames = len / FRAME_SAMPLES;
        let sounding = (samples.len() + WINDOW).div_ceil(FRAME_SAMPLES).min(frames);
        // Windows are centered on their frames, and the sound is mirrored at both ends.
        let sample = |frame: usize, index: usize| {
            let at = (frame * FRAME_SAMPLES + index).abs_diff(WINDOW / 2);
            samples.get(at.min((2 * len - 2).abs_diff(at))).copied().unwrap_or(0.0)
        };
        let (transform, filters) = (Transform::new(), filters(bands));
        let mut values = vec![0.0; sounding * bands];
        let group = Lanes::default().len();
        for (index, values) in values.chunks_mut(group * bands).enumerate() {
            let power = transform.power(|at| std::array::from_fn(|lane| sample(index * group + lane, at)));
            for (band, (first, weights)) in filters.iter().enumerate() {
                let sums = weighted_sum(weights.iter().copied().zip(&power[*first..]));
                for (frame, sum) in values.chunks_mut(bands).zip(sums) {
                    frame[band] = sum.max(MIN_POWER).log10();
                }
            }
        }
        let floor = values.iter().copied().fold(f32::MIN, f32::max) - RANGE;
        let scaled = |value: f32| (value.max(floor) + 4.0) / 4.0;
        values.iter_mut().for_each(|value| *value = scaled(*value));
        Self { bands, values, silence: scaled(MIN_POWER.log10()), frames }
    }

    /// `len` frames from `start`, one after another. Those past the end are zeros.
    pub fn window(&self, start: usize, len: usize) -> Vec<f32> {
        let stored = self.values.iter().copied().chain(std::iter::repeat(self.silence));
        let mut window: Vec<_> =
            stored.take(self.frames.min(start + len) * self.bands).skip(start * self.bands).collect();
        window.resize(len * self.bands, 0.0);
        window
    }
}

#[inline]
fn weighted_sum<'a>(terms: impl Iterator<Item = (f32, &'a Lanes)>) -> Lanes {
    terms.fold(Lanes::default(), |sums, (weight, lanes)| std::array::from_fn(|lane| sums[lane] + weight * lanes[lane]))
}

/// The Fourier transform of a Hann window of samples.
struct Transform {
    cosines: [f32; WINDOW],
    sines: [f32; WINDOW],
}

impl Transform {
    fn new() -> Self {
        let table = |wave: fn(f64) -> f64| std::array::from_fn(|step| wave(TAU * step as f64 / WINDOW as f64) as f32);
        Self { cosines: table(f64::cos), sines: table(f64::sin) }
    }

    fn power(&self, sample: impl Fn(usize) -> Lanes) -> [Lanes; BINS] {
        let Self { cosines, sines } = self;
        let windowed: [Lanes; WINDOW] = std::array::from_fn(|at| sample(at).map(|x| x * (0.5 - 0.5 * cosines[at])));
        let mut power = [Lanes::default(); BINS];
        // Bins that are equal modulo the radix share the transforms of every twentieth sample.
        for residue in 0..RADIX {
            let [real, imaginary]: [[Lanes; RADIX]; 2] = [cosines, sines].map(|wave| {
                let term =
                    |first: usize, step: usize| (wave[step * residue % RADIX * RADIX], &windowed[step * RADIX + first]);
                std::array::from_fn(|first| weighted_sum((0..RADIX).map(|step| term(first, step))))
            });
            for bin in (residue..BINS).step_by(RADIX) {
                let turned = |wave: &[f32; WINDOW], part: &[Lanes; RADIX]| {
                    weighted_sum(part.iter().enumerate().map(|(first, lanes)| (wave[first * bin % WINDOW], lanes)))
                };
                let (a, b) = (turned(cosines, &real), turned(sines, &imaginary));
                let (c, d) = (turned(sines, &real), turned(cosines, &imaginary));
                power[bin] = std::array::from_fn(|lane| (a[lane] - b[lane]).powi(2) + (c[lane] + d[lane]).powi(2));
            }
        }
        power
    }
}

/// Each band's first bin and weights: triangles of equal area on Slaney's scale, which is linear up to 1 kHz.
fn filters(bands: usize) -> Vec<(usize, Vec<f32>)> {
    const KNEE: f64 = 15.0;
    let (nyquist, growth) = (RATE as f64 / 2.0, 6.4f64.ln() / 27.0);
    let top = KNEE + (nyquist / 1000.0).ln() / growth;
    let edge = |index: usize| match top * index as f64 / (bands + 1) as f64 {
        mel if mel < KNEE => 1000.0 * mel / KNEE,
        mel => 1000.0 * ((mel - KNEE) * growth).exp(),
    };
    let spacing = nyquist / (BINS - 1) as f64;
    let band = |index: usize| {
        let (low, peak, high) = (edge(index), edge(index + 1), edge(index + 2));
        let height = |hertz: f64| ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak)).max(0.0);
        let bins = (low / spacing) as usize..BINS.min((high / spacing) as usize + 1);
        (bins.start, bins.map(|bin| (height(bin as f64 * spacing) * 2.0 / (high - low)) as f32).collect())
    };
    (0..bands).map(band).collect()
}
