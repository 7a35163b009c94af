//! The ranks as an engine sees them: one device.

mod confine;
mod launch;
mod link;
mod remote;

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
pub use link::FailurePolicy;
use tokenmill_backend::{Adapter, CacheLayout, MatrixSource, Storage};
use tokenmill_common::lock;
use tokenmill_model::{
    AdapterModules, Checkpoint, Device, DeviceMemory, Layers, Module, ModuleWeights, ResidentWeights, Survey,
};

use self::link::Link;
use self::remote::RemoteWeights;
use crate::protocol::{AdapterModule, CacheShape, CheckpointSource, Command, Query, RankInfo, ShardSizes};

/// An adapter goes to the ranks in messages of about this size, so that none holds all of it and steps run in between.
const ADAPTER_MESSAGE_BYTES: usize = 64 << 20;

/// The ranks end once this, and all that was loaded through it, is dropped.
pub struct Ranks {
    link: Arc<Link>,
    kind: &'static str,
    members: Vec<RankInfo>,
    /// The bytes of a block and the most blocks, for each layout that has been surveyed.
    caches: Mutex<Vec<(CacheLayout, (usize, usize))>>,
}

impl Ranks {
    /// `socket` leads to the first rank's [`crate::serve`].
    pub fn connect(socket: UnixStream, policy: FailurePolicy) -> Result<Self> {
        Self::handshake(Link::new(socket, policy))
    }

    fn handshake(link: Arc<Link>) -> Result<Self> {
        let members: Vec<RankInfo> = link.query(Query::Info)?;
        for (rank, RankInfo { host, pid, hardware, .. }) in members.iter().enumerate() {
            tracing::info!("Rank {rank} is process {pid} on {host}, with {hardware}.");
        }
        ensure!(
            members.iter().all(|member| member.kind == members[0].kind),
            "the ranks have different kinds of device"
        );
        let kind = members[0].kind.clone().leak();
        Ok(Self { link, kind, members, caches: Mutex::default() })
    }

    fn use_this_hosts_memory(&self) -> bool {
        self.members.iter().all(|member| !member.has_own_memory && member.host == self.members[0].host)
    }

    /// What to count for shares of these sizes. Where each rank has its own memory, the fullest one sets the limit.
    fn total(&self, shares: impl Iterator<Item = usize>) -> usize {
        if self.use_this_hosts_memory() { shares.sum() } else { shares.max().unwrap_or(0) * self.members.len() }
    }

    fn cache(&self, layout: &CacheLayout) -> (usize, usize) {
        lock(&self.caches).iter().find(|known| known.0 == *layout).expect("the model was surveyed").1
    }
}

/// For loading only names and shapes.
struct NullStorage;

impl Storage for NullStorage {
    type Matrix = ();
    type Vector = ();

    fn load_matrix(&mut self, _: &dyn MatrixSource) -> Result<()> {
        Ok(())
    }

    fn load_vector(&mut self, _: &[f32]) {}
}

fn source(checkpoint: &Checkpoint) -> Result<CheckpointSource> {
    let path = std::path::absolute(&checkpoint.path)?;
    let options = &checkpoint.options;
    path.to_str().with_context(|| format!("ranks need a path in UTF-8, which {} is not", path.display()))?;
    let mut key = DefaultHasher::new();
    checkpoint.identity()?.hash(&mut key);
    Ok(CheckpointSource {
        key: key.finish(),
        has_config: path.is_file() || path.join("config.json").exists(),
        path,
        overrides: serde_json::to_string(&options.overrides)?,
        dummy_weights: options.dummy_weights,
        quantizer: options.quantizer,
        tied_embeddings: checkpoint.spec.tied_embeddings,
    })
}

impl fmt::Display for Ranks {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ranks", self.members.len())
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Device for Ranks {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn masks_images(&self) -> bool {
        self.kind != "wgpu"
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        if self.use_this_hosts_memory() {
            return Ok(None);
        }
        let each = self.link.query::<(usize, usize)>(Query::Memory)?;
        let least = |of: fn(&(usize, usize)) -> usize| each.iter().map(of).min().unwrap_or(0) * each.len();
        Ok(Some(DeviceMemory { free: least(|memory| memory.0), total: least(|memory| memory.1) }))
    }

    fn survey(&self, checkpoint: &Checkpoint, layout: &CacheLayout) -> Result<Survey> {
        let query = Query::Survey { source: source(checkpoint)?, cache: CacheShape::of(layout) };
        let shares: Vec<ShardSizes> = self.link.query(query)?;
        let (Layers { modules, .. }, vectors) = checkpoint.load_with_digest(&mut NullStorage)?;
        for (rank, share) in shares.iter().enumerate() {
            let host = &self.members[rank].host;
            let path = checkpoint.path.display();
            ensure!(share.digest == vectors, "rank {rank}, on {host}, finds other weights at {path}");
            let [weights, block] = [share.matrix_bytes + share.vector_bytes, share.block_bytes];
            tracing::info!("Rank {rank} takes {weights} bytes of weights, and {block} for each KV cache block.");
        }
        let total = |of: fn(&ShardSizes) -> usize| self.total(shares.iter().map(of));
        let max_blocks = shares.iter().map(|share| share.max_blocks).min().unwrap_or(0);
        let mut caches = lock(&self.caches);
        caches.retain(|known| known.0 != *layout);
        caches.push((layout.clone(), (total(|share| share.block_bytes), max_blocks)));
        let bytes = total(|share| share.matrix_bytes + share.vector_bytes);
        let matrix_bytes = total(|share| share.matrix_bytes);
        Ok(Survey { bytes, matrix_bytes, matrices: String::new(), vectors, modules, encodings: Vec::new() })
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        self.cache(layout).0
    }

    fn max_blocks(&self, layout: &CacheLayout) -> usize {
        self.cache(layout).1
    }

    fn load(&self, checkpoint: &Checkpoint) -> Result<Arc<dyn ResidentWeights>> {
        let source = source(checkpoint)?;
        let (handle, ()) = self.link.create(|id| Query::Load { id, source })?;
        Ok(Arc::new(RemoteWeights(handle)))
    }

    fn load_adapter(&self, adapter: &dyn AdapterModules, _: &BTreeMap<String, Module>) -> Result<Adapter> {
        let (handle, ()) = self.link.create(|id| Query::NewAdapter { id })?;
        let send = |modules| self.link.query::<()>(Query::ExtendAdapter { id: handle.id, modules }).map(drop);
        let mut modules = Vec::new();
        let mut bytes = 0;
        adapter.for_each_module(&mut |name, weights| {
            if bytes >= ADAPTER_MESSAGE_BYTES {
                send(std::mem::take(&mut modules))?;
                bytes = 0;
            }
            bytes += weights.bytes();
            let ModuleWeights { rank, a, b, scale } = weights.into_owned();
            modules.push(AdapterModule { name: name.to_owned(), rank, a, b, scale });
            Ok(())
        })?;
        send(modules)?;
        self.link.query::<()>(Query::FinishAdapter { id: handle.id })?;
        Ok(Adapter::from_handle(handle))
    }

    fn trim(&self) {
        self.link.post(&Command::Trim);
        // An answer shows that all earlier commands are done, and so that the memory is free.
        self.link.query::<(usize, usize)>(Query::Memory).map(drop).unwrap_or_default();
    }

    fn check(&self) -> Result<()> {
        self.link.check()
    }
}
