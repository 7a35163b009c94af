//! The whole embedding and output layer, which PEFT saves beside an adapter if it targets or resizes either.
//!
//! PEFT loads them over the model's own. Adapters share one model here, so they must be copies of those.

use anyhow::{Context, Result, ensure};
use tokenmill_backend::Encoding;

use crate::Checkpoint;
use crate::weights::{EMBEDDING, HEAD};
use crate::weights::{SafeTensor, is_rounded_copy, text_model_name};

const MERGE: &str = "merge the adapter into its model and serve that";

/// Which of the two a tensor's name stands for, if either.
pub fn table_named(name: &str) -> Option<&'static str> {
    let name = text_model_name(name);
    let module = name.strip_suffix(".weight")?.trim_end_matches(".base_layer");
    [EMBEDDING, HEAD].into_iter().find(|&table| table == module)
}

/// Fails unless `tensor` has the values of `base`'s `table`.
pub fn require_copy(tensor: SafeTensor, table: &str, base: Option<&Checkpoint>) -> Result<()> {
    let base = base.with_context(|| format!("it has a whole `{table}`, and there is no model to compare that with"))?;
    let (rows, width) = base.spec.table_shape();
    ensure!(
        tensor.shape == [rows, width],
        "its `{table}` has the shape {:?}, and the model's has {:?}; if tokens were added, {MERGE}",
        tensor.shape,
        [rows, width]
    );
    if base.options.dummy_weights {
        return Ok(());
    }
    let original = base.table(table == HEAD)?;
    ensure!(
        matches!(original.encoding(), Encoding::Dense(_)),
        "it has a whole `{table}`, which cannot be compared with the model's quantised one; if that was not trained, \
         save the adapter with save_embedding_layers=False"
    );
    let is_copy = is_rounded_copy(&tensor.into_source((rows, width))?, &original);
    base.require_unchanged().with_context(|| format!("cannot compare its `{table}` with the model's"))?;
    ensure!(is_copy?, "its `{table}` differs from the model's, so it was trained or is another model's; {MERGE}");
    Ok(())
}
