//! Structured output: grammars, compiled by llguidance into constraints for the engine.

mod budget;
mod gbnf;
mod lark;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
pub use budget::ThinkingBudget;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use tokenmill_engine::Constraint;

use crate::parse::{Thinking, Tool, ToolFormat};

/// llguidance keeps text from matching a token that starts with this byte.
const SPECIAL: u8 = 0xFF;
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// llguidance recurses once for each link in a chain of rules or keys, and a stack overflow ends the process. So the
/// compiler's stack grows with the grammar's text. Only the part that gets used takes memory.
const STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_GRAMMAR_BYTE: usize = 1024;

#[derive(Clone, Debug)]
pub enum Grammar {
    Json(JsonSchema),
    Regex(String),
    Choice(Vec<String>),
    /// Lark, or GBNF.
    Source(String),
    /// Free text, in which each trigger must go on to be one of the tags that start with it.
    Tagged {
        triggers: Vec<String>,
        tags: Vec<Tag>,
    },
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

#[derive(Clone, Debug)]
pub struct Tag {
    pub begin: String,
    pub schema: Value,
    pub end: String,
}

/// Tool calls in a model's own syntax, with arguments that follow the tools' schemas.
#[derive(Clone, Debug)]
pub struct Calls {
    pub format: ToolFormat,
    pub tools: Vec<Tool>,
    /// Otherwise the output may be, or start with, plain text.
    pub required: bool,
    pub parallel: bool,
}

/// Compiles grammars for one vocabulary. Both building it and compiling take a while, so keep them off the engine's thread.
pub struct GrammarCompiler(ParserFactory);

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
        Ok(Self(factory))
    }

    /// The grammar holds from where the reasoning ends.
    pub fn compile(&self, grammar: &Grammar, thinking: Thinking) -> Result<Box<dyn Constraint>> {
        let sources = lark::sources(grammar, thinking)?;
        let bytes: usize = sources.iter().map(|(_, source)| source.len()).sum();
        ensure!(bytes <= MAX_GRAMMAR_BYTES, "its grammar has {bytes} bytes, and may have at most {MAX_GRAMMAR_BYTES}");
        let stack = STACK_BYTES + bytes * STACK_BYTES_PER_GRAMMAR_BYTE;
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(stack);
            let compiling = thread.spawn_scoped(scope, || self.compile_lark(sources))?;
            compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn compile_lark(&self, sources: Vec<(String, String)>) -> Result<Box<dyn Constraint>> {
        let named = |(name, source)| GrammarWithLexer { name: Some(name), ..GrammarWithLexer::from_lark(source) };
        let grammars = sources.into_iter().map(named).collect();
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar { grammars, max_tokens: None }));
        if let Some(error) = matcher.get_error() {
            bail!("{}", brief(&error));
        }
        // This finds grammars that match nothing while they can still be refused.
        matcher.compute_mask_or_eos().map_err(|error| anyhow!(brief(&error)))?;
        Ok(Box::new(Matching(matcher)))
    }
}

/// llguidance goes on to quote the grammar, which may be huge and which the user did not write, or its own stack.
fn brief(error: &impl ToString) -> String {
    let text = error.to_string();
    let text =
        ["<non-verbose/>", "<backtrace>"].iter().find_map(|tag| text.split_once(tag)).map_or(&*text, |cut| cut.0);
    let is_quote = |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok());
    text.lines().take_while(|line| !is_quote(line)).collect::<Vec<_>>().join(" ").chars().take(500).collect()
}

struct Matching(Matcher);

impl Constraint for Matching {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mask = self.0.compute_mask_or_eos().map_err(|error| format!("the grammar failed: {}", brief(&error)))?;
        Ok(mask.as_slice().to_vec())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Only an end-of-sequence token was allowed.
        if self.0.is_stopped() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(|error| format!("the grammar failed: {}", brief(&error)))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.deep_clone()))
    }
}
