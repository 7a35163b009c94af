//! How much of the memory becomes KV cache, and what to say when something does not fit.

use anyhow::{Result, ensure};
use tokenmill_common::byte_size;
use tokenmill_model::{Device, DeviceMemory};
use tokenmill_scheduler::{Config, NO_BLOCK};

use crate::{EngineOptions, MaxModelLen, MemoryShare, ReplicaOptions};

pub(crate) const WITHIN_BUDGET: &str = " within --memory-budget, beside any pinned models";
/// Device memory that is kept for activations. Buffer sizes round up, so it is about five times a 32B model's need.
const WORKING_BYTES_PER_TOKEN: usize = 3 << 19;
/// Tokens beyond these get a third of that, since the first leave enough for rounding.
const FULLY_RESERVED_TOKENS: usize = 2048;

/// Host memory that is kept for adapters, training and long requests. It is at most a quarter of what is free.
const WORKING_BYTES: usize = 1 << 30;

/// What is left of the process's memory budget.
pub fn available_bytes() -> Result<usize> {
    Ok(tokenmill_memory::available()?.bytes)
}

/// How much of `available` weights and KV caches may take.
pub fn usable_bytes(available: usize) -> usize {
    available - WORKING_BYTES.min(available / 4)
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub weight_bytes: usize,
    pub block_bytes: usize,
    /// The most blocks that the back end can address.
    pub max_blocks: usize,
}

/// The memory that weights and cache are to share.
#[derive(Clone, Copy)]
pub enum MemoryBudget {
    /// What is free on the host, or the whole of a budget.
    Host(usize),
    Device(DeviceMemory),
}

impl MemoryBudget {
    pub fn of(device: &dyn Device) -> Result<Self> {
        match device.memory()? {
            Some(memory) => Ok(Self::Device(memory)),
            None => available_bytes().map(Self::Host),
        }
    }

    pub fn free(self) -> usize {
        match self {
            Self::Host(free) | Self::Device(DeviceMemory { free, .. }) => free,
        }
    }
}

impl EngineOptions {
    /// Whether the user has chosen the size of the KV cache.
    pub fn sizes_cache(&self) -> bool {
        self.num_blocks.or(self.cache_bytes).is_some() || self.memory_utilization.is_some()
    }

    /// Each replica's own options. Those on the CPU divide the host's memory.
    pub(crate) fn by_replica(&self) -> Result<Vec<Self>> {
        if self.replicas.is_empty() {
            return Ok(vec![self.clone()]);
        }
        let budget = self.memory_share.map_or_else(|| available_bytes().map(usable_bytes), |share| Ok(share.most))?;
        let bytes = budget / self.replicas.len();
        let own = |(replica, index): (&ReplicaOptions, u64)| Self {
            replicas: Vec::new(),
            device: replica.device.clone(),
            machine: Some(replica.machine.clone()),
            memory_share: if replica.device.is_some() {
                self.memory_share
            } else {
                Some(MemoryShare { most: bytes, fair: bytes })
            },
            // With one seed, equal requests would get equal samples.
            seed: self.seed.map(|seed| seed ^ index.reverse_bits()),
            ..self.clone()
        };
        Ok(self.replicas.iter().zip(0..).map(own).collect())
    }

    /// For a model that runs on the CPU and has no KV cache to size.
    pub fn free_host_bytes(&self) -> Result<usize> {
        self.memory_share.map_or_else(available_bytes, |share| Ok(share.most))
    }

    pub(crate) fn memory_budget(&self, device: &dyn Device) -> Result<MemoryBudget> {
        match self.memory_share {
            Some(share) => Ok(MemoryBudget::Host(share.most)),
            None => MemoryBudget::of(device),
        }
    }

    /// The KV cache's size. It never exceeds the memory available, or the kernel would kill the process as it filled.
    pub(crate) fn cache_blocks(&self, memory_budget: MemoryBudget, sizes: Sizes, one_sequence: usize) -> Result<usize> {
        let Sizes { weight_bytes, block_bytes, max_blocks } = sizes;
        let (available, budget) = self.budget(memory_budget)?;
        ensure!(
            weight_bytes < budget,
            "the model is too large: its weights take {} and {} of {}memory is available{}; use a quantised checkpoint, \
             a smaller model or more memory",
            byte_size(weight_bytes),
            byte_size(budget),
            if let MemoryBudget::Device(_) = memory_budget { "the device's " } else { "" },
            if budget < available {
                " at this --gpu-memory-utilization".into()
            } else {
                self.within_limit(memory_budget)
            }
        );
        let left = available - weight_bytes;
        // A --memory-budget share already excludes working memory.
        let (most, fair) = match self.memory_share {
            Some(share) => (left, share.fair.saturating_sub(weight_bytes)),
            None => (usable_bytes(left), left),
        };
        let most = (most / block_bytes).min(NO_BLOCK as usize - 1).min(max_blocks);
        let Some(asked) = self.num_blocks.or(self.cache_bytes.map(|bytes| bytes / block_bytes)) else {
            let bytes = match (memory_budget, self.memory_utilization, self.memory_share) {
                // As in vLLM, the share covers working memory too.
                (MemoryBudget::Device(_), ..) => {
                    let left = budget - weight_bytes;
                    let further = self.max_num_batched_tokens.saturating_sub(FULLY_RESERVED_TOKENS);
                    let tokens = self.max_num_batched_tokens - further + further / 3;
                    left - tokens.saturating_mul(WORKING_BYTES_PER_TOKEN).min(left / 4)
                }
                (_, Some(used), Some(share)) if share.fair < share.most => {
                    ((share.fair as f64 * used) as usize).saturating_sub(weight_bytes).max(one_sequence * block_bytes)
                }
                (_, Some(_), _) => budget - weight_bytes,
                (_, None, _) => (fair / 2).max(one_sequence * block_bytes),
            };
            if max_blocks < bytes / block_bytes {
                tracing::info!(
                    "The KV cache is held to {}, the most that the device takes.",
                    byte_size(most * block_bytes)
                );
            }
            return Ok((bytes / block_bytes).min(most));
        };
        ensure!(
            asked <= most,
            "a KV cache of {} does not fit: {} is available for it{}; lower --kv-cache-memory-bytes or --num-gpu-blocks-override",
            byte_size(asked.saturating_mul(block_bytes)),
            byte_size(most * block_bytes),
            self.within_limit(memory_budget)
        );
        Ok(asked)
    }

    /// Names the limit that caps the available memory, for the end of an error message.
    fn within_limit(&self, memory_budget: MemoryBudget) -> String {
        match (self.memory_share, memory_budget, tokenmill_memory::available()) {
            (Some(_), ..) => WITHIN_BUDGET.into(),
            (None, MemoryBudget::Host(_), Ok(available)) => format!(" within {}", available.limit()),
            _ => String::new(),
        }
    }

    /// The free memory, and the part of it that the engine may take.
    fn budget(&self, memory_budget: MemoryBudget) -> Result<(usize, usize)> {
        let part = |bytes: usize| (bytes as f64 * self.memory_utilization.unwrap_or(1.0)) as usize;
        match memory_budget {
            MemoryBudget::Host(free) => Ok((free, part(free))),
            MemoryBudget::Device(memory) if self.memory_utilization.is_none() => {
                Ok((memory.free, memory.usual_share()))
            }
            MemoryBudget::Device(DeviceMemory { free, total }) => {
                let budget = part(total);
                ensure!(
                    budget <= free,
                    "--gpu-memory-utilization asks for {} of the device's {}, and only {} is free; lower it, or stop \
                     what else uses the device",
                    byte_size(budget),
                    byte_size(total),
                    byte_size(free)
                );
                Ok((free, budget))
            }
        }
    }

    pub(crate) fn fit_context(&self, wanted: usize, config: &Config, block_bytes: usize) -> Result<usize> {
        let fits = config.longest_sequence(wanted);
        if fits < wanted {
            let needed = config.blocks_for(wanted);
            let has = config.blocks;
            let states = match config.working_state_blocks() {
                0 => String::new(),
                blocks => format!(", of which {} for recurrent states", byte_size(blocks * block_bytes)),
            };
            let shortfall = format!(
                "a context of {wanted} tokens needs {needed} KV cache blocks ({}{states}), and the cache has {has} ({}), enough for {fits} tokens",
                byte_size(needed * block_bytes),
                byte_size(has * block_bytes)
            );
            let advice = match fits == 0 && !states.is_empty() {
                true => "give the cache more memory",
                false => "lower --max-model-len, use --kv-cache-dtype fp8, or give the cache more memory",
            };
            ensure!(self.max_model_len == MaxModelLen::Auto && fits >= 2, "{shortfall}; {advice}");
            tracing::warn!("Reducing max_model_len to {fits}: {shortfall}.");
        }
        Ok(fits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;
    const SIZES: Sizes = Sizes { weight_bytes: 2 * GIB, block_bytes: GIB, max_blocks: usize::MAX };

    #[test]
    fn the_cache_takes_half_of_what_is_left_unless_more_is_needed_or_asked_for() {
        let blocks = |options: EngineOptions, one_sequence| {
            options.cache_blocks(MemoryBudget::Host(12 * GIB), SIZES, one_sequence).map_err(|e| e.to_string())
        };
        assert_eq!([1, 7, 99].map(|needed| blocks(EngineOptions::default(), needed).unwrap()), [5, 7, 9]);
        assert_eq!(blocks(EngineOptions { memory_utilization: Some(0.5), ..Default::default() }, 7), Ok(4));
        assert_eq!(blocks(EngineOptions { cache_bytes: Some(3 * GIB), ..Default::default() }, 7), Ok(3));
        let share =
            |fair| EngineOptions { memory_share: Some(MemoryShare { most: 12 * GIB, fair }), ..Default::default() };
        let shared = [(6, 1), (1, 3), (6, 99)].map(|(fair, needed)| blocks(share(fair * GIB), needed).unwrap());
        assert_eq!(shared, [2, 3, 10]);
        assert_eq!(blocks(EngineOptions { memory_utilization: Some(0.9), ..share(6 * GIB) }, 1), Ok(3));
        let too_many = blocks(EngineOptions { num_blocks: Some(10), ..Default::default() }, 1);
        assert!(too_many.unwrap_err().contains("10.00 GiB does not fit"));
        let too_large = blocks(EngineOptions { memory_utilization: Some(0.1), ..Default::default() }, 1);
        assert!(too_large.unwrap_err().contains("weights take 2.00 GiB and 1.20 GiB"));
    }

    #[test]
    fn a_devices_share_is_of_all_its_memory_and_must_be_free() {
        let blocks = |free, memory_utilization, sizes| {
            let memory_budget = MemoryBudget::Device(DeviceMemory { free: free * GIB, total: 80 * GIB });
            let options = EngineOptions { memory_utilization, ..Default::default() };
            options.cache_blocks(memory_budget, sizes, 1).map_err(|error| error.to_string())
        };
        assert_eq!(blocks(79, None, SIZES), Ok(72 - 2 - 3));
        assert_eq!(blocks(50, None, SIZES), Ok(50 - 2 - 3));
        assert_eq!(blocks(50, Some(0.5), SIZES), Ok(40 - 2 - 3));
        assert_eq!(blocks(79, None, Sizes { max_blocks: 5, ..SIZES }), Ok(5));
        assert!(blocks(30, Some(0.5), SIZES).unwrap_err().contains("asks for 40.00 GiB of the device's 80.00 GiB"));
        assert!(blocks(1, None, SIZES).unwrap_err().contains("2.00 GiB and 1.00 GiB of the device's memory"));
    }
}
