//! libFuzzer on the target that `FUZZ_TARGET` names. Without that it lists the targets.
//!
//! The seeds are written into the folder `FUZZ_SEEDS`, if it is set.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tokenmill_fuzz::{TARGETS, Target, mutate};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = std::env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).expect("no target has that name")
});

fn write_seeds(target: &Target) {
    let Some(folder) = std::env::var_os("FUZZ_SEEDS") else { return };
    for (index, seed) in (target.seeds)().into_iter().enumerate() {
        std::fs::write(Path::new(&folder).join(format!("seed-{index}")), seed).unwrap();
    }
}

fuzz_target!(
    init: {
        // libFuzzer's own hook would also stop at the panics of libraries, which we catch.
        drop(std::panic::take_hook());
        write_seeds(&TARGET);
    },
    |input: &[u8]| {
        TARGET.check(input);
    }
);

fuzz_mutator!(|buffer: &mut [u8], len: usize, max_len: usize, seed: u32| {
    let mut random = fastrand::Rng::with_seed(seed.into());
    if random.bool() {
        return fuzzer_mutate(buffer, len, max_len);
    }
    let mut input = buffer[..len].to_vec();
    mutate(&mut input, &mut random);
    input.truncate(max_len);
    buffer[..input.len()].copy_from_slice(&input);
    input.len()
});
