//! The fuzz targets for training batches, in protobuf and in JSON, and for checkpoints' paths.

use std::path::{Component, PathBuf};

use prost::Message;
use serde_json::json;

use crate::batch::RawBatch;
use crate::checkpoints::{Address, Checkpoints};
use crate::proto::{self, Chunk, Datum, EncodedText, ForwardBackwardRequest, SparseCsr, Tensor};

pub fn training_batch_seeds() -> Vec<Vec<u8>> {
    let longs = |values: &[i64]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let dense = |dtype, dense| Tensor { dense, sparse_csr: None, dtype, shape: vec![2, 2] };
    let cells = SparseCsr { values: vec![0x3F; 8], crow_indices: longs(&[0, 1, 2]), col_indices: longs(&[1, 0]) };
    let inputs = [
        ("target_tokens", dense(proto::INT64, longs(&[1, 2, 3, 4]))),
        ("advantages", dense(proto::BFLOAT16, vec![0x3F; 8])),
        ("logprobs", Tensor { sparse_csr: Some(cells), ..dense(proto::FLOAT32, Vec::new()) }),
    ];
    let model_input = vec![Chunk { encoded_text: Some(EncodedText { tokens: vec![1, 0, 0, 0, 2, 0, 0, 0] }) }];
    let request = ForwardBackwardRequest {
        data: vec![Datum { model_input, loss_fn_inputs: inputs.map(|(name, tensor)| (name.into(), tensor)).into() }],
        loss_fn: "ppo".into(),
        loss_fn_config: [("clip_low_threshold".into(), 0.5)].into(),
        ..Default::default()
    };
    let sparse = json!({"data": [7], "shape": [2, 3], "sparse_crow_indices": [0, 0, 1], "sparse_col_indices": [2]});
    let datum = json!({
        "model_input": {"chunks": [{"type": "encoded_text", "tokens": [1, 2]}]},
        "loss_fn_inputs": {"target_tokens": sparse, "logprobs": {"data": [-1.5, "-2"]}},
    });
    vec![request.encode_to_vec(), json!({"data": [datum], "loss_fn": "cispo"}).to_string().into()]
}

/// An example that is accepted has as many targets as its shape says.
pub fn training_batch(input: &[u8]) -> bool {
    let raw = match serde_json::from_slice(input) {
        Ok(json) => tokenmill_service::lenient::read::<RawBatch>("body", &json).ok(),
        Err(_) if proto::decoded_bytes(input).is_err() => None,
        Err(_) => ForwardBackwardRequest::decode(input).ok().and_then(|request| RawBatch::from_protobuf(request).ok()),
    };
    let Some(Ok(batch)) = raw.map(RawBatch::check) else { return false };
    for (example, width) in batch.examples.iter().zip(&batch.widths) {
        assert_eq!(example.targets.len(), example.tokens.len() * width.unwrap_or(1));
    }
    true
}

/// A path that is accepted is written as it was read, and lies three folders below the root.
pub fn checkpoint_path(input: &[u8]) -> bool {
    let path = String::from_utf8_lossy(input);
    let Ok(address) = Address::parse(&path) else { return false };
    assert_eq!(address.to_string(), path);
    let folder = Checkpoints::new(PathBuf::new()).folder(&address);
    assert!(folder.components().map(|part| matches!(part, Component::Normal(_))).eq([true; 3]), "{folder:?}");
    true
}
