//! The files in which sentence-transformers says what follows a model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokenmill_common::files::{read_json, read_text};

use super::{Dense, Pooling, Squash};
use crate::config::Fields;
use crate::files::stays_inside;
use crate::loading::require_all_used;
use crate::weights::{Safetensors, Scheme};

const LIST: &str = "modules.json";

/// Each way of pooling: its name, and the switch that older files have for it.
const MODES: [(&str, &str, Option<Pooling>); 6] = [
    ("cls", "pooling_mode_cls_token", Some(Pooling::Cls)),
    ("mean", "pooling_mode_mean_tokens", Some(Pooling::Mean)),
    ("max", "pooling_mode_max_tokens", Some(Pooling::Max)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Some(Pooling::MeanSqrtLen)),
    ("lasttoken", "pooling_mode_lasttoken", Some(Pooling::Last)),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

#[derive(Default)]
pub struct Modules {
    pub pooling: Option<Pooling>,
    pub layers: Vec<Dense>,
    pub normalizes: bool,
    pub excludes_prompt: bool,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: PathBuf,
}

/// sentence-transformers also saves text generators, as rerankers, and those have no such module. A damaged list may
/// have one, and [`Modules::read`] then says what is wrong with it.
pub fn may_list_pooling(folder: &Path) -> bool {
    let list = folder.join(LIST);
    list.exists() && entries(&list).ok().is_none_or(|all| all.iter().any(|entry| short_name(&entry.class) == "Pooling"))
}

fn entries(list: &Path) -> Result<Vec<Entry>> {
    serde_json::from_str(&read_text(list)?).with_context(|| format!("{} is not a list of modules", list.display()))
}

fn short_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}

impl Modules {
    /// `None` if the folder lists none. `width` is that of the model's states.
    pub fn read(folder: &Path, width: usize) -> Result<Option<Self>> {
        let list = folder.join(LIST);
        if !list.exists() {
            return Ok(None);
        }
        let mut modules = Self::default();
        for Entry { class, path } in entries(&list)? {
            let added = modules.add(&class, folder, &path, width);
            added.with_context(|| format!("cannot use the module `{class}` of {}", list.display()))?;
        }
        Ok(Some(modules))
    }

    fn add(&mut self, class: &str, folder: &Path, path: &Path, width: usize) -> Result<()> {
        ensure!(stays_inside(path), "{} is outside the model's folder", path.display());
        let folder = folder.join(path);
        match short_name(class) {
            "Transformer" | "Dropout" => {}
            "Normalize" => self.normalizes = true,
            "Pooling" => {
                let config = read_json(&folder.join("config.json"))?;
                self.pooling = Some(read_mode(Fields(&config))?);
                self.excludes_prompt = Fields(&config).get("include_prompt")? == Some(false);
            }
            "Dense" => {
                ensure!(self.pooling.is_some() && !self.normalizes, "it must come between Pooling and Normalize");
                let config = read_json(&folder.join("config.json"))?;
                let config = Fields(&config);
                let inputs = self.layers.last().map_or(width, |last| last.bias.len());
                ensure!(!config.is_set("use_residual"), "`use_residual` is not supported");
                for key in ["module_input_name", "module_output_name"] {
                    let name = config.get::<String>(key)?;
                    ensure!(name.is_none_or(|name| name == "sentence_embedding"), "`{key}` must be sentence_embedding");
                }
                let activation = config.get::<String>("activation_function")?;
                let squash = activation.as_deref().map_or(Ok(Squash::Tanh), Squash::of_class)?;
                let shape = (config.size("out_features")?, inputs);
                let bias = config.get("bias")?.unwrap_or(true);
                let weights = Safetensors::open(&folder, Scheme::default(), &Default::default())?;
                self.layers.push(Dense::read(&weights, "linear", shape, bias, squash)?);
                require_all_used(&weights, |_| false)?;
            }
            _ => bail!("only Transformer, Pooling, Dense and Normalize are supported"),
        }
        Ok(())
    }
}

fn read_mode(config: Fields) -> Result<Pooling> {
    let named = config.0.get("pooling_mode").into_iter().flat_map(|mode| match mode.as_array() {
        Some(modes) => &modes[..],
        None => std::slice::from_ref(mode),
    });
    let named: Vec<_> = named.filter_map(|mode| mode.as_str()).collect();
    let chosen: Vec<_> =
        MODES.iter().filter(|(name, switch, _)| named.contains(name) || config.is_set(switch)).collect();
    match chosen[..] {
        [&(_, _, Some(pooling))] if named.len() <= 1 => Ok(pooling),
        _ => bail!("it must pool in one way alone: cls, mean, max, mean_sqrt_len_tokens or lasttoken"),
    }
}
