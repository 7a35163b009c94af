//! The KV cache beyond this process: on disk, on its way to another server, and in routers' indexes.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenmill_engine::DiskCache;
use tokenmill_service::EventOptions;

use crate::environment;
use crate::values::{self, Object};

const USUAL_DISK_SIZE: usize = 32 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "KV cache")]
pub struct KvCacheConfig {
    /// Keep cached prompts in this folder too, which servers may share
    #[arg(long, value_name = "DIR", value_parser = crate::values::local_path())]
    pub kv_cache_dir: Option<PathBuf>,
    /// The most that it holds [default: 32G]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    pub kv_cache_disk_size: Option<usize>,
    /// This server's part in prefilling for others, as in {"kv_role": "kv_producer"}
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub kv_transfer_config: Option<Object>,
    /// Publish the cache's changes for routers, as in {"enable_kv_cache_events": true}
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub kv_events_config: Option<Object>,
}

/// Whichever connector it names, blocks travel through the folder. So that connector's own settings mean nothing.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Transfer {
    kv_role: Option<Role>,
    kv_connector_extra_config: Storage,
    kv_connector_module_path: Option<String>,
}

#[derive(Deserialize, PartialEq)]
enum Role {
    #[serde(rename = "kv_producer")]
    Producer,
    #[serde(rename = "kv_consumer")]
    Consumer,
    #[serde(rename = "kv_both")]
    Both,
}

#[derive(Default, Deserialize)]
struct Storage {
    shared_storage_path: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Events {
    enable_kv_cache_events: bool,
    publisher: Option<Publisher>,
    endpoint: Option<String>,
    replay_endpoint: Option<String>,
    topic: String,
    buffer_steps: Option<usize>,
    max_queue_size: Option<NonZeroU32>,
    hwm: Option<u32>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Publisher {
    Null,
    Zmq,
}

fn read<T: DeserializeOwned>(flag: &str, given: &Option<Object>) -> Result<T> {
    serde_json::from_value(given.clone().unwrap_or_default().into()).with_context(|| format!("cannot use --{flag}"))
}

impl KvCacheConfig {
    pub fn disk(&self) -> Result<Option<DiskCache>> {
        let transfer: Transfer = read("kv-transfer-config", &self.kv_transfer_config)?;
        ensure!(
            transfer.kv_connector_module_path.is_none(),
            "--kv-transfer-config names a Python plug-in, which cannot run here"
        );
        let Some(folder) = self
            .kv_cache_dir
            .clone()
            .or(transfer.kv_connector_extra_config.shared_storage_path.map(tokenmill_common::files::expand_home))
        else {
            ensure!(
                self.kv_transfer_config.as_ref().is_none_or(Object::is_empty),
                "--kv-transfer-config needs --kv-cache-dir: blocks travel through a folder that the servers share"
            );
            ensure!(self.kv_cache_disk_size.is_none(), "--kv-cache-disk-size needs --kv-cache-dir");
            return Ok(None);
        };
        // An unset shell variable must not put prompts in the current folder.
        ensure!(!folder.as_os_str().is_empty(), "--kv-cache-dir is empty");
        ensure!(self.kv_cache_disk_size != Some(0), "--kv-cache-disk-size must be above 0");
        Ok(Some(DiskCache {
            folder: std::path::absolute(folder)?,
            max_bytes: self.kv_cache_disk_size.unwrap_or(USUAL_DISK_SIZE) as u64,
            is_read_only: transfer.kv_role == Some(Role::Consumer),
        }))
    }

    pub fn events(&self) -> Result<Option<EventOptions>> {
        let events: Events = read("kv-events-config", &self.kv_events_config)?;
        let int_hashes = environment::read("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", |text| Ok(text.parse::<u8>()? != 0))?;
        let is_on = events.enable_kv_cache_events && events.publisher != Some(Publisher::Null);
        Ok(is_on.then(|| EventOptions {
            endpoint: events.endpoint,
            replay_endpoint: events.replay_endpoint,
            topic: events.topic,
            buffer_steps: events.buffer_steps.unwrap_or(10_000),
            max_queue_size: events.max_queue_size.map_or(100_000, |size| size.get() as usize),
            // To ZeroMQ, 0 is no limit.
            high_water_mark: events.hwm.map_or(100_000, |mark| if mark == 0 { u32::MAX } else { mark }) as usize,
            has_int_hashes: int_hashes.unwrap_or(true),
        }))
    }
}
