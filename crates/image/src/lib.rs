//! From an image file to the crops that a vision tower takes.

mod decode;
mod resize;

pub use decode::size_of;
use tokenmill_common::images::{Layout, Pixels};

/// Decodes the file, if the memory allows, and cuts it up.
pub fn crops(file: &[u8], layout: &Layout) -> anyhow::Result<Vec<Pixels>> {
    let decoder = decode::open(file)?;
    let bytes = decoder.peak_bytes() + resize::peak_bytes(decoder.size, layout);
    let _reserved = tokenmill_memory::reserve_unless_small(bytes, "decoding an image")?;
    resize::cut(decoder.decode()?, layout)
}
