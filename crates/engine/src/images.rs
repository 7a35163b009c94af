//! The crops that wait to be encoded, and the embeddings of those that were.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokenmill_common::images::Pixels;
use tokenmill_common::{SizedCache, caught};
use tokenmill_model::{Embeddings, ImageEncoder, Tower};
use tokenmill_scheduler::BlockKey;

use crate::Image;
use crate::tower::LazyTower;

/// For images that recur after another prefix, or whose blocks were evicted.
const CACHE_BYTES: usize = 256 << 20;
/// How long the engine's thread waits for pixels before it runs another step.
const WAIT: Duration = Duration::from_millis(2);

pub struct ImageEncodings {
    tower: Arc<LazyTower>,
    cache: SizedCache<BlockKey, Arc<Embeddings>>,
    /// What running sequences are about to read, whether or not the cache still has it.
    pub held: HashMap<BlockKey, Arc<Embeddings>>,
    jobs: HashMap<BlockKey, Job>,
    /// The last job's buffers.
    spare: Option<Box<dyn ImageEncoder>>,
    slices: usize,
}

enum Job {
    /// Another thread loads the tower and decodes the pixels.
    Preparing(Receiver<Result<(Tower, Arc<Pixels>)>>),
    Encoding(Box<dyn ImageEncoder>),
}

impl ImageEncodings {
    pub fn new(tower: Arc<LazyTower>) -> Self {
        let (held, jobs) = Default::default();
        Self { tower, cache: SizedCache::new(CACHE_BYTES), held, jobs, spare: None, slices: 0 }
    }

    pub fn find(&mut self, key: &BlockKey) -> Option<Arc<Embeddings>> {
        self.cache.get(key).or_else(|| self.held.get(key).cloned())
    }

    /// Drops all but the `wanted` jobs, which are by age, and chooses one. Every other slice goes to the smallest, so
    /// that a large image neither holds up small ones nor starves.
    pub fn choose(&mut self, wanted: &[(BlockKey, usize)]) -> Option<usize> {
        self.jobs.retain(|key, _| wanted.iter().any(|own| own.0 == *key));
        self.slices += 1;
        let candidates = if self.slices.is_multiple_of(2) { wanted.len() } else { wanted.len().min(1) };
        (0..candidates).min_by_key(|&index| (wanted[index].1, !self.jobs.contains_key(&wanted[index].0)))
    }

    /// Whether the next slice of this job needs the cores. If not, it mostly waits for another thread.
    pub fn is_encoding(&self, key: &BlockKey) -> bool {
        matches!(self.jobs.get(key), Some(Job::Encoding(_)))
    }

    /// Does one slice of a job, and tells whether that was its last.
    pub fn advance(&mut self, key: BlockKey, image: &Image) -> Result<bool> {
        let job = match self.jobs.remove(&key).map_or_else(|| self.prepare(image), Ok)? {
            Job::Preparing(inputs) => match inputs.recv_timeout(WAIT) {
                Err(RecvTimeoutError::Timeout) => Job::Preparing(inputs),
                Err(RecvTimeoutError::Disconnected) => bail!("the image's thread has ended"),
                Ok(inputs) => {
                    let (tower, pixels) = inputs?;
                    let [columns, rows] = self.tower.checkpoint.spec.processor.grid(pixels.size);
                    let fits = (columns, columns * rows) == (image.columns, image.positions.len());
                    ensure!(fits, "an image's pixels do not make as many tokens as it has");
                    let mut encoder = self.spare.take().unwrap_or_else(|| tower.encoder());
                    encoder.begin(pixels)?;
                    Job::Encoding(encoder)
                }
            },
            Job::Encoding(mut encoder) => {
                if let Some(embeddings) = encoder.advance()? {
                    let bytes = embeddings.iter().map(|layer| size_of_val(&layer[..])).sum();
                    let embeddings = Arc::new(embeddings);
                    self.cache.insert(key, embeddings.clone(), bytes);
                    self.held.insert(key, embeddings);
                    self.spare = Some(encoder);
                    return Ok(true);
                }
                Job::Encoding(encoder)
            }
        };
        self.jobs.insert(key, job);
        Ok(false)
    }

    fn prepare(&self, image: &Image) -> Result<Job> {
        let (tower, pixels, (sender, inputs)) = (self.tower.clone(), image.pixels.clone(), channel());
        let prepare = move || _ = sender.send(caught(|| Ok((tower.load()?, pixels()?))));
        std::thread::Builder::new().name("images".into()).spawn(prepare)?;
        Ok(Job::Preparing(inputs))
    }

    /// For when no prompt has images left.
    pub fn release_buffers(&mut self) {
        self.spare = None;
    }

    pub fn clear_cache(&mut self) {
        self.cache.clear();
    }
}
