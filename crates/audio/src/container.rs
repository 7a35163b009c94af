//! What the demuxers leave to their caller: headers that recorders never finished, and files that stop short.

use crate::bytes::{bytes_at, require};
use crate::{AudioError, flac, ogg};

/// A program that writes WAV to a pipe cannot go back to the header, and leaves a size of zero or of at least this.
const UNKNOWN_WAV_SIZE: usize = 0x7FFF_0000;
/// Fewer bytes than this after a file's sound are not more sound.
const STRAY_BYTES: usize = 256;
const LONGEST_FRAME: usize = 2881;

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Wav,
    Flac,
    Ogg,
    Mp4,
    Matroska,
    /// Bare MP3 or AAC frames, which have no header, or else not audio.
    Frames,
}

impl Container {
    pub fn of(file: &[u8]) -> Self {
        match file {
            [b'R', _, _, _, _, _, _, _, b'W', b'A', b'V', b'E', ..] => Self::Wav,
            [b'f', b'L', b'a', b'C', ..] => Self::Flac,
            [b'O', b'g', b'g', b'S', ..] => Self::Ogg,
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => Self::Mp4,
            [0x1A, 0x45, 0xDF, 0xA3, ..] => Self::Matroska,
            _ => Self::Frames,
        }
    }

    /// Where further files of this kind start in `file`. Its demuxer would stop at the first of them.
    pub fn joins(self, file: &[u8]) -> impl Iterator<Item = usize> {
        let next = move |&start: &usize| Some(start + self.first_join(&file[start..])?);
        std::iter::successors(Some(0), next).skip(1)
    }

    /// How much the first file states to be its own, if that is there. Its sound may contain a header.
    fn own_len(self, file: &[u8]) -> usize {
        let whole = |end: &usize| *end <= file.len();
        match self {
            Self::Wav => {
                let end = bytes_at(file, 4).ok().map(|size| u32::from_le_bytes(size) as usize);
                // Some writers count the header in this size.
                end.filter(whole).map_or(0, |end| end.saturating_sub(STRAY_BYTES))
            }
            Self::Mp4 => {
                let is_own = |at| at == 0 || bytes_at(file, at + 4).is_ok_and(|kind| &kind != b"ftyp");
                let next = |&at: &usize| box_end(file, at).ok()?.filter(|end| whole(end) && is_own(at));
                std::iter::successors(Some(0), next).last().unwrap_or(0)
            }
            _ => 0,
        }
    }

    fn first_join(self, file: &[u8]) -> Option<usize> {
        (self.own_len(file).max(1)..file.len()).find(|&at| match (self, &file[at..]) {
            (Self::Wav, [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', ..])
            | (Self::Flac, [b'f', b'L', b'a', b'C', 0 | 0x80, 0, 0, 34, ..])
            | (Self::Mp4, [0, 0, 0, _, b'f', b't', b'y', b'p', ..]) => true,
            // Four bytes occur in sound by chance, so the header must name its kind too.
            (Self::Matroska, [0x1A, 0x45, 0xDF, 0xA3, header @ ..]) => {
                header.windows(4).take(64).any(|name| matches!(name, b"webm" | b"matr"))
            }
            _ => false,
        })
    }

    /// Fails if the framing shows that the end is missing, fills in what a live recording left open, and drops stray
    /// bytes that would spoil the end.
    ///
    /// Returns how many channels take turns in what the decoder will take for one.
    pub fn prepare(self, file: &mut Vec<u8>) -> Result<usize, AudioError> {
        match self {
            Self::Wav => return prepare_wav(file),
            Self::Ogg => ogg::check_pages(file)?,
            Self::Mp4 => file.truncate(check_boxes(file)?),
            Self::Matroska => file.truncate(check_elements(file)?),
            Self::Flac => file.truncate(flac::sound_len(file)),
            Self::Frames => {}
        }
        Ok(1)
    }
}

/// Drops ID3 tags. A picture in front can look like MP3 frames, and a tag behind would spoil a container's end.
pub fn drop_tags(file: &mut Vec<u8>) -> Result<(), AudioError> {
    let mut start = 0;
    while let Some(len) = tag_len(&file[start..]) {
        start += len;
        require(file, start)?;
    }
    file.drain(..start);
    let ends_freely = matches!(Container::of(file), Container::Wav | Container::Frames);
    if !ends_freely && file.last_chunk::<128>().is_some_and(|tag| tag.starts_with(b"TAG")) {
        file.truncate(file.len() - 128);
    }
    Ok(())
}

/// The length of the ID3v2 tag that `bytes` start with.
fn tag_len(bytes: &[u8]) -> Option<usize> {
    let [b'I', b'D', b'3', 2..=4, _, flags, a, b, c, d, ..] = *bytes else { return None };
    let footer = if flags & 0x10 == 0 { 0 } else { 10 };
    Some(10 + [a, b, c, d].iter().fold(0, |size, byte| size << 7 | usize::from(byte & 0x7F)) + footer)
}

fn prepare_wav(file: &mut [u8]) -> Result<usize, AudioError> {
    if file.starts_with(b"RIFX") {
        return Err(AudioError::Unsupported("it is RIFX, the big-endian kind of WAV".into()));
    }
    // RF64 differs only in having its sizes in a chunk of their own.
    if file.starts_with(b"RF64") {
        file[..4].copy_from_slice(b"RIFF");
    }
    let (mut at, mut channels, mut long_size) = (12, 1, None);
    loop {
        let (kind, body) = (bytes_at(file, at)?, at + 8);
        let mut size = u32::from_le_bytes(bytes_at(file, at + 4)?) as usize;
        if &kind == b"data" {
            let stated = long_size.or(Some(size).filter(|size| (1..UNKNOWN_WAV_SIZE).contains(size)));
            // A recorder that was killed leaves the size that it last wrote.
            size = stated.filter(|size| !is_sound(file.get(body + size..))).unwrap_or(file.len() - body);
        }
        require(file, body + size)?;
        match &kind {
            b"fmt " if size >= 16 => channels = declare_mono(&mut file[body..body + size]),
            b"ds64" if size >= 16 => {
                let stated = i64::from_le_bytes(bytes_at(file, body + 8)?);
                long_size = (1..i64::MAX).contains(&stated).then_some(stated as usize);
            }
            b"data" => {
                file[at + 4..body].copy_from_slice(&(size as u32).to_le_bytes());
                file[4..8].copy_from_slice(&((at + size.next_multiple_of(2)) as u32).to_le_bytes());
                return Ok(channels);
            }
            _ => {}
        }
        at = body + size.next_multiple_of(2);
    }
}

/// Whether what follows a WAV's stated sound is neither a chunk nor a tag.
fn is_sound(rest: Option<&[u8]>) -> bool {
    let is_metadata = |rest: &[u8]| {
        let is_named = rest[..4].iter().all(|byte| (b' '..=b'~').contains(byte));
        let fits = bytes_at(rest, 4).is_ok_and(|size| u32::from_le_bytes(size) as usize <= rest.len());
        is_named && fits || tag_len(rest).is_some() || rest.starts_with(b"APETAGEX")
    };
    // A byte of padding may come first.
    rest.is_some_and(|rest| rest.len() >= STRAY_BYTES && !is_metadata(rest) && !is_metadata(&rest[1..]))
}

/// The demuxer misreads more channels than it has loudspeakers for. Returns how many this hid from it.
fn declare_mono(format: &mut [u8]) -> usize {
    const EXTENSIBLE: u16 = 0xFFFE;
    let [tag, channels, block, bits] = [0, 2, 12, 14].map(|at| u16::from_le_bytes([format[at], format[at + 1]]));
    if channels <= 2 || u32::from(block) * 8 != u32::from(channels) * u32::from(bits) {
        return 1;
    }
    format[2..4].copy_from_slice(&1u16.to_le_bytes());
    format[12..14].copy_from_slice(&(block / channels).to_le_bytes());
    if let Some(speakers) = format.get_mut(20..24).filter(|_| tag == EXTENSIBLE) {
        speakers.copy_from_slice(&1u32.to_le_bytes());
    }
    channels.into()
}

/// `None` for a box that states no size.
fn box_end(file: &[u8], at: usize) -> Result<Option<usize>, AudioError> {
    let size = match u32::from_be_bytes(bytes_at(file, at)?) {
        0 => return Ok(None),
        1 => u64::from_be_bytes(bytes_at(file, at + 8)?) as usize,
        size => size as usize,
    };
    Ok(Some(at.saturating_add(size.max(8))))
}

/// Returns where the boxes end.
fn check_boxes(file: &[u8]) -> Result<usize, AudioError> {
    let (mut at, mut indexed) = (0, false);
    // A box of under 16 MiB starts with a zero.
    let is_stray = |rest: &[u8]| matches!(rest, [1..=0xFF, ..]) && rest.len() < STRAY_BYTES;
    while let Some(kind) = file.get(at + 4..at + 8).filter(|kind| kind.iter().all(u8::is_ascii_alphanumeric)) {
        if kind != b"mdat" && is_stray(&file[at..]) {
            break;
        }
        indexed |= kind == b"moov";
        at = box_end(file, at)?.unwrap_or(file.len());
        require(file, at)?;
    }
    if !indexed {
        return Err(AudioError::CutOff("the file ends before its index, the `moov` box".into()));
    }
    Ok(if is_stray(&file[at..]) { at } else { file.len() })
}

/// An element is an id, a size and a body. A live recording's sizes may be unknown, and then the parts are checked.
///
/// Returns where the elements end.
fn check_elements(file: &[u8]) -> Result<usize, AudioError> {
    const SEGMENT: &[u8] = b"\x18\x53\x80\x67";
    let width = |at: usize| bytes_at(file, at).map(|[first]| first.leading_zeros() as usize + 1);
    let (mut at, mut is_closed) = (0, false);
    while let Some(rest @ [first, ..]) = file.get(at..) {
        // Here every id has one byte or four, so none starts like text.
        let is_stray = !matches!(first, 0x10..0x20 | 0x80..) && rest.len() < STRAY_BYTES;
        if is_stray || is_closed && Container::of(rest) != Container::Matroska {
            return Ok(at);
        }
        // The demuxer says what is wrong with this.
        if *first == 0 {
            break;
        }
        at += width(at)?;
        let len = width(at)?.min(8);
        require(file, at + len)?;
        let unknown = (1 << (7 * len)) - 1;
        let size = file[at..at + len].iter().fold(0, |size, &byte| size << 8 | usize::from(byte)) & unknown;
        at += len + if size == unknown { 0 } else { size };
        is_closed = rest.starts_with(SEGMENT) && size != unknown;
    }
    require(file, at).map(|()| file.len())
}

/// Whether another MP3 frame starts after `last`, the last one that was whole.
pub fn has_partial_frame(file: &[u8], last: &[u8]) -> bool {
    let tail = &file[file.len().saturating_sub(2 * LONGEST_FRAME)..];
    let start = tail.windows(last.len().max(1)).rposition(|frame| frame == last);
    start.is_some_and(|start| tail.get(start + last.len()) == Some(&0xFF))
}

/// Whether bare frames give way to more zeros than a frame can hold, as in an unfinished download. Tags may be padded so.
pub fn has_hole(file: &[u8]) -> bool {
    let (mut at, mut zeros) = (file.iter().position(|&byte| byte != 0).unwrap_or(0), 0);
    while let Some(&byte) = file.get(at) {
        zeros = if byte == 0 { zeros + 1 } else { 0 };
        at += tag_len(&file[at..]).unwrap_or(1);
        if zeros > LONGEST_FRAME {
            return true;
        }
    }
    false
}
