//! Responses that later requests may fetch or continue.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde::Serialize;
use tokenmill_common::{Capped, lock};

/// The oldest responses go first.
const MAX_BYTES: usize = 64 << 20;

/// As JSON text, which is far smaller than its values.
pub struct Stored {
    pub response: String,
    /// The conversation up to and including the response, in the chat format.
    pub messages: String,
}

impl Stored {
    fn bytes(&self) -> usize {
        self.response.len() + self.messages.len()
    }
}

/// `None` if it is larger than the store.
fn text_of(value: &impl Serialize) -> Option<String> {
    let mut bytes = Vec::new();
    serde_json::to_writer(Capped { bytes: &mut bytes, most: MAX_BYTES }, value).ok()?;
    bytes.shrink_to_fit();
    String::from_utf8(bytes).ok()
}

#[derive(Default)]
pub struct ResponseStore(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<Stored>>,
    /// It also has those whose id a client has used again since.
    oldest_first: VecDeque<(String, Arc<Stored>)>,
    bytes: usize,
}

impl ResponseStore {
    pub(super) fn take(&self) -> Self {
        Self(std::mem::take(&mut *lock(&self.0)).into())
    }

    pub(super) fn replace(&self, other: Self) {
        std::mem::swap(&mut *lock(&self.0), &mut *lock(&other.0));
    }

    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        lock(&self.0).by_id.get(id).cloned()
    }

    /// An output item of a stored response, as JSON.
    pub fn item(&self, id: &str) -> Option<String> {
        self.get(&format!("item {id}")).map(|stored| stored.response.clone())
    }

    pub fn insert_item(&self, id: &str, item: &impl Serialize) {
        self.insert(&format!("item {id}"), item, &());
    }

    /// One that is larger than the store is not kept, and pushes out no other.
    pub fn insert(&self, id: &str, response: &impl Serialize, messages: &impl Serialize) {
        let stored = text_of(response).zip(text_of(messages)).map(|(response, messages)| Stored { response, messages });
        self.keep(id, stored);
    }

    fn keep(&self, id: &str, stored: Option<Stored>) {
        let Some(stored) = stored.filter(|stored| stored.bytes() <= MAX_BYTES) else {
            return drop(lock(&self.0).by_id.remove(id));
        };
        let stored = Arc::new(stored);
        let mut entries = lock(&self.0);
        entries.bytes += stored.bytes();
        entries.by_id.insert(id.to_owned(), stored.clone());
        entries.oldest_first.push_back((id.to_owned(), stored));
        while entries.bytes > MAX_BYTES
            && let Some((id, oldest)) = entries.oldest_first.pop_front()
        {
            entries.bytes -= oldest.bytes();
            if entries.by_id.get(&id).is_some_and(|latest| Arc::ptr_eq(latest, &oldest)) {
                entries.by_id.remove(&id);
            }
        }
    }

    pub fn hint() -> String {
        format!("Each model keeps the latest {} MiB of its own responses.", MAX_BYTES >> 20)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_after(inserted: &[(&str, usize)]) -> String {
        let store = ResponseStore::default();
        for (id, fifths) in inserted {
            let text = "x".repeat(MAX_BYTES * fifths / 5);
            store.keep(id, Some(Stored { response: text, messages: String::new() }));
        }
        ["a", "b", "c"].into_iter().filter(|id| store.get(id).is_some()).collect()
    }

    #[test]
    fn the_oldest_response_makes_room() {
        assert_eq!(kept_after(&[("a", 2), ("b", 2), ("c", 2)]), "bc");
        assert_eq!(kept_after(&[("a", 2), ("b", 2), ("a", 2)]), "ab");
        assert_eq!(kept_after(&[("a", 2), ("b", 6)]), "a");
    }
}
