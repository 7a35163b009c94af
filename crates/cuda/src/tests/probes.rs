//! Each primitive against what an H100 computed, so that the stand-in's twins answer to hardware.
//!
//! `h100-probes.json` has the first warp's words from the `probes` stage of `benchmarks/gpu_check`.

use std::collections::BTreeMap;

use super::{device, share_card};
use crate::Options;

#[test]
fn primitives_agree_with_an_h100() {
    let _card = share_card();
    let recorded: BTreeMap<String, String> = serde_json::from_str(include_str!("h100-probes.json")).unwrap();
    let probes = device(Options::default()).probe().unwrap();
    assert!(probes.contains_key("probe_mma"));
    for (name, threads) in probes {
        let word = |at| u32::from_str_radix(&recorded[name][at..at + 8], 16).unwrap();
        let expected = Vec::from_iter((0..recorded[name].len()).step_by(8).map(word));
        let found = threads[..32].concat();
        if !name.contains("mma") {
            assert_eq!(found, expected, "{name}");
            continue;
        }
        // Tensor cores truncate their sums, and Hopper's keep about 13 fraction bits of FP8 ones.
        let [found, expected]: [&[f32]; 2] = [bytemuck::cast_slice(&found), bytemuck::cast_slice(&expected)];
        let largest = expected.iter().fold(0f32, |largest, sum| largest.max(sum.abs()));
        let allowed = largest * if name.contains("fp8") { 2e-3 } else { 1e-5 };
        assert_eq!(found.len(), expected.len(), "{name}");
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= allowed), "{name}");
    }
}
