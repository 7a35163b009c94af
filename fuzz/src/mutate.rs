//! Changes that keep most of an input's structure, and so reach what lies behind its syntax.

use std::ops::Range;

use fastrand::Rng;

/// Sizes at which products, sums and casts go wrong.
const EDGES: [u64; 16] =
    [0, 1, 2, 3, 7, 31, 33, 255, 257, 4097, 1 << 16, 1 << 26, 1 << 31, u32::MAX as u64, 1 << 63, u64::MAX];
const VALUES: [&str; 12] =
    ["-1", "0.5", "1e-300", "1e300", "null", "true", "false", "\"\"", "\"é\"", "[]", "[0]", "{}"];

pub fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let (at, edge) = (random.usize(..=input.len()), EDGES[random.usize(..EDGES.len())]);
    let mut pick = |belongs: fn(&u8) -> bool| run_of(input, belongs, random).unwrap_or(at..at);
    let number = pick(|byte| byte.is_ascii_digit() || *byte == b'.');
    let [word, other_word] = [(); 2].map(|()| pick(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(byte)));
    let [line, other_line] = [(); 2].map(|()| pick(|byte| *byte != b'\n'));
    let (range, bytes) = match random.u8(..12) {
        0..3 => (number, edge.to_string().into()),
        3 => (number, random.u32(..130).to_string().into()),
        4 => (number, VALUES[random.usize(..VALUES.len())].into()),
        5 => (word, input[other_word].to_vec()),
        6 => (line, input[other_line].to_vec()),
        7 => (line, Vec::new()),
        8 => (at..input.len(), Vec::new()),
        9 => (at..input.len().min(at + 1), vec![random.u8(..)]),
        _ => {
            let mut bytes = edge.to_le_bytes()[..1 << random.u8(1..4)].to_vec();
            if random.u8(..4) == 0 {
                bytes.reverse();
            }
            (at..input.len().min(at + bytes.len()), bytes)
        }
    };
    input.splice(range, bytes);
}

/// One of the longest stretches whose bytes all belong. Early ones, where configs and headers lie, come more often.
fn run_of(input: &[u8], belongs: fn(&u8) -> bool, random: &mut Rng) -> Option<Range<usize>> {
    let reach = random.usize(..=input.len());
    let from = random.usize(..=reach);
    let inside = from + input[from..].iter().position(belongs)?;
    let start = input[..inside].iter().rposition(|byte| !belongs(byte)).map_or(0, |before| before + 1);
    Some(start..inside + input[inside..].iter().take_while(|byte| belongs(byte)).count())
}
