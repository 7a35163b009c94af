use std::ops::Range;

use tokenmill_backend::{Backend, Keys, LayerNorm, Scoring, Span, Storage};
use tokenmill_cpu::{Cpu, Isa, Memory, Precision, Rows};

use crate::{bits, cpu, relative_error, uniform, upload};

const HEADS: usize = 3;

/// Runs `work` on every instruction set, requires the same bits of all, and returns the values.
fn on_every_isa(precision: Precision, work: impl Fn(&mut Cpu) -> Rows) -> Vec<f32> {
    let results = Isa::available().into_iter().zip([1, 3].into_iter().cycle()).map(|(isa, threads)| {
        let mut cpu = cpu(isa, threads, precision);
        let rows = work(&mut cpu);
        cpu.read(&rows).concat()
    });
    results
        .reduce(|first, next| {
            assert_eq!(bits(&first), bits(&next));
            first
        })
        .unwrap()
}

#[test]
fn layer_norm_is_right_at_any_width_and_far_from_zero() {
    let mut rng = fastrand::Rng::with_seed(1);
    for width in [5, 32, 49, 384] {
        let [weight, bias] = [(); 2].map(|()| uniform(&mut rng, width, 2.0));
        let values: Vec<_> = uniform(&mut rng, 3 * width, 1.0).iter().map(|value| value + 30.0).collect();
        let got = on_every_isa(Precision::Int16, |cpu| {
            let norm = LayerNorm { weight: cpu.load_vector(&weight), bias: cpu.load_vector(&bias), eps: 1e-3 };
            let mut rows = upload(cpu, &values, width);
            cpu.layer_norm(&mut rows, &norm);
            rows
        });
        let mut exact = Vec::new();
        for row in values.chunks(width) {
            let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
            let variance = row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
            let normed = row.iter().map(|&x| (f64::from(x) - mean) / (variance + 1e-3).sqrt());
            exact.extend(normed.zip(weight.iter().zip(&bias)).map(|(x, (&w, &b))| x * f64::from(w) + f64::from(b)));
        }
        assert!(relative_error(&got, &exact) < 2e-5, "width {width}");
    }
}

#[test]
fn gelu_is_the_exact_one_and_keeps_nan() {
    let values: Vec<_> = (-900..=900).map(|step| step as f32 / 100.0).chain([-1e30, 1e30]).collect();
    let gelu = |cpu: &mut Cpu, values: &[f32]| {
        let mut rows = upload(cpu, values, values.len());
        cpu.gelu(&mut rows);
        rows
    };
    for (&x, got) in values.iter().zip(on_every_isa(Precision::Int16, |cpu| gelu(cpu, &values))) {
        // The normal density, by the midpoint rule.
        let width = f64::from(x).clamp(-10.0, 10.0) / 2000.0;
        let area: f64 = (0..2000).map(|i| (-0.5 * ((f64::from(i) + 0.5) * width).powi(2)).exp() * width).sum();
        let exact = f64::from(x) * (0.5 + area / std::f64::consts::TAU.sqrt());
        let exact = if x < -10.0 { 0.0 } else { exact };
        assert!((f64::from(got) - exact).abs() < 3e-7 * exact.abs().max(1.0), "{x} gave {got}, not {exact}");
    }
    assert!(gelu(&mut cpu(Isa::best(), 1, Precision::Int16), &[f32::NAN]).values(0)[0].is_nan());
}

/// Each pair has some rows of the queries, and the rows of the keys and values that they see.
fn attend(cpu: &mut Cpu, tensors: &[Vec<f32>; 3], size: usize, pairs: &[(Range<usize>, Range<usize>)]) -> Rows {
    let width = HEADS * size;
    let chosen = pairs.iter().flat_map(|pair| &tensors[0][pair.0.start * width..pair.0.end * width]);
    let queries = upload(cpu, &Vec::from_iter(chosen.copied()), width);
    let [keys, values] = [1, 2].map(|which| upload(cpu, &tensors[which], width));
    // A memory that was used before must leave nothing behind.
    let (mut memory, poison) = (Memory::default(), upload(cpu, &vec![f32::NAN; tensors[1].len()], width));
    cpu.memorize([&poison, &poison], Keys::whole(&[0..100, 100..poison.len()], HEADS), &mut memory);
    let sequences = Vec::from_iter(pairs.iter().map(|pair| pair.1.clone()));
    cpu.memorize([&keys, &values], Keys::whole(&sequences, HEADS), &mut memory);
    let (mut out, mut end) = (Rows::default(), 0);
    let spans = pairs.iter().enumerate().map(|(sequence, pair)| {
        end += pair.0.len();
        Span { rows: end - pair.0.len()..end, position: 0, memory: &memory, sequence }
    });
    cpu.attend(&queries, &Vec::from_iter(spans), Scoring::scaled(0.3), &mut out);
    out
}

#[test]
fn unmasked_attention_is_right_and_ignores_its_neighbours() {
    let pairs = [(0..1, 0..530), (1..8, 7..8), (8..110, 8..41), (110..115, 41..297)];
    for (size, precision, limit) in
        [(32, Precision::Int16, 3e-4), (20, Precision::F32, 2e-6), (72, Precision::Int16, 3e-4)]
    {
        let mut rng = fastrand::Rng::with_seed(size as u64);
        let tensors = [115, 530, 530].map(|rows| uniform(&mut rng, rows * HEADS * size, 1.5));
        let got = on_every_isa(precision, |cpu| attend(cpu, &tensors, size, &pairs));

        let at = |which: usize, row: usize, head: usize, d: usize| {
            f64::from(tensors[which][(row * HEADS + head) * size + d])
        };
        let mut exact = Vec::new();
        for (rows, keys) in &pairs {
            for (row, head) in rows.clone().flat_map(|row| (0..HEADS).map(move |head| (row, head))) {
                let score = |key| (0..size).map(|d| at(0, row, head, d) * at(1, key, head, d)).sum::<f64>();
                let weights: Vec<_> = keys.clone().map(|key| (0.3 * score(key)).exp()).collect();
                let mean = |d| keys.clone().zip(&weights).map(|(key, w)| w * at(2, key, head, d)).sum::<f64>();
                exact.extend((0..size).map(|d| mean(d) / weights.iter().sum::<f64>()));
            }
        }
        assert!(relative_error(&got, &exact) < limit, "{}", relative_error(&got, &exact));

        let mut cpu = cpu(Isa::best(), 2, precision);
        for (rows, keys) in &pairs {
            let alone = attend(&mut cpu, &tensors, size, &[(rows.end - 1..rows.end, keys.clone())]);
            assert_eq!(bits(alone.values(0)), bits(&got[(rows.end - 1) * HEADS * size..][..HEADS * size]));
        }
    }
}

#[test]
fn a_radius_a_bias_and_shared_heads_are_right_however_the_rows_are_cut() {
    const SIZE: usize = 24;
    let mut rng = fastrand::Rng::with_seed(3);
    for (len, radius) in [(600, Some(70)), (300, None), (40, Some(1))] {
        let queries = uniform(&mut rng, len * 2 * SIZE, 1.5);
        let [keys, values] = [(); 2].map(|()| uniform(&mut rng, len * SIZE, 1.5));
        let bias = [(); 2].map(|()| uniform(&mut rng, 19, 2.0));
        let run = |cpu: &mut Cpu, cut: usize| {
            let (mut memory, mut out) = (Memory::default(), Rows::default());
            for first_row in (0..len).step_by(cut) {
                let part = first_row * SIZE..(first_row + cut).min(len) * SIZE;
                let [keys, values] = [&keys, &values].map(|all| upload(cpu, &all[part.clone()], SIZE));
                let all = 0..len;
                cpu.memorize(
                    [&keys, &values],
                    Keys { sequences: std::slice::from_ref(&all), first_row, heads: 1 },
                    &mut memory,
                );
            }
            let span = |first: usize| Span {
                rows: first..(first + cut).min(len),
                position: first,
                memory: &memory,
                sequence: 0,
            };
            let (queries, spans) = (upload(cpu, &queries, 2 * SIZE), Vec::from_iter((0..len).step_by(cut).map(span)));
            cpu.attend(&queries, &spans, Scoring { scale: 0.3, radius, bias: &bias }, &mut out);
            out
        };
        let got = on_every_isa(Precision::Int16, |cpu| run(cpu, len));
        assert_eq!(bits(&got), bits(&on_every_isa(Precision::Int16, |cpu| run(cpu, 23))));

        let mut exact = Vec::new();
        for (index, query) in queries.chunks(SIZE).enumerate() {
            let seen = (0..len).filter(|key| key.abs_diff(index / 2) <= radius.unwrap_or(len));
            let weight = |key: usize| {
                let dot: f32 = query.iter().zip(&keys[key * SIZE..]).map(|(a, b)| a * b).sum();
                f64::from(0.3 * dot + bias[index % 2][(key + 9).saturating_sub(index / 2).min(18)]).exp()
            };
            let weights = Vec::from_iter(seen.map(|key| (key, weight(key))));
            let total: f64 = weights.iter().map(|pair| pair.1).sum();
            let sum = |d: usize| weights.iter().map(|(key, w)| w * f64::from(values[key * SIZE + d])).sum::<f64>();
            exact.extend((0..SIZE).map(|d| sum(d) / total));
        }
        assert!(relative_error(&got, &exact) < 3e-4, "{}", relative_error(&got, &exact));
    }
}
