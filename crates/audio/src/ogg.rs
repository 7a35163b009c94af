//! Ogg's pages. The demuxer skips a damaged one without a word, and its sound with it.

use std::collections::HashMap;

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use crate::AudioError;
use crate::bytes::{bytes_at, require};

const MARK: &[u8] = b"OggS";
const HEADER: usize = 27;

pub fn check_pages(file: &[u8]) -> Result<(), AudioError> {
    let damaged = |at: usize, cause: &str| Err(AudioError::Damaged(format!("at byte {at}, {cause}")));
    // For each stream whose sound has begun, its next page's number. A capture of a broadcast jumps before that.
    let (mut at, mut expected) = (0, HashMap::new());
    while at < file.len() && file[at..].iter().zip(MARK).all(|(found, mark)| found == mark) {
        let [segments] = bytes_at(file, at + HEADER - 1)?;
        let body = at + HEADER + usize::from(segments);
        require(file, body)?;
        let end = body + file[at + HEADER..body].iter().map(|&len| usize::from(len)).sum::<usize>();
        require(file, end)?;
        let page = &file[at..end];
        let word = |at| bytes_at(page, at).map(u32::from_le_bytes);
        let (is_first, stream, number) = (page[5] & 2 != 0, word(14)?, word(18)?);
        if word(22)? != checksum(page) {
            return damaged(at, "an Ogg page fails its checksum");
        }
        let next = expected.remove(&stream).filter(|_| !is_first);
        if next.is_some_and(|next| number > next) {
            return damaged(at, "an Ogg page is missing");
        }
        if next.is_some() || i64::from_le_bytes(bytes_at(page, 6)?) > 0 {
            expected.insert(stream, number.wrapping_add(1));
        }
        at = end;
    }
    match file[at..].windows(MARK.len()).any(|bytes| bytes == MARK) {
        true => damaged(at, "no Ogg page starts where one should"),
        false => Ok(()),
    }
}

pub fn checksum(page: &[u8]) -> u32 {
    let mut crc = Crc32::new(0);
    [&page[..22], &[0; 4], &page[26..]].into_iter().for_each(|part| crc.process_buf_bytes(part));
    crc.crc()
}
