//! Structured output: grammars, compiled by llguidance into constraints for the engine.

mod budget;
mod calls;
mod gbnf;
mod lark;
mod tags;
#[cfg(test)]
mod tests;
mod values;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail, ensure};
pub use budget::ThinkingBudget;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
pub use tags::{Region, Tag};
use tokenmill_common::{Constraint, caught};

use crate::children::{self, Task, TaskResult};
use crate::format::{OutputFormat, Thinking, Tool};
use crate::limiter::{ConcurrencyLimiter, MAX_WAITING};
use crate::lock;
use crate::stack::with_stack;

/// llguidance keeps text from matching a token that starts with this byte.
const SPECIAL: u8 = 0xFF;
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Each choice has a copy of the compiled grammar.
const MAX_COPIED_BYTES: usize = 32 << 20;
/// llguidance bounds what grows exponentially, but not all that grows with the square of a grammar's size. So a larger
/// one is first compiled in the sandbox, once.
const UNTRIED_BYTES: usize = 4 << 10;
const MAX_REMEMBERED: usize = 4096;
/// A server compiles only a few that are larger than this at once.
const LARGE_BYTES: usize = 64 << 10;
static LARGE: ConcurrencyLimiter = ConcurrencyLimiter::new(MAX_WAITING);

const TOO_MANY_SYMBOLS: &str =
    "its grammar has more rules than the parser can hold; use fewer distinct schemas, or simpler ones";

/// A grammar that is valid, and would cost too much.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooCostly(String);

/// llguidance recurses once for each link in a chain of rules or keys, so its stack grows with the grammar's text.
const STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_GRAMMAR_BYTE: usize = 1024;

#[derive(Clone, Debug)]
pub enum Grammar {
    Json(JsonSchema),
    Regex(String),
    Choice(Vec<String>),
    /// Lark, or GBNF.
    Source(String),
    /// A structural tag.
    Tagged(Region),
    Calls(Calls),
    /// Text of either.
    Either(Box<[Grammar; 2]>),
}

#[derive(Clone, Debug)]
pub struct JsonSchema {
    pub schema: Value,
    pub whitespace: Whitespace,
}

/// What may stand between JSON's tokens.
#[derive(Clone, Debug, Default)]
pub enum Whitespace {
    /// Enough for indentation, and too little for a model to get lost in.
    #[default]
    Bounded,
    /// One space after each comma and colon.
    Fixed,
    Pattern(String),
}

/// Tool calls in a model's own syntax, with arguments that follow the tools' schemas.
#[derive(Clone, Debug)]
pub struct Calls {
    pub tools: Vec<Tool>,
    /// Otherwise the output may be, or start with, plain text.
    pub required: bool,
    pub parallel: bool,
}

/// Compiles grammars for one vocabulary. Both building it and compiling take a while, so keep them off the engine's
/// thread.
pub struct GrammarCompiler {
    factory: ParserFactory,
    vocab_size: usize,
    /// For each grammar that the sandbox has compiled: the limit that it went past, if any.
    tried: Mutex<HashMap<blake3::Hash, Option<String>>>,
}

impl GrammarCompiler {
    /// `text_of` gives each token's bytes, or `None` for one that is never text.
    pub fn new<'a>(
        vocab_size: usize,
        eos_token_ids: &[u32],
        text_of: impl Fn(u32) -> Option<&'a [u8]>,
    ) -> Result<Self> {
        ensure!(!eos_token_ids.is_empty(), "structured output needs a model with an end-of-sequence token");
        let word = |id: u32| match text_of(id).filter(|bytes| !bytes.is_empty() && !eos_token_ids.contains(&id)) {
            Some(bytes) => bytes.to_vec(),
            None => [&[SPECIAL], format!("<[{id}]>").as_bytes()].concat(),
        };
        let words: Vec<_> = (0..vocab_size as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocab_size as u32, eos_token_ids[0]), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(eos_token_ids)));
        let mut factory = ParserFactory::new_simple(&environment)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, vocab_size, tried: Mutex::default() })
    }

    /// The grammar holds from where the reasoning ends. The constraint is to be forked for this many `choices`.
    pub fn compile(
        &self,
        grammar: &Grammar,
        format: &OutputFormat,
        thinking: Thinking,
        choices: usize,
    ) -> Result<Box<dyn Constraint>> {
        let sources = lark::sources(grammar, format, thinking)?;
        let bytes = size(&sources);
        ensure!(bytes <= MAX_GRAMMAR_BYTES, "its grammar has {bytes} bytes, and may have at most {MAX_GRAMMAR_BYTES}");
        if bytes.saturating_mul(choices) > MAX_COPIED_BYTES {
            let copies = format!("its grammar of {bytes} bytes, once for each of {choices} choices");
            bail!(TooCostly(format!("{copies}, may come to at most {} MiB", MAX_COPIED_BYTES >> 20)));
        }
        // A user's own Lark may hold a schema that nothing has relaxed, and some of those overflow llguidance's stack.
        let has_raw_schema = sources[1..].iter().any(|(_, source)| source.contains("%json"));
        if (bytes > UNTRIED_BYTES || has_raw_schema) && children::is_on() {
            self.check_in_sandbox(&sources)?;
        }
        let _permit = (bytes > LARGE_BYTES && children::is_on()).then(|| LARGE.acquire()).transpose()?;
        self.compile_on_own_stack(sources)
    }

    fn check_in_sandbox(&self, sources: &[(String, String)]) -> Result<()> {
        let hash = blake3::hash(&serde_json::to_vec(sources)?);
        let mut excess = lock(&self.tried).get(&hash).cloned();
        if excess.is_none() {
            let task = Task::Grammar { sources: sources.to_vec(), vocab_size: self.vocab_size };
            let result = children::run(&task, &children::CLIENTS)?;
            // The real compiler names any other fault, and has the last word since it knows the vocabulary.
            let limit = if let TaskResult::Exceeded(limit) = result { Some(limit) } else { None };
            let mut tried = lock(&self.tried);
            if tried.len() == MAX_REMEMBERED {
                tried.clear();
            }
            tried.insert(hash, limit.clone());
            excess = Some(limit);
        }
        match excess.flatten() {
            Some(limit) => bail!(TooCostly(format!("compiling its grammar was given up: {limit}"))),
            None => Ok(()),
        }
    }

    fn compile_on_own_stack(&self, sources: Vec<(String, String)>) -> Result<Box<dyn Constraint>> {
        let stack = STACK_BYTES + size(&sources) * STACK_BYTES_PER_GRAMMAR_BYTE;
        with_stack(stack, || self.compile_sources(sources))
    }

    fn compile_sources(&self, mut sources: Vec<(String, String)>) -> Result<Box<dyn Constraint>> {
        for (_, source) in sources[1..].iter_mut().filter(|(_, source)| gbnf::is_gbnf(source)) {
            *source = caught(|| gbnf::to_lark(source))?;
        }
        let named = |(name, source)| GrammarWithLexer { name: Some(name), ..GrammarWithLexer::from_lark(source) };
        let grammars = sources.into_iter().map(named).collect();
        let parser = self.factory.create_parser(TopLevelGrammar { grammars, max_tokens: None });
        // The lexer is two thirds of a copy or more.
        let lexer_bytes = parser.as_ref().map_or(0, |parser| parser.parser.lexer_stats().num_bytes);
        let mut matcher = Matcher::new(parser);
        if let Some(error) = matcher.get_error() {
            // llguidance numbers its symbols in 16 bits, and panics when they run out.
            if ["symbols.len()", "CSymIdx", "class too large"].iter().any(|panic| error.contains(panic)) {
                bail!(TooCostly(TOO_MANY_SYMBOLS.into()));
            }
            bail!("{}", brief(&error));
        }
        // This finds grammars that match nothing while they can still be refused.
        matcher.compute_mask_or_eos().map_err(|error| anyhow!(brief(&error)))?;
        Ok(Box::new(Matching { matcher, bytes: lexer_bytes * 3 / 2 }))
    }
}

fn size(sources: &[(String, String)]) -> usize {
    sources.iter().map(|(_, source)| source.len()).sum()
}

/// Compiles for a token for each byte, which costs what a model's vocabulary would but for the first mask.
pub(crate) fn try_out(sources: Vec<(String, String)>, vocab_size: usize) -> Result<()> {
    let bytes: Vec<u8> = (0..SPECIAL).collect();
    let names_ids = sources.iter().any(|(_, source)| source.contains("<["));
    let end = u32::from(SPECIAL);
    let vocab_size = if names_ids { vocab_size.max(256) } else { 256 };
    let compiler = GrammarCompiler::new(vocab_size, &[end], |id| bytes.get(id as usize..=id as usize))?;
    compiler.compile_on_own_stack(sources).map(drop)
}

/// llguidance goes on to quote the grammar, which may be huge and which the user did not write, or its own stack.
fn brief(error: &impl ToString) -> String {
    let text = error.to_string();
    let text =
        ["<non-verbose/>", "<backtrace>"].iter().find_map(|tag| text.split_once(tag)).map_or(&*text, |cut| cut.0);
    let is_quote = |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
    text.lines().take_while(|line| !is_quote(line)).collect::<Vec<_>>().join(" ").chars().take(500).collect()
}

struct Matching {
    matcher: Matcher,
    bytes: usize,
}

impl Constraint for Matching {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mask =
            self.matcher.compute_mask_or_eos().map_err(|error| format!("the grammar failed: {}", brief(&error)))?;
        Ok(mask.as_slice().to_vec())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Only an end-of-sequence token was allowed.
        if self.matcher.is_stopped() {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(|error| format!("the grammar failed: {}", brief(&error)))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self { matcher: self.matcher.deep_clone(), bytes: self.bytes })
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
