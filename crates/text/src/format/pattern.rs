//! The fixed text of a call, with holes for what varies.

use serde::{Deserialize, Serialize};

/// Spelt as the text itself. Whitespace is written as it stands, and read as any amount or none; `~` is the same, and
/// writes nothing.
/// The holes are `$NAME`, `$KEY`, `$ID` and `$IS_STRING`, and `$(text)` writes that text and reads any few characters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pattern(pub Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Piece {
    Word(String),
    Space(String),
    Any(String),
    Name,
    Key,
    Id,
    /// `true` or `false`.
    IsString,
}

const HOLES: [(&str, Piece); 4] =
    [("$NAME", Piece::Name), ("$KEY", Piece::Key), ("$ID", Piece::Id), ("$IS_STRING", Piece::IsString)];

impl From<&str> for Pattern {
    fn from(mut spelling: &str) -> Self {
        let mut pattern = Self::default();
        while let Some(next) = spelling.chars().next() {
            let hole = HOLES.into_iter().find_map(|(name, hole)| Some((hole, spelling.strip_prefix(name)?)));
            let any = spelling.strip_prefix("$(").and_then(|rest| rest.split_once(')'));
            let piece;
            (piece, spelling) = match (hole, any) {
                (Some(hole), _) => hole,
                (_, Some((text, rest))) => (Piece::Any(text.into()), rest),
                _ if next == '~' => (Piece::Space(String::new()), &spelling[1..]),
                _ => (Piece::from(next), &spelling[next.len_utf8()..]),
            };
            pattern.push(piece);
        }
        pattern
    }
}

impl From<char> for Piece {
    fn from(letter: char) -> Self {
        if letter.is_whitespace() { Self::Space(letter.into()) } else { Self::Word(letter.into()) }
    }
}

impl Piece {
    /// What is written for it, unless it is a hole.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Word(text) | Self::Space(text) | Self::Any(text) => Some(text),
            Self::Name | Self::Key | Self::Id | Self::IsString => None,
        }
    }
}

impl Pattern {
    pub fn push(&mut self, piece: Piece) {
        match (self.0.last_mut(), piece) {
            (Some(Piece::Word(text)), Piece::Word(more)) | (Some(Piece::Space(text)), Piece::Space(more)) => {
                *text += &more
            }
            (_, piece) => self.0.push(piece),
        }
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|piece| !matches!(piece, Piece::Space(_))).filter_map(Piece::text)
    }

    /// With `fill`'s text in each hole.
    pub fn write<'a>(&'a self, fill: impl Fn(&Piece) -> &'a str) -> String {
        self.0.iter().map(|piece| piece.text().unwrap_or_else(|| fill(piece))).collect()
    }

    /// For a pattern without holes.
    pub fn text(&self) -> String {
        self.write(|_| "")
    }
}
