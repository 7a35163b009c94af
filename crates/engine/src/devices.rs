//! Where an engine computes.

use std::sync::Arc;

use tokenmill_cpu::CpuDevice;
use tokenmill_model::Device;

/// The device that runs an engine's model, and the CPU that samples and trains. They may be the same.
#[derive(Clone)]
pub struct Devices {
    pub serving: Arc<dyn Device>,
    pub cpu: CpuDevice,
}
