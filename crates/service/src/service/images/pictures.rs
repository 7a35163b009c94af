//! From an image's URL to its crops. Only its header is read until the pixels are needed, and those are cached.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokenmill_common::images::{Layout, Pixels};
use tokenmill_common::{SizedCache, lock};
use tokenmill_engine::Image;
use tokenmill_model::{Arrangement, Processor};

use crate::ServiceOptions;

type Digest = [u8; 32];
type Crops = Arc<[Arc<Pixels>]>;

/// It spans the time from a request's check to its encoding.
const CACHE_BYTES: usize = 256 << 20;
const REMEMBERED_CROPS: usize = 1 << 16;
const MAX_FILE_BYTES: usize = 32 << 20;
/// For all of one prompt's images.
const MAX_PROMPT_BYTES: usize = 256 << 20;
const TIMEOUTS_PER_PROMPT: u32 = 6;

pub struct PixelCache {
    crops: Mutex<SizedCache<Digest, Crops>>,
    /// The crops that have been decoded, and so need no check again.
    sound: Mutex<SizedCache<Digest, ()>>,
}

/// Reads one prompt's images.
pub struct Reader<'a> {
    options: &'a ServiceOptions,
    cache: &'a Arc<PixelCache>,
    began: Instant,
    bytes: usize,
}

/// An image as its crops, which have no positions yet, and the texts around them.
pub struct Picture {
    pub crops: Vec<Image>,
    pub texts: Vec<String>,
}

struct File {
    /// What errors call it.
    name: String,
    bytes: Vec<u8>,
    layout: Layout,
    digest: Digest,
}

impl Default for PixelCache {
    fn default() -> Self {
        Self { crops: SizedCache::new(CACHE_BYTES).into(), sound: SizedCache::new(REMEMBERED_CROPS).into() }
    }
}

impl PixelCache {
    fn crops(&self, file: &File) -> Result<Crops> {
        if let Some(crops) = lock(&self.crops).get(&file.digest) {
            return Ok(crops);
        }
        let crops = tokenmill_image::crops(&file.bytes, &file.layout).with_context(|| file.name.clone())?;
        let bytes = crops.iter().map(|crop| crop.rgb.len()).sum();
        let crops: Crops = crops.into_iter().map(Arc::new).collect();
        lock(&self.crops).insert(file.digest, crops.clone(), bytes);
        Ok(crops)
    }

    /// Fails if the crop's file is damaged, which the engine would find only once the reply has begun.
    pub fn check(&self, crop: &Image) -> Result<()> {
        if lock(&self.sound).get(&crop.digest).is_none() {
            (crop.pixels)()?;
            lock(&self.sound).insert(crop.digest, (), 1);
        }
        Ok(())
    }

    pub fn clear(&self) {
        lock(&self.crops).clear();
    }
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a ServiceOptions, cache: &'a Arc<PixelCache>) -> Self {
        Self { options, cache, began: Instant::now(), bytes: 0 }
    }

    /// `number` counts the prompt's images from 1.
    pub fn read(&mut self, url: Option<&str>, number: usize, processor: &Processor) -> Result<Picture> {
        let name = format!("cannot use image {number}");
        let (bytes, Arrangement { layout, texts }) = self.open(url, processor).context(name.clone())?;
        let digest = blake3::keyed_hash(blake3::hash(&bytes).as_bytes(), format!("{layout:?}").as_bytes()).into();
        let file = Arc::new(File { name, bytes, layout, digest });
        let crops = file.layout.crops.iter().enumerate().map(|(index, crop)| {
            let (file, cache, [columns, rows]) = (file.clone(), self.cache.clone(), processor.grid(crop.size));
            let digest = blake3::keyed_hash(&file.digest, &index.to_le_bytes()).into();
            Image {
                positions: 0..columns * rows,
                columns,
                digest,
                pixels: Arc::new(move || Ok(cache.crops(&file)?[index].clone())),
            }
        });
        Ok(Picture { crops: crops.collect(), texts })
    }

    fn open(&mut self, url: Option<&str>, processor: &Processor) -> Result<(Vec<u8>, Arrangement)> {
        let url = url.context("it has neither a URL nor data")?;
        let ServiceOptions { images, media, .. } = self.options;
        let time_left = images.fetch_timeout.saturating_mul(TIMEOUTS_PER_PROMPT).saturating_sub(self.began.elapsed());
        let _reserved = tokenmill_memory::reserve(MAX_FILE_BYTES, "an image's file")?;
        let bytes = media.read(url, MAX_FILE_BYTES, Some(images.fetch_timeout.min(time_left)))?;
        let counted = if images.takes_any_data_url && url.starts_with("data:") { 0 } else { bytes.len() };
        ensure!(counted <= MAX_FILE_BYTES, "it has more than the {} MiB that an image may have", MAX_FILE_BYTES >> 20);
        self.bytes += counted;
        ensure!(self.bytes <= MAX_PROMPT_BYTES, "a prompt's images may have {} MiB in all", MAX_PROMPT_BYTES >> 20);
        let arrangement = processor.arrange(tokenmill_image::size_of(&bytes)?)?;
        Ok((bytes, arrangement))
    }
}
