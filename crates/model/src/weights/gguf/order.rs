//! The orders in which GGUF files keep rows and columns that Transformers has otherwise.

use anyhow::{Result, ensure};
use tokenmill_backend::{RowBlock, ScanShape};

#[derive(Clone, Copy)]
pub enum Order {
    Same,
    /// Each head's rotated pairs are side by side, rather than half a head apart.
    Pairs {
        head_size: usize,
    },
    /// From `start` on, value heads of `size` items take the key heads in turn, rather than one after another.
    ValueHeads {
        start: usize,
        size: usize,
        shape: ScanShape,
    },
}

impl Order {
    /// Where the file has Transformers' item `index`.
    pub fn stored(self, index: usize) -> usize {
        match self {
            Self::Pairs { head_size } => {
                let within = index % head_size;
                let half = head_size / 2;
                index - within + within % half * 2 + within / half
            }
            Self::ValueHeads { start, size, shape } if index >= start => {
                let head = (index - start) / size;
                let per_key = shape.value_heads / shape.key_heads;
                start + (head % per_key * shape.key_heads + head / per_key) * size + (index - start) % size
            }
            Self::Same | Self::ValueHeads { .. } => index,
        }
    }

    /// A file's values in Transformers' order.
    pub fn restore(self, values: &[f32]) -> Vec<f32> {
        (0..values.len()).map(|index| values[self.stored(index)]).collect()
    }
}

/// Puts the columns of `rows` decoded rows back in Transformers' order of value heads. No value changes.
pub fn restore_columns(block: &mut RowBlock, rows: usize, shape: ScanShape) -> Result<()> {
    let groups = block.scales.len() / rows;
    ensure!(groups.is_multiple_of(shape.value_heads), "its groups of quantised values reach across value heads");
    restore_heads(&mut block.bytes, rows, shape);
    restore_heads(&mut block.scales, rows, shape);
    restore_heads(&mut block.offsets, rows, shape);
    Ok(())
}

fn restore_heads<T: Copy>(items: &mut Vec<T>, rows: usize, shape: ScanShape) {
    let size = items.len() / rows / shape.value_heads;
    let order = Order::ValueHeads { start: 0, size: 1, shape };
    let stored = std::mem::replace(items, Vec::with_capacity(items.len()));
    for row in 0..rows {
        for head in 0..shape.value_heads {
            items.extend_from_slice(&stored[(row * shape.value_heads + order.stored(head)) * size..][..size]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_head_keeps_its_key_head_and_its_scales() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let key_heads = rng.usize(1..5);
            let per_key = rng.usize(1..4);
            let groups = rng.usize(1..3);
            let rows = rng.usize(1..4);
            let shape = ScanShape { key_heads, value_heads: key_heads * per_key, key_size: 1, value_size: 2 * groups };
            // Each code is its head's place in the file, and so is each scale.
            let heads = |len| (0..rows * shape.value_heads * len).map(move |index| (index / len) as u8);
            let bytes = heads(shape.value_size).collect();
            let mut block = RowBlock { bytes, scales: heads(groups).map(f32::from).collect(), ..Default::default() };
            restore_columns(&mut block, rows, shape).unwrap();
            for (index, &code) in block.bytes.iter().enumerate() {
                let head = index / shape.value_size;
                assert_eq!(usize::from(code) / shape.value_heads, head / shape.value_heads, "it stays in its row");
                assert_eq!(usize::from(code) % key_heads, head % shape.value_heads / per_key);
                assert_eq!(block.scales[index / 2], f32::from(code));
            }
            block.bytes.sort_unstable();
            assert!(block.bytes.into_iter().eq(heads(shape.value_size)));
        }
    }

    #[test]
    fn a_group_that_spans_heads_is_refused() {
        let shape = ScanShape { key_heads: 2, value_heads: 4, key_size: 1, value_size: 16 };
        let mut block = RowBlock { bytes: vec![0; 64], scales: vec![1.0; 2], ..Default::default() };
        assert!(restore_columns(&mut block, 1, shape).unwrap_err().to_string().contains("across value heads"));
    }
}
