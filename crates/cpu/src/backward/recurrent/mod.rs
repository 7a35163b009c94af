//! The backward passes of gated DeltaNet's convolution and scan.
//!
//! They take the plans of the forward pass, and the cache in which that left its states. A sequence that takes several
//! steps must be alone in them and store a state at the end of each but the last, and its steps must come last to first.

mod convolution;
mod scan;
mod sweeps;

pub use convolution::ConvolutionGradient;
pub use scan::ScanGradient;

use crate::recurrent::States;

/// Whether the step's sequence goes on in another step, from which gradients flow back.
fn is_continued(states: &States) -> bool {
    match states.chunks {
        [only] if !only.outputs.is_empty() => {
            assert!(matches!(only.outputs[..], [(end, _)] if end == only.rows.end), "a state lies within a chunk");
            true
        }
        chunks => {
            let is_whole = chunks.iter().all(|chunk| chunk.initial.is_empty() && chunk.outputs.is_empty());
            assert!(is_whole || chunks.len() == 1, "a sequence of several steps shares one");
            false
        }
    }
}
