use tokenmill_cpu::Isa;
use tokenmill_cpu::logits::{RUN, run_masses, run_maxima};

use crate::{bits, relative_error, uniform};

#[test]
fn runs_reduce_to_their_maxima_and_masses() {
    let mut logits = uniform(&mut fastrand::Rng::with_seed(1), 3 * RUN + 5, 20.0);
    logits[7] = f32::NEG_INFINITY;
    let maxima: Vec<_> = logits.chunks(RUN).map(|run| run.iter().copied().fold(f32::MIN, f32::max)).collect();
    let exact = logits.chunks(RUN).map(|run| run.iter().map(|&logit| ((f64::from(logit) - 20.0) / 2.0).exp()).sum());
    let twin = run_masses(Isa::PORTABLE, &logits, 20.0, 2.0);
    assert!(relative_error(&twin, &exact.collect::<Vec<_>>()) < 1e-6);
    for isa in Isa::available() {
        assert_eq!(run_maxima(isa, &logits), Some(maxima.clone()));
        assert_eq!(bits(&run_masses(isa, &logits, 20.0, 2.0)), bits(&twin));
    }
}

#[test]
fn nan_and_infinity_are_found_anywhere() {
    for isa in Isa::available() {
        for (at, bad) in (0..RUN + 9).flat_map(|at| [(at, f32::NAN), (at, f32::INFINITY)]) {
            let mut logits = vec![-1.0; RUN + 9];
            logits[at] = bad;
            assert_eq!(run_maxima(isa, &logits), None, "{bad} at {at} on {isa}");
        }
    }
}
