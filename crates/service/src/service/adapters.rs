//! The adapters that requests can name as their model.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::ensure;
use serde::Deserialize;
use tokenmill_common::lock;
use tokenmill_engine::{Adapter, AdapterModules, ModuleVisitor, PeftAdapter, RequestGroup};
use tokenmill_hub::Hub;

use super::Service;
use crate::error::{ApiError, ApiResult, blame, require};

#[derive(Clone, Debug, Default)]
pub struct AdapterOptions {
    /// Whether the metrics report adapters.
    pub enabled: bool,
    /// Whether clients may load and unload them.
    pub routes: bool,
    pub max_rank: Option<usize>,
    /// The endings of the modules that adapters may change. Empty allows all.
    pub target_modules: Vec<String>,
    /// For an adapter that is not on disk.
    pub hub: Option<Hub>,
    /// Loaded at the start.
    pub initial: Vec<AdapterSource>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AdapterSource {
    pub name: String,
    /// A PEFT folder, or its name on the Hub.
    pub path: PathBuf,
    /// Shown as its parent, in place of the served model's name.
    pub base_model_name: Option<String>,
}

/// One version of an adapter. A request holds it from start to end, whatever becomes of its name.
pub struct NamedAdapter {
    pub source: AdapterSource,
    pub adapter: Adapter,
}

/// In the order of loading.
#[derive(Clone, Default)]
pub struct Adapters(Arc<Mutex<Vec<Arc<NamedAdapter>>>>);

impl Adapters {
    pub fn all(&self) -> Vec<Arc<NamedAdapter>> {
        lock(&self.0).clone()
    }

    pub fn find(&self, name: &str) -> Option<Arc<NamedAdapter>> {
        lock(&self.0).iter().find(|known| known.source.name == name).cloned()
    }

    /// For a request that names `named`.
    pub(super) fn group_for(&self, named: &NamedAdapter) -> RequestGroup {
        let all = self.clone();
        let name = named.source.name.clone();
        RequestGroup::following(move || all.find(&name).map(|latest| latest.adapter.clone()))
    }

    pub fn remove(&self, name: &str) -> ApiResult<()> {
        let removed = lock(&self.0).extract_if(.., |known| known.source.name == name).count();
        if removed == 0 {
            return Err(ApiError::not_found(format!("The lora adapter '{name}' cannot be found.")).about("lora_name"));
        }
        tracing::info!("Removed LoRA adapter: name '{name}'");
        Ok(())
    }

    fn insert(&self, new: NamedAdapter, replace: bool) -> ApiResult<()> {
        let mut all = lock(&self.0);
        match all.iter_mut().find(|known| known.source.name == new.source.name) {
            Some(known) if replace => *known = Arc::new(new),
            Some(_) => return Err(already_loaded(&new.source.name)),
            None => all.push(Arc::new(new)),
        }
        Ok(())
    }
}

/// vLLM's names for the modules that it fuses.
const FUSED_MODULES: [(&str, &[&str]); 4] = [
    ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"]),
    ("in_proj_ba", &["in_proj_b", "in_proj_a"]),
];

impl AdapterOptions {
    fn targets(&self, module: &str) -> bool {
        let is_listed = |name: &str| self.target_modules.iter().any(|target| target == name);
        let own = module.rsplit('.').next().unwrap_or(module);
        self.target_modules.is_empty()
            || is_listed(own)
            || (module.contains(".experts.") && is_listed("experts"))
            || FUSED_MODULES.iter().any(|(fused, parts)| parts.contains(&own) && is_listed(fused))
    }

    /// Downloads what is missing.
    pub fn locate(&self, path: &Path) -> ApiResult<PathBuf> {
        let path = &*tokenmill_common::files::expand_home(path);
        // A checkpoint that is not saved yet must not be taken from whoever has its folder's name on the Hub.
        let is_local = path.is_absolute() || path.ancestors().any(Path::exists);
        let on_hub = self.hub.as_ref().zip(path.to_str()).filter(|_| !is_local);
        let cause = match on_hub.map(|(hub, name)| hub.resolve_adapter(name)) {
            _ if path.is_dir() => return Ok(path.into()),
            Some(Ok(folder)) => return Ok(folder),
            Some(Err(error)) => format!(", and {error:#}"),
            None => String::new(),
        };
        let message = format!("No adapter found for {}: it is not a folder on the server{cause}.", path.display());
        Err(ApiError::not_found(message).about("lora_path"))
    }
}

/// The modules of an adapter that `--lora-target-modules` keeps, if `--max-lora-rank` allows them.
struct Allowed<'a> {
    folder: PeftAdapter,
    options: &'a AdapterOptions,
}

impl AdapterModules for Allowed<'_> {
    fn for_each_module(&self, visit: &mut ModuleVisitor) -> anyhow::Result<()> {
        let most = self.options.max_rank.unwrap_or(usize::MAX);
        self.folder.for_each_module(&mut |name, weights| {
            if !self.options.targets(name) {
                return Ok(());
            }
            ensure!(weights.rank <= most, "LoRA rank {} is greater than --max-lora-rank {most}", weights.rank);
            visit(name, weights)
        })
    }
}

fn bad_input(param: &str, message: String) -> ApiError {
    ApiError { kind: "InvalidUserInput", ..ApiError::invalid(param, message) }
}

fn already_loaded(name: &str) -> ApiError {
    bad_input("lora_name", format!("The lora adapter '{name}' has already been loaded; `load_inplace` replaces it."))
}

impl Service {
    /// Reads and packs an adapter on the calling thread, and only then gives it its name.
    pub fn load_adapter(&self, source: AdapterSource, replace: bool) -> ApiResult<()> {
        const PATH: &str = "lora_path";
        let began = Instant::now();
        let AdapterSource { name, path, .. } = source.clone();
        if name.is_empty() || path.as_os_str().is_empty() {
            let param = if name.is_empty() { "lora_name" } else { PATH };
            return Err(bad_input(param, "Both 'lora_name' and 'lora_path' must be provided.".into()));
        }
        if self.options.names.contains(&name) {
            return Err(bad_input("lora_name", format!("'{name}' is a name of the base model.")));
        }
        if !replace && self.adapters.find(&name).is_some() {
            return Err(already_loaded(&name));
        }
        let engine = self.decoder().ok_or_else(|| bad_input(PATH, "Only decoders take adapters.".into()))?;
        let options = &self.options.adapters;
        let folder = engine.model().open_adapter(&options.locate(&path)?).map_err(blame(PATH))?;
        let others = folder.names().filter(|module| !options.targets(module)).count();
        if others > 0 {
            require(others < folder.names().count(), PATH, "The adapter changes none of --lora-target-modules.")?;
            tracing::warn!("{others} modules of the adapter '{name}' are left out, as --lora-target-modules asks.");
        }
        let adapter = engine.load_adapter(&Allowed { folder, options }).map_err(blame(PATH))?;
        let version = adapter.version();
        self.adapters.insert(NamedAdapter { source, adapter }, replace)?;

        tracing::info!("Loaded new LoRA adapter: name '{name}', path '{}'", path.display());
        if self.options.log_timings {
            tracing::info!("[vLLM timing] add_lora id={version} total_s={:.3}", began.elapsed().as_secs_f64());
        }
        Ok(())
    }
}
