//! The clips are `scripts/record_speech.py`'s: ffmpeg's encodings of the sweep below.

use std::f64::consts::TAU;
use std::path::Path;

use super::*;

mod damage;
mod surround;

const SECONDS: f64 = 0.5;

/// From 300 Hz up to 1,300 Hz.
fn sweep(rate: usize) -> Vec<f32> {
    let at = |time: f64| 0.5 * (TAU * (300.0 + 1000.0 * time) * time).sin();
    (0..(SECONDS * rate as f64) as usize).map(|index| at(index as f64 / rate as f64) as f32).collect()
}

fn wav(samples: &[f32], rate: usize, channels: u16) -> Vec<u8> {
    let (data, block) = (samples.iter().flat_map(|sample| sample.to_le_bytes()).collect::<Vec<_>>(), 4 * channels);
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let format = [16, 3 | u32::from(channels) << 16, rate as u32, 0, u32::from(block) | 32 << 16];
    let len = data.len() as u32;
    [&b"RIFF"[..], &words(&[len + 36]), b"WAVEfmt ", &words(&format), b"data", &words(&[len]), &data].concat()
}

fn clip(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("clips").join(name)).unwrap()
}

const CLIPS: [&str; 15] = [
    "adpcm.wav",
    "mu-law.wav",
    "stereo.mp3",
    "headless.mp3",
    "six.flac",
    "vorbis.ogg",
    "opus.ogg",
    "six-opus.ogg",
    "aac.m4a",
    "fragments.m4a",
    "alac.m4a",
    "5.1.m4a",
    "quad.m4a",
    "opus.webm",
    "live.webm",
];

/// The cosine between the sweep and as much of `samples`.
fn likeness(samples: &[f32]) -> f32 {
    let expected = sweep(RATE);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).take(expected.len()).map(|(a, b)| a * b).sum::<f32>();
    dot(samples, &expected) / (dot(samples, samples) * dot(&expected, &expected)).sqrt()
}

#[test]
fn every_format_gives_the_sound_that_was_encoded() {
    for name in CLIPS {
        let samples = read(clip(name), 1.0).unwrap_or_else(|error| panic!("{name}: {error}"));
        // The encoder's delay stays where the file does not state it.
        let delay = match name {
            "headless.mp3" => 1105,
            "aac.m4a" | "fragments.m4a" | "5.1.m4a" | "quad.m4a" => 1024,
            _ => 0,
        };
        let (samples, least) = (&samples[delay..], sweep(RATE).len());
        assert!((least..least + RATE / 8).contains(&samples.len()), "{name} has {} samples", samples.len());
        assert!(likeness(samples) > 0.97, "{name}: {}", likeness(samples));
    }
}

#[test]
fn any_rate_and_channel_count_gives_the_same_sound() {
    let mut random = fastrand::Rng::with_seed(1);
    let cases = [(8_000, 40), (11_025, 3), (16_000, 1), (44_100, 2), (44_101, 1), (192_000, 1)];
    for (rate, channels) in cases.into_iter().chain((0..4).map(|_| (random.usize(4_000..50_000), random.u16(1..9)))) {
        // Only the last channel has the sound.
        let frame = |&sample: &f32| (1..=channels).map(move |at| if at == channels { sample * at as f32 } else { 0.0 });
        let file = wav(&sweep(rate).iter().flat_map(frame).collect::<Vec<_>>(), rate, channels);
        let (samples, expected) = (read(file, 1.0).unwrap(), sweep(RATE));
        assert!(samples.len().abs_diff(expected.len()) <= 2, "{rate} Hz");
        let errors = samples.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        let error = errors.take(expected.len() - 200).skip(200).fold(0.0, f32::max);
        assert!(error < 1e-3, "{channels} channels at {rate} Hz are off by {error}");
    }
}

#[test]
fn sound_that_is_too_high_does_not_fold_down() {
    let tone: Vec<_> = (0..4410).map(|index| (TAU * 8_600.0 * f64::from(index) / 44_100.0).sin() as f32).collect();
    let samples = read(wav(&tone, 44_100, 1), 1.0).unwrap();
    assert!(samples[100..1500].iter().all(|sample| sample.abs() < 2e-4));
}

#[test]
fn a_file_that_is_cut_off_is_refused() {
    for name in CLIPS {
        let file = clip(name);
        for len in [file.len() / 2 + 7, file.len() * 3 / 4 + 7, file.len() - 9] {
            let outcome = read(file[..len].to_vec(), 1.0).map(|samples| samples.len());
            assert!(matches!(outcome, Err(AudioError::CutOff(_))), "{name} at {len}: {outcome:?}");
        }
    }
}

#[test]
fn files_as_recorders_and_editors_leave_them_are_read() {
    let plain = wav(&sweep(RATE), RATE, 1);
    for unknown in [0, 0x7FFF_F000, u32::MAX] {
        let mut file = plain.clone();
        [4, 40].into_iter().for_each(|at| file[at..at + 4].copy_from_slice(&unknown.to_le_bytes()));
        assert!(read(file, 1.0).unwrap() == sweep(RATE), "{unknown}");
    }
    let tag = [&b"ID3\x03\0\0\0\0\x02\0"[..], &clip("headless.mp3")[..256]].concat();
    for name in ["stereo.mp3", "headless.mp3", "six.flac"] {
        let tagged = [&tag[..], &clip(name), b"TAG", &[b' '; 125]].concat();
        assert!(read(tagged, 1.0).unwrap() == read(clip(name), 1.0).unwrap(), "{name}");
    }
    for names in [["stereo.mp3", "stereo.mp3"], ["stereo.mp3", "headless.mp3"], ["vorbis.ogg", "opus.ogg"]] {
        let joined = read(names.map(clip).concat(), 2.0).unwrap();
        assert!(joined.len() >= RATE, "{names:?} have {} samples", joined.len());
    }
}

#[test]
fn what_is_empty_not_audio_or_too_long_is_refused() {
    assert_eq!(read(Vec::new(), 1.0), Err(AudioError::Empty));
    assert_eq!(read(wav(&[], RATE, 1), 1.0), Err(AudioError::Empty));
    let mut noise = vec![0; 100_000];
    fastrand::Rng::with_seed(2).fill(&mut noise);
    for file in [b"Dear all,".repeat(500), b"\xFF\xD8\xFF\xE0\0\x10JFIF".to_vec(), noise] {
        assert_eq!(read(file, 1.0), Err(AudioError::NotAudio));
    }
    for name in CLIPS {
        assert_eq!(read(clip(name), 0.4), Err(AudioError::TooLong { limit: 0.4 }), "{name}");
    }
    assert_eq!(read(wav(&sweep(RATE), RATE, 1), SECONDS).unwrap().len(), RATE / 2);
    // At one sample a second, this would be gigabytes.
    assert_eq!(read(wav(&[0.0; 50_000], 1, 1), 600.0), Err(AudioError::TooLong { limit: 600.0 }));
    assert!(matches!(read(wav(&[0.0; 9], 4_000_000_000, 1), 1.0), Err(AudioError::Unsupported(_))));
    assert!(matches!(read(wav(&[0.0, f32::NAN], RATE, 1), 1.0), Err(AudioError::Damaged(_))));
}

#[test]
fn a_header_cannot_ask_for_gigabytes_of_codebooks() {
    use symphonia::core::codecs::audio::AudioCodecParameters;
    use symphonia::core::codecs::audio::well_known::CODEC_ID_VORBIS;
    let codebook = ((0x56_4342u128 | 32 << 24 | 131_072 << 40) << 3).to_le_bytes();
    let mut params = AudioCodecParameters::new();
    params.for_codec(CODEC_ID_VORBIS).with_extra_data(codebook.repeat(256).into());
    assert!(codec::Codec::new(params).is_err_and(|error| error.to_string().contains("codebooks are too large")));
}

#[test]
fn damage_gives_a_refusal_or_sound_within_the_limit() {
    let mut random = fastrand::Rng::with_seed(3);
    for name in CLIPS.repeat(4) {
        let mut file = clip(name);
        for _ in 0..3 {
            let reach = if random.bool() { 100 } else { file.len() };
            file[random.usize(..reach)] = [0, 0xFF, random.u8(..)][random.usize(..3)];
        }
        let samples = read(file, 1.0).unwrap_or_default();
        assert!(samples.len() <= RATE && samples.iter().all(|sample| sample.is_finite()), "{name}");
    }
}

#[test]
fn features_equal_those_of_transformers() {
    let recorded = String::from_utf8(clip("features.txt")).unwrap();
    for line in recorded.lines() {
        let numbers: Vec<f32> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        let [min_frames, frame, expected @ ..] = &numbers[..] else { panic!("{line}") };
        let spectrogram = Spectrogram::new(&sweep(RATE), expected.len(), *min_frames as usize);
        let errors = spectrogram.window(*frame as usize, 1).into_iter().zip(expected).map(|(a, b)| (a - b).abs());
        let error = errors.fold(0.0, f32::max);
        assert!(error < 1e-3, "frame {frame} of {} bands is off by {error}", expected.len());
    }
    assert_eq!(recorded.lines().count(), 7);
    assert_eq!(Spectrogram::new(&sweep(RATE), 80, 0).window(49, 3)[80..], [0.0; 160]);
}

#[test]
fn joined_files_lose_nothing() {
    for name in CLIPS.into_iter().filter(|name| !name.ends_with(".mp3")) {
        let alone = read(clip(name), 1.0).unwrap();
        assert!(read(clip(name).repeat(3), 2.0).unwrap() == alone.repeat(3), "{name}");
        assert!(matches!(read(clip(name).repeat(3), 1.2), Err(AudioError::TooLong { .. })), "{name}");
    }
    let [empty, short] = [0, 1].map(|len| wav(&sweep(RATE)[..len], RATE, 1));
    assert!(read([empty, wav(&sweep(RATE), RATE, 1)].concat(), 1.0).unwrap() == sweep(RATE));
    assert_eq!(read(short.repeat(1000), 1.0).unwrap().len(), 1000);
    assert!(read(short.repeat(1001), 1.0).unwrap_err().to_string().contains("over 1000 files"));
}

#[test]
fn a_header_inside_a_file_is_no_join() {
    let mut nested = wav(&sweep(RATE), RATE, 1);
    nested.copy_within(..12, 48);
    assert_eq!(read(nested.repeat(2), 2.0).unwrap().len(), 2 * sweep(RATE).len());
    let name = CLIPS.into_iter().find(|name| name.ends_with(".m4a")).unwrap();
    let padded = [&clip(name)[..], b"\0\0\0\x10free\0\0\0\x08ftyp"].concat();
    assert!(read(padded.repeat(2), 2.0).unwrap() == read(clip(name), 1.0).unwrap().repeat(2));
}
