//! Scores in the shapes of each route.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use tokenmill_engine::{Logprob, Scores, Token};
use tokenmill_text::Tokenizer;

use crate::Service;
use crate::service::Prompt;

/// JSON has no infinity.
const FLOOR: f32 = -9999.0;

pub fn value(entry: &Logprob) -> f64 {
    entry.logprob.max(FLOOR).into()
}

/// A JSON object that keeps its order, and the first of equal keys.
#[derive(JsonSchema)]
pub struct Entries<T>(#[schemars(with = "std::collections::BTreeMap<String, T>")] Vec<(String, T)>);

impl<T: Serialize> Serialize for Entries<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut seen = std::collections::HashSet::new();
        serializer.collect_map(self.0.iter().filter(|entry| seen.insert(&entry.0)).map(|entry| (&entry.0, &entry.1)))
    }
}

fn entries<T>(scores: &Scores, entry: impl Fn(&Logprob) -> (String, T)) -> Entries<T> {
    Entries([&scores.chosen].into_iter().chain(&scores.top).map(entry).collect())
}

/// Parallel lists, with nulls for the first token of an echoed prompt.
#[derive(Default, Serialize, JsonSchema)]
pub struct CompletionLogprobs {
    /// In characters.
    text_offset: Vec<usize>,
    token_logprobs: Vec<Option<f64>>,
    tokens: Vec<String>,
    top_logprobs: Vec<Option<Entries<f64>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprobs {
    pub content: Vec<ChatLogprob>,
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
pub type PromptLogprobs = Vec<Option<Entries<RankedLogprob>>>;

#[derive(Serialize, JsonSchema)]
pub struct RankedLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: Option<String>,
}

/// How tokens are written beside their scores.
pub struct Speller {
    tokenizer: Option<Arc<Tokenizer>>,
    as_ids: bool,
}

impl Speller {
    pub fn new(service: &Service, as_ids: Option<bool>) -> Self {
        Self { tokenizer: service.tokenizer().cloned(), as_ids: as_ids.unwrap_or(service.options.tokens_as_ids) }
    }

    fn decoded(&self, id: u32) -> Option<String> {
        Some(String::from_utf8_lossy(self.tokenizer.as_ref()?.bytes_of(id)).into_owned())
    }

    fn spell(&self, id: u32) -> String {
        self.decoded(id).filter(|_| !self.as_ids).unwrap_or_else(|| format!("token_id:{id}"))
    }

    /// `offset` is where the first token starts, and moves past the last.
    pub fn completion<'a>(
        &self,
        tokens: impl Iterator<Item = (u32, Option<&'a Scores>)>,
        offset: &mut usize,
    ) -> CompletionLogprobs {
        let mut lists = CompletionLogprobs::default();
        for (id, scores) in tokens {
            let token = self.spell(id);
            lists.text_offset.push(*offset);
            *offset += token.chars().count();
            lists.tokens.push(token);
            lists.token_logprobs.push(scores.map(|scores| value(&scores.chosen)));
            lists.top_logprobs.push(scores.map(|scores| entries(scores, |entry| (self.spell(entry.id), value(entry)))));
        }
        lists
    }

    pub fn chat(&self, tokens: &[Token]) -> ChatLogprobs {
        let one = |entry: &Logprob| ChatLogprob {
            token: self.spell(entry.id),
            logprob: value(entry),
            bytes: self.tokenizer.as_ref().map_or(Vec::new(), |tokenizer| tokenizer.bytes_of(entry.id).to_vec()),
            top_logprobs: None,
        };
        let position = |scores: &Scores| ChatLogprob {
            top_logprobs: Some(scores.top.iter().map(one).collect()),
            ..one(&scores.chosen)
        };
        ChatLogprobs { content: tokens.iter().filter_map(|token| token.scores.as_ref()).map(position).collect() }
    }

    pub fn prompt(&self, prompt: &Prompt) -> Option<PromptLogprobs> {
        let ranked = |entry: &Logprob| {
            let ranked =
                RankedLogprob { logprob: value(entry), rank: entry.rank, decoded_token: self.decoded(entry.id) };
            (entry.id.to_string(), ranked)
        };
        let scored = prompt.report.scores.as_ref()?.iter().map(|scores| Some(entries(scores, ranked)));
        Some([None].into_iter().chain(scored).collect())
    }
}
