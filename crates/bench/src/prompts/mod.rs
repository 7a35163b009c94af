//! Where prompts come from. A thread makes them ahead of need, so that tokenizing never delays a stream.

pub mod file;
mod lengths;
mod writer;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokenmill_text::Tokenizer;
use tokio::sync::mpsc;

use self::file::UserTurns;
pub use self::file::locate;
pub use self::lengths::Lengths;
pub use self::writer::{Counted, Writer};
use crate::output::tell;

const USUAL_TOKENS: usize = 200;
const TAG_LETTERS: u32 = 6;
const TAGS: u64 = 36u64.pow(TAG_LETTERS);
/// A tag, the space that a tokenizer may put before it, and its colon.
const FEWEST_UNIQUE_TOKENS: usize = TAG_LETTERS as usize + 2;
const LARGEST_STOCK: usize = 4096;

pub struct PromptOptions {
    pub file: Option<PathBuf>,
    pub prompt: Lengths,
    pub decode: Lengths,
    pub turns: usize,
    /// How many prompts go round, if they may repeat.
    pub reuse: Option<usize>,
    pub seed: u64,
}

impl PromptOptions {
    /// On options that do nothing without another.
    pub fn notes(&self) -> Vec<&'static str> {
        let is_set = |value: Option<usize>| value.is_some_and(|value| value > 0);
        let (prompt, decode) = (self.prompt, self.decode);
        let notes = [
            (is_set(prompt.variance) && prompt.num_tokens.is_none(), "variance in --prompt-options does nothing."),
            (
                is_set(decode.variance) && decode.num_tokens.is_none(),
                "variance in --decode-options does nothing without num_tokens.",
            ),
            (
                is_set(decode.min_tokens) && decode.num_tokens.or(decode.max_tokens).is_none(),
                "min_tokens in --decode-options does nothing without num_tokens or max_tokens.",
            ),
        ];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
    }
}

#[derive(Clone)]
pub struct Turn {
    pub prompt: Counted,
    pub max_tokens: Option<usize>,
}

/// Never empty.
pub type Script = VecDeque<Turn>;

pub struct Prompts(mpsc::Receiver<Result<Script>>);

impl Prompts {
    /// `users` is how many prompts may be needed at one moment.
    pub fn start(tokenizer: Arc<Tokenizer>, options: PromptOptions, users: usize) -> Result<Self> {
        let mut source = Source::new(tokenizer, options)?;
        let (sender, receiver) = mpsc::channel(users.clamp(8, LARGEST_STOCK));
        // Unusable options show in the first prompt, before anything is sent.
        let mut next = Ok(source.next()?);
        std::thread::spawn(move || {
            while sender.blocking_send(next).is_ok() {
                next = source.next();
            }
        });
        Ok(Self(receiver))
    }

    pub async fn stocked(&self) {
        while self.0.capacity() > 0 && !self.0.is_closed() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub async fn next(&mut self) -> Result<Script> {
        self.0.recv().await.context("the thread that makes prompts has ended")?
    }
}

struct Source {
    options: PromptOptions,
    writer: Writer,
    random: fastrand::Rng,
    /// The file's entries in rotation, each with whether its length is known to suit.
    entries: VecDeque<(UserTurns, bool)>,
    tag: u64,
    reused: VecDeque<Script>,
    has_come_round: bool,
}

impl Source {
    fn new(tokenizer: Arc<Tokenizer>, mut options: PromptOptions) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(options.seed);
        let mut entries = options.file.as_deref().map(file::read).transpose()?.unwrap_or_default();
        random.shuffle(&mut entries);
        let lengths = &mut options.prompt;
        if let Some(tokens) = lengths.num_tokens {
            *lengths = Lengths { min_tokens: Some(tokens), max_tokens: Some(tokens), ..Lengths::default() };
        } else if options.file.is_none() && lengths.max_tokens.is_none() {
            *lengths = Lengths::exactly(USUAL_TOKENS.max(lengths.least()));
        }
        let shortest = lengths.min_tokens.filter(|_| options.file.is_none()).unwrap_or(lengths.most());
        ensure!(
            options.reuse.is_some() || shortest >= FEWEST_UNIQUE_TOKENS,
            "prompts of under {FEWEST_UNIQUE_TOKENS} tokens cannot all differ; ask for longer ones, or for --reuse-prompts"
        );
        let entries = entries.into_iter().map(|turns| (turns, false)).collect();
        let tag = random.u64(..TAGS);
        Ok(Self {
            options,
            writer: Writer::new(tokenizer),
            random,
            entries,
            tag,
            reused: VecDeque::new(),
            has_come_round: false,
        })
    }

    fn next(&mut self) -> Result<Script> {
        let Some(pool) = self.options.reuse else { return self.fresh() };
        let script = if self.reused.len() < pool { self.fresh()? } else { self.reused.pop_front().unwrap_or_default() };
        self.reused.push_back(script.clone());
        Ok(script)
    }

    fn fresh(&mut self) -> Result<Script> {
        let prompts = if self.options.file.is_some() { self.quote()? } else { self.invent()? };
        let turn = |prompt| Turn { prompt, max_tokens: self.options.decode.draw(&mut self.random) };
        Ok(prompts.into_iter().map(turn).collect())
    }

    /// A cache matches from the start, so a tag there keeps all that follows from being a hit.
    fn next_tag(&mut self) -> String {
        // The stride shares no factor with 36, so every tag comes once before any comes again.
        self.tag = (self.tag + 1_345_325_471) % TAGS;
        let letter = |place| char::from_digit((self.tag / 36u64.pow(place) % 36) as u32, 36);
        (0..TAG_LETTERS).filter_map(letter).chain(": ".chars()).collect()
    }

    fn invent(&mut self) -> Result<Vec<Counted>> {
        let turns = self.options.turns;
        let turn = |_| {
            let (tag, tokens) = (self.next_tag(), self.options.prompt.draw(&mut self.random));
            self.writer.invent(&tag, tokens.unwrap_or(USUAL_TOKENS), &mut self.random)
        };
        (0..turns).map(turn).collect()
    }

    fn quote(&mut self) -> Result<Vec<Counted>> {
        let turns = self.next_suitable()?;
        let tag = if self.options.reuse.is_none() { self.next_tag() } else { String::new() };
        let opening = self.writer.cut(tag + &turns.0[0], self.options.prompt.most());
        let later = turns.0[1..].iter().map(|text| self.writer.cut(text.clone(), usize::MAX));
        let prompts = [opening].into_iter().chain(later).take(self.options.turns).collect();
        self.entries.push_back((turns, true));
        prompts
    }

    /// Entries are measured as they come up, since a large file would take minutes to tokenize.
    fn next_suitable(&mut self) -> Result<UserTurns> {
        let (least, most) = (self.options.prompt.least(), self.options.prompt.most());
        // One exact length is met by cutting longer texts.
        let suitable = least..=if least == most { usize::MAX } else { most };
        while let Some((turns, known)) = self.entries.pop_front() {
            if known
                && !std::mem::replace(&mut self.has_come_round, true)
                && let Some(pool) = self.options.reuse
            {
                let found = self.entries.len() + 1;
                tell(&format!(
                    "warning: --reuse-prompts asks for {pool} prompts, but the file has only {found} of a suitable \
                     length, so the cache may hit more often."
                ));
            }
            let opening = &turns.0[0];
            if known || (opening.len() + 1 >= least && suitable.contains(&self.writer.count(opening)?)) {
                return Ok(turns);
            }
        }
        let wanted = match *suitable.end() {
            usize::MAX => format!("{least} tokens or more"),
            most => format!("{least} to {most} tokens"),
        };
        anyhow::bail!("no prompt in the file has {wanted}; change --prompt-options, or leave out the file")
    }
}
