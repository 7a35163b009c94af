//! Which models a server has, and when they park.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction::Append;
use tokenmill_common::byte_size;
use tokenmill_engine::{DeviceMemory, available_bytes, usable_bytes};
use tokenmill_library::values;
use tokenmill_server::{ModelsOptions, Parking};

#[derive(clap::Args)]
#[command(next_help_heading = "Several models, and standby")]
pub struct StandbyFlags {
    /// Further models, with the same flags
    #[arg(value_name = "MORE")]
    pub more_models: Vec<String>,
    /// A further model; the flags after it are its own
    #[arg(long, action = Append, num_args = 1.., value_name = "MODEL")]
    pub with_model: Vec<String>,
    /// For the weights and KV caches of all models [default: the free memory]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    memory_budget: Option<usize>,
    /// Park a model that is idle for this long [default: never]
    #[arg(long, value_parser = seconds_or_never, value_name = "SECONDS")]
    standby_after: Option<Duration>,
    /// Never park this model
    #[arg(long)]
    pin: bool,
    /// How long a request waits for its model
    #[arg(long, default_value = "120", value_parser = values::seconds, value_name = "SECONDS")]
    resume_timeout: Duration,
}

fn seconds_or_never(text: &str) -> Result<Duration> {
    if text == "never" { Ok(Duration::MAX) } else { values::seconds(text) }
}

impl StandbyFlags {
    pub fn parking(&self) -> Parking {
        Parking { pinned: self.pin, standby_after: self.standby_after }
    }

    /// `None` for a sole model that was given no budget, which sizes its cache by the free memory.
    pub fn budget(
        &self,
        models: usize,
        device_memory: impl FnOnce() -> Result<Option<DeviceMemory>>,
    ) -> Result<Option<usize>> {
        if self.memory_budget.is_none() && models == 1 {
            return Ok(None);
        }
        let (available, usual) = match device_memory()? {
            Some(memory) => (memory.free, memory.usual_share()),
            None => available_bytes().map(|bytes| (bytes, bytes))?,
        };
        let budget = self.memory_budget.unwrap_or(usable_bytes(usual));
        ensure!(
            budget <= available,
            "--memory-budget is {}, and only {} of memory is available",
            byte_size(budget),
            byte_size(available)
        );
        Ok(Some(budget))
    }

    pub fn options(&self, budget: Option<usize>) -> ModelsOptions {
        ModelsOptions {
            memory_budget: budget.unwrap_or(usize::MAX),
            resume_timeout: self.resume_timeout,
            when_all_parked: Some(tokenmill_library::memory::trim_process),
        }
    }
}
