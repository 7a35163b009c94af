//! The KV cache on disk. Its threads read and write, and the engine's thread only ever copies memory.

mod folder;

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use blake3::Hash;
use tokenmill_common::lock;
use tokenmill_scheduler::{BlockKey, CacheEntry, Part};

pub use self::folder::{DIGESTS, DiskCache, Folder};
use crate::LogprobsMode;

/// What may wait in memory for the disk, and as much again for the engine.
pub const BUFFER_BYTES: usize = 128 << 20;
/// Nobody waits for a disk that has spent this long on one file.
const STALL: Duration = Duration::from_secs(10);
/// How long a disk that refused a block is left alone. Each try may count all of its files.
const RETRY: Duration = Duration::from_secs(5);
const MAX_EXTRA_BYTES: usize = 64 << 20;

/// What one file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    Cache(CacheEntry),
    Extra(BlockKey, Extra),
}

/// What is known of a block's tokens besides their keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extra {
    Scores(LogprobsMode),
    Experts,
}

/// An item, and the time that decides when its file is evicted.
pub type Stamped = (Item, SystemTime);

/// What a sequence could take from the disk.
pub struct Query {
    /// In order, each with whether nothing after it is of use without it.
    pub entries: Vec<(CacheEntry, bool)>,
    /// Each is read for its blocks in order, up to the first that is missing.
    pub extras: Vec<(Extra, Vec<BlockKey>)>,
}

#[derive(Default)]
pub struct Found {
    pub entries: HashSet<CacheEntry>,
    pub extras: Vec<(BlockKey, Extra, Vec<u8>)>,
}

/// The files of one version of a model's weights, on one kind of device.
pub struct Store {
    pub options: DiskCache,
    block_bytes: usize,
    state_blocks: usize,
    pub reader: DiskThread,
    pub writer: DiskThread,
    unwritten_bytes: Arc<AtomicUsize>,
    /// When the last write ended, if it failed.
    failure: Arc<Mutex<Option<Instant>>>,
    /// The files count as gone from the call to [`Self::clear`] on.
    pending_clears: Arc<AtomicUsize>,
    /// Its own, and those of the weights that updates replaced. They hold prompts too.
    subfolders: BTreeSet<Arc<str>>,
}

type Task = Box<dyn FnOnce(&mut Disk) + Send>;

/// It ends once it is dropped and has done its tasks.
pub struct DiskThread {
    tasks: Sender<Task>,
    busy_since: Arc<Mutex<Option<Instant>>>,
}

struct Disk {
    folder: Folder,
    subfolder: Arc<str>,
}

fn is_recent(failure: &Mutex<Option<Instant>>) -> bool {
    lock(failure).is_some_and(|time| time.elapsed() < RETRY)
}

impl Disk {
    fn name(&self, item: Item) -> String {
        let (key, extension) = match item {
            Item::Cache(CacheEntry { key, part: Part::Keys(group), .. }) => (key, format!("kv{group}")),
            Item::Cache(CacheEntry { key, part: Part::State, .. }) => (key, "state".into()),
            Item::Extra(key, Extra::Scores(mode)) => (key, format!("{mode:?}").to_lowercase()),
            Item::Extra(key, Extra::Experts) => (key, "experts".into()),
        };
        format!("{}/{}.{extension}", self.subfolder, blake3::Hash::from(*key.bytes()))
    }

    fn find(&self, query: Query) -> Found {
        let mut found = Found::default();
        for (entry, is_essential) in query.entries {
            if self.folder.has(&self.name(Item::Cache(entry))) {
                found.entries.insert(entry);
            } else if is_essential {
                break;
            }
        }
        let mut bytes_left = BUFFER_BYTES;
        for (extra, keys) in query.extras {
            found.extras.extend(keys.into_iter().map_while(|key| {
                let bytes = self.folder.read(&self.name(Item::Extra(key, extra)), MAX_EXTRA_BYTES)?;
                bytes_left = bytes_left.checked_sub(bytes.len())?;
                Some((key, extra, bytes))
            }));
        }
        found
    }
}

impl DiskThread {
    fn spawn(name: &str, folder: Folder, subfolder: Arc<str>) -> std::io::Result<Self> {
        let (tasks, inbox) = channel::<Task>();
        let busy_since = Arc::new(Mutex::new(None));
        let clock = busy_since.clone();
        let mut disk = Disk { folder, subfolder };
        std::thread::Builder::new().name(name.into()).spawn(move || {
            for task in inbox {
                *lock(&clock) = Some(Instant::now());
                task(&mut disk);
                *lock(&clock) = None;
            }
        })?;
        Ok(Self { tasks, busy_since })
    }

    pub fn is_stalled(&self) -> bool {
        lock(&self.busy_since).is_some_and(|since| since.elapsed() > STALL)
    }

    /// Tasks run in order. If the thread has gone, the receiver says so.
    fn run<T: Send + 'static>(&self, work: impl FnOnce(&mut Disk) -> T + Send + 'static) -> Receiver<T> {
        let (sender, result) = channel();
        let _ = self.tasks.send(Box::new(move |disk| _ = sender.send(work(disk))));
        result
    }
}

impl Store {
    /// `identity` is the digest that names the model's folder.
    pub fn open(options: &DiskCache, identity: Hash, block_bytes: usize, state_blocks: usize) -> Result<Self> {
        let subfolder: Arc<str> = identity.to_hex()[..32].into();
        tracing::info!("The KV cache on disk is in {}, as {subfolder}.", options.folder.display());
        let spawn = |name| DiskThread::spawn(name, options.open(), subfolder.clone()).context("cannot start a thread");
        Ok(Self {
            options: options.clone(),
            block_bytes,
            state_blocks,
            reader: spawn("kv-reader")?,
            writer: spawn("kv-writer")?,
            unwritten_bytes: Arc::default(),
            failure: Arc::default(),
            pending_clears: Arc::default(),
            subfolders: [subfolder].into(),
        })
    }

    /// Makes [`Self::clear`] remove the files of `old` too.
    pub fn replacing(mut self, old: &Self) -> Self {
        self.subfolders.extend(old.subfolders.iter().cloned());
        self
    }

    pub fn bytes_of(&self, entry: CacheEntry) -> usize {
        self.block_bytes * if entry.part == Part::State { self.state_blocks } else { 1 }
    }

    pub fn can_read(&self) -> bool {
        self.pending_clears.load(SeqCst) == 0 && !self.reader.is_stalled()
    }

    pub fn find(&self, query: Query) -> Receiver<Found> {
        self.reader.run(|disk| disk.find(query))
    }

    pub fn read(&self, entry: CacheEntry) -> Receiver<Option<Vec<u8>>> {
        let len = self.bytes_of(entry);
        self.reader.run(move |disk| {
            let _reserved = tokenmill_memory::reserve_unless_small(len, "a block from disk").ok()?;
            disk.folder.read(&disk.name(Item::Cache(entry)), len).filter(|bytes| bytes.len() == len)
        })
    }

    /// Notes a use of each item, and gives back those that have no file.
    pub fn touch(&self, mut items: VecDeque<Stamped>) -> Receiver<VecDeque<Stamped>> {
        self.writer.run(move |disk| {
            items.retain(|&(item, used)| !disk.folder.touch(&disk.name(item), used));
            items
        })
    }

    pub fn is_writable(&self) -> bool {
        !self.options.is_read_only && !self.writer.is_stalled() && !is_recent(&self.failure)
    }

    pub fn can_write(&self) -> bool {
        self.unwritten_bytes.load(SeqCst) < BUFFER_BYTES
    }

    pub fn write(&self, (item, used): Stamped, bytes: Vec<u8>) {
        let unwritten = self.unwritten_bytes.clone();
        let failure = self.failure.clone();
        unwritten.fetch_add(bytes.len(), SeqCst);
        self.writer.run(move |disk| {
            let written = (!is_recent(&failure)).then(|| disk.folder.write(&disk.name(item), &bytes, used));
            unwritten.fetch_sub(bytes.len(), SeqCst);
            let Some(written) = written else { return };
            let was_failing = std::mem::replace(&mut *lock(&failure), written.is_err().then(Instant::now)).is_some();
            match written {
                Err(error) if !was_failing => tracing::warn!("The KV cache on disk takes no more blocks: {error}."),
                Ok(()) if was_failing => tracing::info!("The KV cache on disk takes blocks again."),
                _ => {}
            }
        });
    }

    /// Answers once all earlier writes are done.
    pub fn flush(&self) -> Receiver<()> {
        self.writer.run(|_| ())
    }

    pub fn clear(&self) {
        let pending = self.pending_clears.clone();
        pending.fetch_add(1, SeqCst);
        let subfolders = self.subfolders.clone();
        self.writer.run(move |disk| {
            for error in subfolders.iter().filter_map(|subfolder| disk.folder.clear(subfolder).err()) {
                tracing::warn!("The KV cache on disk cannot be cleared: {error}.");
            }
            pending.fetch_sub(1, SeqCst);
        });
    }
}
