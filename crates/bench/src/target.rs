//! Which server and model to measure, and the model's tokenizer.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokenmill_hub::Hub;
use tokenmill_model::{Checkpoint, CheckpointOptions};
use tokenmill_text::Tokenizer;

use crate::client::Client;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct TargetFlags {
    /// The server's address, with or without /v1
    #[arg(short, long, env, default_value = "http://localhost:8000", hide_env_values = true)]
    pub url: String,
    /// Sent as a bearer token and as x-api-key
    #[arg(short, long, env, default_value = "", hide_default_value = true, hide_env_values = true)]
    pub api_key: String,
    /// The `model` of each request [default: the tokenizer's name if it is served, or else the server's first]
    #[arg(long, env, alias = "model")]
    pub model_name: Option<String>,
    /// A Hub name, a folder or a GGUF file [default: the model's]
    #[arg(short, long, env, alias = "tokenizer")]
    pub tokenizer_name: Option<String>,
}

pub struct Target {
    pub client: Client,
    pub model: String,
    pub tokenizer_name: String,
    pub tokenizer: Arc<Tokenizer>,
    pub server_version: Option<String>,
}

impl TargetFlags {
    pub async fn open(&self, connections: usize) -> Result<Target> {
        let client = Client::new(&self.url, &self.api_key, connections)?;
        let listing = client.get_json("/v1/models").await;
        let cards = listing.as_ref().ok().and_then(|listing| listing["data"].as_array()).cloned().unwrap_or_default();
        let card_of = |name: &str| cards.iter().find(|card| card["id"] == name);
        let text = |value: &Value| value.as_str().map(str::to_owned);

        let served = self.tokenizer_name.clone().filter(|name| cards.is_empty() || card_of(name).is_some());
        let Some(model) = self.model_name.clone().or(served).or_else(|| text(&cards.first()?["id"])) else {
            listing.context("cannot ask the server for its models (see --url and --model-name)")?;
            bail!("the server lists no model; name one with --model-name")
        };
        // An adapter has its parent's tokenizer.
        let card = card_of(&model).map(|card| card["parent"].as_str().and_then(card_of).unwrap_or(card));
        let root = card.and_then(|card| text(&card["root"]));
        let tokenizer_name = self.tokenizer_name.clone().or(root).unwrap_or_else(|| model.clone());
        let tokenizer = load_tokenizer(&tokenizer_name)
            .with_context(|| format!("cannot load the tokenizer {tokenizer_name:?} (see --tokenizer-name)"))?;
        let server_version = client.get_json("/version").await.ok().and_then(|reply| text(&reply["version"]));
        Ok(Target { client, model, tokenizer_name, tokenizer: tokenizer.into(), server_version })
    }
}

fn load_tokenizer(name: &str) -> Result<Tokenizer> {
    let path = Hub::from_env().resolve(name, None, false)?;
    if !path.is_file() {
        return Tokenizer::from_folder(&path);
    }
    if let Some(folder) = path.parent().filter(|_| path.ends_with("tokenizer.json")) {
        return Tokenizer::from_folder(folder);
    }
    let metadata = Checkpoint::open(&path, &CheckpointOptions::default())?.gguf_metadata;
    Tokenizer::from_gguf(&metadata.context("it is not a GGUF file")?)
}

/// The ids of the tokens that are not special.
pub fn ordinary_tokens(tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
    (0..).take_while(|&id| tokenizer.spelling_of(id).is_some()).filter(|&id| !tokenizer.is_special(id))
}
