//! Chat templates and tokenizers against Transformers.

mod gguf_tokenizer;
mod messages;
mod recorded;
mod tiktoken;
