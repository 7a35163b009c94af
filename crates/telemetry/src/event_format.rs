//! vLLM's `KVEventBatch`, in MessagePack.

use std::time::SystemTime;

use rmpv::Value;
use tokenmill_engine::{BlockKey, CacheEvent, StoredBlocks};

/// Routers know an engine's own cache by this name, on any device.
const MEDIUM: &str = "GPU";

#[derive(Clone, Copy)]
pub struct EventFormat {
    pub block_size: usize,
    pub rank: usize,
    /// A hash is then the last 8 of its 32 bytes, as a number.
    pub has_int_hashes: bool,
}

fn nullable(value: Option<impl Into<Value>>) -> Value {
    value.map_or(Value::Nil, Into::into)
}

/// For each block, what tells it from others with its tokens. `None` if nothing does.
fn extra_keys(blocks: &StoredBlocks, adapter: Option<&str>) -> Option<Value> {
    let image = |(digest, offset): &([u8; 32], i64)| {
        let name: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        Value::Array(vec![name.into(), (*offset).into()])
    };
    let keys = Vec::from_iter(blocks.images.iter().enumerate().map(|(index, images)| {
        let salt = blocks.salt.as_deref().filter(|_| index == 0).map(Value::from);
        let parts = Vec::from_iter(adapter.map(Value::from).into_iter().chain(images.iter().map(image)).chain(salt));
        nullable((!parts.is_empty()).then_some(parts))
    }));
    (!keys.iter().all(Value::is_nil)).then_some(keys.into())
}

impl EventFormat {
    pub fn encode(self, events: &[CacheEvent], time: SystemTime) -> Vec<u8> {
        let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let events = Value::from_iter(events.iter().map(|event| self.event(event)));
        let mut bytes = Vec::new();
        let batch = Value::Array(vec![seconds.into(), events, self.rank.into()]);
        rmpv::encode::write_value(&mut bytes, &batch).expect("a vector takes any bytes");
        bytes
    }

    fn hash(self, key: &BlockKey) -> Value {
        let last = key.bytes().last_chunk().expect("a key has 32 bytes");
        if self.has_int_hashes { u64::from_be_bytes(*last).into() } else { key.bytes()[..].into() }
    }

    fn event(self, event: &CacheEvent) -> Value {
        let hashes = |keys: &[BlockKey]| Value::from_iter(keys.iter().map(|key| self.hash(key)));
        let fields: Vec<(&str, Value)> = match event {
            CacheEvent::Cleared => vec![("type", "AllBlocksCleared".into())],
            CacheEvent::Removed { keys, group } => vec![
                ("type", "BlockRemoved".into()),
                ("block_hashes", hashes(keys)),
                ("medium", MEDIUM.into()),
                ("group_idx", (*group).into()),
            ],
            CacheEvent::Stored(blocks) => {
                let adapter = blocks.adapter.as_ref();
                let name = adapter.map(|(version, name)| name.clone().unwrap_or_else(|| version.to_string()));
                let kind = if blocks.window.is_some() { "sliding_window" } else { "full_attention" };
                let mut fields = vec![
                    ("type", "BlockStored".into()),
                    ("block_hashes", hashes(&blocks.keys)),
                    ("parent_block_hash", nullable(blocks.parent.as_ref().map(|key| self.hash(key)))),
                    ("token_ids", blocks.tokens.iter().copied().collect()),
                    ("block_size", self.block_size.into()),
                    ("lora_id", nullable(adapter.map(|adapter| adapter.0))),
                    ("medium", MEDIUM.into()),
                    ("lora_name", nullable(name.as_deref())),
                    ("group_idx", blocks.group.into()),
                    ("kv_cache_spec_kind", kind.into()),
                ];
                fields.extend(extra_keys(blocks, name.as_deref()).map(|keys| ("extra_keys", keys)));
                fields.extend(blocks.window.map(|window| ("kv_cache_spec_sliding_window", window.into())));
                fields
            }
        };
        Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}
