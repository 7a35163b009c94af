//! AAC with more than two channels.

use super::*;

#[test]
fn every_channel_counts_alike() {
    let level = |samples: &[f32]| samples.iter().map(|sample| sample * sample).sum::<f32>().sqrt();
    for (name, mean_gain) in [("5.1.m4a", 2.4 / 6.0), ("quad.m4a", 1.6 / 4.0)] {
        let gain = level(&read(clip(name), 1.0).unwrap()) / level(&sweep(RATE));
        assert!((gain - mean_gain).abs() < 0.01, "{name}: {gain}");
    }
}

#[test]
fn seven_channels_of_noise_equal_ffmpegs_decoding() {
    let (samples, recorded) = (read(clip("bursts.aac"), 1.0).unwrap(), clip("bursts.f32"));
    let expected = recorded.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    assert_eq!(samples.len(), 16 * expected.len());
    let error = samples.iter().step_by(16).zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(error < 1e-5, "off by {error}");
}
