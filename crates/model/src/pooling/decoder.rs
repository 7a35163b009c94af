//! Decoders as embedders and classifiers.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::dense::read_rows;
use super::{Dense, Origin, Pooler, PoolerConfig, Pooling, Purpose, Squash};
use crate::config::{Fields, class_name, read_config};
use crate::families::Family;
use crate::weights::HEAD;
use crate::{Checkpoint, CheckpointOptions};

const CLASS_ENDINGS: [&str; 3] = ["ForSequenceClassification", "ForTokenClassification", "Model"];

impl Checkpoint {
    /// As [`Self::open`], for a model that may have any head or none. It leaves out the output layer, so its logits
    /// mean nothing.
    pub fn open_for_pooling(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        let config = read_config(path, &options.overrides)?;
        let mut options = options.clone();
        let stem = class_name(&config).and_then(|name| CLASS_ENDINGS.iter().find_map(|end| name.strip_suffix(end)));
        if let Some(stem) = stem {
            let class = format!("{}ForCausalLM", stem.trim_end_matches("Text"));
            if Family::named(&class).is_some() {
                options.overrides.insert("architectures".into(), json!([class]));
            }
        }
        let mut checkpoint = Self::open_as_configured(path, &options)?;
        checkpoint.spec.tied_embeddings = true;
        Ok(checkpoint)
    }

    /// Whether it has the weights to generate text with. Unsound ones count, and loading them says what is wrong.
    pub fn has_output_layer(&self) -> bool {
        self.may_tie || self.options.dummy_weights || self.weights.has_matrix(HEAD)
    }

    /// `id_of` finds a token by its spelling.
    pub fn pooler(
        &self,
        purpose: Purpose,
        settings: &PoolerConfig,
        id_of: &dyn Fn(&str) -> Option<u32>,
    ) -> Result<Pooler> {
        let json = read_config(&self.path, &self.options.overrides)?;
        let width = self.spec.hidden_size;
        let head = |labels| match Fields(&json).get::<Vec<String>>("classifier_from_token")? {
            Some(tokens) => Ok(vec![self.head_from_tokens(&json, &tokens, id_of)?]),
            None => {
                let shape = (labels, width);
                let bias = self.weights.has("score.bias");
                let head = Dense::read(&*self.weights, "score", shape, bias, Squash::None);
                Ok(vec![head.context("it needs a `score` layer, or `classifier_from_token` in --hf-overrides")?])
            }
        };
        let origin = Origin { folder: &self.path, config: Fields(&json), width, pooling: Pooling::Last };
        Pooler::new(origin, purpose, settings, head)
    }

    /// A head whose classes are some tokens' logits, or the second's less the first's.
    fn head_from_tokens(
        &self,
        json: &Map<String, Value>,
        tokens: &[String],
        id_of: &dyn Fn(&str) -> Option<u32>,
    ) -> Result<Dense> {
        let config = Fields(json);
        let shape = self.spec.table_shape();
        let row = |token: &String| {
            let id = id_of(token).map(|id| id as usize).filter(|&id| id < shape.0);
            let id = id.with_context(|| format!("`classifier_from_token` has {token:?}, which is not a token"))?;
            let row = read_rows(&*self.weights, self.output_module(), shape, id..id + 1)?;
            Ok(Vec::from_iter(row.into_iter().map(|weight| weight * self.spec.logit_scale)))
        };
        let rows = tokens.iter().map(row).collect::<Result<Vec<_>>>()?;
        ensure!(!rows.is_empty(), "`classifier_from_token` is empty");
        let implied = config.is_set("is_original_qwen3_reranker").then(|| "from_2_way_softmax".into());
        let weight = match (config.get::<String>("method")?.or(implied).as_deref(), &rows[..]) {
            (Some("from_2_way_softmax"), [no, yes]) => yes.iter().zip(no).map(|(yes, no)| yes - no).collect(),
            (Some("no_post_processing"), _) => rows.concat(),
            _ => bail!("`method` must be `no_post_processing`, or `from_2_way_softmax` for two tokens"),
        };
        Ok(Dense { bias: vec![0.0; weight.len() / shape.1], weight, squash: Squash::None, norm: None })
    }
}
