//! One recording, and what its finished windows gave.

use std::ops::Range;

use tokenmill_audio::{FRAME_SAMPLES, RATE, Spectrogram};
use tokenmill_engine::{Limits, Refusal, SamplingParams};

use crate::segments::cut;
use crate::transcript::{Segment, Transcript, Word, compression_ratio};
use crate::vocabulary::Vocabulary;

/// Frames for each of the encoder's positions.
const STRIDE: usize = 2;
/// These are written without spaces.
const UNSPACED: [&str; 6] = ["zh", "yue", "ja", "th", "lo", "my"];

/// What a transcript must give the times of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Nothing,
    Segments,
    Words,
}

pub struct SpeechRequest {
    /// The one that is spoken. Without it, the first window decides.
    pub language: Option<String>,
    /// Into English.
    pub translate: bool,
    pub prompt: String,
    pub timing: Timing,
    /// `max_tokens` counts over all windows.
    pub sampling: SamplingParams,
    pub listener: Option<Listener>,
}

/// Gets each window's text, and the transcript so far. It runs on the model's thread, so it must never block.
pub type Listener = Box<dyn FnMut(String, &Transcript) + Send>;

pub struct Job {
    pub(crate) request: SpeechRequest,
    pub(crate) context: Vec<u32>,
    pub(crate) language: Option<u32>,
    pub(crate) timestamps: bool,
    /// Each window's.
    pub(crate) prompt_tokens: usize,
    pub(crate) transcript: Transcript,
    /// The current window, and all that has sound, in frames.
    pub(crate) window: Range<usize>,
    frames: usize,
    spectrogram: Spectrogram,
}

/// What the decoder wrote for a window.
#[derive(Default)]
pub struct Writing {
    /// The prompt, and then the text without its end.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    pub logprobs: Vec<f64>,
    pub no_speech_prob: f64,
}

impl Job {
    pub(crate) fn new<E: From<Refusal>>(
        vocabulary: &Vocabulary,
        request: SpeechRequest,
        sound: impl FnOnce() -> Result<Vec<f32>, E>,
    ) -> Result<Self, E> {
        let config = &vocabulary.config;
        request.sampling.check(&Limits { vocab_size: config.vocab_size, max_samples: 1, ..Limits::WIDEST })?;
        if request.translate && !config.multilingual {
            return Err(Refusal::invalid("model", "The model knows only English, so it cannot translate.").into());
        }
        if request.timing == Timing::Words && config.alignment_heads.is_empty() {
            let message = "The model cannot time words: its generation_config.json has no `alignment_heads`.";
            return Err(Refusal::invalid("timestamp_granularities", message).into());
        }
        let (language, context) =
            (vocabulary.language(request.language.as_deref())?, vocabulary.context(&request.prompt)?);
        let (samples, window) = (sound()?, 0..STRIDE * config.audio_positions);
        let frames = samples.len() / FRAME_SAMPLES;
        // Only timestamps tell where the next window should start.
        let timestamps = request.timing != Timing::Nothing || frames > window.end;
        let prompt_tokens = context.len() + vocabulary.instruction(vocabulary.start, false, timestamps).len();
        Ok(Self {
            context,
            language,
            timestamps,
            prompt_tokens,
            transcript: Transcript {
                duration: samples.len() as f64 / RATE as f64,
                prompt_tokens,
                words: (request.timing == Timing::Words).then(Vec::new),
                ..Transcript::default()
            },
            spectrogram: Spectrogram::new(&samples, config.mel_bands, window.end),
            window,
            frames,
            request,
        })
    }

    /// In seconds.
    pub fn duration(&self) -> f64 {
        self.transcript.duration
    }

    pub(crate) fn features(&self) -> Vec<f32> {
        self.spectrogram.window(self.window.start, self.window.len())
    }

    /// The encoder's positions that have sound in the current window.
    pub(crate) fn positions(&self) -> usize {
        (self.frames.min(self.window.end) - self.window.start) / STRIDE
    }

    pub(crate) fn windows_left(&self) -> usize {
        self.frames.saturating_sub(self.window.start).div_ceil(self.window.len()).max(1)
    }

    pub(crate) fn tokens_left(&self) -> usize {
        self.request.sampling.max_tokens.saturating_sub(self.transcript.generated_tokens)
    }

    fn seconds(&self, position: usize) -> f64 {
        let samples = (self.window.start + STRIDE * position) * FRAME_SAMPLES;
        (samples as f64 / RATE as f64).min(self.transcript.duration)
    }

    /// Takes a window's text, with the position at which each token ends if words are timed. Returns whether it was the last.
    pub(crate) fn finish_window(&mut self, vocabulary: &Vocabulary, writing: &Writing, ends: &[usize]) -> bool {
        let (tokens, known) = (&writing.tokens[writing.prompt_len..], self.transcript.segments.len());
        let exhausted = writing.logprobs.len() >= self.tokens_left();
        self.transcript.generated_tokens += writing.logprobs.len();
        let ended = writing.logprobs.len() > tokens.len();
        if !(ended || exhausted || self.timestamps) {
            // The text did not fit. With timestamps, a further window can take the rest.
            self.timestamps = true;
            return false;
        }
        self.transcript.language = vocabulary.language_code(self.language.expect("it was detected")).to_owned();
        let figures = Segment {
            seek: self.window.start,
            avg_logprob: writing.logprobs.iter().sum::<f64>() / writing.logprobs.len() as f64,
            compression_ratio: compression_ratio(vocabulary.text(tokens).trim()),
            no_speech_prob: writing.no_speech_prob,
            ..Segment::default()
        };
        let (cuts, resume) = cut(&vocabulary.rules, tokens, self.positions(), exhausted);
        for cut in cuts {
            let (text, time) =
                (vocabulary.text(&tokens[cut.tokens.clone()]), cut.time.start..cut.time.end.max(cut.time.start));
            if text.trim().is_empty() {
                continue;
            }
            if !ends.is_empty() {
                let end_of = |at: usize| ends[at.min(ends.len() - 1)].clamp(time.start, time.end);
                let timed = cut.tokens.clone().map(|at| (tokens[at], end_of(at.saturating_sub(1))..end_of(at)));
                self.add_words(vocabulary, timed.filter(|(token, _)| *token < vocabulary.rules.end));
            }
            let (start, end, tokens) = (self.seconds(time.start), self.seconds(time.end), tokens[cut.tokens].to_vec());
            self.transcript.segments.push(Segment { start, end, text, tokens, ..figures.clone() });
        }
        if let Some(listener) = &mut self.request.listener {
            let text: String = self.transcript.segments[known..].iter().map(|segment| &*segment.text).collect();
            listener(if known == 0 { text.trim_start().to_owned() } else { text }, &self.transcript);
        }
        let start = resume.map_or(self.window.end, |position| self.window.start + STRIDE * position);
        self.window = start..start + self.window.len();
        self.transcript.cut_short |= if ended { exhausted && start < self.frames } else { resume.is_none() };
        exhausted || start >= self.frames
    }

    fn add_words(&mut self, vocabulary: &Vocabulary, tokens: impl Iterator<Item = (u32, Range<usize>)>) {
        let unspaced = !self.request.translate && UNSPACED.contains(&&*self.transcript.language);
        let mut words: Vec<(Vec<u8>, Range<usize>)> = Vec::new();
        for (token, time) in tokens {
            let bytes = vocabulary.tokenizer.bytes_of(token);
            let is_mark = str::from_utf8(bytes).is_ok_and(|text| !text.chars().any(char::is_alphanumeric));
            let is_whole =
                |word: &[u8]| bytes.starts_with(b" ") || unspaced && !is_mark && str::from_utf8(word).is_ok();
            match words.last_mut().filter(|(word, _)| !is_whole(word)) {
                // A mark takes up the pause that follows the word.
                Some((word, _)) if is_mark => word.extend(bytes),
                Some((word, whole)) => {
                    word.extend(bytes);
                    whole.end = time.end;
                }
                None => words.push((bytes.to_vec(), time)),
            }
        }
        for (bytes, time) in words.into_iter().filter(|(bytes, _)| !bytes.trim_ascii().is_empty()) {
            let word = String::from_utf8_lossy(bytes.trim_ascii()).into_owned();
            let (start, end) = (self.seconds(time.start), self.seconds(time.end));
            self.transcript.words.get_or_insert_default().push(Word { word, start, end });
        }
    }
}
