//! Finds where the elements of an AAC frame start and end. None states its length, so each is stepped over.

use std::io::{Error, Result};
use std::ops::Range;

use symphonia::core::io::{BitReaderLtr, FiniteBitStream, ReadBitsLtr};

use super::tables::{BOOKS, Bands, ESCAPE};

/// A program config element can list no more.
const MAX_ELEMENTS: usize = 48;

const SINGLE: u32 = 0;
const PAIR: u32 = 1;
const COUPLING: u32 = 2;
const LOW_FREQUENCY: u32 = 3;
const DATA: u32 = 4;
const PROGRAM: u32 = 5;
const FILL: u32 = 6;

const SILENT_BOOK: usize = 0;
const NOISE_BOOK: usize = 13;

/// One channel or two.
pub struct Element {
    pub channels: usize,
    pub bits: Range<usize>,
}

pub fn split(frame: &[u8], bands: &Bands) -> Result<Vec<Element>> {
    let (mut reader, mut elements) = (Reader { bits: BitReaderLtr::new(frame), bands }, Vec::new());
    let position = |reader: &Reader| 8 * frame.len() - reader.bits.bits_left() as usize;
    while reader.bits.bits_left() > 3 {
        let start = position(&reader);
        match reader.take(3)? {
            SINGLE | PAIR | LOW_FREQUENCY if elements.len() == MAX_ELEMENTS => return Err(invalid("channels")),
            kind @ (SINGLE | PAIR | LOW_FREQUENCY) => {
                let channels = if kind == PAIR { 2 } else { 1 };
                reader.element(channels)?;
                elements.push(Element { channels, bits: start..position(&reader) });
            }
            COUPLING => return Err(Error::other("AAC's coupling channels are not supported")),
            DATA => reader.data()?,
            PROGRAM => reader.program()?,
            FILL => reader.fill()?,
            _ => break,
        }
    }
    Ok(elements)
}

fn invalid(part: &str) -> Error {
    Error::other(format!("an AAC frame's {part} are not valid"))
}

/// How a channel's 1,024 values are laid out.
#[derive(Clone)]
struct Windows<'a> {
    is_short: bool,
    /// The number of windows in each group.
    groups: Vec<u32>,
    /// The bands that are coded.
    widths: &'a [u8],
}

struct Reader<'a> {
    bits: BitReaderLtr<'a>,
    bands: &'a Bands,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: u32) -> Result<u32> {
        self.bits.read_bits_leq32(len)
    }

    fn skip(&mut self, len: u32) -> Result<()> {
        self.bits.ignore_bits(len)
    }

    fn flag(&mut self) -> Result<bool> {
        self.bits.read_bool()
    }

    fn element(&mut self, channels: usize) -> Result<()> {
        self.skip(4)?;
        let shared = if channels == 2 && self.flag()? { Some(self.windows()?) } else { None };
        // Each band of a pair may say whether it is coded as a sum and a difference.
        if let Some(windows) = &shared
            && self.take(2)? == 1
        {
            self.skip((windows.groups.len() * windows.widths.len()) as u32)?;
        }
        (0..channels).try_for_each(|_| self.channel(shared.clone()))
    }

    fn windows(&mut self) -> Result<Windows<'a>> {
        let is_short = self.take(4)? >> 1 & 3 == 2;
        let (all, count) =
            if is_short { (&self.bands.short, self.take(4)?) } else { (&self.bands.long, self.take(6)?) };
        let mut groups = vec![1];
        if is_short {
            for _ in 1..8 {
                let joined = if self.flag()? { groups.pop() } else { None };
                groups.push(joined.unwrap_or(0) + 1);
            }
        } else if self.flag()? {
            return Err(Error::other("AAC with prediction is not supported"));
        }
        Ok(Windows { is_short, groups, widths: all.get(..count as usize).ok_or_else(|| invalid("bands"))? })
    }

    fn channel(&mut self, shared: Option<Windows<'a>>) -> Result<()> {
        self.skip(8)?;
        let windows = shared.map_or_else(|| self.windows(), Ok)?;
        let books = self.sections(&windows)?;
        self.scale_factors(&books)?;
        if self.flag()? {
            let pulses = self.take(2)? + 1;
            self.skip(6 + 9 * pulses)?;
        }
        if self.flag()? {
            self.noise_shaping(windows.is_short)?;
        }
        if self.flag()? {
            return Err(Error::other("AAC with gain control is not supported"));
        }
        let sizes = windows.groups.iter().flat_map(|count| windows.widths.iter().map(move |&w| count * u32::from(w)));
        books.into_iter().zip(sizes).try_for_each(|(book, fours)| self.spectrum(book, fours))
    }

    /// The code book of each band of each group.
    fn sections(&mut self, windows: &Windows) -> Result<Vec<usize>> {
        let (mut books, width) = (Vec::new(), if windows.is_short { 3 } else { 5 });
        for group in 1..=windows.groups.len() {
            let end = group * windows.widths.len();
            while books.len() < end {
                let (book, mut len) = (self.take(4)? as usize, books.len());
                loop {
                    let step = self.take(width)?;
                    len += step as usize;
                    if step + 1 < 1 << width {
                        break;
                    }
                }
                if len > end {
                    return Err(invalid("sections"));
                }
                books.resize(len, book);
            }
        }
        Ok(books)
    }

    fn scale_factors(&mut self, books: &[usize]) -> Result<()> {
        let first_noise = books.iter().position(|&book| book == NOISE_BOOK);
        for (band, _) in books.iter().enumerate().filter(|&(_, &book)| book != SILENT_BOOK) {
            if Some(band) == first_noise { self.skip(9)? } else { _ = self.bits.read_codebook(&BOOKS[0])? }
        }
        Ok(())
    }

    fn noise_shaping(&mut self, is_short: bool) -> Result<()> {
        let (windows, count_bits, length_bits, order_bits) = if is_short { (8, 1, 4, 3) } else { (1, 2, 6, 5) };
        for _ in 0..windows {
            let filters = self.take(count_bits)?;
            let resolution = if filters > 0 { 3 + self.take(1)? } else { 0 };
            for _ in 0..filters {
                self.skip(length_bits)?;
                if let order @ 1.. = self.take(order_bits)? {
                    let saved = self.take(2)? & 1;
                    self.skip(order * (resolution - saved))?;
                }
            }
        }
        Ok(())
    }

    fn spectrum(&mut self, book: usize, fours: u32) -> Result<()> {
        let words = match book {
            1..=4 => fours,
            5..=11 => 2 * fours,
            _ => return Ok(()),
        };
        let book = &BOOKS[book];
        for _ in 0..words {
            let (followers, _) = self.bits.read_codebook(book)?;
            self.skip((followers % ESCAPE).into())?;
            for _ in 0..followers / ESCAPE {
                let len = self.bits.read_unary_ones()?;
                self.skip(len.saturating_add(4))?;
            }
        }
        Ok(())
    }

    fn data(&mut self) -> Result<()> {
        let is_aligned = self.take(5)? & 1 == 1;
        let len = match self.take(8)? {
            255 => 255 + self.take(8)?,
            len => len,
        };
        if is_aligned {
            self.bits.realign();
        }
        self.skip(8 * len)
    }

    /// This says where the loudspeakers stand, which does not matter to a mean.
    fn program(&mut self) -> Result<()> {
        self.skip(10)?;
        let mut list = 0;
        for (count_bits, entry_bits) in [(4, 5), (4, 5), (4, 5), (2, 4), (3, 4), (4, 5)] {
            list += self.take(count_bits)? * entry_bits;
        }
        for mixdown_bits in [4, 4, 3] {
            if self.flag()? {
                self.skip(mixdown_bits)?;
            }
        }
        self.skip(list)?;
        self.bits.realign();
        let comment = self.take(8)?;
        self.skip(8 * comment)
    }

    fn fill(&mut self) -> Result<()> {
        let len = match self.take(4)? {
            15 => 14 + self.take(8)?,
            len => len,
        };
        self.skip(8 * len)
    }
}
