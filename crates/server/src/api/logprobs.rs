//! Scores in the shapes of each route.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use tokenmill_engine::{Logprob, PromptReport, Scores, Token};
use tokenmill_service::{Prompt, Service};
use tokenmill_text::Tokenizer;

use super::long::Lazy;

/// JSON has no infinity.
const FLOOR: f32 = -9999.0;

pub fn value(entry: &Logprob) -> f64 {
    entry.logprob.max(FLOOR).into()
}

/// A JSON object that keeps its order.
#[derive(JsonSchema)]
pub struct Entries<T>(#[schemars(with = "std::collections::BTreeMap<String, T>")] Vec<(String, T)>);

impl<T: Serialize> Serialize for Entries<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|entry| (&entry.0, &entry.1)))
    }
}

/// The chosen token, and then the others.
fn entries<T>(scores: &Scores, entry: impl FnMut(&Logprob) -> (String, T)) -> Entries<T> {
    let others = scores.top.iter().filter(|other| other.id != scores.chosen.id);
    Entries([&scores.chosen].into_iter().chain(others).map(entry).collect())
}

fn by_id(id: u32) -> Cow<'static, str> {
    format!("token_id:{id}").into()
}

/// Parallel lists, with nulls for the first token of an echoed prompt.
#[derive(Serialize, JsonSchema)]
pub struct CompletionLogprobs {
    /// In characters.
    text_offset: Vec<usize>,
    token_logprobs: Lazy<Option<f64>>,
    tokens: Lazy<String>,
    top_logprobs: Lazy<Option<Entries<f64>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprobs {
    pub content: Lazy<ChatLogprob>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprob {
    token: String,
    logprob: f64,
    /// The token's own bytes, which need not be valid UTF-8.
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatLogprob>>,
}

/// For each prompt token but the first, a map from token id.
pub type PromptLogprobs = Lazy<Option<Entries<RankedLogprob>>>;

#[derive(Serialize, JsonSchema)]
pub struct RankedLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: Option<String>,
}

/// How tokens are written beside their scores.
#[derive(Clone)]
pub struct Speller {
    tokenizer: Option<Arc<Tokenizer>>,
    as_ids: bool,
}

impl Speller {
    pub fn new(service: &Service, as_ids: Option<bool>) -> Self {
        Self { tokenizer: service.tokenizer().cloned(), as_ids: as_ids.unwrap_or(service.options.tokens_as_ids) }
    }

    fn decoded(&self, id: u32) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(self.tokenizer.as_ref()?.bytes_of(id)))
    }

    fn spell(&self, id: u32) -> Cow<'_, str> {
        self.decoded(id).filter(|_| !self.as_ids).unwrap_or_else(|| by_id(id))
    }

    /// How many start in a token, which may hold only part of one.
    fn characters(&self, id: u32) -> usize {
        match self.tokenizer.as_ref().filter(|_| !self.as_ids) {
            Some(tokenizer) => tokenizer.bytes_of(id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count(),
            None => self.spell(id).len(),
        }
    }

    /// `offset` is where the first token starts, and moves past the last.
    pub fn completion(&self, echoed: Option<&Prompt>, tokens: Vec<Token>, offset: &mut usize) -> CompletionLogprobs {
        let echoed = echoed.map(|prompt| (prompt.ids.clone(), prompt.report.clone())).unwrap_or_default();
        let run = Arc::new(Run { speller: self.clone(), echoed, generated: tokens });
        let advance = |at| {
            let end = *offset + self.characters(run.token(at).0);
            std::mem::replace(offset, end)
        };
        CompletionLogprobs {
            text_offset: (0..run.len()).map(advance).collect(),
            token_logprobs: run.list(|_, _, scores| Some(value(&scores?.chosen))),
            tokens: run.list(|speller, id, _| speller.spell(id).into()),
            top_logprobs: run.list(|speller, _, scores| Some(speller.by_spelling(scores?))),
        }
    }

    /// A token that is spelt like an earlier one, as parts of characters are, goes by its id so that it is not lost.
    fn by_spelling(&self, scores: &Scores) -> Entries<f64> {
        let mut taken = HashSet::new();
        entries(scores, |entry| {
            let spelling = self.spell(entry.id);
            (if taken.insert(spelling.clone()) { spelling } else { by_id(entry.id) }.into(), value(entry))
        })
    }

    pub fn chat(&self, scores: Vec<Scores>) -> ChatLogprobs {
        let speller = self.clone();
        let position = move |scores: &Scores| ChatLogprob {
            top_logprobs: Some(scores.top.iter().map(|entry| speller.chat_entry(entry)).collect()),
            ..speller.chat_entry(&scores.chosen)
        };
        ChatLogprobs { content: Lazy::map(scores, position) }
    }

    fn chat_entry(&self, entry: &Logprob) -> ChatLogprob {
        ChatLogprob {
            token: self.spell(entry.id).into(),
            logprob: value(entry),
            bytes: self.tokenizer.as_ref().map_or(Vec::new(), |tokenizer| tokenizer.bytes_of(entry.id).to_vec()),
            top_logprobs: None,
        }
    }

    pub fn prompt(&self, prompt: &Prompt) -> Option<PromptLogprobs> {
        let speller = self.clone();
        let report = prompt.report.clone();
        let ranked = move |entry: &Logprob| {
            let ranked = RankedLogprob {
                logprob: value(entry),
                rank: entry.rank,
                decoded_token: speller.decoded(entry.id).map(String::from),
            };
            (entry.id.to_string(), ranked)
        };
        let len = 1 + report.scores.as_ref()?.len();
        Some(Lazy::new(len, move |at| Some(entries(prompt_scores(&report, at)?, &ranked))))
    }
}

pub fn scores_of(tokens: Vec<Token>) -> Vec<Scores> {
    tokens.into_iter().filter_map(|token| token.scores).collect()
}

/// The first token has none.
fn prompt_scores(report: &PromptReport, at: usize) -> Option<&Scores> {
    report.scores.as_ref()?.get(at.checked_sub(1)?)
}

/// An echoed prompt's tokens, and then the generated ones.
struct Run {
    speller: Speller,
    echoed: (Vec<u32>, Arc<PromptReport>),
    generated: Vec<Token>,
}

impl Run {
    fn len(&self) -> usize {
        self.echoed.0.len() + self.generated.len()
    }

    fn token(&self, at: usize) -> (u32, Option<&Scores>) {
        let (ids, report) = &self.echoed;
        match at.checked_sub(ids.len()) {
            Some(at) => (self.generated[at].id, self.generated[at].scores.as_ref()),
            None => (ids[at], prompt_scores(report, at)),
        }
    }

    fn list<T: 'static>(self: &Arc<Self>, item: fn(&Speller, u32, Option<&Scores>) -> T) -> Lazy<T> {
        let run = self.clone();
        Lazy::new(self.len(), move |at| {
            let (id, scores) = run.token(at);
            item(&run.speller, id, scores)
        })
    }
}
