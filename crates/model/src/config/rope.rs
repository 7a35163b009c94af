//! Rotary position embeddings, in every spelling and with every kind of scaling that does not depend on the request.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tokenmill_backend::Rotations;

use super::Fields;

const KNOWN_KEYS: [&str; 18] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "short_factor",
    "long_factor",
    "low_freq_factor",
    "high_freq_factor",
    "finetuned",
    "max_position_embeddings",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    theta: f32,
    /// What slows each pair's rotation.
    divisors: Vec<f32>,
    /// For longrope: the divisors of a server whose stated context is longer than this.
    long: Option<(usize, Vec<f32>)>,
    amplitude: f32,
    /// For multimodal RoPE: how many pairs take an image's rows, and how many its columns.
    sections: Option<[usize; 2]>,
    /// The context that the scaling is meant for, where that is not the config's own.
    pub context: Option<usize>,
}

impl Rope {
    /// For a layer with no position embedding: one pair, which never turns.
    pub fn identity() -> Self {
        Self { theta: 1.0, divisors: vec![f32::INFINITY], long: None, amplitude: 1.0, sections: None, context: None }
    }

    /// A layer's settings, merged from every place where a config may have them.
    ///
    /// `is_sliding` chooses among settings that are given by layer type. Those that are not count if `uses_shared`.
    pub fn settings(
        config: Fields,
        theta_key: &str,
        is_sliding: bool,
        uses_shared: bool,
    ) -> Result<Map<String, Value>> {
        let mut merged = Map::new();
        for (key, name) in [(theta_key, "rope_theta"), ("partial_rotary_factor", "partial_rotary_factor")] {
            if let Some(value) = config.0.get(key) {
                merged.insert(name.to_owned(), value.clone());
            }
        }
        for key in ["rope_parameters", "rope_scaling"] {
            let Some(all) = config.object(key)? else { continue };
            let by_type = all.0.contains_key("full_attention") || all.0.contains_key("sliding_attention");
            let own = match by_type {
                true => all.object(if is_sliding { "sliding_attention" } else { "full_attention" })?,
                false => uses_shared.then_some(all),
            };
            for (key, value) in own.into_iter().flat_map(|own| own.0).filter(|entry| !entry.1.is_null()) {
                merged.insert(if key == "type" { "rope_type".to_owned() } else { key.clone() }, value.clone());
            }
        }
        Ok(merged)
    }

    /// The settings of all layers, with a family's `usual` scaling where the config says nothing of that.
    pub fn settings_or(config: Fields, usual: Value) -> Result<Map<String, Value>> {
        let mut settings = Self::settings(config, "rope_theta", false, true)?;
        if let (Value::Object(usual), false) =
            (usual, config.is_set("rope_parameters") || config.is_set("rope_scaling"))
        {
            settings.extend(usual);
        }
        Ok(settings)
    }

    pub fn parse(settings: Fields, config: Fields, head_size: usize, may_be_partial: bool) -> Result<Self> {
        Self::from_settings(settings, config, head_size, may_be_partial).context("in the RoPE settings")
    }

    /// As [`Self::parse`], where pairs take a token's time, row and column in turn.
    pub fn parse_multimodal(
        mut settings: Map<String, Value>,
        usual_sections: [usize; 2],
        parse: impl FnOnce(Fields) -> Result<Self>,
    ) -> Result<Self> {
        let sections = match Fields(&settings).get::<Vec<usize>>("mrope_section")?.as_deref() {
            None => usual_sections,
            Some(&[_, rows, columns, ..]) => [rows, columns],
            Some(_) => bail!("`mrope_section` must have three numbers"),
        };
        settings.retain(|key, _| !key.starts_with("mrope_"));
        Ok(Self { sections: Some(sections), ..parse(Fields(&settings))? })
    }

    fn from_settings(rope: Fields, config: Fields, head_size: usize, may_be_partial: bool) -> Result<Self> {
        if let Some(key) = rope.0.keys().find(|key| !KNOWN_KEYS.contains(&key.as_str())) {
            bail!("`{key}` is not supported");
        }
        let theta = rope.positive("rope_theta")?.unwrap_or(10_000.0);
        let kind = rope.get::<String>("rope_type")?.unwrap_or_else(|| "default".into());
        let share = (head_size as f64 * rope.positive("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
        // Proportional RoPE pairs dimensions over the whole head, and leaves its slowest pairs still.
        let dimensions = if kind == "proportional" { head_size } else { share };
        // Transformers ignores it there or fails, and vLLM obeys it, so neither reading is safe.
        ensure!(dimensions == head_size || may_be_partial, "this family has no `partial_rotary_factor`");
        ensure!(
            (2..=head_size).contains(&dimensions) && dimensions.is_multiple_of(2),
            "cannot rotate {dimensions} dimensions"
        );
        let pairs = dimensions / 2;
        let positions = config.size("max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let original = config.optional_size(original)?.or(rope.optional_size(original)?).unwrap_or(positions);
        let required = |key: &str| rope.positive(key)?.with_context(|| format!("`{key}` is missing"));
        let stretch = || anyhow::Ok(rope.positive("factor")?.unwrap_or(positions as f64 / original as f64));
        // A pair turns this many times over the original context.
        let turns = |pair: usize| original as f64 / TAU / theta.powf(pair as f64 / pairs as f64);
        // From no slowing at 0 to slowing by `factor` at 1.
        let blend = |share: f64, factor: f64| (1.0 / (1.0 + share.clamp(0.0, 1.0) * (1.0 / factor - 1.0))) as f32;

        let mut this = Self {
            theta: theta as f32,
            divisors: vec![1.0; pairs],
            long: None,
            amplitude: 1.0,
            sections: None,
            context: None,
        };
        match kind.as_str() {
            "default" => {}
            "proportional" => {
                let factor = rope.positive("factor")?.unwrap_or(1.0) as f32;
                this.divisors = (0..pairs).map(|pair| if pair < share / 2 { factor } else { f32::INFINITY }).collect();
            }
            "linear" => {
                let factor = required("factor")?;
                this.divisors.fill(factor as f32);
                this.context = Some((positions as f64 * factor) as usize);
            }
            "llama3" => {
                let factor = required("factor")?;
                let low = required("low_freq_factor")?;
                let high = required("high_freq_factor")?;
                let share = |pair| if turns(pair) < low { 1.0 } else { ((high - turns(pair)) / (high - low)).max(0.0) };
                this.divisors = (0..pairs).map(|pair| blend(share(pair), factor)).collect();
            }
            "longrope" | "su" => {
                let [short, long] = ["short_factor", "long_factor"].map(|key| {
                    let divisors: Vec<f32> = rope.required(key)?;
                    let valid = divisors.len() == pairs && divisors.iter().all(|&divisor| divisor > 0.0);
                    ensure!(valid, "`{key}` must be {pairs} positive numbers");
                    Ok(divisors)
                });
                this.divisors = short?;
                this.long = Some((original, long?));
                let usual = (1.0 + stretch()?.max(1.0).ln() / (original as f64).ln()).sqrt();
                this.amplitude = rope.positive("attention_factor")?.unwrap_or(usual) as f32;
            }
            "yarn" => {
                let factor = stretch()?;
                let pair_turning = |count: f64| pairs as f64 * (turns(0) / count).ln() / theta.ln();
                let mut low = pair_turning(rope.positive("beta_fast")?.unwrap_or(32.0));
                let mut high = pair_turning(rope.positive("beta_slow")?.unwrap_or(1.0));
                if rope.get("truncate")?.unwrap_or(true) {
                    low = low.floor();
                    high = high.ceil();
                }
                let low = low.max(0.0);
                let high = high.min(dimensions as f64 - 1.0);
                let width = if high == low { 0.001 } else { high - low };
                this.divisors = (0..pairs).map(|pair| blend((pair as f64 - low) / width, factor)).collect();
                let gain = |weight: f64| yarn_gain(weight, factor);
                let usual = match (rope.get::<f64>("mscale")?, rope.get::<f64>("mscale_all_dim")?) {
                    (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
                    _ => gain(1.0),
                };
                this.amplitude = rope.positive("attention_factor")?.unwrap_or(usual) as f32;
                this.context = Some((original as f64 * factor) as usize);
            }
            "dynamic" => bail!(
                "dynamic NTK scaling makes a token's result depend on the length of its request; \
                 choose linear or yarn scaling with --hf-overrides"
            ),
            other => bail!(
                "the type `{other}` is not supported; default, linear, llama3, yarn, longrope and proportional are"
            ),
        }
        Ok(this)
    }

    /// What latent attention multiplies its scores by, under these settings.
    pub fn score_gain(settings: Fields) -> Result<f64> {
        let is_scaled = settings.get::<String>("rope_type")?.is_some_and(|kind| kind != "default");
        let weight = settings.get::<f64>("mscale_all_dim")?.filter(|_| is_scaled).unwrap_or(0.0);
        Ok(yarn_gain(weight, settings.positive("factor")?.unwrap_or(1.0)).powi(2))
    }

    /// Slows each pair further, as a GGUF file's frequency factors do.
    pub fn divide_by(&mut self, factors: &[f32]) {
        for (divisor, factor) in self.divisors.iter_mut().zip(factors) {
            *divisor *= factor;
        }
    }

    pub fn pairs(&self) -> usize {
        self.divisors.len()
    }

    pub fn rotations(&self, stated_context: usize) -> Rotations {
        let divisors = self.long.as_ref().filter(|long| stated_context > long.0).map_or(&self.divisors, |long| &long.1);
        // In f32, as models were trained: the rounding of a frequency shows at large positions.
        let frequency = |(pair, divisor)| 1.0 / self.theta.powf(pair as f32 / divisors.len() as f32) / divisor;
        let frequencies = divisors.iter().enumerate().map(frequency).collect();
        Rotations { frequencies, amplitude: self.amplitude, sections: self.sections }
    }
}

fn yarn_gain(weight: f64, factor: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}
