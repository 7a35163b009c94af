//! A folder as one input: the fixture's name, and each file after a line with its name.
//!
//! A file of tensors has only its header there. Its data come from the fixture, so no mutation is spent on them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

const MARK: &[u8] = b"\n====";
/// More than the header of any fixture.
const GGUF_HEADER: usize = 6000;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The paths in a folder, in order.
pub fn listing(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// For each fixture, its files by name.
pub struct Fixtures(BTreeMap<String, BTreeMap<String, File>>);

struct File {
    head: Vec<u8>,
    data: Vec<u8>,
}

impl Fixtures {
    /// The folders in `parent`, without the files that `is_needed` turns down.
    pub fn read(parent: &Path, is_needed: fn(&str) -> bool) -> Self {
        let name_in = |folder: &Path, path: &Path| path.strip_prefix(folder).unwrap().to_str().unwrap().to_owned();
        let fixture = |folder: PathBuf| {
            let paths =
                listing(&folder).into_iter().flat_map(|path| if path.is_dir() { listing(&path) } else { vec![path] });
            let files = paths.map(|path| (name_in(&folder, &path), File::read(&path)));
            (
                name_in(parent, &folder),
                files
                    .filter(|(name, _)| !["expected.json", "mtp.json"].contains(&&**name) && is_needed(name))
                    .collect(),
            )
        };
        Self(listing(parent).into_iter().filter(|path| path.is_dir()).map(fixture).collect())
    }

    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let section = |(name, file): (&String, &File)| [MARK, name.as_bytes(), b"\n", &file.head].concat();
        let whole = self.0.iter().filter(|(_, files)| !files.is_empty());
        whole.map(|(name, files)| name.bytes().chain(files.iter().flat_map(section)).collect()).collect()
    }

    /// Only the fixture's own file names count, so an input cannot write anywhere else.
    pub fn unpack(&self, input: &[u8]) -> Option<TempDir> {
        let mut sections = sections(input);
        let files = self.0.get(str::from_utf8(sections.next()?).ok()?)?;
        let folder = tempfile::tempdir().unwrap();
        for section in sections {
            let (name, head) = section.split_at(section.iter().position(|&byte| byte == b'\n')?);
            let ((name, file), head) = (files.get_key_value(str::from_utf8(name).ok()?)?, &head[1..]);
            let len = (head.len() as u64).to_le_bytes();
            let has_len = name.ends_with(".safetensors") && head.starts_with(b"{");
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent()?).unwrap();
            fs::write(path, [if has_len { &len[..] } else { &[] }, head, &file.data].concat()).unwrap();
        }
        Some(folder)
    }
}

impl File {
    fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let head = match path.extension().and_then(|extension| extension.to_str()) {
            Some("safetensors") => 8..8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize,
            Some("gguf") => 0..GGUF_HEADER,
            _ => 0..bytes.len(),
        };
        Self { data: bytes[head.end..].to_vec(), head: bytes[head].to_vec() }
    }
}

fn sections(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let all = rest?;
        let end = (0..all.len()).find(|&at| all[at] == MARK[0] && all[at..].starts_with(MARK));
        rest = end.map(|end| &all[end + MARK.len()..]);
        Some(&all[..end.unwrap_or(all.len())])
    })
}
