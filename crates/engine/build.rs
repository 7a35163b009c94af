//! Hashes the sources that decide the KV cache's bytes, so that no other build's blocks on disk are ever read.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Result;
use std::path::Path;

const SOURCES: [&str; 8] = [
    "../../Cargo.lock",
    "../backend/src",
    "../cpu/src",
    "../cuda/src",
    "../image/src",
    "../model/src",
    "../scheduler/src",
    "src",
];

fn add(path: &Path, hasher: &mut DefaultHasher) -> Result<()> {
    if !path.is_dir() {
        return std::fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let mut children = path.read_dir()?.map(|child| Ok(child?.path())).collect::<Result<Vec<_>>>()?;
    children.retain(|child| child.is_dir() || child.extension().is_some_and(|extension| extension == "rs"));
    children.sort();
    children.iter().try_for_each(|child| add(child, hasher))
}

fn main() -> Result<()> {
    let mut hasher = DefaultHasher::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        add(Path::new(source), &mut hasher)?;
    }
    println!("cargo::rustc-env=TOKENMILL_SOURCES={:x}", hasher.finish());
    Ok(())
}
