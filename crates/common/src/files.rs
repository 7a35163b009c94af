//! Reading users' files, with errors that name the file and the likely cause.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// For a path in a setting: no shell expands `~` in YAML, in Python or after `--flag=`.
pub fn expand_home(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

pub fn open(path: &Path) -> Result<File> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let mut start = [0; LFS_POINTER.len()];
    ensure!(
        file.read_exact_at(&mut start, 0).is_err() || start != LFS_POINTER,
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
        path.display()
    );
    Ok(file)
}

/// Reads UTF-8, or UTF-16 that has a byte-order mark. The mark is dropped.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
    decode_text(&bytes).with_context(|| format!("{} is not UTF-8 text", path.display()))
}

/// As [`read_text`], for bytes at hand.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_malformed, "it has bytes that are not valid in {}", encoding.name());
    Ok(text.into_owned())
}

pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    let json = serde_json::from_str(&text).or_else(|error| serde_json::from_str(&tag_non_finite(&text)).or(Err(error)));
    json.with_context(|| format!("{} is not a JSON object", path.display()))
}

/// Python writes a bare word for a number that is not finite, as in Nemotron-H's configs. This respells each as
/// Transformers 5 does, so that it is an error only to what reads it as a number.
fn tag_non_finite(text: &str) -> String {
    let mut tagged = String::with_capacity(text.len());
    let mut rest = text;
    let mut is_in_string = false;
    while let Some(first) = rest.chars().next() {
        let word = ["Infinity", "-Infinity", "NaN"].into_iter().find(|word| !is_in_string && rest.starts_with(word));
        let len = match word {
            Some(word) => word.len(),
            None if rest.starts_with(r"\\") || rest.starts_with(r#"\""#) => 2,
            None => first.len_utf8(),
        };
        match word {
            Some(word) => tagged += &format!(r#"{{"__float__": "{word}"}}"#),
            None => tagged += &rest[..len],
        }
        is_in_string ^= first == '"';
        rest = &rest[len..];
    }
    tagged
}

/// Also true of a broken link, so that reading it fails and the file is not silently done without.
pub fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// An empty object if the file does not exist.
pub fn read_optional_json(path: &Path) -> Result<Map<String, Value>> {
    if is_there(path) { read_json(path) } else { Ok(Map::new()) }
}

#[test]
fn only_bare_words_are_taken_for_numbers_that_are_not_finite() {
    let text = r#"{"limit": [0.0, Infinity, -Infinity], "é NaN": "\" NaN \\", "last": NaN}"#;
    let tagged = |word| serde_json::json!({"__float__": word});
    let limit = [0.0.into(), tagged("Infinity"), tagged("-Infinity")];
    let expected = serde_json::json!({"limit": limit, "é NaN": r#"" NaN \"#, "last": tagged("NaN")});
    assert_eq!(serde_json::from_str::<Value>(&tag_non_finite(text)).unwrap(), expected);
}
