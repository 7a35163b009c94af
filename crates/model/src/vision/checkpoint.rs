//! A vision tower on disk: in the decoder's own safetensors, or in an `mmproj` file.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, Storage};
use tokenmill_common::files::read_optional_json;

use super::families::Family;
use super::stages::Stages;
use super::{TowerSpec, TowerWeights, mmproj};
use crate::Checkpoint;
use crate::config::{Fields, read_config};
use crate::files::DataFile;
use crate::loading::{FirstLoad, Measure, PlainLoader, require_all_used};
use crate::weights::{Gguf, Weights};

const POSITIONS: &str = "v.position_embd.weight";
/// Starts of the names of what encodes sound, and of SigLIP's own pooling head.
const NOT_FOR_PATCHES: [&str; 5] = ["a.", "mm.a.", "audio_", "embed_audio.", "v.head."];

/// Clones share the open files.
#[derive(Clone)]
pub struct TowerCheckpoint {
    pub spec: Arc<TowerSpec>,
    family: &'static Family,
    weights: Arc<dyn Weights>,
    first_load: FirstLoad,
}

/// The memory that a tower's weights take on a back end, and the matrices' part of it.
pub struct TowerSizes {
    pub bytes: usize,
    pub matrix_bytes: usize,
}

impl Checkpoint {
    /// The model's vision tower, if it has one. A GGUF file's is in `mmproj`, or else in such a file beside it.
    pub fn tower(&self, mmproj: Option<&Path>) -> Result<Option<TowerCheckpoint>> {
        let Some(own) = self.gguf_metadata.as_ref().map(Fields) else {
            ensure!(mmproj.is_none(), "--mmproj is for a GGUF model");
            return self.own_tower();
        };
        let found = || mmproj::find(&self.path, own, &self.spec);
        let Some(path) = mmproj.map_or_else(found, |path| Ok(Some(path.to_owned())))? else { return Ok(None) };
        let (mut file, metadata) = Gguf::open(&path)?;
        let open = || {
            mmproj::require_fit(Fields(&metadata), own, &self.spec)?;
            let [config, processor] = mmproj::translate(&mut file, Fields(&metadata), &self.spec)?;
            let family = Family::of(Fields(&config)).expect("a projector that fits has a family");
            let spec = family.parse(Fields(&config), Fields(&processor), &self.spec, true)?;
            anyhow::Ok(Some(TowerCheckpoint {
                spec: spec.into(),
                family,
                weights: Arc::new(file),
                first_load: FirstLoad::default(),
            }))
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    fn own_tower(&self) -> Result<Option<TowerCheckpoint>> {
        let config = read_config(&self.path, &self.options.overrides)?;
        let config = Fields(&config);
        let Some(family) = Family::of(config).filter(|_| config.is_set("vision_config")) else { return Ok(None) };
        let spec = family.parse(config, Fields(&processor_config(&self.path)?), &self.spec, false)?;
        let weights = self.weights.tower(family.renames).context("the checkpoint has none of its tensors")?;
        Ok(Some(TowerCheckpoint { spec: spec.into(), family, weights, first_load: FirstLoad::default() }))
    }
}

fn processor_config(folder: &Path) -> Result<Map<String, Value>> {
    let whole = read_optional_json(&folder.join("processor_config.json"))?;
    match Fields(&whole).get("image_processor").context("in processor_config.json")? {
        Some(own) => Ok(own),
        None => read_optional_json(&folder.join("preprocessor_config.json")),
    }
}

impl TowerCheckpoint {
    pub fn files(&self) -> Vec<&DataFile> {
        self.weights.files()
    }

    /// The same tower with the weights of an update, if that has any for it.
    pub fn updated_by(&self, update: &Checkpoint) -> Option<Self> {
        let weights = update.weights.tower(self.family.renames)?;
        Some(Self { weights, first_load: FirstLoad::default(), ..self.clone() })
    }

    /// Checks every tensor's name and shape but the position table's, which is large, and that none is left over.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<TowerSizes> {
        let mut measure = Measure::new(backend);
        self.layers(&mut measure, &*self.weights, Vec::new())?;
        let is_harmless = |name: &str| name == POSITIONS || NOT_FOR_PATCHES.iter().any(|start| name.starts_with(start));
        require_all_used(&*self.weights, is_harmless)?;
        Ok(TowerSizes { bytes: measure.bytes(), matrix_bytes: measure.matrix_bytes })
    }

    /// Reads and packs the weights. Fails if they differ from the first load's, or if the files were written to before that.
    pub fn load<B: Storage>(&self, storage: &mut B) -> Result<TowerWeights<B>> {
        let len = self.spec.positions.rows() * self.spec.transformer.width;
        self.first_load.repeat(&*self.weights, |weights| {
            let positions = PlainLoader::new(storage, weights, None).vector(POSITIONS, len)?;
            self.layers(storage, weights, positions)
        })
    }

    fn layers<B: Storage>(
        &self,
        storage: &mut B,
        weights: &dyn Weights,
        positions: Vec<f32>,
    ) -> Result<TowerWeights<B>> {
        let spec = &*self.spec;
        let loader = &mut PlainLoader::new(storage, weights, None);
        let stem = Stages::load(loader, spec, &spec.stem, 3 * spec.patch * spec.patch)?;
        let layers = spec.transformer.load(loader, "")?;
        let heads = spec.heads.iter().map(|head| Stages::load(loader, spec, &head.stages, spec.transformer.width));
        Ok(TowerWeights { spec: self.spec.clone(), positions, stem, layers, heads: heads.collect::<Result<_>>()? })
    }
}
