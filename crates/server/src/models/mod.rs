//! The server's models: which one a request is for, and which are in memory.

mod metrics;
mod plan;
mod registry;
mod supervisor;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tokenmill_common::lock;
use tokenmill_engine::{Control, Refusal};
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::{ClientState, Service, ServiceOptions, Stored, Task, WakeGuard};
use tokenmill_tinker::Tinker;
use tokio::task::JoinSet;

use self::plan::{ModelStatus, Phase};
use self::registry::{Admission, ModelRegistry};
use crate::metrics::ServerMetrics;
use crate::preprocessor::Preprocessor;

pub use registry::{ModelEntry, Need, State, Transition};
pub use supervisor::TAGS;

type Opener = Box<dyn Fn(usize) -> Result<Arc<Service>> + Send + Sync>;
/// A model, and a wake guard if the request needs it awake.
pub type Admitted = (Arc<Service>, Option<WakeGuard>);

#[derive(Clone, Debug)]
pub struct ModelsOptions {
    /// For the weights and KV caches of all the models that are awake.
    pub memory_budget: usize,
    /// How long a request waits for its model.
    pub resume_timeout: Duration,
    /// For the program to give up what memory it can.
    pub when_all_parked: Option<fn()>,
}

impl Default for ModelsOptions {
    fn default() -> Self {
        Self { memory_budget: usize::MAX, resume_timeout: Duration::from_secs(120), when_all_parked: None }
    }
}

/// When a model parks without being told to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parking {
    /// Never.
    pub pinned: bool,
    pub standby_after: Option<Duration>,
}

/// A model that is to be opened once the server listens.
pub struct ServedModel {
    /// As the service will have them, as far as its names and routes go.
    pub options: ServiceOptions,
    pub parking: Parking,
    /// Makes the service, with its engine asleep, given the bytes that pinned models hold. It is called again after a failure.
    pub open: Opener,
}

pub struct Models {
    slots: Vec<Slot>,
    options: ModelsOptions,
    /// Set when the one model with `--enable-tinker` opens. That model is never opened again.
    tinker: OnceLock<Arc<Tinker>>,
    pub(crate) registry: Arc<ModelRegistry>,
    /// Held while an adapter loads under a new name, so that no two models take the same.
    pub(crate) naming_adapter: Mutex<()>,
    pub(crate) preprocessor: Preprocessor,
    pub(crate) metrics: ServerMetrics,
}

struct Slot {
    options: ServiceOptions,
    open: Option<Opener>,
    opened: Mutex<Option<Opened>>,
    /// From a service that was closed after a failure, for the next.
    client_state: Mutex<Option<ClientState>>,
    /// What has yet to be woken after `/sleep`. Held through each sleep and wake-up, so that they run one at a time.
    missing_tags: tokio::sync::Mutex<BTreeSet<&'static str>>,
}

struct Opened {
    service: Arc<Service>,
    _tasks: JoinSet<()>,
}

impl Slot {
    fn service(&self) -> Option<Arc<Service>> {
        Some(lock(&self.opened).as_ref()?.service.clone())
    }

    fn answers_to(&self, name: &str) -> bool {
        self.options.names.iter().any(|own| own == name)
            || match self.service() {
                Some(service) => service.adapters.find(name).is_some(),
                None => self.options.adapters.initial.iter().any(|adapter| adapter.name == name),
            }
    }
}

impl Models {
    pub fn new(specs: Vec<ServedModel>, options: ModelsOptions) -> Result<Arc<Self>> {
        Self::check(specs.iter().map(|spec| &spec.options))?;
        Self::of(specs.into_iter().map(|spec| (spec.options, spec.parking, Some(spec.open))), options)
    }

    /// Fails unless these models can share a server.
    pub fn check<'a>(models: impl Iterator<Item = &'a ServiceOptions> + Clone) -> Result<()> {
        let mut owners = BTreeMap::new();
        for (index, options) in models.clone().enumerate() {
            ensure!(!options.names.is_empty(), "each model needs a name to be served under");
            for name in options.names.iter().chain(options.adapters.initial.iter().map(|adapter| &adapter.name)) {
                if owners.insert(name, index).is_some_and(|owner| owner != index) {
                    bail!("two models would both be served as `{name}`; give each its own name, in its own flags");
                }
            }
        }
        ensure!(!owners.is_empty(), "name a model to serve");
        let trainers = models.filter(|options| options.tinker.is_some()).count();
        ensure!(trainers <= 1, "only one model can have --enable-tinker; give it in that model's own flags");
        Ok(())
    }

    /// One model that is loaded already.
    pub fn single(service: Arc<Service>, parking: Parking, options: ModelsOptions) -> Result<Arc<Self>> {
        let models = Self::of([(service.options.clone(), parking, None)], options)?;
        models.start_tinker(&service)?;
        let (phase, state) =
            if service.is_sleeping() { (Phase::Parked, State::Standby) } else { (Phase::Awake, State::Ready) };
        models.registry.change(|entries| {
            let entry = &mut entries[0];
            entry.status.phase = phase;
            entry.status.bytes = service.memory_bytes();
            entry.is_open = true;
            entry.history[0].time -= service.lifecycle().info().load_time.as_secs_f64();
            entry.enter(state, "it has loaded".into());
        });
        *lock(&models.slots[0].opened) = Some(Opened { service, _tasks: JoinSet::new() });
        Ok(models)
    }

    fn of(
        specs: impl IntoIterator<Item = (ServiceOptions, Parking, Option<Opener>)>,
        options: ModelsOptions,
    ) -> Result<Arc<Self>> {
        let place = |(options, parking, open): (ServiceOptions, Parking, _)| {
            // Training holds no wake guard, so its model must never park.
            let pinned = parking.pinned || options.tinker.is_some();
            let entry = ModelEntry::new(
                options.names[0].clone(),
                ModelStatus::new(pinned, parking.standby_after, Instant::now()),
            );
            (
                Slot {
                    options,
                    open,
                    opened: Mutex::default(),
                    client_state: Mutex::default(),
                    missing_tags: Default::default(),
                },
                entry,
            )
        };
        let (slots, entries): (Vec<_>, _) = specs.into_iter().map(place).unzip();
        let preprocessor = Preprocessor::new(slots[0].options.audio.max_file_bytes);
        Ok(Arc::new(Self {
            slots,
            options,
            tinker: OnceLock::new(),
            registry: ModelRegistry::new(entries),
            naming_adapter: Mutex::default(),
            preprocessor,
            metrics: ServerMetrics::new()?,
        }))
    }

    fn start_tinker(&self, service: &Arc<Service>) -> Result<()> {
        if let Some(options) = &service.options.tinker {
            let tinker = Tinker::new(service.clone(), options)?;
            self.tinker.get_or_init(|| Arc::new(tinker));
        }
        Ok(())
    }

    pub(crate) fn tinker(&self) -> Option<&Arc<Tinker>> {
        self.tinker.get()
    }

    pub(crate) fn budget(&self) -> Option<usize> {
        Some(self.options.memory_budget).filter(|&bytes| bytes < usize::MAX)
    }

    /// Each model's options, and its service once it is open.
    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = (&ServiceOptions, Option<Arc<Service>>)> {
        self.slots.iter().map(|slot| (&slot.options, slot.service()))
    }

    pub(crate) fn services(&self) -> impl Iterator<Item = Arc<Service>> {
        self.slots.iter().filter_map(Slot::service)
    }

    /// A stored response of a model that is closed until its next request.
    pub(crate) fn stored_while_closed(&self, id: &str) -> Option<Arc<Stored>> {
        self.slots.iter().find_map(|slot| lock(&slot.client_state).as_ref()?.responses.get(id))
    }

    /// The model that has this name, or an adapter of it.
    pub(crate) fn owner_of(&self, name: &str) -> Option<usize> {
        self.slots.iter().position(|slot| slot.answers_to(name))
    }

    /// A sole model gets every request, and judges the name itself.
    pub(crate) fn choose(&self, name: &str) -> ApiResult<usize> {
        let found = if self.slots.len() == 1 { Some(0) } else { self.owner_of(name) };
        found.ok_or_else(|| {
            let names = self.slots.iter().flat_map(|slot| &slot.options.names).map(String::as_str);
            let names = Vec::from_iter(names).join(", ");
            match name {
                "" => {
                    ApiError::invalid("model", format!("This server has several models; give one as `model`: {names}."))
                }
                _ => ApiError::not_found(format!("The model `{name}` does not exist. Valid aliases: {names}."))
                    .about("model"),
            }
        })
    }

    /// Refuses a body of this size before it is parsed, if too many wait for that.
    pub(crate) fn check_backlog(&self, bytes: usize) -> ApiResult<()> {
        match self.services().max_by_key(|service| service.limits().max_queued_requests) {
            Some(largest) if self.preprocessor.is_full(bytes, largest.limits().max_queued_requests) => {
                largest.count_rejection(Err(Refusal::QueueFull { limit: "max_num_queued_reqs" }))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a request before it is parsed, if it can only be for a model whose queue is full.
    pub(crate) fn check_capacity(&self) -> ApiResult<()> {
        match &self.slots[..] {
            [sole] => sole.service().map_or(Ok(()), |service| service.check_capacity()),
            _ => Ok(()),
        }
    }

    /// `None` if the request would have to wait.
    pub(crate) fn try_admit(&self, index: usize, need: Need) -> Option<ApiResult<Admitted>> {
        Some(self.admitted(index, self.registry.try_admit(index, need)?))
    }

    pub(crate) async fn admit(&self, index: usize, need: Need) -> ApiResult<Admitted> {
        self.admit_as(index, need, Vec::new()).await
    }

    /// A request may be aborted by one of its `ids` while it waits.
    pub(crate) async fn admit_as(&self, index: usize, need: Need, ids: Vec<String>) -> ApiResult<Admitted> {
        if let Some(admitted) = self.try_admit(index, need) {
            return admitted;
        }
        let service = self.slots[index].service().filter(|_| need == Need::Awake);
        let _counted = service.map(|service| service.metrics.count_deferred());
        self.admitted(index, self.registry.admit(index, need, ids, self.options.resume_timeout).await)
    }

    /// Waits until the model is awake. One that is known to be unable to do `task` is not woken.
    pub(crate) async fn admit_for(&self, index: usize, task: Task, ids: Vec<String>) -> ApiResult<Admitted> {
        if let Some(service) = self.slots[index].service() {
            service.require(task)?;
        }
        let admitted = self.admit_as(index, Need::Awake, ids).await?;
        admitted.0.require(task).map(|()| admitted)
    }

    pub(crate) fn is_known_to_do(&self, index: usize, task: Task) -> bool {
        self.slots[index].service().is_some_and(|service| service.tasks().contains(&task))
    }

    fn admitted(&self, index: usize, admission: Admission) -> ApiResult<Admitted> {
        let wake_guard = admission?;
        let gone = || ApiError::unavailable("The model has just failed to load.");
        Ok((self.slots[index].service().ok_or_else(gone)?, wake_guard))
    }

    /// Ends the requests that wait for a `/resume` or a `/wake_up`, which can no longer come.
    pub(crate) fn begin_shutdown(&self) {
        self.registry.change(|entries| entries.iter_mut().for_each(|entry| entry.is_shutting_down = true));
        for service in self.services() {
            let counts_sleep = self.registry.read(|entries| entries[service.options.engine_index].status.told_to_sleep);
            // An engine that has stopped has nothing to abort.
            let _ = service.lifecycle().control(Control::AbortBlocked { counts_sleep });
        }
    }

    /// Ends the requests that run and those that wait.
    pub(crate) fn abort_all(&self) {
        self.registry.reject_waiters();
        for service in self.services() {
            // An engine that has stopped has nothing to abort.
            let _ = service.lifecycle().control(Control::AbortAll);
            service.in_flight.interrupt();
        }
    }
}
