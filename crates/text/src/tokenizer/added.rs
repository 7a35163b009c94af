//! The tokens that a tokenizer's other files add to its `tokenizer.json`, as Transformers reads them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::AddedToken;
use tokenmill_common::files::read_optional_json;

const CONFIG: &str = "tokenizer_config.json";
/// Files from before the config listed the added tokens. They count only if it does not.
const OLD_IDS: &str = "added_tokens.json";
const OLD_NAMES: &str = "special_tokens_map.json";
/// Special tokens that have no id yet get theirs in this order, and before any others.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Default, Serialize)]
pub struct AddedTokens {
    listed: BTreeMap<u32, AddedToken>,
    /// Whether `listed` is from [`OLD_IDS`], which says nothing of how to match a token.
    is_old: bool,
    /// Those with a role, such as `eos_token`. They are always special.
    named: Vec<AddedToken>,
    /// Further special tokens, unless they are added already.
    extra: Vec<AddedToken>,
}

/// A token as the files write it: its text alone, or with options.
#[derive(Deserialize)]
struct Entry {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

impl From<Entry> for AddedToken {
    fn from(Entry { content, single_word, lstrip, rstrip, normalized, special }: Entry) -> Self {
        Self { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
    }
}

/// `None` for a value that is no token, such as that of `add_bos_token`.
fn special_token(value: &Value) -> Option<AddedToken> {
    match value {
        Value::String(text) => Some(AddedToken::from(text, true)),
        _ => Entry::deserialize(value).ok().map(|entry| Entry { special: true, ..entry }.into()),
    }
}

impl AddedTokens {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config = read_optional_json(&folder.join(CONFIG))?;
        let mut this = Self::default();
        if let Some(listed) = config.get("added_tokens_decoder").filter(|listed| !listed.is_null()) {
            let entries = BTreeMap::<u32, Entry>::deserialize(listed)
                .with_context(|| format!("`added_tokens_decoder` in {} is not valid", folder.join(CONFIG).display()))?;
            this.listed = entries.into_iter().map(|(id, entry)| (id, entry.into())).collect();
        } else {
            config.extend(read_optional_json(&folder.join(OLD_NAMES))?);
            for (text, id) in read_optional_json(&folder.join(OLD_IDS))? {
                let id = u32::deserialize(id).with_context(|| format!("{OLD_IDS} has no valid id for {text:?}"))?;
                this.listed.insert(id, AddedToken::from(text, false));
            }
            this.is_old = true;
        }
        let others = config.iter().filter(|(key, _)| key.ends_with("_token") && !ROLES.contains(&key.as_str()));
        let by_name = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let roles = ROLES.iter().filter_map(|&role| config.get(role));
        this.named = roles.chain(others.chain(by_name).map(|entry| entry.1)).filter_map(special_token).collect();
        let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| config.get(key)?.as_array());
        this.extra = lists.into_iter().flatten().flatten().filter_map(special_token).collect();
        Ok(this)
    }

    pub fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        let present = tokenizer.get_added_tokens_decoder();
        let new: Vec<_> =
            self.listed.iter().filter(|(_, token)| tokenizer.token_to_id(&token.content).is_none()).collect();
        let mut tokens = Vec::new();
        for (id, token) in self.listed.iter().filter(|(id, _)| !(self.is_old && present.contains_key(id))) {
            let is_special =
                self.is_old && self.named.iter().chain(&self.extra).any(|own| own.content == token.content);
            let token = if is_special { AddedToken::from(&token.content, true) } else { token.clone() };
            if present.get(id) != Some(&token) {
                tokens.push(token);
            }
        }
        add(tokenizer, tokens)?;
        // The library numbers new tokens by itself, and the model knows them only by the ids that they were trained with.
        for (&id, AddedToken { content, .. }) in new {
            ensure!(
                content.is_empty() || tokenizer.token_to_id(content).is_none_or(|found| found == id),
                "{} gives the token {content:?} the id {id}, which is not the next free one; correct that, or name \
                 another tokenizer with --tokenizer",
                if self.is_old { OLD_IDS } else { CONFIG }
            );
        }

        let present = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let known = |token: &AddedToken| present.get(&tokenizer.token_to_id(&token.content)?);
        let named = self.named.iter().filter_map(|token| match known(token) {
            Some(known) => (!known.special).then(|| known.clone().special(true)),
            None => Some(token.clone()),
        });
        let tokens = named.chain(self.extra.iter().filter(|token| known(token).is_none()).cloned()).collect();
        add(tokenizer, tokens)
    }
}

fn add(tokenizer: &mut tokenizers::Tokenizer, tokens: Vec<AddedToken>) -> Result<()> {
    // Adding builds the matcher of all added tokens again, even for none.
    if !tokens.is_empty() {
        tokenizer.add_tokens(tokens).map_err(|error| anyhow!("cannot add its tokens: {error}"))?;
    }
    Ok(())
}
