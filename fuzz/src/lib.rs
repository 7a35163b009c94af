//! A target for each parser. `fuzz/run` drives them with libFuzzer, and `cargo test` with a few seeded mutations.

mod allocator;
mod folder;
mod mutate;
mod targets;

use std::sync::{Mutex, Once};

pub use mutate::mutate;
pub use targets::TARGETS;

pub struct Target {
    pub name: &'static str,
    /// Good inputs, made from the tests' fixtures or by our own writers.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if a property does not hold, and returns whether the input was accepted.
    run: fn(&[u8]) -> bool,
}

impl Target {
    /// Also fails if our own code panics and then recovers, as the engine and the audio reader do.
    pub fn check(&self, input: &[u8]) -> bool {
        static OWN_PANIC: Mutex<Option<String>> = Mutex::new(None);
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                if panic.location().is_some_and(|place| place.file().starts_with("crates/")) {
                    *OWN_PANIC.lock().unwrap() = Some(panic.to_string());
                }
                report(panic);
            }));
        });
        let is_accepted = (self.run)(input);
        let caught = OWN_PANIC.lock().unwrap().take();
        assert_eq!(caught, None, "a panic was caught");
        is_accepted
    }
}

#[test]
fn every_target_accepts_its_seeds_and_survives_their_mutations() {
    const MUTATIONS: usize = 40;
    for target in TARGETS {
        let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
        for (index, seed) in seeds.iter().enumerate() {
            assert!(target.check(seed), "`{}` refuses its seed {index}", target.name);
        }
        for round in 0..MUTATIONS {
            let mut input = seeds[random.usize(..seeds.len())].clone();
            (0..=round % 3).for_each(|_| mutate(&mut input, &mut random));
            if std::panic::catch_unwind(|| target.check(&input)).is_err() {
                panic!("`{}` fails on b\"{}\"", target.name, input.escape_ascii());
            }
        }
    }
}
