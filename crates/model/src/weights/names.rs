//! How published checkpoints name their tensors.

/// Towers for images and sound, and their projectors. No text passes through those.
const TOWERS: [&str; 11] = [
    "vision_model.",
    "connector.",
    "vision_tower.",
    "multi_modal_projector.",
    "mm_projector.",
    "visual.",
    "vision_embedder.",
    "embed_vision.",
    "audio_tower.",
    "audio_embedder.",
    "embed_audio.",
];

/// Where a family's checkpoints differ from what its blocks ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TensorNames {
    /// Parts of published names, each with its replacement. All are applied in turn.
    pub renames: &'static [(&'static str, &'static str)],
    /// Starts of the names of tensors that change no result.
    pub ignored: Vec<String>,
    pub expert_order: ExpertOrder,
}

/// What the rows of a stacked expert's matrix are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ExpertOrder {
    #[default]
    Outputs,
    Inputs,
    /// Its shape tells, and a square one has outputs.
    Either,
}

impl TensorNames {
    pub fn renaming(renames: &'static [(&'static str, &'static str)]) -> Self {
        Self { renames, ..Self::default() }
    }

    /// What the blocks call a tensor.
    pub fn canonical(&self, name: &str) -> String {
        self.renames.iter().fold(text_model_name(name), |name, (old, new)| name.replace(old, new))
    }

    pub fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|start| name.starts_with(start))
    }
}

pub fn is_for_images(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    TOWERS.iter().any(|tower| name.starts_with(tower))
}

/// Multimodal checkpoints nest the decoder, in one of two ways, and those with no head leave out its `model.`.
pub fn text_model_name(name: &str) -> String {
    if ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start)) {
        return format!("model.{name}");
    }
    match name.strip_prefix("model.language_model.") {
        // Transformers 5.4 and 5.5 save the nesting more than once.
        Some(rest) => format!("model.{}", rest.trim_start_matches("language_model.").trim_start_matches("model.")),
        None => name.strip_prefix("language_model.").unwrap_or(name).to_owned(),
    }
}
