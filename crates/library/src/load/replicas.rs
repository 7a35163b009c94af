//! Dividing the machine among the copies of `--data-parallel-size`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tokenmill_common::cores;
use tokenmill_engine::{EngineOptions, ReplicaOptions};

use crate::config::Config;

const MAX_REPLICAS: usize = 1024;

impl Config {
    pub(super) fn place_replicas(&self, options: &mut EngineOptions) -> Result<()> {
        let count = self.engine.data_parallel_size.get();
        ensure!(count <= MAX_REPLICAS, "--data-parallel-size must be at most {MAX_REPLICAS}");
        ensure!(options.machine.is_none(), "--data-parallel-size needs a server with one model");
        self.check_parallelism()?;
        let replicas = (0..count).map(|index| self.place_replica(index, options)).collect::<Result<Vec<_>>>()?;
        let on_gpus = replicas.iter().filter(|replica| replica.device.is_some()).count();
        ensure!(on_gpus % count == 0, "--data-parallel-size is {count}, and only {on_gpus} GPU(s) can be used");
        let nodes = BTreeSet::from_iter(replicas.iter().map(|replica| cores::numa_node(replica.cores[0])));
        if nodes.len() > 1 && on_gpus == 0 {
            // Copies that map one file share its pages, which would be remote for most of them.
            options.weight_cache = None;
        }
        if on_gpus > 0 && self.device.name_one() {
            ensure!(
                options.sizes_cache() && options.memory_utilization.is_none(),
                "copies that share {} need --kv-cache-memory-bytes",
                self.device.device
            );
        }
        (options.machine, options.device) = (Some(replicas[0].machine.clone()), replicas[0].device.clone());
        options.replicas = replicas;
        Ok(())
    }

    fn place_replica(&self, index: usize, options: &EngineOptions) -> Result<ReplicaOptions> {
        let (cores, threads) = cores::share(index, self.engine.data_parallel_size.get());
        let own = EngineOptions { threads: options.threads.or(Some(threads)), ..options.clone() };
        // Threads inherit the cores of the one that starts them.
        let start = || {
            cores::bind(&cores);
            own.machine()
        };
        let machine = std::thread::scope(|scope| scope.spawn(start).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        tracing::info!("Engine {index:03}: it has the cores {cores:?}.");
        let device = self.device.open_for(index, &EngineOptions { machine: Some(machine.clone()), ..own })?;
        Ok(ReplicaOptions { device, machine, cores })
    }
}
