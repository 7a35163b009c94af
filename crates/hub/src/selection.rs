//! Which of a repository's files a server needs.

use std::path::PathBuf;

use anyhow::{Result, ensure};

pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const MODULES: &str = "modules.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// What may stand in for a `tokenizer.json`.
pub const VOCABULARIES: [&str; 2] = ["vocab.txt", "tiktoken.model"];
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
const PROMPTS: &str = "config_sentence_transformers.json";
const SMALL_FILES: [&str; 16] = [
    ADDED_TOKENS,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "sentence_bert_config.json",
    PROMPTS,
    MODULES,
    INDEX,
];

/// Whether only images need it. A snapshot without it still serves text.
pub fn is_for_images(name: &str) -> bool {
    ["preprocessor_config.json", "processor_config.json"].contains(&name) || is_projector(name)
}

/// Whether a snapshot without it still serves. Most models have only the library's version in [`PROMPTS`].
pub fn is_optional(name: &str) -> bool {
    is_for_images(name) || name == PROMPTS
}

pub fn is_projector(name: &str) -> bool {
    name.ends_with(".gguf") && name.to_lowercase().contains("mmproj")
}

/// Whether it belongs to a sentence-transformers module, as `1_Pooling/config.json` does.
fn is_in_module(name: &str) -> bool {
    let parts = name.split_once('/').and_then(|(folder, file)| Some((folder.split_once('_')?, file)));
    parts.is_some_and(|((index, class), file)| {
        index.parse::<u8>().is_ok()
            && ["Pooling", "Dense"].contains(&class)
            && ["config.json", "model.safetensors"].contains(&file)
    })
}

/// Whether other files among `names` say all that this one does, so that a mirror may lack it.
pub fn is_redundant(name: &str, names: &[String]) -> bool {
    let has = |other: &str| names.iter().any(|name| name == other);
    match name {
        "special_tokens_map.json" => has("tokenizer_config.json"),
        ADDED_TOKENS => has("tokenizer.json"),
        "chat_template.json" => has("chat_template.jinja"),
        INDEX => has(WHOLE),
        _ => is_optional(name),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    /// Only what says how a model is built, which in a GGUF file cannot be had by itself.
    Description,
    Adapter,
}

pub struct Wanted<'a> {
    pub kind: Kind,
    /// A GGUF file's name, or the quantisation in it.
    pub variant: Option<&'a str>,
    pub weights: bool,
}

pub struct Choice {
    /// Weights come last, so that a snapshot with all its weights has the rest as well.
    pub files: Vec<String>,
    pub is_gguf: bool,
}

impl Choice {
    pub fn path_in(&self, snapshot: PathBuf) -> PathBuf {
        if self.is_gguf { snapshot.join(&self.files[0]) } else { snapshot }
    }
}

impl Wanted<'_> {
    pub fn choose(&self, names: &[String]) -> Result<Choice> {
        if self.kind == Kind::Adapter {
            for needed in ADAPTER_FILES {
                ensure!(names.iter().any(|name| name == needed), "it has no {needed}");
            }
            return Ok(Choice { files: ADAPTER_FILES.map(String::from).into(), is_gguf: false });
        }
        let matching = |test: &dyn Fn(&str) -> bool| {
            let mut found: Vec<_> = names.iter().filter(|name| test(name)).cloned().collect();
            found.sort();
            found
        };
        let top_level = |name: &str| name.ends_with(".safetensors") && !name.contains('/');
        // Some repositories have the same weights again, in shards or under another name. The loader reads one set.
        let sets = [
            matching(&|name| name == WHOLE),
            matching(&|name| top_level(name) && name.starts_with("model")),
            matching(&top_level),
        ];
        let weights = sets.into_iter().find(|set| !set.is_empty()).unwrap_or_default();
        let ggufs = matching(&|name| name.ends_with(".gguf") && !is_projector(name));
        if self.variant.is_some() || (weights.is_empty() && !ggufs.is_empty()) {
            let mut choice = self.choose_gguf(ggufs)?;
            // Sixteen bits lose nothing that matters, and take half of what 32 do.
            let projector = matching(&is_projector).into_iter().min_by_key(|name| !name.to_lowercase().contains("f16"));
            choice.files.extend(projector.filter(|_| self.weights));
            return Ok(choice);
        }
        ensure!(names.iter().any(|name| name == "config.json"), "it has no config.json");
        ensure!(!self.weights || !weights.is_empty(), "it has no safetensors or GGUF weights");
        let mut files = matching(&|name| SMALL_FILES.contains(&name) || is_in_module(name) || is_for_images(name));
        files.retain(|name| !is_projector(name));
        if !names.iter().any(|name| name == "tokenizer.json") {
            files.extend(matching(&|name| VOCABULARIES.contains(&name)));
        }
        files.extend(weights.into_iter().filter(|_| self.weights));
        Ok(Choice { files, is_gguf: false })
    }

    fn choose_gguf(&self, all: Vec<String>) -> Result<Choice> {
        let stem = |name: &str| {
            let stem = name.trim_end_matches(".gguf");
            stem.rsplit_once("-of-")
                .and_then(|(numbered, _)| numbered.rsplit_once('-'))
                .map_or(stem, |parts| parts.0)
                .to_lowercase()
        };
        let fits = |name: &&String| {
            self.variant.is_none_or(|variant| {
                let before = stem(name).strip_suffix(&stem(variant)).map(str::to_owned);
                before.is_some_and(|before| !before.ends_with(|c: char| c.is_ascii_alphanumeric()))
            })
        };
        let files: Vec<_> = all.iter().filter(fits).cloned().collect();
        ensure!(
            files.first().is_some_and(|first| files.iter().all(|other| stem(other) == stem(first))),
            "name one GGUF file after a colon, as in owner/name:Q4_K_M; it has [{}]",
            all.join(", ")
        );
        Ok(Choice { files, is_gguf: true })
    }
}
