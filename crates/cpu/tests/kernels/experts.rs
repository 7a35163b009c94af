use tokenmill_backend::{Activation, Backend, Encoding, Experts, Float, Mlp, Norm, Routing, Storage};
use tokenmill_cpu::{Isa, Precision};

use crate::linear::Weights;
use crate::{bits, cpu, uniform, upload};

/// Experts share one input, of which a few rows read the `i16` values and their sums, and more rows only the bytes.
/// Those of a lone token all read one row.
#[test]
fn narrow_experts_with_uneven_rows_give_each_token_its_own_bits() {
    const ROWS: [usize; 5] = [1, 2, 3, 5, 17];
    let (mut rng, hidden, width) = (fastrand::Rng::with_seed(1), 544, 32);
    // An expert's logit is the input with its number.
    let picks = Vec::from_iter((0..ROWS.len() * hidden).map(|at| f32::from(at / hidden == at % hidden)));
    let router = Weights::dense((ROWS.len(), hidden), Float::F32, &picks);
    let mut tokens = Vec::new();
    for (expert, rows) in ROWS.into_iter().enumerate() {
        tokens.extend((0..rows).map(|_| {
            let mut token = uniform(&mut rng, hidden, 1.0);
            token[expert] = 9.0;
            token
        }));
    }
    rng.shuffle(&mut tokens);
    for (bits_in_code, group, offsets) in [(4, 32, true), (6, 16, false), (8, 1000, false)] {
        let encoding = Encoding::Int { bits: bits_in_code, group, offsets };
        let shapes = [(width, hidden), (width, hidden), (hidden, width)];
        let weights = ROWS.map(|_| shapes.map(|shape| Weights::random(&mut rng, shape, encoding)));
        for isa in Isa::available() {
            let mut cpu = cpu(isa, 2, Precision::Int16);
            let experts = Vec::from_iter(weights.iter().map(|own| {
                let [gate, up, down] = own.each_ref().map(|weights| weights.load(&mut cpu));
                Mlp { gate: Some(gate), up, down, activation: Activation::Silu }
            }));
            let mut layer = Experts { router: router.load(&mut cpu), experts, routing: Routing::softmax(1, true) };
            let norm = Norm { weight: cpu.load_vector(&vec![1.0; hidden]), eps: 1e-5 };
            for per_token in [1, 3] {
                layer.routing.per_token = per_token;
                let mut run = |values: &[f32]| {
                    let mut residual = upload(&mut cpu, values, hidden);
                    cpu.experts(&layer, &norm, &mut residual, None, &Default::default());
                    bits(&cpu.read(&residual).concat())
                };
                let alone = Vec::from_iter(tokens.iter().flat_map(|token| run(token)));
                assert!(alone != bits(&tokens.concat()), "the experts add something");
                assert!(run(&tokens.concat()) == alone, "{per_token} of {encoding:?} on {isa}");
            }
        }
    }
}
