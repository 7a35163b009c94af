//! When each token was spoken, by where some heads of the decoder looked as they read it.

use std::ops::Range;

use tokenmill_engine::Pool;
use tokenmill_model::AlignmentHead;

/// Positions on either side over which a median smooths the attention.
const SMOOTHING: usize = 3;

/// For each of the tokens at the decoder's positions `fed`, where it ends among the first `len` audio positions.
pub fn token_ends(heads: &[AlignmentHead], fed: Range<usize>, len: usize, pool: &Pool) -> Vec<usize> {
    if fed.is_empty() || len == 0 {
        return vec![0; fed.len()];
    }
    let mut interests = vec![Vec::new(); heads.len()];
    pool.for_each(&mut interests, |index, out| *out = interest(&heads[index], fed.clone(), len));
    let sums: Vec<f32> = (0..fed.len() * len).map(|at| interests.iter().map(|head| head[at]).sum()).collect();
    best_path(&sums, len)
}

/// For each token and position: how much more than other tokens it attends there, in standard deviations.
fn interest(head: &AlignmentHead, fed: Range<usize>, len: usize) -> Vec<f32> {
    let (size, tokens) = (head.size, fed.len() as f32);
    let positions = head.keys.len() / size;
    let dimensions: Vec<_> = (0..size).flat_map(|first| head.keys[first..].iter().step_by(size)).copied().collect();
    let mut weights = Vec::with_capacity(fed.len() * len);
    for query in head.queries[fed.start * size..fed.end * size].chunks(size) {
        let mut scores = vec![0.0; positions];
        for (value, keys) in query.iter().zip(dimensions.chunks(positions)) {
            scores.iter_mut().zip(keys).for_each(|(score, key)| *score += value * key);
        }
        let (largest, scale) = (scores.iter().copied().fold(f32::MIN, f32::max), (size as f32).sqrt().recip());
        scores.iter_mut().for_each(|score| *score = ((*score - largest) * scale).exp());
        let total: f32 = scores.iter().sum();
        weights.extend(scores[..len].iter().map(|score| score / total));
    }
    for position in 0..len {
        let mean = weights[position..].iter().step_by(len).sum::<f32>() / tokens;
        let squares: f32 = weights[position..].iter().step_by(len).map(|weight| (weight - mean).powi(2)).sum();
        let deviation = (squares / tokens).sqrt().max(1e-20);
        weights[position..].iter_mut().step_by(len).for_each(|weight| *weight = (*weight - mean) / deviation);
    }
    let median = |row: &[f32], center: usize| {
        let mirrored = |at: usize| at.min((2 * len - 2).saturating_sub(at));
        let mut near: [f32; 2 * SMOOTHING + 1] =
            std::array::from_fn(|i| row[mirrored((center + i).abs_diff(SMOOTHING))]);
        *near.select_nth_unstable_by(SMOOTHING, f32::total_cmp).1
    };
    weights.chunks(len).flat_map(|row| (0..len).map(move |center| median(row, center))).collect()
}

/// The column at which each row is entered, on the path from corner to corner that never turns back and gains most.
fn best_path(gains: &[f32], columns: usize) -> Vec<usize> {
    // What can be gained up to each cell, with a border above and to the left.
    let (rows, stride) = (gains.len() / columns, columns + 1);
    let mut totals = vec![f32::NEG_INFINITY; (rows + 1) * stride];
    totals[0] = 0.0;
    let before = |totals: &[f32], cell: usize| {
        let others = [cell - stride, cell - stride - 1];
        others.into_iter().fold(cell - 1, |best, other| if totals[other] > totals[best] { other } else { best })
    };
    for (index, gain) in gains.iter().enumerate() {
        let cell = (index / columns + 1) * stride + index % columns + 1;
        totals[cell] = totals[before(&totals, cell)] + gain;
    }
    let (mut entries, mut cell) = (vec![0; rows], totals.len() - 1);
    while cell > stride && cell % stride > 0 {
        entries[cell / stride - 1] = cell % stride - 1;
        cell = before(&totals, cell);
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_finds_a_staircase_under_noise() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut borders, rows) = (vec![0], random.usize(1..8));
            (0..rows).for_each(|row| borders.push(borders[row] + random.usize(1..6)));
            let cells =
                borders.windows(2).flat_map(|step| (0..borders[rows]).map(|at| (step[0]..step[1]).contains(&at)));
            let gains: Vec<_> = cells.map(|on_it| random.f32() - if on_it { 0.0 } else { 2.0 }).collect();
            assert_eq!(best_path(&gains, borders[rows]), borders[..rows]);
        }
    }
}
