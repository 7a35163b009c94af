//! The backward products at sizes that no tiny checkpoint reaches.

use std::num::NonZeroUsize;

use tokenmill_backend::Backend;
use tokenmill_cpu::backward::{LowRankGradient, Transposer};
use tokenmill_cpu::{Isa, Machine, Precision};

use crate::linear::{ENCODINGS, Weights, error_limit};
use crate::{cpu, relative_error, uniform, upload};

fn machine() -> Machine {
    Machine::new(Isa::best(), NonZeroUsize::new(3).unwrap()).unwrap()
}

fn exact(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

fn product(left: &[f64], right: &[f64], inner: usize) -> Vec<f64> {
    let width = right.len() / inner;
    let dot = |row: &[f64], column: usize| {
        row.iter().zip(right[column..].iter().step_by(width)).map(|(a, b)| a * b).sum::<f64>()
    };
    left.chunks(inner).flat_map(|row| (0..width).map(move |column| dot(row, column))).collect()
}

fn transposed(matrix: &[f64], width: usize) -> Vec<f64> {
    (0..width).flat_map(|column| matrix[column..].iter().step_by(width).copied()).collect()
}

#[test]
fn products_with_a_transpose_match_f64_for_gradients_of_any_size() {
    let mut rng = fastrand::Rng::with_seed(1);
    // The last takes two slabs.
    let cases = ENCODINGS.map(|encoding| (encoding, (300, 530))).into_iter().chain([(ENCODINGS[0], (4200, 500))]);
    for (encoding, (outputs, inputs)) in cases {
        let weights = Weights::random(&mut rng, (outputs, inputs), encoding);
        let d_output = [1e-30, 1.0, 1e30].map(|size| uniform(&mut rng, outputs, size)).concat();
        let expected = product(&exact(&d_output), &exact(&weights.real), outputs);
        for (precision, tolerance) in
            [(Precision::Int16, error_limit(encoding, inputs).max(1e-3)), (Precision::F32, 1e-5)]
        {
            let mut cpu = cpu(Isa::best(), 1, precision);
            let (d_output, mut d_input) =
                (upload(&mut cpu, &d_output, outputs), upload(&mut cpu, &vec![0.0; 3 * inputs], inputs));
            let matrix = weights.load(&mut cpu).matrix;
            Transposer::new(&machine(), precision).multiply_add(&d_output, &matrix, &mut d_input).unwrap();
            for (found, expected) in cpu.read(&d_input).into_iter().zip(expected.chunks(inputs)) {
                let error = relative_error(found, expected);
                assert!(error < tolerance, "{encoding:?} in {precision:?}: {error}");
            }
        }
    }
}

#[test]
fn low_rank_gradients_match_f64() {
    let (mut rng, mut cpu) = (fastrand::Rng::with_seed(2), cpu(Isa::best(), 1, Precision::Int16));
    let (tokens, inputs, outputs, scale) = (70, 141, 263, 0.5);
    for rank in [1, 16, 40] {
        let [a, b, x, d_y] =
            [rank * inputs, outputs * rank, tokens * inputs, tokens * outputs].map(|len| uniform(&mut rng, len, 1.0));
        let (mut d_a, mut d_b) = (vec![0.0; a.len()], vec![0.0; b.len()]);
        let mut d_x = upload(&mut cpu, &vec![0.0; x.len()], inputs);
        let mut gradient = LowRankGradient::new(&a, &b, rank, scale);
        gradient.backward(&upload(&mut cpu, &x, inputs), &upload(&mut cpu, &d_y, outputs), &mut d_x, &machine());
        gradient.add_to(&mut d_a, &mut d_b, |output| output);

        let d_y: Vec<_> = d_y.iter().map(|&value| f64::from(value * scale)).collect();
        let hidden = product(&exact(&x), &transposed(&exact(&a), inputs), inputs);
        let d_hidden = product(&d_y, &exact(&b), outputs);
        assert!(relative_error(&cpu.read(&d_x).concat(), &product(&d_hidden, &exact(&a), rank)) < 1e-5);
        assert!(relative_error(&d_a, &product(&transposed(&d_hidden, rank), &exact(&x), tokens)) < 1e-5);
        assert!(relative_error(&d_b, &product(&transposed(&d_y, outputs), &hidden, tokens)) < 1e-5);
    }
}
