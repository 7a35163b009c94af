//! Routed experts as vLLM's clients read them.

use npyz::{AutoSerialize, WriteOptions, WriterBuilder};
use tokenmill_engine::RoutedExperts;

/// A NumPy file of tokens by layers by experts, in the narrowest type that fits.
pub fn experts_as_npy(RoutedExperts { shape, ids }: &RoutedExperts) -> Vec<u8> {
    let dimensions = [ids.len() / shape.width(), shape.layers, shape.per_token].map(|len| len as u64);
    let written = match shape.experts {
        ..=256 => npy(&dimensions, ids.iter().map(|&id| id as u8)),
        _ => npy(&dimensions, ids.iter().copied()),
    };
    written.expect("the values have the shape, and a vector takes any bytes")
}

fn npy<T: AutoSerialize>(shape: &[u64], values: impl Iterator<Item = T>) -> std::io::Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut writer = WriteOptions::new().default_dtype().shape(shape).writer(&mut file).begin_nd()?;
    writer.extend(values)?;
    writer.finish().map(|()| file)
}
