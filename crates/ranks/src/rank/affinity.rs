//! A rank's place on its host, and the cores that are its own.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokenmill_common::cores;

use crate::Group;
use crate::protocol::{decode, encode};

pub struct RankAffinity {
    /// Its number among the ranks of this host, and how many those are.
    pub local_rank: usize,
    pub local_ranks: usize,
    /// As many as it has cores for.
    pub threads: NonZeroUsize,
    cores: Vec<usize>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct RankLocation {
    version: String,
    host: String,
    cores: Vec<usize>,
}

impl RankAffinity {
    /// Ranks that may use the same cores divide them. Those that `mpirun` has kept apart stay as they are.
    pub fn find(group: &dyn Group) -> Result<Self> {
        let mine =
            RankLocation { version: env!("CARGO_PKG_VERSION").into(), host: host_name(), cores: cores::allowed() };
        let all: Vec<RankLocation> = group.exchange(&encode(&mine)).iter().map(|bytes| decode(bytes)).collect();
        ensure!(all.iter().all(|other| other.version == mine.version), "the ranks run different versions of Tokenmill");
        let place_among = |is_alike: &dyn Fn(&&RankLocation) -> bool| {
            (all[..group.rank()].iter().filter(is_alike).count(), all.iter().filter(is_alike).count())
        };
        let (local_rank, local_ranks) = place_among(&|other| other.host == mine.host);
        let (place, sharers) = place_among(&|other| **other == mine);
        let (cores, threads) = cores::share(place, sharers);
        Ok(Self { local_rank, local_ranks, threads, cores })
    }

    /// Keeps this thread, and those that it starts, to the rank's cores. The kernel then gives them memory nearby.
    pub fn bind(&self) {
        cores::bind(&self.cores);
    }
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}
