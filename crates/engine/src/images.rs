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

/// The first image that a running sequence lacks.
pub struct WantedImage {
    pub key: BlockKey,
    pub priority: i64,
    /// Of this image and the request's later ones.
    pub tokens_left: usize,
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

    /// Drops all but the `wanted` jobs, which are by age, and chooses one of the most urgent. Every other slice goes to the
    /// request with the least left, so that a large one neither holds up small ones nor starves.
    pub fn choose(&mut self, wanted: &[WantedImage]) -> Option<usize> {
        self.jobs.retain(|key, _| wanted.iter().any(|own| own.key == *key));
        self.slices += 1;
        next_of(wanted, self.slices.is_multiple_of(2), |key| self.jobs.contains_key(key))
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

fn next_of(wanted: &[WantedImage], favours_small: bool, has_begun: impl Fn(&BlockKey) -> bool) -> Option<usize> {
    (0..wanted.len()).min_by_key(|&index| {
        let WantedImage { key, priority, tokens_left } = &wanted[index];
        (priority, favours_small.then(|| (tokens_left, !has_begun(key))))
    })
}

#[test]
fn the_oldest_and_the_smallest_of_the_most_urgent_take_turns() {
    let wanted = [(1, 8), (0, 1024), (0, 128), (0, 64)].map(|(priority, tokens_left)| WantedImage {
        key: BlockKey::scope(&[]),
        priority,
        tokens_left,
    });
    assert_eq!([false, true].map(|favours_small| next_of(&wanted, favours_small, |_| false)), [Some(1), Some(3)]);
}
