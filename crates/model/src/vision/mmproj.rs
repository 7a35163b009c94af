//! The `mmproj` file that holds a GGUF model's vision tower, and its metadata as Transformers configs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::ModelSpec;
use crate::config::Fields;
use crate::weights::{Gguf, files_with_extension};

/// The file beside `model` that was made for it, the most precise first. A folder may hold those of other models too.
pub fn find(model: &Path, model_metadata: Fields, decoder: &ModelSpec) -> Result<Option<PathBuf>> {
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let own_name = model_metadata.0.get("general.name");
    let fitting_in = |folder: &Path| {
        let projectors = files_with_extension(folder, "gguf")?.into_iter().filter(|path| Gguf::is_projector(path));
        let mut fitting = Vec::new();
        let mut damage = None;
        for path in projectors {
            match Gguf::open(&path) {
                Ok((_, metadata)) if require_fit(Fields(&metadata), model_metadata, decoder).is_ok() => {
                    fitting.push((path, metadata.get("general.name").cloned()));
                }
                opened => damage = opened.err().or(damage),
            }
        }
        damage.filter(|_| fitting.is_empty()).map_or(Ok(fitting), Err)
    };
    let mut fitting = fitting_in(folder)?;
    // A repository has each large quantisation in a subfolder, and the mmproj files at its root.
    if let Some(root) = folder.parent().filter(|_| fitting.is_empty()) {
        let is_snapshot = root.parent().is_some_and(|parent| parent.ends_with("snapshots"));
        fitting = fitting_in(&root.join(".")).unwrap_or_default();
        fitting.retain(|(_, name)| is_snapshot || name.as_ref() == own_name);
    }
    if fitting.iter().any(|(_, name)| name.as_ref() == own_name) {
        fitting.retain(|(_, name)| name.as_ref() == own_name);
    }
    ensure!(
        fitting.iter().all(|other| other.1 == fitting[0].1),
        "{} has mmproj files of several models; name one with --mmproj",
        folder.display()
    );
    Ok(fitting.into_iter().map(|(path, _)| path).max_by_key(|path| path.metadata().map_or(0, |about| about.len())))
}

fn projector_type(metadata: Fields) -> Result<String> {
    metadata.required(metadata.first_of(&["clip.vision.projector_type", "clip.projector_type"]))
}

pub fn require_fit(metadata: Fields, model_metadata: Fields, decoder: &ModelSpec) -> Result<()> {
    let kind = projector_type(metadata)?;
    let architecture = model_metadata.required::<String>("general.architecture")?;
    let architectures: &[&str] = match kind.as_str() {
        "idefics3" => &["llama"],
        "gemma3" => &["gemma3"],
        "gemma4v" | "gemma4uv" => &["gemma4"],
        "qwen3vl_merger" => &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
        _ => bail!("the projector type `{kind}` is not supported"),
    };
    ensure!(architectures.contains(&&*architecture), "a `{kind}` projector is not for a `{architecture}` model");
    let width = metadata.size("clip.vision.projection_dim")?;
    ensure!(width == decoder.hidden_size, "it is for a model of width {width}, and not {}", decoder.hidden_size);
    let tapped: Vec<bool> = metadata.get("clip.vision.is_deepstack_layers")?.unwrap_or_default();
    let wanted: usize = model_metadata.get(&format!("{architecture}.n_deepstack_layers"))?.unwrap_or(0);
    let found = tapped.into_iter().filter(|&is_tapped| is_tapped).count();
    ensure!(found == wanted, "it feeds {found} of the decoder's layers, and this model expects {wanted}");
    Ok(())
}

/// The model's config and its image processor's.
pub fn translate(file: &mut Gguf, metadata: Fields, decoder: &ModelSpec) -> Result<[Map<String, Value>; 2]> {
    let key = |name: &str| format!("clip.vision.{name}");
    let value = |name: &str| metadata.0.get(&key(name)).cloned().unwrap_or_default();
    let width = metadata.size(&key("embedding_length"))?;
    let heads = metadata.count(&key("attention.head_count"))?;
    let patch = metadata.size(&key("patch_size"))?;
    let scale = metadata.optional_size(&key("projector.scale_factor"))?;
    let table = file.shape("v.position_embd.weight").context("it has no `v.position_embd.weight`")?;
    let table_rows = table.iter().rev().nth(1).copied();
    file.restore_mlp_names(width);
    let tapped: Vec<bool> = metadata.get(&key("is_deepstack_layers"))?.unwrap_or_default();
    let eps = value("attention.layer_norm_epsilon");
    let mut vision = json!({
        "hidden_size": width, "intermediate_size": value("feed_forward_length"), "patch_size": patch,
        "num_hidden_layers": value("block_count"), "num_attention_heads": heads, "image_size": value("image_size"),
    });
    let kind = projector_type(metadata)?;
    let (model_type, own) = match kind.as_str() {
        "idefics3" | "gemma3" => (&*kind, json!({"layer_norm_eps": eps})),
        "gemma4v" => {
            let head_size = file.shape("v.blk.0.attn_q_norm.weight").context("it has no layers")?[0];
            let key_rows = file.shape("v.blk.0.attn_k.weight").map_or(0, |shape| shape[0]);
            let own = json!({
                "head_dim": head_size, "num_key_value_heads": key_rows.checked_div(head_size), "rms_norm_eps": eps,
                "position_embedding_size": table_rows, "pooling_kernel_size": scale,
                "use_clipped_linears": file.has_tensor("v.blk.0.attn_q.input_min"),
                "standardize": file.has_tensor("v.std_bias"),
            });
            ("gemma4", own)
        }
        "gemma4uv" => {
            let own = json!({"mm_embed_dim": width, "mm_posemb_size": table_rows, "rms_norm_eps": eps, "pooling_kernel_size": scale});
            ("gemma4_unified", own)
        }
        _ => {
            let own = json!({
                "depth": value("block_count"), "num_heads": heads, "num_position_embeddings": table_rows,
                "spatial_merge_size": value("spatial_merge_size"),
                "deepstack_visual_indexes": Vec::from_iter((0..tapped.len()).filter(|&layer| tapped[layer])),
            });
            ("qwen3_vl", own)
        }
    };
    for (key, value) in own.as_object().into_iter().flatten() {
        vision[key] = value.clone();
    }
    let patches = metadata.count(&key("image_size"))? / patch;
    let config = json!({
        "model_type": model_type, "vision_config": vision, "scale_factor": scale,
        "mm_tokens_per_image": (patches / scale.unwrap_or(4)).pow(2),
        // Files do not say which of Gemma 4's sizes look ahead in an image. All do but those with per-layer embeddings.
        "text_config": {"use_bidirectional_attention": decoder.layer_embedding.is_none()},
    });
    let processor = json!({
        "image_mean": value("image_mean"), "image_std": value("image_std"),
        "size": (kind == "idefics3").then(|| json!({"longest_edge": value("preproc_image_size")})),
    });
    Ok([config, processor].map(|json| json.as_object().cloned().unwrap_or_default()))
}
