//! A server's streams, for a person at a terminal.

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::BodyExt;
use serde_json::Value;

use crate::client::{Client, LARGEST_REPLY, root_cause};
use crate::load::events::Events;

pub struct Remote {
    client: Client,
    first_model: Value,
    pub is_tokenmill: bool,
}

impl Remote {
    pub async fn open(url: &str, key: &str) -> Result<Self> {
        let client = Client::new(url, key, 1)?;
        let listing = client.get_json("/v1/models").await;
        let listing = listing.context("cannot ask the server for its models; see --url, or name a model to load")?;
        let version = client.get_json("/version").await.unwrap_or_default();
        let is_tokenmill = version["version"].as_str().is_some_and(|version| version.contains("tokenmill"));
        Ok(Self { client, first_model: listing["data"][0]["id"].clone(), is_tokenmill })
    }

    /// Hands each chunk to `take`. A body without a `model` gets the server's first.
    pub async fn stream(&self, path: &str, mut body: Value, mut take: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        if body["model"].is_null() {
            body["model"] = self.first_model.clone();
        }
        body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let response = self.client.send(path, Some(&body), "text/event-stream").await?;
        let (mut frames, mut events, mut is_done) =
            (self.client.accepted(response).await?.into_body(), Events::default(), false);
        while !is_done {
            let frame = frames.frame().await.context("the stream closed before the reply's end")?;
            let frame = frame.map_err(|error| anyhow!("the stream broke off: {}", root_cause(&error)))?;
            events.feed(&frame.into_data().unwrap_or_default(), |data| {
                is_done |= data == b"[DONE]";
                if is_done {
                    return Ok(());
                }
                match serde_json::from_slice::<Value>(data).context("the stream has an event that is not a chunk")? {
                    chunk if chunk["error"].is_null() => take(&chunk),
                    chunk => bail!("{}", self.client.quote(&chunk)),
                }
            })?;
            ensure!(events.pending() < LARGEST_REPLY, "the stream has an event that never ends");
        }
        Ok(())
    }
}
