//! Responses that later requests may fetch or continue.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value};

use crate::lock;

/// Of JSON text. The oldest responses go first.
const MAX_BYTES: usize = 64 << 20;

pub struct Stored {
    pub response: Value,
    /// The conversation up to and including the response, in the chat format.
    pub messages: Vec<Map<String, Value>>,
}

#[derive(Default)]
pub struct ResponseStore(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    by_id: HashMap<String, Arc<Stored>>,
    oldest_first: VecDeque<(String, usize)>,
    bytes: usize,
}

impl ResponseStore {
    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        lock(&self.0).by_id.get(id).cloned()
    }

    pub fn insert(&self, id: &str, stored: Stored) {
        let bytes = serde_json::to_vec(&(&stored.response, &stored.messages)).map_or(0, |text| text.len());
        let mut shelf = lock(&self.0);
        shelf.by_id.insert(id.to_owned(), Arc::new(stored));
        shelf.oldest_first.push_back((id.to_owned(), bytes));
        shelf.bytes += bytes;
        while shelf.bytes > MAX_BYTES
            && let Some((id, bytes)) = shelf.oldest_first.pop_front()
        {
            shelf.by_id.remove(&id);
            shelf.bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_response_makes_room() {
        let store = ResponseStore::default();
        for id in ["a", "b", "c"] {
            store.insert(id, Stored { response: "x".repeat(MAX_BYTES * 2 / 5).into(), messages: Vec::new() });
        }
        assert_eq!(["a", "b", "c"].map(|id| store.get(id).is_some()), [false, true, true]);
    }
}
