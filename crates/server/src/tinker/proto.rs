//! The protobuf messages. Their `bytes` fields are little-endian arrays.

use std::collections::HashMap;

use prost::Message;

pub const CONTENT_TYPE: &str = "application/x-protobuf";

pub const FLOAT32: i32 = 1;
pub const INT64: i32 = 2;
pub const INT32: i32 = 3;
pub const BFLOAT16: i32 = 4;

#[derive(Message)]
pub struct SampleResponse {
    #[prost(message, repeated, tag = 1)]
    pub sequences: Vec<SampledSequence>,
    #[prost(bytes, optional, tag = 2)]
    pub prompt_logprobs: Option<Vec<u8>>,
    #[prost(message, optional, tag = 3)]
    pub topk_prompt_logprobs: Option<TopkLogprobs>,
    #[prost(int32, tag = 4)]
    pub prompt_cache_hit_tokens: i32,
}

#[derive(Message)]
pub struct SampledSequence {
    /// On the wire it is an enum, in which 0 is a stop and 1 the limit.
    #[prost(bool, tag = 1)]
    pub reached_limit: bool,
    #[prost(bytes, tag = 2)]
    pub tokens: Vec<u8>,
    #[prost(bytes, tag = 3)]
    pub logprobs: Vec<u8>,
    #[prost(message, optional, tag = 4)]
    pub topk_sampled_logprobs: Option<TopkLogprobs>,
}

#[derive(Message)]
pub struct TopkLogprobs {
    #[prost(bytes, tag = 1)]
    pub token_ids: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub logprobs: Vec<u8>,
    #[prost(uint32, tag = 3)]
    pub k: u32,
    #[prost(uint32, tag = 4)]
    pub length: u32,
}

#[derive(Message)]
pub struct ForwardBackwardRequest {
    #[prost(string, tag = 1)]
    pub model_id: String,
    #[prost(int32, tag = 2)]
    pub seq_id: i32,
    #[prost(message, repeated, tag = 3)]
    pub data: Vec<Datum>,
    #[prost(string, tag = 4)]
    pub loss_fn: String,
    #[prost(map = "string, double", tag = 5)]
    pub loss_fn_config: HashMap<String, f64>,
    #[prost(bool, tag = 6)]
    pub forward_only: bool,
}

#[derive(Message)]
pub struct Datum {
    #[prost(message, repeated, tag = 1)]
    pub model_input: Vec<Chunk>,
    #[prost(map = "string, message", tag = 2)]
    pub loss_fn_inputs: HashMap<String, Tensor>,
}

#[derive(Message)]
pub struct Chunk {
    /// Absent for images and audio.
    #[prost(message, optional, tag = 1)]
    pub encoded_text: Option<EncodedText>,
}

#[derive(Message)]
pub struct EncodedText {
    #[prost(bytes, tag = 1)]
    pub tokens: Vec<u8>,
}

#[derive(Message, PartialEq)]
pub struct Tensor {
    #[prost(bytes, tag = 1)]
    pub dense: Vec<u8>,
    #[prost(message, optional, tag = 2)]
    pub sparse_csr: Option<SparseCsr>,
    #[prost(int32, tag = 3)]
    pub dtype: i32,
    #[prost(int64, repeated, tag = 4)]
    pub shape: Vec<i64>,
}

#[derive(Message, PartialEq)]
pub struct SparseCsr {
    #[prost(bytes, tag = 1)]
    pub values: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub crow_indices: Vec<u8>,
    #[prost(bytes, tag = 3)]
    pub col_indices: Vec<u8>,
}

#[derive(Message)]
pub struct ForwardBackwardOutput {
    #[prost(string, tag = 1)]
    pub loss_fn_output_type: String,
    #[prost(message, repeated, tag = 2)]
    pub loss_fn_outputs: Vec<ArrayRecord>,
    #[prost(map = "string, double", tag = 3)]
    pub metrics: HashMap<String, f64>,
}

#[derive(Message)]
pub struct ArrayRecord {
    #[prost(string, tag = 1)]
    pub type_tag: String,
    #[prost(map = "string, message", tag = 2)]
    pub fields: HashMap<String, BatchedTensor>,
    #[prost(int64, tag = 3)]
    pub num_datums: i64,
}

#[derive(Message, PartialEq)]
pub struct BatchedTensor {
    #[prost(bytes, tag = 1)]
    pub data: Vec<u8>,
    /// Where each example starts in `data`, in bytes, and where the last ends.
    #[prost(bytes, tag = 2)]
    pub offsets: Vec<u8>,
    #[prost(int32, tag = 3)]
    pub dtype: i32,
    #[prost(int64, repeated, tag = 4)]
    pub trailing_shape: Vec<i64>,
}
