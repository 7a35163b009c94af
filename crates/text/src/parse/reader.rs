//! The parser's place in the output, and the parts that it has found.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::{Part, append};
use crate::format::{Pattern, Piece};
use crate::lock;

/// A hole in a pattern holds no more bytes, which bounds how much text is held back in vain.
const MAX_HOLE_BYTES: usize = 256;

/// What passes between the parser and its caller.
#[derive(Default)]
pub(super) struct Exchange {
    pub text: String,
    pub has_ended: bool,
    pub parts: Vec<Part>,
    pub is_reasoning: bool,
}

impl Exchange {
    pub fn add(&mut self, text: &str, end: bool) {
        self.text += text;
        self.has_ended |= end;
    }
}

pub(super) struct Reader {
    exchange: Arc<Mutex<Exchange>>,
    text: String,
    /// Setting it back to an earlier value undoes reading, but not what was emitted.
    pub at: usize,
    parts: Vec<Part>,
    /// Takes the arguments in place of `parts`, while they may still be discarded.
    pub captured: Option<String>,
}

/// What stood in a pattern's holes.
#[derive(Default)]
pub(super) struct Filled {
    /// The name or the key.
    pub name: String,
    pub is_string: Option<bool>,
}

/// Why a pattern does not match.
#[derive(PartialEq)]
pub(super) enum Mismatch {
    Differs,
    /// The output ends in it.
    CutOff,
}

impl Reader {
    pub fn new(exchange: Arc<Mutex<Exchange>>) -> Self {
        Self { exchange, text: String::new(), at: 0, parts: Vec::new(), captured: None }
    }

    /// For a text that is whole, so that reading it never waits.
    pub fn of(text: &str) -> Self {
        Self::new(Arc::new(Mutex::new(Exchange { text: text.into(), has_ended: true, ..Exchange::default() })))
    }

    pub fn hand_over(&mut self) {
        let mut exchange = lock(&self.exchange);
        for part in self.parts.drain(..) {
            append(&mut exchange.parts, part);
        }
    }

    /// Waits for more text. False if the output has ended.
    async fn more(&mut self) -> bool {
        self.hand_over();
        std::future::poll_fn(|_| {
            let mut exchange = lock(&self.exchange);
            let text = std::mem::take(&mut exchange.text);
            self.text += &text;
            if text.is_empty() && !exchange.has_ended { Poll::Pending } else { Poll::Ready(!text.is_empty()) }
        })
        .await
    }

    /// Frees the text that has been read. No earlier place may be used again.
    pub fn forget(&mut self) {
        if self.at == self.text.len() {
            self.text.clear();
            self.at = 0;
        }
    }

    pub fn since(&self, start: usize) -> &str {
        &self.text[start..self.at]
    }

    pub async fn peek(&mut self) -> Option<char> {
        if self.at == self.text.len() {
            self.more().await;
        }
        self.text[self.at..].chars().next()
    }

    pub async fn next(&mut self) -> Option<char> {
        self.peek().await.inspect(|letter| self.at += letter.len_utf8())
    }

    pub async fn next_if(&mut self, is_wanted: impl Fn(char) -> bool) -> Option<char> {
        self.peek().await.filter(|&letter| is_wanted(letter)).inspect(|letter| self.at += letter.len_utf8())
    }

    pub async fn skip_space(&mut self) {
        while self.next_if(char::is_whitespace).await.is_some() {}
    }

    pub async fn sees(&mut self, text: &str) -> bool {
        while self.text.len() - self.at < text.len() && text.starts_with(&self.text[self.at..]) && self.more().await {}
        self.text[self.at..].starts_with(text)
    }

    pub async fn take(&mut self, text: &str) -> bool {
        let found = self.sees(text).await;
        self.at += if found { text.len() } else { 0 };
        found
    }

    /// Reads the pattern, or else nothing.
    pub async fn read(&mut self, pattern: &Pattern) -> Result<Filled, Mismatch> {
        let start = self.at;
        let mut filled = Filled::default();
        for (index, piece) in pattern.0.iter().enumerate() {
            let next_word = pattern.0[index + 1..].iter().find_map(|piece| match piece {
                Piece::Word(word) => Some(word.as_str()),
                _ => None,
            });
            let matches = match piece {
                Piece::Space(_) => {
                    self.skip_space().await;
                    true
                }
                Piece::Word(word) => self.take(word).await,
                hole => self.fill(hole, next_word, &mut filled).await,
            };
            if !matches {
                // A word fails on a beginning of itself only once the output has ended.
                let is_cut = match piece {
                    Piece::Word(word) => word.starts_with(&self.text[self.at..]),
                    _ => self.peek().await.is_none(),
                };
                self.at = start;
                return Err(if is_cut { Mismatch::CutOff } else { Mismatch::Differs });
            }
        }
        Ok(filled)
    }

    async fn fill(&mut self, hole: &Piece, next_word: Option<&str>, filled: &mut Filled) -> bool {
        let start = self.at;
        let is_free = matches!(hole, Piece::Key | Piece::Any(_));
        let belongs = |letter: char| match is_free {
            true => letter != '\n',
            false => !letter.is_whitespace() && !"<>{}[]()\"'`=,".contains(letter),
        };
        loop {
            let has_ended = match next_word {
                Some(word) => self.sees(word).await,
                None => false,
            };
            if has_ended || self.next_if(belongs).await.is_none() {
                break;
            }
            if self.at - start > MAX_HOLE_BYTES {
                return false;
            }
        }
        match hole {
            Piece::Name | Piece::Key => filled.name = self.since(start).into(),
            Piece::IsString => filled.is_string = Some(self.since(start) == "true"),
            _ => {}
        }
        self.at > start || matches!(hole, Piece::Any(_))
    }

    /// Reads as many words of closing text as are there. The output may end inside one.
    pub async fn read_closing(&mut self, pattern: &Pattern) {
        for word in pattern.words() {
            let start = self.at;
            self.skip_space().await;
            if !self.take(word).await {
                self.at = if word.starts_with(&self.text[self.at..]) { self.text.len() } else { start };
                return;
            }
        }
    }

    /// Skips the rest of the output, if that is a beginning of the pattern.
    pub async fn skip_cut_off(&mut self, pattern: &Pattern) {
        let start = self.at;
        self.at = if self.read(pattern).await.is_err_and(|cause| cause == Mismatch::CutOff) {
            self.text.len()
        } else {
            start
        };
    }

    pub fn set_reasoning(&mut self, is_reasoning: bool) {
        lock(&self.exchange).is_reasoning = is_reasoning;
    }

    pub fn emit(&mut self, part: Part) {
        append(&mut self.parts, part);
    }

    /// Adds JSON to the arguments.
    pub fn write(&mut self, json: &str) {
        match &mut self.captured {
            Some(captured) => *captured += json,
            None => self.emit(Part::Arguments(json.into())),
        }
    }

    /// Adds text to the JSON string that is open.
    pub fn write_escaped(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        self.write(&quoted[1..quoted.len() - 1]);
    }
}
