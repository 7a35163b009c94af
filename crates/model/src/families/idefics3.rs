//! SmolVLM and Idefics3: Llama, nested under a name of its own.

use anyhow::{Result, ensure};

use super::{Builder, Family, llama};
use crate::ModelSpec;
use crate::weights::TensorNames;

pub const FAMILY: Family = Family {
    architectures: &[("Idefics3ForConditionalGeneration", "idefics3"), ("SmolVLMForConditionalGeneration", "smolvlm")],
    spec,
    has_text_config: true,
    gguf: None,
    ..llama::FAMILY
};

fn spec(builder: Builder) -> Result<ModelSpec> {
    let model_type = builder.config.get::<String>("model_type")?.unwrap_or("llama".into());
    ensure!(model_type == "llama", "the text model is a `{model_type}`, and only `llama` is supported");
    Ok(ModelSpec {
        nested_as: Some("text_model"),
        tensor_names: TensorNames::renaming(&[("model.text_model.", "model.")]),
        ..(llama::FAMILY.spec)(builder)?
    })
}
