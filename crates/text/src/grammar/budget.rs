//! A limit on how long a model may think.

use std::sync::Arc;

use anyhow::Result;
use tokenmill_common::Constraint;

use crate::Tokenizer;
use crate::format::{ReasoningFormat, Thinking};

/// Writes the closing tag for the model once its reasoning has used up the budget.
pub struct ThinkingBudget {
    marks: Arc<Marks>,
    progress: Progress,
    /// The request's own constraint.
    inner: Option<Box<dyn Constraint>>,
}

struct Marks {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    format: ReasoningFormat,
    /// Each ends reasoning.
    ends: Vec<String>,
    closing: Vec<u32>,
}

#[derive(Clone)]
struct Progress {
    thinking: Thinking,
    /// The end of the output, which may be the start of a mark.
    recent: Vec<u8>,
    tokens_left: usize,
    /// How many tokens of the closing tag have been forced.
    closed: usize,
}

impl ThinkingBudget {
    /// `call` is the opening of a call, if that also ends reasoning.
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        vocab_size: usize,
        (format, thinking): (ReasoningFormat, Thinking),
        call: Option<&str>,
        tokens: usize,
        inner: Option<Box<dyn Constraint>>,
    ) -> Result<Self> {
        let closing = tokenizer.encode(&format.closing(), false)?;
        let ends = [&*format.end].into_iter().chain(call).map(Into::into).collect();
        let progress = Progress { thinking, recent: Vec::new(), tokens_left: tokens, closed: 0 };
        Ok(Self { marks: Arc::new(Marks { tokenizer, vocab_size, format, ends, closing }), progress, inner })
    }

    fn forced(&self) -> Option<u32> {
        let Progress { thinking, tokens_left, closed, .. } = self.progress;
        self.marks.closing.get(closed).copied().filter(|_| closed > 0 || tokens_left == 0 && thinking == Thinking::Open)
    }
}

impl Progress {
    fn read(&mut self, marks: &Marks, byte: u8) {
        self.recent.push(byte);
        let start = marks.format.start.as_bytes();
        let so_far = self.recent.trim_ascii_start();
        self.thinking = match self.thinking {
            Thinking::Possible if so_far == start => Thinking::Open,
            Thinking::Possible if start.starts_with(so_far) => return,
            Thinking::Open if !marks.ends.iter().any(|end| self.recent.ends_with(end.as_bytes())) => Thinking::Open,
            Thinking::Closed if marks.format.repeats && self.recent.ends_with(start) => Thinking::Open,
            _ => Thinking::Closed,
        };
        let longest = marks.ends.iter().map(String::len).fold(start.len(), usize::max);
        self.recent.drain(..self.recent.len().saturating_sub(longest));
    }
}

impl Constraint for ThinkingBudget {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mut mask = match &mut self.inner {
            Some(inner) => inner.allowed()?,
            None => vec![u32::MAX; self.marks.vocab_size.div_ceil(32)],
        };
        if let Some((word, bit)) = self.forced().map(|id| (id as usize / 32, 1 << (id % 32)))
            // A grammar first has the model finish the character that it is in.
            && mask.get(word).is_some_and(|allowed| allowed & bit != 0)
        {
            mask.fill(0);
            mask[word] = bit;
        }
        Ok(mask)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        let is_forced = self.forced() == Some(token);
        let progress = &mut self.progress;
        progress.closed = if is_forced { (progress.closed + 1) % self.marks.closing.len() } else { 0 };
        if progress.thinking == Thinking::Open {
            progress.tokens_left = progress.tokens_left.saturating_sub(1);
        }
        for &byte in self.marks.tokenizer.bytes_of(token).iter() {
            progress.read(&self.marks, byte);
        }
        self.inner.iter_mut().try_for_each(|inner| inner.accept(token))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        let inner = self.inner.as_ref().map(|inner| inner.fork());
        Box::new(Self { marks: self.marks.clone(), progress: self.progress.clone(), inner })
    }

    fn bytes(&self) -> usize {
        self.inner.as_ref().map_or(0, |inner| inner.bytes())
    }
}
