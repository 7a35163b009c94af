//! The host's side of `probes.cu`.

use std::collections::BTreeMap;

use anyhow::Result;
use tokenmill_common::caught;

use crate::CudaDevice;
use crate::kernels::records;
use crate::memory::{Address, Buffer};

const THREADS: usize = 128;
const OUTPUTS: usize = 64;

/// With the words that each thread stores.
const PROBES: [(&str, usize); 11] = [
    ("probe_conversions", 8),
    ("probe_loads", 8),
    ("probe_mma", 4),
    ("probe_wgmma_f16_8", 4),
    ("probe_wgmma_f16_32", 16),
    ("probe_wgmma_f16_128", 64),
    ("probe_wgmma_transposed_8", 4),
    ("probe_wgmma_transposed_64", 32),
    ("probe_wgmma_fp8_8", 4),
    ("probe_wgmma_fp8_32", 16),
    ("probe_wgmma_fp8_128", 64),
];

records! {
    struct ProbeArgs {
        inputs: Address,
        outputs: Address,
    }
}

impl CudaDevice {
    /// Runs each primitive that the card has on the same inputs every time, and returns every thread's words.
    pub fn probe(&self) -> Result<BTreeMap<&'static str, Vec<Vec<u32>>>> {
        let mut rng = fastrand::Rng::with_seed(1);
        // As float16 or as FP8, these are below 32.
        let inputs = Vec::from_iter((0..32 * THREADS).map(|_| rng.u8(0x28..0x50) | rng.u8(..) & 0x80));
        let mut backend = self.backend();
        let mut results = BTreeMap::new();
        for (name, words) in PROBES {
            if name.contains("wgmma") && self.context.architecture != 90 {
                continue;
            }
            let buffer = Buffer::new(self.context, 4 * THREADS * OUTPUTS)?;
            let all = caught(|| {
                let args = ProbeArgs { inputs: backend.queue.stage(&inputs), outputs: backend.queue.address(&buffer) };
                backend.queue.launch(name, [1, 1, 1], args);
                Ok(backend.download::<u32>(args.outputs, THREADS * OUTPUTS))
            })?;
            results.insert(name, all.chunks(OUTPUTS).map(|thread| thread[..words].to_vec()).collect());
        }
        Ok(results)
    }
}
