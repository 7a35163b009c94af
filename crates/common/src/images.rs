//! What the crate that decodes images and the models both know of them.

/// A width and a height.
pub type Size = [usize; 2];

/// Rows of red, green and blue bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub size: Size,
    pub rgb: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// How an image becomes the crops that a vision tower encodes, each on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub filter: Filter,
    /// The sizes that the whole image is resized to in turn, before it is cut.
    pub steps: Vec<Size>,
    pub crops: Vec<Crop>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crop {
    /// Its top left corner, and its size where it is cut out.
    pub origin: [usize; 2],
    pub source: Size,
    /// What it is resized to.
    pub size: Size,
}
