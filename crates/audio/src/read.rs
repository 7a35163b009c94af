//! A whole file to samples. Memory grows with the sound that was decoded, and never with what a header claims.

use std::io::{Cursor, ErrorKind};

use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use tokenmill_common::catch_panic;
use tokenmill_memory::Growth;

use crate::codec::Codec;
use crate::container::{Container, drop_tags, has_hole, has_partial_frame};
use crate::resample::Resampler;
use crate::{AudioError, RATE};

/// How far encoders' delay and padding can put a track from the length that its header gives.
const SLACK_SECONDS: f64 = 0.25;
/// A shorter jump in a track's times is taken for a clock's jitter.
const PAUSE_SECONDS: f64 = 0.5;
/// Frames that cannot be decoded, and become silence. So few lose no word.
const MAX_BAD_PACKETS: usize = 4;
/// Each has a demuxer, a decoder and a resampler to set up.
const MAX_JOINED_FILES: usize = 1000;

/// Decodes the first audio track, and mixes it down to one channel at [`RATE`]. The contents tell the format.
///
/// Files of one kind that were joined end to end are read in turn.
pub fn read(mut file: Vec<u8>, max_seconds: f64) -> Result<Vec<f32>, AudioError> {
    drop_tags(&mut file)?;
    if file.is_empty() {
        return Err(AudioError::Empty);
    }
    let container = Container::of(&file);
    let joins = Vec::from_iter(container.joins(&file).take(MAX_JOINED_FILES));
    if joins.len() == MAX_JOINED_FILES {
        return Err(AudioError::Unsupported(format!("it is over {MAX_JOINED_FILES} files joined together")));
    }
    let mut parts = Vec::from_iter(joins.into_iter().rev().map(|start| file.split_off(start)));
    parts.push(file);
    let mut samples = Vec::new();
    for mut part in parts.into_iter().rev() {
        drop_tags(&mut part)?;
        let hidden_channels = container.prepare(&mut part)?;
        let mut reading =
            Reading { file: &part, container, hidden_channels, max_seconds, samples, growth: Growth::default() };
        let failed = |cause| Err(AudioError::Damaged(format!("its decoder failed: {cause}")));
        let outcome = catch_panic(|| reading.run());
        samples = reading.samples;
        match outcome {
            // Any bytes may happen to look like the start of a frame.
            Ok(_) if container == Container::Frames && samples.is_empty() => return Err(AudioError::NotAudio),
            outcome => outcome.unwrap_or_else(failed)?,
        }
    }
    if samples.is_empty() { Err(AudioError::Empty) } else { Ok(samples) }
}

struct Reading<'a> {
    file: &'a [u8],
    container: Container,
    hidden_channels: usize,
    max_seconds: f64,
    samples: Vec<f32>,
    growth: Growth,
}

impl Reading<'_> {
    fn run(&mut self) -> Result<(), AudioError> {
        // Where it can seek, the MP3 reader guesses a length, which would pass for one that the file states.
        let source: Box<dyn MediaSource> = match self.container {
            Container::Frames => Box::new(ReadOnlySource::new(self.file)),
            _ => Box::new(Cursor::new(self.file)),
        };
        let stream = MediaSourceStream::new(source, Default::default());
        let probed =
            symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default());
        let mut reader = probed.map_err(|error| self.explain(error))?;
        while self.read_track(&mut *reader)? {}
        Ok(())
    }

    /// Returns whether another stream is chained to this one.
    fn read_track(&mut self, reader: &mut dyn FormatReader) -> Result<bool, AudioError> {
        let no_track = || AudioError::Unsupported("it has no audio track in a known codec".into());
        let track = reader.default_track(TrackType::Audio).ok_or_else(no_track)?;
        let params = track.codec_params.as_ref().and_then(|params| params.audio()).ok_or_else(no_track)?.clone();
        let stated = stated_seconds(track).filter(|_| self.container != Container::Wav);
        let time_base = track.time_base;
        let (id, mut codec, mut interleaved) = (track.id, Codec::new(params.clone())?, Vec::new());

        let (start, mut resampler, mut mono) = (self.samples.len(), Resampler::default(), Vec::new());
        let (mut last, mut bad_packets, mut last_len, mut chained) = (Box::default(), 0, 0, false);
        let mut origin = None;
        // An index can list any number of packets that take no room.
        for _ in 0..self.file.len() {
            let mut packet = match reader.next_packet() {
                Ok(Some(packet)) if packet.track_id == id => packet,
                Ok(Some(_)) => continue,
                Ok(None) => break,
                Err(Error::ResetRequired) => {
                    chained = true;
                    break;
                }
                // A live recording has no mark at its end. Its framing is known to be whole.
                Err(error) if is_end(&error) && matches!(self.container, Container::Ogg | Container::Matroska) => break,
                Err(error) => return Err(self.explain(error)),
            };
            if let Some(time) = time_base.and_then(|base| base.calc_time(packet.pts)).map(|time| time.as_secs_f64()) {
                let found = (self.samples.len() - start) as f64 / RATE as f64 + resampler.seconds(0);
                self.bridge(time - *origin.get_or_insert(time) - found)?;
            }
            // All that lies past the stated length would be trimmed, such as the second of two joined MP3 files.
            packet.trim_end = Default::default();
            let mut decoded = codec.decode(&packet, &mut mono);
            if decoded.is_err() && self.container == Container::Frames {
                // Each frame has its own rate and channels, and a decoder keeps to the first that it saw.
                codec = Codec::new(params.clone())?;
                decoded = codec.decode(&packet, &mut mono);
            }
            match decoded {
                Ok(rate) => resampler.set_rate(rate, &mut self.samples)?,
                // What is left of a frame can match a checksum by chance.
                Err(_) if self.container == Container::Flac && self.file.ends_with(&packet.data) => break,
                Err(cause) if bad_packets == MAX_BAD_PACKETS => return Err(self.damaged(&cause)),
                Err(_) => (bad_packets, mono) = (bad_packets + 1, vec![0.0; last_len]),
            }
            self.mix_hidden_channels(&mut interleaved, &mut mono);
            if !mono.iter().all(|sample| sample.abs() < 1e12) {
                return Err(self.damaged("a sample is NaN or far out of range"));
            }
            self.check_length(self.seconds() + resampler.seconds(mono.len()) - SLACK_SECONDS)?;
            resampler.push(&mono, &mut self.samples);
            (last, last_len) = (packet.data, mono.len());
        }
        resampler.finish(&mut self.samples);

        let found = (self.samples.len() - start) as f64 / RATE as f64;
        let slack = match self.container {
            // These count their samples exactly.
            Container::Flac | Container::Frames => 0.001,
            // These state when they end, which says nothing of a late start or a pause.
            Container::Ogg | Container::Mp4 => f64::INFINITY,
            _ => SLACK_SECONDS,
        };
        match stated {
            _ if last_len == 0 && bad_packets > 0 => return Err(self.damaged("no frame can be decoded")),
            Some(stated) if found < stated - slack => {
                return Err(self.cut_off(&format!("it should last {stated:.2} s, and has {found:.2} s")));
            }
            Some(stated) if found < stated + SLACK_SECONDS => {
                self.samples.truncate(start + (stated * RATE as f64).round() as usize);
            }
            _ if self.stops_within_frame(&last) => {
                return Err(AudioError::CutOff(format!("it stops within a frame, after {found:.2} s")));
            }
            _ if self.container == Container::Frames && has_hole(self.file) => {
                return Err(AudioError::Damaged("a stretch of it is all zeros, as in an unfinished download".into()));
            }
            _ => {}
        }
        self.check_length(self.seconds()).map(|()| chained)
    }

    /// `last` is the last frame that was whole.
    fn stops_within_frame(&self, last: &[u8]) -> bool {
        match self.container {
            Container::Frames => has_partial_frame(self.file, last),
            Container::Flac => !self.file.ends_with(last),
            _ => false,
        }
    }

    /// The next packet's time is `gap` seconds past the sound so far.
    fn bridge(&mut self, gap: f64) -> Result<(), AudioError> {
        match self.container {
            Container::Flac if gap > 0.001 => return Err(self.damaged(&format!("{gap:.2} s are missing"))),
            // Subtitles must keep to the recording's own times.
            Container::Matroska | Container::Mp4 if gap > PAUSE_SECONDS => {
                self.check_length(self.seconds() + gap)?;
                self.samples.resize(self.samples.len() + (gap * RATE as f64) as usize, 0.0);
            }
            _ => {}
        }
        Ok(())
    }

    /// `interleaved` keeps what a packet has of a frame that the next one completes.
    fn mix_hidden_channels(&self, interleaved: &mut Vec<f32>, samples: &mut Vec<f32>) {
        if let channels @ 2.. = self.hidden_channels {
            interleaved.append(samples);
            samples.extend(interleaved.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
            interleaved.drain(..samples.len() * channels);
        }
    }

    fn seconds(&self) -> f64 {
        self.samples.len() as f64 / RATE as f64
    }

    /// Checks that the sound may grow to this length.
    fn check_length(&mut self, seconds: f64) -> Result<(), AudioError> {
        if seconds > self.max_seconds {
            return Err(AudioError::TooLong { limit: self.max_seconds });
        }
        // The samples' vector grows by doubling, and their spectrogram takes less.
        let bytes = 2 * size_of::<f32>() * (seconds * RATE as f64) as usize;
        self.growth.grow_to(bytes, "decoding a recording").map_err(|error| AudioError::OutOfMemory(error.to_string()))
    }

    fn damaged(&self, cause: &str) -> AudioError {
        AudioError::Damaged(format!("after {:.2} s, {cause}", self.seconds()))
    }

    fn cut_off(&self, sign: &str) -> AudioError {
        // A program that trims FLAC without decoding it may keep the old length.
        let doubt = if self.container == Container::Flac { ", or its header is wrong; re-encode it" } else { "" };
        AudioError::CutOff(format!("{sign}{doubt}"))
    }

    fn explain(&self, error: Error) -> AudioError {
        match error {
            _ if is_end(&error) => self.cut_off(&format!("the file stops after {:.2} s", self.seconds())),
            Error::Unsupported(feature) => AudioError::Unsupported(feature.into()),
            _ => self.damaged(&error.to_string()),
        }
    }
}

fn is_end(error: &Error) -> bool {
    matches!(error, Error::IoError(error) if error.kind() == ErrorKind::UnexpectedEof)
}

fn stated_seconds(track: &Track) -> Option<f64> {
    let seconds = track.time_base?.calc_duration(track.duration?)?.as_secs_f64();
    (seconds > 0.0).then_some(seconds)
}
