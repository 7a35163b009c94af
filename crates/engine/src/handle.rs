//! The side of the engine that other threads hold.

use std::sync::{Arc, Mutex};

use tokenmill_common::lock;

use crate::core::{EngineCore, FIRST_WEIGHT_VERSION, Submitted};
use crate::disk_identity::adapter_digest;
use crate::driver::Driver;
use crate::loader::ModelLoader;
use crate::queue::Queue;
use crate::router::Router;
use crate::{Adapter, AdapterModules, EngineInfo, Limits, Refusal, Request, SharedModel, Sink, Submission};

/// Dropping it aborts every request and waits for the threads.
pub struct Engine {
    /// At least one.
    pub(crate) replicas: Vec<Replica>,
    pub(crate) router: Router,
    pub(crate) info: EngineInfo,
    /// Held through a change, so that all replicas end with the same.
    weight_version: Mutex<Arc<str>>,
    /// Held through an update of the weights.
    pub(crate) updating: Mutex<()>,
}

/// One copy of the model, with its own thread, scheduler and cache.
pub struct Replica {
    pub driver: Driver<EngineCore>,
    pub loader: Arc<ModelLoader>,
}

impl Engine {
    /// `cached_tokens` is the size of each replica's prefix cache.
    pub(crate) fn new(replicas: Vec<Replica>, info: EngineInfo, cached_tokens: usize) -> Self {
        let router = Router::new(replicas.len(), cached_tokens);
        Self {
            replicas,
            router,
            info,
            weight_version: Mutex::new(FIRST_WEIGHT_VERSION.into()),
            updating: Mutex::new(()),
        }
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// The first replica's.
    pub fn model(&self) -> &SharedModel {
        &self.replicas[0].loader.target
    }

    /// The limits on waiting requests are for all replicas together.
    pub(crate) fn queue(&self) -> &Queue {
        &self.replicas[0].driver.queue
    }

    pub(crate) fn send_to_all(
        &self,
        command: impl FnOnce(&mut EngineCore) + Clone + Send + 'static,
    ) -> Result<(), Refusal> {
        self.replicas.iter().try_for_each(|replica| replica.driver.send(command.clone()))
    }

    /// Checks and packs an adapter on the calling thread, while requests go on.
    pub fn load_adapter(&self, weights: &dyn AdapterModules) -> anyhow::Result<Adapter> {
        let pack = |model: &SharedModel| model.devices.serving.load_adapter(weights, model.weights().cpu.modules());
        let on_other_devices =
            self.replicas[1..].iter().map(|replica| &replica.loader.target).filter(|model| model.device().is_some());
        let mut adapter =
            pack(self.model())?.with_copies(on_other_devices.map(pack).collect::<anyhow::Result<Vec<_>>>()?);
        adapter.digest = self.info.has_disk_cache.then(|| adapter_digest(weights)).transpose()?;
        Ok(adapter)
    }

    /// Queues all of the requests, or none.
    pub fn submit(&self, requests: Vec<(Request, Box<dyn Sink>)>) -> Result<Submission, Refusal> {
        requests.iter().try_for_each(|(request, _)| self.info.check_request(request))?;
        let lens: Vec<_> = requests.iter().map(|(request, _)| request.prompt.len()).collect();
        // A full queue refuses new work, and not the rest of what it took.
        let has_begun = requests.iter().all(|(request, _)| request.is_continuation);
        let permits = self.queue().enqueue(&lens, if has_begun { &Limits::WIDEST } else { &self.info.limits })?;
        let mut shares = Vec::from_iter(self.replicas.iter().map(|_| Vec::new()));
        for ((request, sink), permit) in requests.into_iter().zip(permits) {
            let (replica, load) = self.router.route(&request);
            shares[replica].push(Submitted { request, sink, permit, load, replica });
        }
        let shares = self.replicas.iter().zip(shares).filter(|(_, share)| !share.is_empty());
        shares.map(|(replica, share)| replica.driver.submit(share)).collect::<Result<_, _>>().map(Submission::join)
    }

    /// Makes requests submitted from now on find nothing that was cached before, in memory or on disk.
    pub fn reset_prefix_cache(&self) -> Result<(), Refusal> {
        self.forget_prefixes(true)
    }

    pub fn forget_prefixes(&self, clears_disk: bool) -> Result<(), Refusal> {
        self.router.forget_prefixes();
        self.send_to_all(move |core| core.reset_prefix_cache(clears_disk))
    }

    /// Returns once the KV cache on disk has what was computed so far, or has stalled.
    pub fn flush_disk_cache(&self) -> Result<(), Refusal> {
        let mut with_disk = self.replicas.iter().filter(|_| self.info.has_disk_cache);
        with_disk.try_for_each(|replica| replica.driver.call(EngineCore::flush_exports))
    }

    /// Caps the prefix cache at about `tokens` that no running request holds.
    pub fn cap_idle_cache(&self, tokens: usize) -> Result<(), Refusal> {
        self.send_to_all(move |core| core.cap_idle_cache(tokens))
    }

    pub fn weight_version(&self) -> Arc<str> {
        lock(&self.weight_version).clone()
    }

    /// Labels the tokens that are sampled from now on.
    pub fn set_weight_version(&self, version: Arc<str>) -> Result<(), Refusal> {
        let mut current = lock(&self.weight_version);
        *current = version.clone();
        self.send_to_all(|core| core.set_weight_version(version))
    }

    /// Makes `id` the first end-of-sequence token. The tokenizer names it, and loads only as the engine starts.
    pub fn set_primary_eos(&mut self, id: u32) -> Result<(), Refusal> {
        self.info.limits.check_ids(None, [id])?;
        self.info.eos_token_ids.retain(|&other| other != id);
        self.info.eos_token_ids.insert(0, id);
        let ids = self.info.eos_token_ids.clone();
        self.send_to_all(|core| core.eos_token_ids = ids)
    }
}
