//! Audio files to Whisper's input: one channel at 16 kHz, and its log-mel features.

mod aac;
mod bytes;
mod codec;
mod container;
mod flac;
mod mel;
mod ogg;
mod read;
mod resample;
#[cfg(test)]
mod tests;

pub use mel::{FRAME_SAMPLES, Spectrogram};
pub use read::read;

/// Samples in a second.
pub const RATE: usize = 16_000;

/// Why a file was not read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AudioError {
    #[error("The file is empty: it has no sound.")]
    Empty,
    #[error("The file is not audio in a known format. Send WAV, MP3, FLAC, Ogg, M4A or WebM.")]
    NotAudio,
    #[error("The audio is cut off: {0}.")]
    CutOff(String),
    #[error("The audio is damaged: {0}.")]
    Damaged(String),
    #[error("The audio cannot be decoded: {0}. Convert it to WAV or FLAC.")]
    Unsupported(String),
    #[error("The audio is longer than the limit of {limit} seconds.")]
    TooLong { limit: f64 },
    #[error("{0}")]
    OutOfMemory(String),
}
