//! A cache that is bounded in bytes.

use std::hash::Hash;

use lru::LruCache;

/// What was used least recently goes first.
pub struct SizedCache<K, V> {
    entries: LruCache<K, (V, usize)>,
    bytes: usize,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> SizedCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0, capacity }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        self.entries.get(key).map(|entry| entry.0.clone())
    }

    /// A value that is larger than the whole cache is not kept.
    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        if bytes > self.capacity {
            return;
        }
        self.bytes += bytes;
        self.bytes -= self.entries.put(key, (value, bytes)).map_or(0, |old| old.1);
        while self.bytes > self.capacity {
            self.bytes -= self.entries.pop_lru().map_or(0, |(_, old)| old.1);
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }
}

#[test]
fn it_keeps_the_latest_used_that_fit() {
    let mut cache = SizedCache::new(10);
    for (key, bytes) in [('a', 4), ('b', 3), ('b', 4), ('z', 11)] {
        cache.insert(key, bytes, bytes);
    }
    assert_eq!(cache.get(&'a'), Some(4));
    cache.insert('c', 6, 6);
    assert_eq!(['a', 'b', 'c', 'z'].map(|key| cache.get(&key)), [Some(4), None, Some(6), None]);
}
