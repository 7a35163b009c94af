//! Resizing as Pillow and torchvision do: antialiased, by rows and then by columns, with bytes in between.

use anyhow::Result;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use tokenmill_common::images::{Crop, Filter, Layout, Pixels, Size};

/// A bound on what [`cut`] takes besides its input.
pub fn peak_bytes(image: Size, layout: &Layout) -> usize {
    let sizes = layout.steps.iter().copied().chain(layout.crops.iter().map(|crop| crop.size));
    let widest = sizes.clone().map(|size| size[0]).max().unwrap_or(0);
    let tallest = sizes.clone().map(|size| size[1]).fold(image[1], usize::max);
    3 * (widest * tallest + sizes.map(|[width, height]| width * height).sum::<usize>())
}

pub fn cut(image: Pixels, layout: &Layout) -> Result<Vec<Pixels>> {
    let resize = |image: &Pixels, size| resized(image, size, layout.filter);
    let whole = layout.steps.iter().try_fold(image, |image, &size| match size == image.size {
        true => Ok(image),
        false => resize(&image, size),
    })?;
    let crop = |&Crop { origin: [x, y], source, size }: &Crop| {
        if source == whole.size {
            return resize(&whole, size);
        }
        let rows = whole.rgb.chunks_exact(3 * whole.size[0]).skip(y).take(source[1]);
        let rgb = Vec::from_iter(rows.map(|row| &row[3 * x..][..3 * source[0]])).concat();
        resize(&Pixels { size: source, rgb }, size)
    };
    layout.crops.iter().map(crop).collect()
}

fn resized(image: &Pixels, size: Size, filter: Filter) -> Result<Pixels> {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    }));
    // Given both axes at once, the library would begin with the columns, and round differently.
    let pass = |from: &Pixels, size @ [width, height]: Size| {
        let mut rgb = vec![0; 3 * width * height];
        let source = TypedImageRef::<U8x3>::from_buffer(from.size[0] as u32, from.size[1] as u32, &from.rgb)?;
        let mut target = TypedImage::from_buffer(width as u32, height as u32, &mut rgb)?;
        Resizer::new().resize_typed(&source, &mut target, &options)?;
        anyhow::Ok(Pixels { size, rgb })
    };
    if image.size[0] == size[0] { pass(image, size) } else { pass(&pass(image, [size[0], image.size[1]])?, size) }
}
