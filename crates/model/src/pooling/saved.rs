//! The settings that sentence-transformers saves beside a model.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};
use tokenmill_common::files::read_optional_json;

use crate::config::Fields;

const MODEL_FILE: &str = "config_sentence_transformers.json";
const TRANSFORMER_FILE: &str = "sentence_bert_config.json";

/// How a plain text becomes what the model was trained on.
#[derive(Clone, Debug, Default)]
pub struct Wording {
    /// What leads a text, by name. In a conversation it is the system message.
    pub prompts: BTreeMap<String, String>,
    /// Empty if there is none.
    pub default_prompt: String,
    /// Whether pooling skips the prompt's tokens.
    pub excludes_prompt: bool,
    /// The chat template's variables, if texts go through it.
    pub template_variables: Option<Map<String, Value>>,
    pub add_special_tokens: Option<bool>,
    pub lowercases: bool,
}

#[derive(Default)]
pub struct Saved {
    pub wording: Wording,
    /// A class of PyTorch's.
    pub activation: Option<String>,
    pub dimensions: Option<usize>,
    pub max_tokens: Option<usize>,
}

impl Saved {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut saved = Self::default();
        let [model, transformer] = [MODEL_FILE, TRANSFORMER_FILE].map(|name| read_optional_json(&folder.join(name)));
        saved.read_model(Fields(&model?)).with_context(|| format!("in {MODEL_FILE}"))?;
        saved.read_transformer(Fields(&transformer?)).with_context(|| format!("in {TRANSFORMER_FILE}"))?;
        Ok(saved)
    }

    fn read_model(&mut self, config: Fields) -> Result<()> {
        self.activation = config.get("activation_fn")?;
        self.dimensions = config.optional_size("truncate_dim")?;
        let prompts: BTreeMap<String, Option<String>> = config.get("prompts")?.unwrap_or_default();
        self.wording.prompts = prompts.into_iter().map(|(name, prompt)| (name, prompt.unwrap_or_default())).collect();
        if let Some(name) = config.get::<String>("default_prompt_name")? {
            let prompt = self.wording.prompts.get(&name).cloned();
            // An embedder has these two, empty, even if it did not save them.
            let prompt = prompt.or_else(|| ["query", "document"].contains(&&*name).then(String::new));
            self.wording.default_prompt = prompt.with_context(|| format!("`prompts` has no `{name}`"))?;
        }
        Ok(())
    }

    fn read_transformer(&mut self, config: Fields) -> Result<()> {
        self.max_tokens = config.optional_size("max_seq_length")?;
        self.wording.lowercases = config.flag("do_lower_case")?;
        let none = Map::new();
        let processing = config.object("processing_kwargs")?.unwrap_or(Fields(&none));
        for section in ["common", "text"] {
            let Some(settings) = processing.object(section)? else { continue };
            for key in settings.0.keys() {
                match key.as_str() {
                    "max_length" => self.max_tokens = settings.optional_size(key)?.or(self.max_tokens),
                    "add_special_tokens" => self.wording.add_special_tokens = settings.get(key)?,
                    // These only shape a batch.
                    "padding" | "padding_side" | "pad_to_multiple_of" | "return_tensors" | "truncation"
                    | "logits_to_keep" => {}
                    _ => bail!("`{key}` in `processing_kwargs` is not supported"),
                }
            }
        }
        if config.object("modality_config")?.is_some_and(|modalities| modalities.is_set("message")) {
            let variables: Map<_, _> = processing.get("chat_template")?.unwrap_or_default();
            self.max_tokens = Fields(&variables).optional_size("max_length")?.or(self.max_tokens);
            self.wording.template_variables = Some(variables);
        }
        Ok(())
    }
}
