//! Containers, and AAC's frames.

use tokenmill_audio::RATE;

use crate::folder::{listing, repository};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut clips = listing(&repository().join("crates/audio/clips"));
    clips.retain(|path| path.extension().is_some_and(|extension| extension != "txt" && extension != "f32"));
    clips.iter().map(|path| std::fs::read(path).unwrap()).collect()
}

/// What is accepted is finite sound within the limit.
pub fn run(input: &[u8]) -> bool {
    let mut file = input.to_vec();
    mend_ogg_checksums(&mut file);
    let Ok(samples) = tokenmill_audio::read(file, 1.0) else { return false };
    assert!((1..=RATE).contains(&samples.len()) && samples.iter().all(|sample| sample.is_finite()));
    true
}

fn mend_ogg_checksums(mut file: &mut [u8]) -> Option<()> {
    const POLYNOMIAL: u32 = 0x04C1_1DB7;
    while file.starts_with(b"OggS") {
        let lens = file.get(27..27 + usize::from(*file.get(26)?))?;
        let len = 27 + lens.iter().map(|&len| 1 + usize::from(len)).sum::<usize>();
        let page = file.split_off_mut(..len)?;
        page[22..26].fill(0);
        let shift = |crc: u32, _| (crc << 1) ^ (POLYNOMIAL * (crc >> 31));
        let crc = page.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ (u32::from(byte) << 24), shift));
        page[22..26].copy_from_slice(&crc.to_le_bytes());
    }
    Some(())
}
