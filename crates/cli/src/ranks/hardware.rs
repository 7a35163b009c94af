//! What each rank computes on.

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;
use tokenmill_engine::{Cpu, DeviceMemory, EngineOptions, Machine, Precision, available_bytes};
use tokenmill_ranks::{Group, Hardware, Seat};

use crate::serve::EngineFlags;

pub fn kind(_: &EngineFlags) -> &'static str {
    "cpu"
}

pub fn serve(group: Arc<dyn Group>, engine: Option<UnixStream>, flags: &EngineFlags) -> Result<()> {
    tokenmill_ranks::serve(group, engine, |seat| Cores::take(seat, flags))
}

struct Cores {
    machine: Machine,
    precision: Precision,
}

impl Cores {
    fn take(seat: &Seat, flags: &EngineFlags) -> Result<Self> {
        seat.bind();
        let options = flags.options()?;
        let options = EngineOptions { threads: options.threads.or(Some(seat.threads)), ..options };
        Ok(Self { machine: options.machine()?, precision: options.precision })
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}", self.machine)
    }
}

impl Hardware for Cores {
    type Backend = Cpu;

    fn backend(&self) -> Result<Cpu> {
        Ok(Cpu::new(self.machine.clone(), self.precision))
    }

    fn memory(&self) -> Result<DeviceMemory> {
        available_bytes().map(|free| DeviceMemory { free, total: free })
    }
}
