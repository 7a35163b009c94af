//! What was said and when, in seconds, and the same as subtitles.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    /// The code of the language that was spoken.
    pub language: String,
    pub duration: f64,
    pub segments: Vec<Segment>,
    /// If they were asked for.
    pub words: Option<Vec<Word>>,
    /// Those that each window starts with.
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    /// Whether words may be missing, because the request or a segment ran out of tokens.
    pub cut_short: bool,
}

/// The last three figures are its whole window's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    /// The frame at which its window starts.
    pub seek: usize,
    pub start: f64,
    pub end: f64,
    /// With the space before it, in languages that have spaces.
    pub text: String,
    pub tokens: Vec<u32>,
    pub avg_logprob: f64,
    pub compression_ratio: f64,
    pub no_speech_prob: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub word: String,
    pub start: f64,
    pub end: f64,
}

impl Transcript {
    pub fn text(&self) -> String {
        self.segments.iter().map(|segment| &*segment.text).collect::<String>().trim_start().to_owned()
    }

    pub fn finish_reason(&self) -> &'static str {
        if self.cut_short { "length" } else { "stop" }
    }

    pub fn srt(&self) -> String {
        // The format has no escapes, so what would read as a time or a tag becomes something that looks like it.
        let cues = self.cues(',').map(|(times, text)| (times, text.replace("-->", "→").replace('<', "‹")));
        cues.zip(1..).map(|((times, text), number)| format!("{number}\n{times}\n{text}\n\n")).collect()
    }

    pub fn vtt(&self) -> String {
        let escape = |text: String| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let cues: String = self.cues('.').map(|(times, text)| format!("{times}\n{}\n\n", escape(text))).collect();
        format!("WEBVTT\n\n{cues}")
    }

    /// Each segment's times, and its text on one line, since an empty line would end the cue.
    fn cues(&self, decimal_mark: char) -> impl Iterator<Item = (String, String)> {
        let clock = move |seconds: f64| {
            let milliseconds = (seconds * 1000.0).round() as u64;
            let (minutes, seconds) = (milliseconds / 60_000, milliseconds / 1000 % 60);
            format!("{:02}:{:02}:{seconds:02}{decimal_mark}{:03}", minutes / 60, minutes % 60, milliseconds % 1000)
        };
        self.segments.iter().map(move |Segment { start, end, text, .. }| {
            (format!("{} --> {}", clock(*start), clock(*end)), text.split_whitespace().collect::<Vec<_>>().join(" "))
        })
    }
}

/// High where the model is stuck repeating itself.
pub fn compression_ratio(text: &str) -> f64 {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).expect("memory can be written");
    text.len() as f64 / compressed.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_subtitles() {
        let segment = |start, end, text: &str| Segment { start, end, text: text.into(), ..Segment::default() };
        let segments = vec![segment(0.0, 59.9996, " Good day."), segment(61.5, 3723.04, " A\n\n<b> & B --> C")];
        let transcript = Transcript { segments, ..Transcript::default() };
        assert_eq!(
            transcript.srt(),
            "1\n00:00:00,000 --> 00:01:00,000\nGood day.\n\n2\n00:01:01,500 --> 01:02:03,040\nA ‹b> & B → C\n\n"
        );
        assert_eq!(
            transcript.vtt(),
            "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nGood day.\n\n\
             00:01:01.500 --> 01:02:03.040\nA &lt;b&gt; &amp; B --&gt; C\n\n"
        );
    }
}
