//! Decoding and resizing against what `scripts/record_images.py` recorded from Pillow and torchvision.

use std::path::{Path, PathBuf};

use tokenmill_common::images::{Crop, Filter, Layout, Pixels, Size};
use tokenmill_image::{crops, size_of};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn resized(file: &[u8], size: Option<Size>, filter: Filter) -> anyhow::Result<Pixels> {
    let source = size_of(file)?;
    let crop = Crop { origin: [0, 0], source, size: size.unwrap_or(source) };
    Ok(crops(file, &Layout { filter, steps: Vec::new(), crops: vec![crop] })?.remove(0))
}

fn decoded(file: &[u8]) -> anyhow::Result<Pixels> {
    resized(file, None, Filter::Bilinear)
}

fn files() -> Vec<(String, Vec<u8>)> {
    let paths = path("files").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let named = |path: PathBuf| (path.file_name().unwrap().to_str().unwrap().to_owned(), std::fs::read(path).unwrap());
    let mut files = Vec::from_iter(paths.map(named));
    files.sort();
    assert!(files.len() > 20);
    files
}

/// The largest and the mean difference, in levels.
fn differences(got: &Pixels, right: &str) -> (u8, f64) {
    let right = decoded(&std::fs::read(path(right)).unwrap()).unwrap();
    assert_eq!(got.size, right.size);
    let all = Vec::from_iter(got.rgb.iter().zip(&right.rgb).map(|(a, b)| a.abs_diff(*b)));
    (*all.iter().max().unwrap(), all.iter().map(|&level| f64::from(level)).sum::<f64>() / all.len() as f64)
}

#[test]
fn every_kind_of_file_looks_as_it_does_in_pillow() {
    for (name, file) in files() {
        let (largest, mean) = differences(&decoded(&file).unwrap(), &format!("files/viewed/{name}.png"));
        // JPEG leaves its decoders some freedom.
        let limits = if name.ends_with(".jpg") { (6, 1.0) } else { (1, 0.2) };
        assert!(largest <= limits.0 && mean <= limits.1, "{name}: {largest} and {mean}");
    }
}

#[test]
fn resizing_is_within_a_level_of_torchvision() {
    let noise = std::fs::read(path("resized/noise.png")).unwrap();
    for filter in [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos] {
        for size @ [width, height] in [[12, 9], [48, 16], [20, 40]] {
            let name = format!("resized/{filter:?}-{width}x{height}.png").to_lowercase();
            let (largest, mean) = differences(&resized(&noise, Some(size), filter).unwrap(), &name);
            assert!(largest <= 1 && mean < 0.05, "{name}: {largest} and {mean}");
        }
    }
}

#[test]
fn a_file_that_is_cut_off_is_refused_or_has_its_whole_first_frame() {
    for (name, file) in files() {
        let whole = decoded(&file).unwrap();
        for len in 0..file.len() {
            assert!(
                decoded(&file[..len]).ok().is_none_or(|pixels| pixels == whole || name.starts_with("turned")),
                "{name} at {len}"
            );
        }
        assert_eq!(decoded(&[&file[..], b"\xFF\xDAtrailing data"].concat()).unwrap(), whole, "{name}");
    }
}

#[test]
fn damage_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for (_, file) in files() {
        for _ in 0..40 {
            let mut damaged = file.clone();
            damaged[rng.usize(..file.len())] = rng.u8(..);
            refused += usize::from(resized(&damaged, Some([8, 8]), Filter::Bicubic).is_err());
        }
    }
    assert!(refused > 100);
}

#[test]
fn other_files_and_huge_ones_are_refused_by_name() {
    let mut huge = std::fs::read(path("files/animated.gif")).unwrap();
    huge[6..10].fill(0xFF);
    let cases: [(&[u8], _); 5] = [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "it is video/mp4"),
        (b"BM\0\0\0\0\0\0\0\0\0\0\0\0", "it is image/bmp"),
        (b"%PDF-1.7\n", "it is application/pdf"),
        (&huge, "it is 65535x65535"),
    ];
    for (file, cause) in cases {
        let error = size_of(file).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
