//! Tokens to text, a token at a time, with stop strings.

use std::sync::Arc;

use crate::Tokenizer;

#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// None is empty.
    pub stop: Vec<String>,
    pub include_stop: bool,
    /// Stop strings that complete within this many tokens do not count.
    pub min_tokens: usize,
    pub skip_special_tokens: bool,
    /// Puts a space between two special tokens that are shown.
    pub space_special_tokens: bool,
    /// Gives no text at all.
    pub skip_text: bool,
    /// Special tokens that a parser must see even so.
    pub markers: Vec<u32>,
}

/// Holds back only what could still become a stop string, or the rest of a character.
pub struct Detokenizer {
    options: Arc<TextOptions>,
    tokens: usize,
    follows_special_token: bool,
    partial_character: Vec<u8>,
    /// The longest end of the text that begins some stop string.
    held: String,
}

/// The length of the longest end of `text` that is a proper beginning of `marker`.
pub(crate) fn overlap(text: &str, marker: &str) -> usize {
    let longest = text.len().min(marker.len().saturating_sub(1));
    (1..=longest).rev().find(|&len| text.as_bytes().ends_with(&marker.as_bytes()[..len])).unwrap_or(0)
}

impl Detokenizer {
    pub fn new(options: Arc<TextOptions>) -> Self {
        Self { options, tokens: 0, follows_special_token: false, partial_character: Vec::new(), held: String::new() }
    }

    /// Appends to `out` whatever text is now certain. Returns the stop string that ended the text, if one did.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32, out: &mut String) -> Option<&str> {
        let options = &self.options;
        let is_special = tokenizer.is_special(id);
        let follows_special_token = std::mem::replace(&mut self.follows_special_token, is_special);
        if options.skip_text || options.skip_special_tokens && is_special && !options.markers.contains(&id) {
            return self.push_bytes(&[], out);
        }
        if options.space_special_tokens && !options.skip_special_tokens && is_special && follows_special_token {
            self.partial_character.push(b' ');
        }
        self.push_bytes(tokenizer.bytes_of(id), out)
    }

    fn push_bytes(&mut self, bytes: &[u8], out: &mut String) -> Option<&str> {
        self.tokens += 1;
        self.partial_character.extend_from_slice(bytes);
        let last = self.partial_character.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished =
            if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) { last.len() } else { 0 };
        let whole = self.partial_character.len() - unfinished;
        self.held += &String::from_utf8_lossy(&self.partial_character[..whole]);
        self.partial_character.drain(..whole);

        let options = &*self.options;
        let found = options.stop.iter().filter_map(|stop| Some((self.held.find(stop)? + stop.len(), stop)));
        if let Some((end, stop)) = found.min_by_key(|found| found.0).filter(|_| self.tokens > options.min_tokens) {
            *out += &self.held[..if options.include_stop { end } else { end - stop.len() }];
            self.held.clear();
            self.partial_character.clear();
            return Some(stop);
        }
        let mut keep = options.stop.iter().map(|stop| overlap(&self.held, stop)).max().unwrap_or(0);
        // What is kept must not hold a match that was just passed over.
        while options.stop.iter().any(|stop| self.held[self.held.len() - keep..].contains(stop)) {
            keep = self.held.len() - self.held.ceil_char_boundary(self.held.len() - keep + 1);
        }
        out.extend(self.held.drain(..self.held.len() - keep));
        None
    }

    /// Releases what was held back. A character that was cut off is dropped.
    pub fn finish(&mut self, out: &mut String) {
        out.extend(self.held.drain(..));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(options: TextOptions, pieces: &[&[u8]]) -> (String, Option<String>) {
        let (mut detokenizer, mut out) = (Detokenizer::new(Arc::new(options)), String::new());
        let stop = pieces.iter().find_map(|piece| detokenizer.push_bytes(piece, &mut out).map(str::to_owned));
        detokenizer.finish(&mut out);
        (out, stop)
    }

    #[test]
    fn any_cutting_gives_the_text_before_the_stop_that_ends_first() {
        let mut rng = fastrand::Rng::with_seed(1);
        let word =
            |rng: &mut fastrand::Rng, len| (0..len).map(|_| ['a', 'b', 'é', '🦀'][rng.usize(..4)]).collect::<String>();
        for _ in 0..3000 {
            let (text, include_stop) = (word(&mut rng, 20), rng.bool());
            let stop: Vec<_> = (2..rng.usize(2..6)).rev().map(|len| word(&mut rng, len)).collect();
            let first = stop
                .iter()
                .filter_map(|stop| Some((text.find(stop)? + stop.len(), stop.clone())))
                .min_by_key(|found| found.0);
            let end =
                first.as_ref().map_or(text.len(), |(end, stop)| if include_stop { *end } else { end - stop.len() });
            let pieces: Vec<_> = text.as_bytes().chunks(rng.usize(1..9)).collect();
            let got = run(TextOptions { stop, include_stop, ..Default::default() }, &pieces);
            assert_eq!(got, (text[..end].to_owned(), first.map(|first| first.1)));
        }
    }

    #[test]
    fn invalid_bytes_are_replaced_and_a_cut_character_is_dropped() {
        assert_eq!(run(TextOptions::default(), &[b"a\xFF", b"\xC3", b"b\xF0\x9F"]).0, "a\u{FFFD}\u{FFFD}b");
    }

    #[test]
    fn stops_within_min_tokens_do_not_count() {
        let options = TextOptions { stop: vec!["b".into(), "abc".into()], min_tokens: 2, ..Default::default() };
        assert_eq!(run(options, &[b"a", b"b", b"x", b"b"]), ("abx".into(), Some("b".into())));
    }
}
