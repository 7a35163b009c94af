//! Small computations that hold a GPU back end against the CPU, at start-up and in tests.

mod cases;
pub mod draws;
mod heads;
mod recurrent;
mod routing;
mod shared_keys;

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
pub use cases::{AttentionCase, Case, ExpertsCase, MadeUp, ProductCase, RowsCase, values};
pub use heads::{GatesCase, HeadsCase};
pub use recurrent::RecurrentCase;
pub use routing::RoutingCase;
pub use shared_keys::SharedKeysCase;
use tokenmill_backend::Backend;
use tokenmill_cpu::{Cpu, Isa, Machine, Precision};

/// Fails unless a back end is within `tolerance` of the CPU, and has the same bits in smaller batches.
pub fn examine(case: &impl Case, gpu: &mut impl Backend, tolerance: f32) -> Result<()> {
    let mut cpu = Cpu::new(Machine::new(Isa::best(), NonZeroUsize::MIN)?, Precision::F32);
    let (expected, found) = (case.run(&mut cpu, usize::MAX)?, case.run(gpu, usize::MAX)?);
    ensure!(found.len() == expected.len(), "it gives {} rows, and the CPU {}", found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let allowed = tolerance * expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let is_close = |(found, expected): &(&f32, &f32)| (*found - *expected).abs() <= allowed;
        ensure!(
            found.len() == expected.len(),
            "row {index} has {} values, and the CPU's {}",
            found.len(),
            expected.len()
        );
        if let Some((found, expected)) = found.iter().zip(expected).find(|pair| !is_close(pair)) {
            bail!("row {index} has {found} where the CPU has {expected}");
        }
    }
    let bits = |rows: &[Vec<f32>]| Vec::from_iter(rows.iter().flatten().map(|value| value.to_bits()));
    ensure!(bits(&case.run(gpu, case.small_batch())?) == bits(&found), "the bits depend on the batch");
    Ok(())
}
