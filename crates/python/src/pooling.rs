//! Embeddings, classes and scores, as Python gets them.

use std::sync::Mutex;

use pyo3::prelude::*;
use tokenmill::Pooled;

#[pyclass(frozen, module = "tokenmill._native")]
pub struct CheckedPooling(pub Mutex<Option<tokenmill::CheckedPooling>>);

#[derive(IntoPyObject)]
pub enum Values {
    Vector(Vec<f32>),
    PerToken(Vec<Vec<f32>>),
}

pub fn result(Pooled { prompt_token_ids, mut rows, is_per_token }: Pooled) -> (Vec<u32>, Values) {
    (prompt_token_ids, if is_per_token { Values::PerToken(rows) } else { Values::Vector(rows.swap_remove(0)) })
}
