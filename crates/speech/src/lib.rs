//! Transcription with Whisper. A recording is read in windows, and each starts where the last whole segment ended.

mod align;
mod job;
mod languages;
mod rules;
mod runner;
mod segments;
mod transcript;
mod vocabulary;

use std::sync::Arc;

use anyhow::Result;
pub use job::{Job, Listener, SpeechRequest, Timing};
pub use runner::{Transcriber, check_options};
use tokenmill_engine::{EngineOptions, Refusal, Worker};
use tokenmill_model::WhisperCheckpoint;
use tokenmill_text::Tokenizer;
pub use transcript::{Segment, Transcript, Word};

use crate::vocabulary::Vocabulary;

/// A Whisper model, and the thread that runs it.
pub struct Speech {
    pub worker: Worker<Transcriber>,
    vocabulary: Arc<Vocabulary>,
}

impl Speech {
    /// Reads no weights until it is woken.
    pub fn start_asleep(checkpoint: WhisperCheckpoint, tokenizer: Tokenizer, options: &EngineOptions) -> Result<Self> {
        let vocabulary = Arc::new(Vocabulary::new(&checkpoint, tokenizer, options.max_model_len)?);
        Ok(Self { worker: Transcriber::start_asleep(checkpoint, vocabulary.clone(), options)?, vocabulary })
    }

    /// Wakes it for the first time.
    pub fn loaded(self) -> Result<Self> {
        Ok(Self { worker: self.worker.loaded()?, ..self })
    }

    /// Checks the request before it asks for the sound, which [`tokenmill_audio::read`] gives.
    pub fn job<E: From<Refusal>>(
        &self,
        request: SpeechRequest,
        sound: impl FnOnce() -> Result<Vec<f32>, E>,
    ) -> Result<Job, E> {
        Job::new(&self.vocabulary, request, sound)
    }
}
