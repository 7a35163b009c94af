//! What a family's Transformers processor decides: the sizes that an image is cut to, and the text around its tokens.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tokenmill_common::images::{Crop, Filter, Layout, Size};

use crate::config::Fields;

/// Idefics3 never resizes an image to a longer side.
const MAX_TILED_SIDE: usize = 4096;
pub(super) const SOFT_TOKENS: [usize; 5] = [70, 140, 280, 560, 1120];
const MAX_ASPECT_RATIO: usize = 200;
const MAX_PANNED_CROPS: usize = 64;
/// Settings for video, which no request has.
const IDLE_KEYS: [&str; 6] = ["videos_kwargs", "fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"];

#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    /// What a chat template writes for an image, and what it writes on either side of that.
    pub marker: &'static str,
    pub frame: [&'static str; 2],
    /// The token that fills the positions of an image's embeddings.
    pub placeholder: &'static str,
    /// The side of the square of pixels that becomes one token.
    pub token_side: usize,
    pub(super) filter: Filter,
    pub(super) sizing: Sizing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sizing {
    /// Idefics3: square tiles of an image whose longer side is `longest_edge`, and then the whole as one tile.
    Tiles { side: usize, longest_edge: usize, splits: bool },
    /// Gemma 3: one square, and perhaps more along a long image.
    Square { side: usize, pans: bool, min_crop: usize, max_crops: usize, min_ratio: f64 },
    /// Gemma 4: as large as so many tokens allow.
    Tokens(usize),
    /// Qwen: near its own size, within the least and the most pixels.
    Area([usize; 2]),
}

/// An image's place in a prompt.
pub struct Arrangement {
    pub layout: Layout,
    /// What replaces the marker: a text before each crop's tokens, and one after the last.
    pub texts: Vec<String>,
}

impl Processor {
    /// With `mm_processor_kwargs`.
    pub fn with_kwargs(&self, kwargs: &Map<String, Value>) -> Result<Self> {
        let mut settings = kwargs.clone();
        settings.retain(|key, value| !value.is_null() && !IDLE_KEYS.contains(&key.as_str()));
        if let Some(nested) = Fields(kwargs).object("images_kwargs")? {
            settings.remove("images_kwargs");
            settings.extend(nested.0.clone());
        }
        let known = self.sizing.keys();
        if let Some(key) = settings.keys().find(|key| !known.contains(&key.as_str())) {
            bail!("`{key:.100}` is not a setting of this model's images; these are: {}", known.join(", "));
        }
        let edges = &["longest_edge", "shortest_edge"][..if let Sizing::Area(_) = self.sizing { 2 } else { 1 }];
        for (name, sizes) in settings.iter().filter_map(|(name, sizes)| Some((name, Fields(sizes.as_object()?)))) {
            if let Some(key) = sizes.0.keys().find(|key| sizes.is_set(key) && !edges.contains(&key.as_str())) {
                bail!("`{name}` takes {}, and not `{key:.100}`", edges.join(" and "));
            }
        }
        Ok(Self { sizing: self.sizing.with(Fields(&settings))?, ..self.clone() })
    }

    /// With what the model's own processor config says.
    pub(super) fn configured(self, settings: Fields) -> Result<Self> {
        ensure!(settings.get("do_resize")?.unwrap_or(true), "`do_resize` must be true");
        let filter = match settings.get::<u8>("resample")? {
            None => self.filter,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(other) => bail!("`resample` is {other}, and only 1, 2 and 3 are supported"),
        };
        Ok(Self { filter, sizing: self.sizing.with(settings)?, ..self })
    }

    /// The columns and the rows of a crop's tokens.
    pub fn grid(&self, crop: Size) -> [usize; 2] {
        crop.map(|side| side / self.token_side)
    }

    /// The most tokens that one crop has under any settings, if there is such a bound.
    pub fn most_crop_tokens(&self) -> Option<usize> {
        match self.sizing {
            Sizing::Tiles { side, .. } | Sizing::Square { side, .. } => Some((side / self.token_side).pow(2)),
            Sizing::Tokens(_) => SOFT_TOKENS.last().copied(),
            Sizing::Area(_) => None,
        }
    }

    pub fn arrange(&self, image: Size) -> Result<Arrangement> {
        let whole = |size| vec![Crop { origin: [0, 0], source: image, size }];
        let (steps, crops, texts) = match self.sizing {
            Sizing::Tiles { side, longest_edge, splits } => tiles(image, side, longest_edge, splits),
            Sizing::Square { side, pans, min_crop, max_crops, min_ratio } => {
                let mut crops = whole([side; 2]);
                if pans {
                    crops.extend(pan(image, side, min_crop, max_crops, min_ratio));
                }
                let texts = panned_texts(crops.len());
                (Vec::new(), crops, texts)
            }
            Sizing::Tokens(tokens) => {
                (Vec::new(), whole(fill(image, tokens, self.token_side)), vec!["<|image>".into(), "<image|>".into()])
            }
            Sizing::Area(bounds) => (Vec::new(), whole(round(image, bounds, self.token_side)?), vec![String::new(); 2]),
        };
        Ok(Arrangement { layout: Layout { filter: self.filter, steps, crops }, texts })
    }
}

impl Sizing {
    fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Tiles { .. } => &["size", "do_image_splitting", "max_image_size"],
            Self::Square { .. } => &[
                "do_pan_and_scan",
                "pan_and_scan_min_crop_size",
                "pan_and_scan_max_num_crops",
                "pan_and_scan_min_ratio_to_activate",
            ],
            Self::Tokens(_) => &["max_soft_tokens"],
            Self::Area(_) => &["min_pixels", "max_pixels", "size"],
        }
    }

    fn with(self, settings: Fields) -> Result<Self> {
        let within = |object: &str, key: &str| match settings.object(object)? {
            Some(sizes) => sizes.optional_size(key).with_context(|| format!("in `{object}`")),
            None => Ok(None),
        };
        Ok(match self {
            Self::Tiles { side, longest_edge, splits } => {
                let own_side = within("max_image_size", "longest_edge")?.unwrap_or(side);
                ensure!(own_side == side, "`max_image_size` must be {side}, which the vision tower was trained for");
                let longest_edge = within("size", "longest_edge")?.unwrap_or(longest_edge);
                Self::Tiles { side, longest_edge, splits: settings.get("do_image_splitting")?.unwrap_or(splits) }
            }
            Self::Square { side, pans, min_crop, max_crops, min_ratio } => {
                let max_crops = settings.optional_size("pan_and_scan_max_num_crops")?.unwrap_or(max_crops);
                ensure!(
                    max_crops <= MAX_PANNED_CROPS,
                    "`pan_and_scan_max_num_crops` must be at most {MAX_PANNED_CROPS}"
                );
                Self::Square {
                    side,
                    pans: settings.get("do_pan_and_scan")?.unwrap_or(pans),
                    min_crop: settings.optional_size("pan_and_scan_min_crop_size")?.unwrap_or(min_crop),
                    max_crops,
                    min_ratio: settings.positive("pan_and_scan_min_ratio_to_activate")?.unwrap_or(min_ratio),
                }
            }
            Self::Tokens(usual) => {
                let tokens = settings.optional_size("max_soft_tokens")?.unwrap_or(usual);
                ensure!(SOFT_TOKENS.contains(&tokens), "`max_soft_tokens` must be one of {SOFT_TOKENS:?}");
                Self::Tokens(tokens)
            }
            Self::Area([least, most]) => {
                let least = settings.optional_size("min_pixels")?.or(within("size", "shortest_edge")?).unwrap_or(least);
                let most = settings.optional_size("max_pixels")?.or(within("size", "longest_edge")?).unwrap_or(most);
                Self::Area([least, most])
            }
        })
    }
}

/// The size whose longer side is `long`, with the other in proportion, rounded down and then by `finish`.
fn with_longer_side([width, height]: Size, long: usize, finish: impl Fn(usize) -> usize) -> Size {
    let ratio = width as f64 / height as f64;
    if width >= height {
        [long, finish((long as f64 / ratio) as usize)]
    } else {
        [finish((long as f64 * ratio) as usize), long]
    }
}

fn tiles(image: Size, side: usize, longest_edge: usize, splits: bool) -> (Vec<Size>, Vec<Crop>, Vec<String>) {
    const FENCE: &str = "<fake_token_around_image>";
    let mut scaled = with_longer_side(image, longest_edge, |short| short.next_multiple_of(2).max(1));
    if scaled[0].max(scaled[1]) > MAX_TILED_SIDE {
        scaled = with_longer_side(scaled, MAX_TILED_SIDE, |short| short.max(1));
    }
    let tiled = |len: usize| len.max(1).next_multiple_of(side);
    let last = if splits { with_longer_side(scaled, tiled(scaled[0].max(scaled[1])), tiled) } else { [side; 2] };
    let [columns, rows] = last.map(|len| len / side);
    let mut crops = Vec::new();
    let mut texts = Vec::new();
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        if rows * columns > 1 {
            let new_line = if column == 0 && row > 0 { "\n" } else { "" };
            texts.push(format!("{new_line}{FENCE}<row_{}_col_{}>", row + 1, column + 1));
            crops.push(Crop { origin: [column * side, row * side], source: [side; 2], size: [side; 2] });
        }
    }
    texts.extend([format!("{}{FENCE}<global-img>", if crops.is_empty() { "" } else { "\n\n" }), FENCE.into()]);
    crops.push(Crop { origin: [0, 0], source: last, size: [side; 2] });
    (vec![scaled, last], crops, texts)
}

fn pan(image: Size, side: usize, min_crop: usize, max_crops: usize, min_ratio: f64) -> Vec<Crop> {
    let axis = usize::from(image[0] < image[1]);
    let long = image[axis];
    let short = image[1 - axis];
    let ratio = long as f64 / short as f64;
    let count = ((ratio + 0.5) as usize).min(long / min_crop).max(2).min(max_crops);
    let len = long.div_ceil(count);
    if ratio < min_ratio || len.min(short) < min_crop {
        return Vec::new();
    }
    let crop = |start: usize| {
        let mut crop = Crop { origin: [0, 0], source: image, size: [side; 2] };
        (crop.origin[axis], crop.source[axis]) = (start, len.min(long - start));
        crop
    };
    (0..long).step_by(len).map(crop).collect()
}

fn panned_texts(crops: usize) -> Vec<String> {
    let open = "\n\n<start_of_image>";
    let close = "<end_of_image>\n\n";
    // The wording is what the model was trained with.
    let before = |crop: usize| match crop {
        0 if crops == 1 => open.into(),
        0 => format!("Here is the original image {open}"),
        1 => format!("{close} and here are some crops to help you see better {open}"),
        _ => format!("{close} {open}"),
    };
    (0..crops).map(before).chain([close.into()]).collect()
}

fn fill([width, height]: Size, tokens: usize, unit: usize) -> Size {
    let factor = ((tokens * unit * unit) as f64 / (width * height) as f64).sqrt();
    let grid = match [width, height].map(|side| (factor * side as f64 / unit as f64) as usize) {
        [_, 0] => [(width / height).min(tokens), 1],
        [0, _] => [1, (height / width).min(tokens)],
        grid => grid,
    };
    grid.map(|count| count * unit)
}

fn round(image: Size, [least, most]: [usize; 2], unit: usize) -> Result<Size> {
    let [width, height] = image;
    ensure!(
        width.max(height) <= MAX_ASPECT_RATIO * width.min(height),
        "this model takes no image with one side more than {MAX_ASPECT_RATIO} times the other, and this is {width}x{height}"
    );
    let by = |count: &dyn Fn(f64) -> f64| image.map(|side| count(side as f64) as usize * unit);
    let area = (width * height) as f64;
    let unit = unit as f64;
    let nearest = by(&|side| (side / unit).round_ties_even());
    Ok(match nearest[0] * nearest[1] {
        pixels if pixels > most => by(&|side| (side / (area / most as f64).sqrt() / unit).floor().max(1.0)),
        pixels if pixels < least => by(&|side| (side * (least as f64 / area).sqrt() / unit).ceil()),
        _ => nearest,
    })
}

#[test]
fn every_size_is_cut_into_crops_that_lie_within_it_and_have_tokens() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let image = [(); 2].map(|()| rng.usize(1..65_536) >> rng.usize(..16)).map(|side| side.max(1));
        let sizing = match rng.usize(..4) {
            0 => Sizing::Tiles { side: 384, longest_edge: rng.usize(1..9000), splits: rng.bool() },
            1 => Sizing::Square {
                side: 96,
                pans: true,
                min_crop: rng.usize(1..99),
                max_crops: rng.usize(1..65),
                min_ratio: 1.0,
            },
            2 => Sizing::Tokens(SOFT_TOKENS[rng.usize(..5)]),
            _ => Sizing::Area([(); 2].map(|()| rng.usize(1..1 << 22))),
        };
        let processor =
            Processor { marker: "", frame: [""; 2], placeholder: "", token_side: 48, filter: Filter::Bicubic, sizing };
        let Ok(Arrangement { layout, texts }) = processor.arrange(image) else {
            assert!(matches!(sizing, Sizing::Area(_)));
            continue;
        };
        let whole = layout.steps.last().unwrap_or(&image);
        assert!(texts.len() == layout.crops.len() + 1 && !layout.steps.concat().contains(&0));
        for Crop { origin, source, size } in layout.crops {
            let tokens: usize = processor.grid(size).iter().product();
            assert!((0..2).all(|axis| source[axis] > 0 && origin[axis] + source[axis] <= whole[axis]));
            assert!((1..=processor.most_crop_tokens().unwrap_or(usize::MAX)).contains(&tokens), "{image:?} {sizing:?}");
        }
    }
}
