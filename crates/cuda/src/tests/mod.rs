//! These need a card, or `scripts/with-cuda-shim`.

mod engine;
mod float64;
mod graphs;
mod kernels;
mod probes;

use std::num::NonZeroUsize;
use std::sync::{RwLock, RwLockReadGuard};

use tokenmill_cpu::{Isa, Machine, Precision};

use crate::{CudaDevice, Options};

/// A test that counts the card's memory holds it alone.
static CARD: RwLock<()> = RwLock::new(());

fn share_card() -> RwLockReadGuard<'static, ()> {
    CARD.read().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn machine() -> Machine {
    Machine::new(Isa::best(), NonZeroUsize::MIN).unwrap()
}

/// No fallback hides a kernel that is wrong.
fn device(options: Options) -> CudaDevice {
    CudaDevice::untested(0, machine(), options).unwrap()
}

/// Each set of kernels that the card has.
fn devices() -> Vec<CudaDevice> {
    let plain = Options::default();
    let mut all = vec![Options { precision: Precision::F32, ..plain }, Options { portable_kernels: true, ..plain }];
    if device(plain).context.architecture == 90 {
        all.extend([plain, Options { fp8_activations: true, ..plain }]);
    }
    all.into_iter().map(device).collect()
}
