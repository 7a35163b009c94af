//! The tokenizer's routes.

use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenmill_service::Templating;
use tokenmill_service::error::{ApiResult, blame, require};
use tokenmill_service::limits::REPEATED_BYTES;

use super::call::Call;
use super::error::HttpResult;
use super::target::Addressed;

/// Takes a `prompt`, or `messages` and the template's other fields.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tokenize {
    model: String,
    prompt: Option<String>,
    /// True for a prompt, and false for messages.
    add_special_tokens: Option<bool>,
    return_token_strs: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Detokenize {
    #[serde(default)]
    model: String,
    tokens: Vec<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: String,
}

pub fn tokenize(call: Call) -> ApiResult<Tokenized> {
    let service = &call.service;
    let request = call.read::<Tokenize>()?;
    service.resolve_model(&request.model)?;
    require(
        request.prompt.is_some() == call.body["messages"].is_null(),
        "prompt",
        "Give either `prompt` or `messages`.",
    )?;
    let tokenizer = &service.text("prompt")?.tokenizer;
    let add_special_tokens = request.add_special_tokens.unwrap_or(request.prompt.is_some());
    let tokens = match request.prompt {
        Some(text) => tokenizer.encode(&text, add_special_tokens).map_err(blame("prompt"))?,
        None => call.read::<Templating>()?.render(service)?.encode(service, add_special_tokens)?.ids,
    };
    call.service.check_tokenized("prompt", tokens.len())?;
    call.reply_limit.check("return_token_strs", if request.return_token_strs { tokens.len() } else { 0 })?;
    let spellings = || tokens.iter().map(|&id| tokenizer.spelling_of(id).unwrap_or_default()).collect();
    let token_strs = request.return_token_strs.then(spellings);
    Ok(Tokenized { count: tokens.len(), max_model_len: service.limits().max_model_len, tokens, token_strs })
}

pub fn detokenize(call: Call) -> ApiResult<Detokenized> {
    let Detokenize { model, tokens } = call.read()?;
    call.service.resolve_model(&model)?;
    call.service.check_tokenized("tokens", tokens.len())?;
    call.service.limits().check_ids(Some("tokens"), tokens.iter().copied())?;
    REPEATED_BYTES.check("tokens", call.service.spelt_bytes(&tokens))?;
    Ok(Detokenized { prompt: call.service.text("tokens")?.tokenizer.decode(&tokens) })
}

pub async fn info(Addressed(service): Addressed) -> HttpResult<Json<Map<String, Value>>> {
    let text = service.text("tokenizer_info")?;
    let mut info = text.special_tokens.clone();
    info.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    info.insert("chat_template".into(), text.template.as_ref().map(|template| template.source()).into());
    Ok(Json(info))
}
