//! What makes a model's final states an embedding, or the probabilities of classes.

mod decoder;
mod dense;
mod modules;
mod reducer;
mod saved;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use dense::{Dense, Squash};
pub use reducer::{Pooling, Reducer};
pub use saved::Wording;
use serde::Deserialize;
use tokenmill_common::files::read_optional_json;

use self::modules::Modules;
use self::saved::Saved;
use crate::config::Fields;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Embed,
    Classify,
    ClassifyTokens,
}

impl Purpose {
    /// Whether a text generator's folder also says how it makes embeddings, or has a damaged file for that.
    pub fn embeds_too(path: &Path) -> bool {
        modules::may_list_pooling(path)
    }
}

/// What `--pooler-config` may change.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolerConfig {
    #[serde(alias = "seq_pooling_type")]
    pub pooling_type: Option<Pooling>,
    #[serde(alias = "normalize", alias = "softmax", alias = "activation")]
    pub use_activation: Option<bool>,
    pub dimensions: Option<usize>,
    /// False leaves texts without the saved default prompt and chat template.
    pub use_prompts: Option<bool>,
}

/// The model that a pooler follows.
pub(crate) struct Origin<'a> {
    pub folder: &'a Path,
    pub config: Fields<'a>,
    pub width: usize,
    /// What its kind of model does, unless its files say otherwise.
    pub pooling: Pooling,
}

pub struct Pooler {
    pub purpose: Purpose,
    pub pooling: Pooling,
    /// What requests get unless they ask: whether to normalise or to make probabilities, and how many values to keep.
    pub use_activation: bool,
    pub dimensions: Option<usize>,
    /// The sizes that a Matryoshka model was trained for, if it lists them.
    pub trained_dimensions: Option<Vec<usize>>,
    /// The names of the classes that have one.
    pub labels: BTreeMap<usize, String>,
    /// The longest input that it was trained for.
    pub max_tokens: Option<usize>,
    pub wording: Wording,
    state_width: usize,
    layers: Vec<Dense>,
    activation: Squash,
}

impl Pooler {
    /// `head` reads a classifier for that many labels.
    pub(crate) fn new(
        Origin { folder, config, width, pooling }: Origin,
        purpose: Purpose,
        settings: &PoolerConfig,
        head: impl FnOnce(usize) -> Result<Vec<Dense>>,
    ) -> Result<Self> {
        ensure!(
            settings.pooling_type != Some(Pooling::All) || purpose == Purpose::ClassifyTokens,
            "--pooler-config cannot have ALL; ask /pooling for the task `token_embed` or `token_classify` instead"
        );
        let labels: BTreeMap<usize, String> = config.get("id2label")?.unwrap_or_default();
        let saved = Saved::read(folder)?;
        let (modules, activation) = if purpose == Purpose::Embed {
            let usual = || Modules { normalizes: true, ..Modules::default() };
            (Modules::read(folder, width)?.unwrap_or_else(usual), Squash::Normalize)
        } else {
            let count = if labels.is_empty() { config.optional_size("num_labels")?.unwrap_or(2) } else { labels.len() };
            let layers = head(count).context("cannot classify with this checkpoint")?;
            let activation =
                class_activation(config, saved.activation, layers.last().map_or(count, |last| last.bias.len()))?;
            (Modules { layers, normalizes: true, ..Modules::default() }, activation)
        };
        let mut wording = Wording { excludes_prompt: modules.excludes_prompt, ..saved.wording };
        if settings.use_prompts == Some(false) {
            wording.default_prompt.clear();
            wording.template_variables = None;
        }
        // Transformers writes a huge number for a tokenizer that has no limit.
        let tokenizer = read_optional_json(&folder.join("tokenizer_config.json"))?;
        let tokenizer_limit = Fields(&tokenizer).optional_size("model_max_length").unwrap_or(None);
        let pooler = Self {
            purpose,
            pooling: match purpose {
                Purpose::ClassifyTokens => Pooling::All,
                _ => settings.pooling_type.or(modules.pooling).unwrap_or(pooling),
            },
            use_activation: settings.use_activation.unwrap_or(modules.normalizes),
            dimensions: settings.dimensions.or(saved.dimensions.filter(|_| purpose == Purpose::Embed)),
            trained_dimensions: config.get("matryoshka_dimensions")?,
            labels,
            max_tokens: saved.max_tokens.or(tokenizer_limit),
            wording,
            state_width: width,
            layers: modules.layers,
            activation,
        };
        settings
            .dimensions
            .iter()
            .try_for_each(|&count| pooler.check_dimensions(count))
            .context("in --pooler-config")?;
        Ok(pooler)
    }

    /// The values in one of the model's states.
    pub fn state_width(&self) -> usize {
        self.state_width
    }

    /// The values in an embedding, or the number of classes.
    pub fn width(&self) -> usize {
        self.layers.last().map_or(self.state_width, |last| last.bias.len())
    }

    pub fn check_dimensions(&self, count: usize) -> Result<()> {
        ensure!(self.purpose == Purpose::Embed, "dimensions is for embeddings, and this model classifies.");
        match &self.trained_dimensions {
            Some(sizes) if !sizes.contains(&count) => bail!("dimensions must be one of {sizes:?}, got {count}."),
            _ => ensure!(
                (1..=self.width()).contains(&count),
                "dimensions must be from 1 to {}, got {count}.",
                self.width()
            ),
        }
        Ok(())
    }

    /// A row of results for each state that a [`Reducer`] gave.
    pub fn finish(&self, states: &[f32], dimensions: Option<usize>, use_activation: bool) -> Vec<Vec<f32>> {
        let row = |state: &[f32]| {
            let mut row = self.layers.iter().fold(state.to_vec(), |row, layer| layer.apply(&row));
            row.truncate(dimensions.unwrap_or(usize::MAX));
            if use_activation {
                self.activation.apply(&mut row);
            }
            row
        };
        states.chunks_exact(self.state_width).map(row).collect()
    }
}

pub fn cosine(a: &[f32], b: &[f32]) -> f32 {
    dense::dot(a, b) / (dense::dot(a, a).sqrt() * dense::dot(b, b).sqrt()).max(1e-12)
}

fn class_activation(config: Fields, saved: Option<String>, labels: usize) -> Result<Squash> {
    let own = config.object("sentence_transformers")?.map(|own| own.get::<String>("activation_fn")).transpose()?;
    let named = saved.or(own.flatten()).or(config.get("sbert_ce_default_activation_function")?);
    match (config.get::<String>("problem_type")?.as_deref(), named) {
        (_, Some(class)) => Squash::of_class(&class),
        (Some("regression"), _) => Ok(Squash::None),
        (Some("multi_label_classification"), _) => Ok(Squash::Sigmoid),
        _ => Ok(if labels == 1 { Squash::Sigmoid } else { Squash::Softmax }),
    }
}
