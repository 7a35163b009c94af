//! Where FLAC's frames end. The demuxer takes whatever follows them for a part of the last one, and drops it.

use symphonia::core::checksum::Crc16Ansi;
use symphonia::core::io::Monitor;

/// The length of `file` without what follows its last whole frame, unless that is the start of another.
pub fn sound_len(file: &[u8]) -> usize {
    let Some(start) = first_frame(file) else { return file.len() };
    // A frame ends with its checksum, which brings a running one back to zero.
    let (mut crc, mut end) = (Crc16Ansi::new(0), file.len());
    for (at, &byte) in file.iter().enumerate().skip(start) {
        crc.process_byte(byte);
        if crc.crc() == 0 {
            end = at + 1;
        }
    }
    if matches!(file[end..], [0xFF] | [0xFF, 0xF8 | 0xF9, ..]) { file.len() } else { end }
}

fn first_frame(file: &[u8]) -> Option<usize> {
    let mut at = 4;
    loop {
        let block = u32::from_be_bytes(*file.get(at..)?.first_chunk()?) as usize;
        at += 4 + (block & 0xFF_FFFF);
        if block >> 31 == 1 {
            return Some(at);
        }
    }
}
