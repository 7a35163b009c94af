//! The model that a terminal talks to.

use anyhow::Result;
use serde_json::Value;
use tokenmill_bench::Remote;
use tokenmill_server::LocalApi;

pub enum Api {
    Local(LocalApi),
    Remote(Box<Remote>),
}

impl Api {
    /// Hands each chunk to `take`. Dropping the future aborts the request.
    pub async fn stream(&self, route: &str, mut body: Value, mut take: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        // Other servers may refuse a field that they do not know.
        if !matches!(self, Self::Remote(remote) if !remote.is_tokenmill) {
            body["return_progress"] = true.into();
        }
        match self {
            Self::Remote(remote) => remote.stream(route, body, take).await,
            Self::Local(api) => {
                let mut chunks = api.stream(route, &body).await?;
                while let Some(chunk) = chunks.next().await? {
                    take(&chunk)?;
                }
                Ok(())
            }
        }
    }
}
