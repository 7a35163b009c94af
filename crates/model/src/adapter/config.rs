//! PEFT's `adapter_config.json`: each module's rank and scale, and the variants of LoRA that are refused.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Map, Value, json};

use super::BaseModel;
use crate::config::Fields;
use crate::weights::split_expert;

/// Settings under which an adapter is more than `scale * b * a` on linear layers.
const REFUSED_KEYS: [&str; 10] = [
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
];
/// Initialisations that change the base weights, which the adapter then needs.
const REFUSED_INITIALISATIONS: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

pub struct Config {
    rank: Setting<usize>,
    alpha: Setting<f64>,
    rank_stabilized: bool,
    target_parameters: Vec<String>,
}

/// A value, and the exceptions to it by module. The first that matches counts.
struct Setting<T> {
    usual: T,
    exceptions: Vec<(Regex, T)>,
}

impl<T: Copy> Setting<T> {
    fn parse(config: Fields, key: &str, patterns: &str, read: fn(Fields, &str) -> Result<T>) -> Result<Self> {
        let mut exceptions = Vec::new();
        if let Some(fields) = config.object(patterns)? {
            for pattern in fields.0.keys() {
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                    .with_context(|| format!("`{patterns}` has the pattern `{pattern}`, which cannot be used"))?;
                exceptions.push((regex, read(fields, pattern).with_context(|| format!("in `{patterns}`"))?));
            }
        }
        Ok(Self { usual: read(config, key)?, exceptions })
    }

    fn of(&self, names: &[&str]) -> T {
        let matches = |pattern: &Regex| names.iter().any(|name| pattern.is_match(name));
        self.exceptions.iter().find(|exception| matches(&exception.0)).map_or(self.usual, |found| found.1)
    }
}

fn is_router(module: &str) -> bool {
    module.ends_with(".mlp.gate") || module.ends_with(".router")
}

impl Config {
    pub fn parse(config: Fields) -> Result<Self> {
        let kind = config.get::<String>("peft_type")?.unwrap_or("LORA".into());
        ensure!(kind.eq_ignore_ascii_case("lora"), "`peft_type` is {kind}, and only LORA is supported");
        if let Some(key) = REFUSED_KEYS.iter().find(|key| config.is_set(key)) {
            bail!("`{key}` is not supported; merge the adapter into its model and serve that");
        }
        let bias = config.get::<String>("bias")?.unwrap_or("none".into());
        ensure!(bias == "none", "`bias` is \"{bias}\", and only \"none\" is supported");
        let start = config.0.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default().to_lowercase();
        ensure!(
            !REFUSED_INITIALISATIONS.iter().any(|refused| start.starts_with(refused)),
            "`init_lora_weights` is \"{start}\", which changes the base weights; convert the adapter to plain LoRA"
        );
        Ok(Self {
            rank: Setting::parse(config, "r", "rank_pattern", |fields, key| fields.size(key))?,
            alpha: Setting::parse(config, "lora_alpha", "alpha_pattern", |fields, key| fields.required(key))?,
            rank_stabilized: config.flag("use_rslora")?,
            target_parameters: config.get("target_parameters")?.unwrap_or_default(),
        })
    }

    pub fn targets_parameter(&self, name: &str) -> bool {
        let mut starts = self.target_parameters.iter().filter_map(|target| name.strip_suffix(target));
        starts.any(|start| start.is_empty() || start.ends_with('.'))
    }

    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        let parameter = format!("{module}.weight");
        let names: &[&str] = if self.targets_parameter(&parameter) {
            &[&parameter]
        } else if is_router(module) {
            // A router was a module in Transformers 4, and PEFT now makes a parameter of it as it loads.
            &[module, &parameter]
        } else {
            &[module]
        };
        let rank = self.rank.of(names);
        let divisor = if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (rank, (self.alpha.of(names) / divisor) as f32)
    }
}

/// A module that an adapter is written for, or a parameter that stacks experts.
pub struct Target {
    pub name: String,
    pub rank: usize,
    pub scale: f32,
    pub is_stack: bool,
}

/// The config from which every target gets its own rank and scale back, to the bit.
pub fn describe(targets: &[Target], base: BaseModel) -> Result<Value> {
    // PEFT applies no pattern to experts that it stacks itself.
    let experts = targets.iter().filter(|target| split_expert(&target.name).is_some());
    let usual = experts.chain(targets).next().context("the adapter has no modules")?;
    let pattern =
        |name: &str| regex::escape(&base.module_name(name)) + if is_router(name) { r"(\.weight)?" } else { "" };
    let exceptions = |setting: fn(&Target) -> Value| -> Map<String, Value> {
        let exceptions = targets.iter().filter(|target| setting(target) != setting(usual));
        exceptions.map(|target| (pattern(&target.name), setting(target))).collect()
    };
    let last_names = |is_stack: bool| {
        let targets = targets.iter().filter(move |target| target.is_stack == is_stack);
        targets.filter_map(|target| target.name.rsplit('.').next())
    };
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": usual.rank,
        "lora_alpha": alpha(usual),
        "rank_pattern": exceptions(|target| target.rank.into()),
        "alpha_pattern": exceptions(alpha),
        "target_modules": BTreeSet::from_iter(last_names(false)),
        "exclude_modules": base.nested_as.map(|decoder| match decoder {
            "text_model" => r".*\.vision_model\..*",
            _ => r".*\.(vision_tower|visual)\..*",
        }),
        "bias": "none",
    });
    let parameters = BTreeSet::from_iter(last_names(true).map(|name| format!("experts.{name}")));
    if !parameters.is_empty() {
        config["target_parameters"] = json!(parameters);
    }
    Ok(config)
}

/// A whole number where one gives the same scale, since some readers take no other.
fn alpha(target: &Target) -> Value {
    let exact = f64::from(target.scale) * target.rank as f64;
    let whole = exact.round() as i64;
    if (whole as f64 / target.rank as f64) as f32 == target.scale { whole.into() } else { exact.into() }
}

#[test]
fn a_pattern_matches_a_targeted_parameter_by_its_own_name_as_in_peft() {
    for (target, pattern, module, scale) in [
        ("gate.weight", "gate", "model.layers.0.mlp.gate", 2.0),
        ("gate.weight", "gate.weight", "model.layers.0.mlp.gate", 16.0),
        ("q_proj.weight", "q_proj", "model.layers.0.self_attn.q_proj", 2.0),
        ("q_proj.weight", "q_proj.weight", "model.layers.0.self_attn.q_proj", 16.0),
        ("proj.weight", "q_proj", "model.layers.0.self_attn.q_proj", 16.0),
    ] {
        let config = json!({"r": 4, "lora_alpha": 8, "target_parameters": [target], "alpha_pattern": {pattern: 64}});
        let config = Config::parse(Fields(config.as_object().unwrap())).unwrap();
        assert_eq!(config.rank_and_scale(module), (4, scale), "{target} {pattern}");
    }
}

#[test]
fn a_scale_of_any_size_is_written_so_that_it_reads_back() {
    for scale in [0.0, 1e-30, 0.3, 2.0, -7.0, 1e19, -1e30] {
        let target = Target { name: "lm_head".into(), rank: 3, scale, is_stack: false };
        let written = describe(&[target], BaseModel::default()).unwrap();
        assert_eq!(Config::parse(Fields(written.as_object().unwrap())).unwrap().rank_and_scale("lm_head"), (3, scale));
    }
}
