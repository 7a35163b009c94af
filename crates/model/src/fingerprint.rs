//! Digests that tell a model's or an adapter's versions apart, and that a copy keeps. Users' files store them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blake3::{Hash, Hasher};

use crate::files::DataFile;
use crate::weights::read_tensors;

const SAMPLE_BYTES: usize = 256;
/// Enough to meet every large matrix of a model with 80 layers.
const GGUF_SAMPLES: u64 = 4096;
/// The files that loading reads, besides weights.
const SETTINGS: &str = "config.json generation_config.json hf_quant_config.json quant_config.json quantize_config.json \
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.txt tiktoken.model \
    chat_template.jinja chat_template.json tool_use.jinja preprocessor_config.json processor_config.json \
    modules.json sentence_bert_config.json config_sentence_transformers.json adapter_config.json";

/// Of a sample from every tensor, however they are divided among the files. Reading all would take minutes.
pub fn of_weights<'a>(files: impl IntoIterator<Item = &'a Path>) -> Result<Hash> {
    let mut samples = BTreeMap::<String, Hasher>::new();
    for path in files {
        if !has_extension(path, "safetensors") {
            samples.entry(String::new()).or_default().update(&DataFile::open(path)?.samples(GGUF_SAMPLES)?);
            continue;
        }
        for tensor in read_tensors(path)? {
            let sample = tensor.middle(SAMPLE_BYTES)?;
            samples.entry(tensor.name).or_default().update(&sample);
        }
    }
    let mut hasher = Hasher::new();
    for (name, sample) in samples {
        hasher.update(name.as_bytes()).update(sample.finalize().as_bytes());
    }
    Ok(hasher.finalize())
}

/// Of the settings and weights in a folder, or of a GGUF file.
pub fn of_model(path: &Path) -> Result<Hash> {
    if !path.is_dir() {
        return of_weights([path]);
    }
    let mut hasher = Hasher::new();
    hasher.update(of_settings(path)?.as_bytes());
    for file in model_files(path)? {
        // Loading reports a damaged file that the model needs, and others may lie beside it.
        if (has_extension(&file, "safetensors") || has_extension(&file, "gguf"))
            && let Ok(weights) = of_weights([&*file])
        {
            hasher.update(weights.as_bytes());
        }
    }
    Ok(hasher.finalize())
}

/// Of a folder's configs, tokenizer and templates.
pub fn of_settings(folder: &Path) -> Result<Hash> {
    let mut hasher = Hasher::new();
    for file in model_files(folder)? {
        if SETTINGS.split(' ').any(|name| file.ends_with(name)) {
            hasher.update(&std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?);
        }
    }
    Ok(hasher.finalize())
}

/// In order, with those of sentence-transformers' modules, such as `1_Pooling`, and the further templates.
fn model_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = |folder: &Path| -> Result<Vec<_>> {
        let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        paths.with_context(|| format!("cannot read {}", folder.display()))
    };
    let mut files = list(folder)?;
    for path in files.clone() {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_module = name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        if (is_module || name == "additional_chat_templates") && path.is_dir() {
            files.extend(list(&path)?);
        }
    }
    files.retain(|path| path.is_file());
    files.sort();
    Ok(files)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}
