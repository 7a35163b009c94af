//! Embeddings, classes and scores.

use serde::Deserialize;
use tokenmill_service::{Envelope, PoolingJob, RequestContext, Task};

use super::{Error, Input, Llm, Pooled, PoolingParams, PoolingTask, Prompt, ScoreParams};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PoolingRequest {
    pub inputs: Vec<Input>,
    /// With these, each result is a document's score against the one input, or against the input of its own index.
    pub documents: Option<Vec<Input>>,
    /// The model's own by default.
    pub task: Option<PoolingTask>,
    pub params: PoolingParams,
    pub score: ScoreParams,
    /// As in [`super::Request`].
    pub adapter: Option<String>,
    pub cache_salt: Option<String>,
}

impl PoolingRequest {
    pub fn new(prompts: impl IntoIterator<Item = impl Into<Prompt>>) -> Self {
        let input = |(index, prompt)| Input { name: format!("input[{index}]"), prompt };
        Self { inputs: prompts.into_iter().map(Into::into).enumerate().map(input).collect(), ..Self::default() }
    }
}

/// A request that the model will take.
pub struct CheckedPooling(PoolingJob, RequestContext);

impl Llm {
    /// A result for each input, or for each document, in order. It blocks, as [`Self::generate`] does.
    pub fn pool(&self, request: PoolingRequest) -> Result<Vec<Pooled>, Error> {
        self.pool_checked(vec![self.check_pooling(request)?])
    }

    /// Tokenises and validates a request, and starts nothing.
    pub fn check_pooling(&self, request: PoolingRequest) -> Result<CheckedPooling, Error> {
        let PoolingRequest { inputs, documents, task, params, score, adapter, cache_salt } = request;
        let service = self.service();
        match task {
            Some(PoolingTask::Embed) => service.require(Task::Embed)?,
            Some(PoolingTask::Classify) => service.require(Task::Classify)?,
            _ => {}
        }
        let job = match documents {
            Some(documents) => PoolingJob::scores(service, [&inputs, &documents], &params, &score)?,
            None => PoolingJob::new(service, task, &inputs, &params)?,
        };
        Ok(CheckedPooling(job, self.context(adapter, Envelope { cache_salt, ..Envelope::default() })?))
    }

    /// Runs the requests together, and returns their results one after another.
    pub fn pool_checked(&self, requests: Vec<CheckedPooling>) -> Result<Vec<Pooled>, Error> {
        let arrival = std::time::Instant::now();
        let mut results = Vec::new();
        let start = |CheckedPooling(job, context)| job.start(self.service(), &RequestContext { arrival, ..context }, 0);
        for running in requests.into_iter().map(start).collect::<Result<Vec<_>, _>>()? {
            results.extend(self.runtime().block_on(running.collect(|_, pooled| pooled))?);
        }
        Ok(results)
    }
}
