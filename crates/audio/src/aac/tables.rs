//! As much of ISO/IEC 14496-3's tables as it takes to step over a channel without decoding it.

use std::sync::LazyLock;

use symphonia::core::io::vlc::{BitOrder, Codebook, CodebookBuilder, Entry8x16};

pub const RATES: [u32; 13] =
    [96_000, 88_200, 64_000, 48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 12_000, 11_025, 8_000, 7_350];

/// From each rate up, the bands of a long and of a short window. A digit in base 36 is a band's width in fours.
const BANDS: [(u32, &str, &str); 7] = [
    (75_132, "11111111111111222223333344679bggggggggggg", "111111222479"),
    (55_426, "11111111111111222233344456679aaaaaaaaaaaaaaaaaa", "111111222479"),
    (37_566, "111111111122222223333445566778888888888888888888o", "11111222333444"),
    (27_713, "111111111122222223333445566778888888888888888888888", "11111222333444"),
    (18_783, "1111111111122222222223333444556677899abcddggggg", "111111122233445"),
    (9_391, "222222222223333333334444555667789aabcdefggg", "111111112233455"),
    (0, "33333333333334444444555566677899abcdefgk", "111111122223455"),
];

/// The Huffman code of the scale factors, and then those of the spectrum.
///
/// Each is canonical, so the number of words of each length defines it. If its words are followed by more bits, a
/// hexadecimal digit for each word counts them: one for a sign, and five for an escape.
const CODES: [(&[usize], &str); 12] = [
    (&[1, 0, 1, 3, 2, 4, 3, 5, 4, 6, 6, 6, 5, 8, 4, 7, 3, 7, 46], ""),
    (&[1, 0, 0, 0, 8, 0, 24, 0, 24, 8, 16], ""),
    (&[0, 0, 1, 1, 7, 24, 15, 19, 14], ""),
    (
        &[1, 0, 0, 4, 2, 6, 3, 5, 15, 15, 8, 9, 3, 3, 5, 2],
        "011112222232343311223232331221224334323244332333223243344233333344442233434443233",
    ),
    (
        &[0, 0, 0, 10, 6, 0, 9, 21, 8, 14, 11, 2],
        "433331202222121144443333333333332222222222221111444444333333333433344422222243333",
    ),
    (&[1, 0, 0, 4, 4, 0, 4, 12, 12, 12, 18, 10, 4], ""),
    (&[0, 0, 0, 9, 0, 16, 13, 8, 23, 8, 4], ""),
    (&[1, 0, 2, 1, 0, 4, 5, 10, 14, 15, 8, 4], "0112221122211222222221122212122222222211222222222222112222222222"),
    (&[0, 0, 1, 5, 7, 10, 14, 15, 8, 4], "2212120112222222221122222222221212222222121222222222221212222112"),
    (
        &[1, 0, 2, 1, 0, 4, 3, 8, 11, 20, 31, 38, 32, 14, 4],
        "0112221122211222222221122222221212222222212222222212221222212222112222222222222122212222222222222222\
         222212212222222122222222222222212212222122222222222222222222222222222",
    ),
    (
        &[0, 0, 0, 3, 8, 14, 17, 25, 31, 41, 22, 8],
        "2222112222211222202211222222222222121222222222222121222222222222222222122222122222222222222222121222\
         222212222221222222222222222221212122222222222222212122212221222222122",
    ),
    (
        &[0, 0, 0, 2, 6, 7, 16, 59, 55, 95, 43, 6],
        "02c1122222212122222221122222222222222277777271217277772222277227772272777272277222177222212772272722\
         2222272212222221222222222222221222222222226222222621222222222222222222222222222222122222222222222222\
         21222222222222222222222222222112222222222222222222222222212212122212222211222212212112112",
    ),
];

/// What follows a word of a Huffman code: the number of signs, plus this for each escape.
pub const ESCAPE: u8 = 5;

pub static BOOKS: LazyLock<[Codebook<Entry8x16>; 12]> = LazyLock::new(|| {
    CODES.map(|(counts, followers)| {
        let (mut words, mut lens, mut next) = (Vec::new(), Vec::new(), 0);
        for (len, &count) in (1..).zip(counts) {
            words.extend((next..).take(count));
            lens.resize(words.len(), len);
            next = (next + count as u32) << 1;
        }
        let mut followers = digits(followers);
        followers.resize(words.len(), 0);
        let book = CodebookBuilder::new(BitOrder::Verbatim).bits_per_read(8).make(&words, &lens, &followers);
        book.expect("the codes are complete")
    })
});

/// The width of each band, in fours.
pub struct Bands {
    pub long: Vec<u8>,
    pub short: Vec<u8>,
}

impl Bands {
    pub fn at(rate: u32) -> Self {
        let (_, long, short) = BANDS.into_iter().find(|&(least, ..)| rate >= least).expect("the last starts at zero");
        Self { long: digits(long), short: digits(short) }
    }
}

fn digits(text: &str) -> Vec<u8> {
    text.chars().map(|digit| digit.to_digit(36).expect("the tables hold digits") as u8).collect()
}
