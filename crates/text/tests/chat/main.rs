//! Chat templates and tokenizers against Transformers.

mod gguf_tokenizer;
mod messages;
mod probing;
mod recorded;
mod tiktoken;
