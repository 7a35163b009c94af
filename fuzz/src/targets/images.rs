//! Image files.

use tokenmill_common::images::{Crop, Filter, Layout};

use crate::folder::{listing, repository};

/// Larger images are sound, and too slow to fuzz.
const MAX_PIXELS: usize = 1 << 20;

pub fn seeds() -> Vec<Vec<u8>> {
    let files = listing(&repository().join("crates/image/tests/files"));
    files.iter().filter(|path| path.is_file()).map(|path| std::fs::read(path).unwrap()).collect()
}

/// What is accepted has the size that its header gave, and can be resized.
pub fn run(file: &[u8]) -> bool {
    let Ok(source) = tokenmill_image::size_of(file) else { return false };
    if source[0] * source[1] > MAX_PIXELS {
        return false;
    }
    let crops = vec![Crop { origin: [0, 0], source, size: [12, 8] }];
    let layout = Layout { filter: Filter::Bicubic, steps: Vec::new(), crops };
    let Ok(crops) = tokenmill_image::crops(file, &layout) else { return false };
    assert_eq!(crops[0].rgb.len(), 3 * 12 * 8);
    true
}
