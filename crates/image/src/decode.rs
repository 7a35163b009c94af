//! Decoding a file as a viewer would show it: upright, and on white.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use tokenmill_common::images::{Pixels, Size};

const MAX_PIXELS: usize = 1 << 27;
/// JPEG's and GIF's own limit.
const MAX_SIDE: usize = 65_535;
/// What a decoder may take for metadata, which can be compressed.
const METADATA_BYTES: u64 = 64 << 20;

/// A file whose header has been read.
pub struct Decoder<'a> {
    file: &'a [u8],
    format: ImageFormat,
    orientation: Orientation,
    decoded_bytes: usize,
    /// Once it is upright.
    pub size: Size,
}

/// Reads only the header, and fails for a file that is past the limits.
pub fn size_of(file: &[u8]) -> Result<Size> {
    Ok(open(file)?.size)
}

fn format_of(file: &[u8]) -> Result<ImageFormat> {
    const TAKEN: &str = "only PNG, JPEG, WebP and GIF images are supported";
    match (image::guess_format(file), infer::get(file)) {
        (Ok(format), _) if format.reading_enabled() => Ok(format),
        (_, Some(kind)) => bail!("it is {}, and {TAKEN}", kind.mime_type()),
        _ if file.is_empty() => bail!("it is empty"),
        _ => bail!("it is no known kind of image; {TAKEN}"),
    }
}

fn reader(file: &[u8], format: ImageFormat, bytes: usize) -> ImageReader<Cursor<&[u8]>> {
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(file), format), Limits::no_limits());
    limits.max_alloc = Some(METADATA_BYTES + bytes as u64);
    reader.limits(limits);
    reader
}

pub fn open(file: &[u8]) -> Result<Decoder<'_>> {
    let format = format_of(file)?;
    let mut header = reader(file, format, 0).into_decoder().context("its header is damaged")?;
    let [width, height] = <[u32; 2]>::from(header.dimensions()).map(|side| side as usize);
    ensure!(
        (1..=MAX_PIXELS).contains(&(width * height)) && width.max(height) <= MAX_SIDE,
        "it is {width}x{height}, and an image may have from 1 to {MAX_PIXELS} pixels, and at most {MAX_SIDE} on a side"
    );
    // Viewers show an image with damaged EXIF data as it is stored.
    let exif = header.exif_metadata().ok().flatten().unwrap_or_default();
    // Some WebP writers keep JPEG's prefix.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    let orientation = orientation.or_else(|| header.orientation().ok()).unwrap_or(Orientation::NoTransforms);
    let is_sideways = matches!(orientation.to_exif(), 5..=8);
    let size = if is_sideways { [height, width] } else { [width, height] };
    Ok(Decoder { file, format, orientation, decoded_bytes: header.total_bytes() as usize, size })
}

impl Decoder<'_> {
    /// The decoded image, and either a decoder's own buffers or the converted copies.
    pub fn peak_bytes(&self) -> usize {
        self.decoded_bytes + 8 * self.size[0] * self.size[1]
    }

    /// An animation gives its first frame.
    pub fn decode(self) -> Result<Pixels> {
        ensure!(self.format != ImageFormat::Jpeg || !is_cut_off(self.file), "it is cut off");
        let decoded = reader(self.file, self.format, self.peak_bytes()).decode().context("it is damaged")?;
        let mut upright = DynamicImage::from(on_white(decoded));
        upright.apply_orientation(self.orientation);
        let size = [upright.width(), upright.height()].map(|side| side as usize);
        ensure!(size == self.size, "it is damaged: its size is not what its header says");
        Ok(Pixels { size, rgb: upright.into_bytes() })
    }
}

fn on_white(image: DynamicImage) -> image::RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    image::RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}

/// Whether no end marker follows a JPEG's first scan. Its decoder would fill the rest with grey, and say nothing.
fn is_cut_off(mut jpeg: &[u8]) -> bool {
    loop {
        jpeg = match *jpeg {
            [0xFF, 0xDA, ..] => return !jpeg.windows(2).any(|pair| pair == [0xFF, 0xD9]),
            // A segment, which may hold a thumbnail with markers of its own.
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref rest @ ..] => rest,
            [] => return true,
        };
    }
}
