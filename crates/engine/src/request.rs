use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tokenmill_common::images::Pixels;
use tokenmill_scheduler::BlockKey;

use crate::{Adapter, Constraint, EngineInfo, Limits, Refusal, SamplingParams};

/// One crop of an image, whose embeddings replace those of some of a prompt's tokens.
#[derive(Clone)]
pub struct Image {
    /// Its tokens are a grid with so many columns, row by row.
    pub positions: Range<usize>,
    pub columns: usize,
    /// Differs whenever its pixels do.
    pub digest: [u8; 32],
    /// It is called only if no cache has what they become, and never on the engine's thread.
    pub pixels: Arc<dyn Fn() -> anyhow::Result<Arc<Pixels>> + Send + Sync>,
}

/// What the requests that serve one call share: its prompts, or the steps of its beam search.
#[derive(Default)]
pub struct RequestGroup {
    latest_adapter: Option<Box<dyn Fn() -> Option<Adapter> + Send + Sync>>,
    /// Set as the first of them begins.
    replacement: OnceLock<Option<Adapter>>,
}

impl RequestGroup {
    /// If a pause holds the group back, it then uses what `latest` gives. A trainer replaces adapters during a pause.
    pub fn following(latest: impl Fn() -> Option<Adapter> + Send + Sync + 'static) -> Self {
        Self { latest_adapter: Some(Box::new(latest)), ..Self::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.replacement.get().is_some()
    }

    /// The adapter that took the place of the requests' own.
    pub fn replacement(&self) -> Option<&Adapter> {
        self.replacement.get()?.as_ref()
    }

    /// Returns the adapter that takes the place of the requests' own.
    pub(crate) fn begin(&self, was_held: bool) -> Option<Adapter> {
        self.replacement.get_or_init(|| self.latest_adapter.as_ref().filter(|_| was_held)?()).clone()
    }
}

pub struct Request {
    pub prompt: Vec<u32>,
    /// In order.
    pub images: Vec<Image>,
    pub params: SamplingParams,
    pub constraint: Option<Box<dyn Constraint>>,
    /// From [`crate::Engine::load_adapter`].
    pub adapter: Option<Adapter>,
    /// What cache events call it.
    pub adapter_name: Option<String>,
    /// Its last output waits until its blocks are on the disk, where another server can then find them.
    pub awaits_disk: bool,
    /// By default, the one that suits its prompt and has the least to do.
    pub replica: Option<usize>,
    /// Requests share cached blocks only if their salts are equal.
    pub cache_salt: Option<String>,
    /// Lower runs sooner.
    pub priority: i64,
    /// What latencies are measured from.
    pub arrival: Instant,
    pub group: Option<Arc<RequestGroup>>,
    /// It carries on a group that has begun, so a pause treats it as running.
    pub is_continuation: bool,
}

impl Request {
    pub fn new(prompt: Vec<u32>, params: SamplingParams) -> Self {
        Self {
            prompt,
            images: Vec::new(),
            params,
            constraint: None,
            adapter: None,
            adapter_name: None,
            awaits_disk: false,
            replica: None,
            cache_salt: None,
            priority: 0,
            arrival: Instant::now(),
            group: None,
            is_continuation: false,
        }
    }

    /// The root of its blocks' keys.
    pub(crate) fn scope(&self) -> BlockKey {
        let adapter = match &self.adapter {
            None => Vec::new(),
            Some(adapter) => adapter.digest.map_or_else(|| adapter.version().to_le_bytes().into(), Vec::from),
        };
        BlockKey::scope(&[&adapter, self.cache_salt.as_deref().unwrap_or_default().as_bytes()])
    }
}

impl EngineInfo {
    pub(crate) fn check_request(&self, request: &Request) -> Result<(), Refusal> {
        self.limits.check_request(&request.prompt, &request.params)?;
        if let Some(replica) = request.replica.filter(|&replica| replica >= self.replicas) {
            let message = format!("The data-parallel rank must be below {}, got {replica}.", self.replicas);
            return Err(Refusal::invalid("X-data-parallel-rank", message));
        }
        self.check_images(request)
    }

    fn check_images(&self, Request { prompt, images, .. }: &Request) -> Result<(), Refusal> {
        let mut end = 0;
        for Image { positions, columns, .. } in images {
            let tower = self
                .tower
                .as_ref()
                .map_err(|cause| Refusal::invalid("prompt", format!("This model takes no images: {cause}.")))?;
            let is_grid = (1..=tower.processor.most_crop_tokens().unwrap_or(usize::MAX)).contains(&positions.len())
                && positions.len().is_multiple_of(*columns);
            if !is_grid || positions.start < std::mem::replace(&mut end, positions.end) || end > prompt.len() {
                return Err(Refusal::invalid(
                    "prompt",
                    "Images must be grids of the prompt's tokens, one after another.",
                ));
            }
        }
        Ok(())
    }
}

impl Limits {
    pub fn check_request(&self, prompt: &[u32], params: &SamplingParams) -> Result<(), Refusal> {
        let len = prompt.len();
        let context = self.max_model_len;
        if len == 0 {
            return Err(Refusal::invalid("prompt", "The prompt is empty: it must have at least one token."));
        }
        if len > context {
            return Err(self.prompt_too_long("input_tokens", len));
        }
        if len + params.min_tokens.max(1) > context && params.max_tokens > 0 {
            let message = format!(
                "This model's maximum context length is {context} tokens. However, your prompt contains {len} input tokens, \
                 which leaves no room for {} output tokens. Please reduce the length of the input prompt.",
                params.min_tokens.max(1)
            );
            return Err(Refusal::invalid("input_tokens", message));
        }
        if let Some(start) = params.routed_experts.filter(|&start| start > len) {
            let message =
                format!("routed_experts_prompt_start must be at most the prompt's {len} tokens, got {start}.");
            return Err(Refusal::invalid("routed_experts_prompt_start", message));
        }
        self.check_ids(None, prompt.iter().copied())?;
        params.check(self)
    }
}
