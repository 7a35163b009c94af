//! The side of the engine that other threads hold.

use std::sync::Arc;

use crate::core::EngineCore;
use crate::driver::Driver;
use crate::loader::ModelLoader;
use crate::{Adapter, AdapterWeights, EngineInfo, Refusal, Request, SharedModel, Sink, Submission};

/// Dropping it aborts every request and waits for the thread.
pub struct Engine {
    pub(crate) driver: Driver<EngineCore>,
    pub(crate) info: EngineInfo,
    pub(crate) loader: Arc<ModelLoader>,
}

impl Engine {
    pub(crate) fn spawn(core: EngineCore, info: EngineInfo) -> std::io::Result<Self> {
        let loader = core.loader.clone();
        Ok(Self { driver: Driver::spawn(core)?, info, loader })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    pub fn model(&self) -> &SharedModel {
        &self.loader.target
    }

    /// Checks and packs an adapter on the calling thread, while requests go on.
    pub fn load_adapter(&self, weights: &AdapterWeights) -> anyhow::Result<Adapter> {
        let model = self.model();
        model.devices.serving.load_adapter(weights, model.weights().cpu.modules())
    }

    /// Queues all of the requests, or none.
    pub fn submit(&self, requests: Vec<(Request, Box<dyn Sink>)>) -> Result<Submission, Refusal> {
        for (request, _) in &requests {
            self.info.limits.check_request(&request.prompt, &request.params)?;
            self.info.check_images(request)?;
        }
        let lens: Vec<_> = requests.iter().map(|(request, _)| request.prompt.len()).collect();
        let permits = self.driver.queue.enqueue(&lens, &self.info.limits)?;
        let submitted = requests.into_iter().zip(permits).map(|((request, sink), permit)| (request, sink, permit));
        self.driver.submit(submitted.collect())
    }

    /// Makes requests submitted from now on find nothing that was cached before.
    pub fn reset_prefix_cache(&self) -> Result<(), Refusal> {
        self.driver.send(EngineCore::reset_prefix_cache)
    }

    /// Caps the prefix cache at about `tokens` that no running request holds.
    pub fn cap_idle_cache(&self, tokens: usize) -> Result<(), Refusal> {
        self.driver.send(move |core| core.cap_idle_cache(tokens))
    }

    /// Makes `id` the first end-of-sequence token. The tokenizer names it, and loads only as the engine starts.
    pub fn set_primary_eos(&mut self, id: u32) -> Result<(), Refusal> {
        self.info.limits.check_ids(None, [id])?;
        self.info.eos_token_ids.retain(|&other| other != id);
        self.info.eos_token_ids.insert(0, id);
        let ids = self.info.eos_token_ids.clone();
        self.driver.send(|core| core.eos_token_ids = ids)
    }
}
