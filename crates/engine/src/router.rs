//! Choosing a request's replica, by the prefixes that each has been sent and by what each still has to do.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tokenmill_common::{SizedCache, lock};
use tokenmill_scheduler::BlockKey;

use crate::Request;

/// Prompts are compared in runs of this many tokens.
const RUN: usize = 64;
/// A running sample slows a newcomer about as much as this many prompt tokens do.
const SAMPLE_WORK: usize = 128;
/// Computing a prefix again also delays others, and takes their cache.
const MISS_COST: usize = 2;

pub struct Router {
    /// The runs that each replica's cache probably holds.
    prefixes: Mutex<Vec<SizedCache<BlockKey, ()>>>,
    /// In prompt tokens.
    work: Vec<Arc<AtomicUsize>>,
    /// Breaks ties, so that new prefixes spread out.
    turn: AtomicUsize,
}

/// A request's share of its replica's work, for as long as it lives.
pub struct Load {
    work: Arc<AtomicUsize>,
    prompt: usize,
    samples: usize,
}

fn runs_of(request: &Request) -> Vec<BlockKey> {
    let mut key = request.scope();
    let mut images = request.images.iter().peekable();
    let runs = request.prompt.as_chunks::<RUN>().0.iter().zip(1..).map(|(tokens, count)| {
        let within = std::iter::from_fn(|| images.next_if(|image| image.positions.start < count * RUN));
        key = key.followed_by(tokens, &Vec::from_iter(within.flat_map(|image| image.digest)));
        key
    });
    runs.collect()
}

impl Router {
    /// Each replica's prefix cache holds `cache_tokens`.
    pub fn new(replicas: usize, cache_tokens: usize) -> Self {
        Self {
            prefixes: Mutex::new((0..replicas).map(|_| SizedCache::new(cache_tokens)).collect()),
            work: (0..replicas).map(|_| Arc::default()).collect(),
            turn: AtomicUsize::new(0),
        }
    }

    pub fn route(&self, request: &Request) -> (usize, Option<Load>) {
        let count = self.work.len();
        if count == 1 {
            return (0, None);
        }
        let runs = runs_of(request);
        let mut prefixes = lock(&self.prefixes);
        let uncached =
            Vec::from_iter(prefixes.iter_mut().map(|known| {
                request.prompt.len() - RUN * runs.iter().take_while(|run| known.get(run).is_some()).count()
            }));
        let cost = |&replica: &usize| MISS_COST * uncached[replica] + self.work[replica].load(Relaxed);
        let candidates = (0..count).map(|step| (self.turn.load(Relaxed) + step) % count);
        let replica = request.replica.or_else(|| candidates.min_by_key(cost)).expect("there is a replica");
        self.turn.store(replica + 1, Relaxed);
        // Last first, so that a prefix is forgotten from its end.
        for &run in runs.iter().rev() {
            prefixes[replica].insert(run, (), RUN);
        }
        let load = Load {
            work: self.work[replica].clone(),
            prompt: uncached[replica],
            samples: SAMPLE_WORK * request.params.n,
        };
        load.work.fetch_add(load.prompt + load.samples, Relaxed);
        (replica, Some(load))
    }

    pub fn forget_prefixes(&self) {
        lock(&self.prefixes).iter_mut().for_each(SizedCache::clear);
    }
}

impl Load {
    pub fn finish_prompt(&mut self) {
        self.work.fetch_sub(std::mem::take(&mut self.prompt), Relaxed);
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.work.fetch_sub(self.prompt + self.samples, Relaxed);
    }
}

#[test]
fn a_prefix_keeps_to_its_replica_until_that_has_too_much_more_to_do() {
    let router = Router::new(3, 10_000);
    let route = |token, len| router.route(&Request::new(vec![token; len], Default::default()));
    assert_eq!([1, 2, 3, 2, 2, 1, 3].map(|token| route(token, 640).0), [0, 1, 2, 1, 1, 0, 2]);

    let crowd = Vec::from_iter((0..30).map(|_| route(2, 640)));
    assert!(crowd[..10].iter().all(|routed| routed.0 == 1));
    assert!((0..3).all(|replica| crowd.iter().any(|routed| routed.0 == replica)));
    drop(crowd);

    let long = route(4, 5000);
    assert!((5..9).all(|token| route(token, 20).0 != long.0));
    assert_eq!(route(4, 5000).0, long.0);
    drop(long);
    assert!(router.work.iter().all(|work| work.load(Relaxed) == 0));
}
