//! The sweep's JSON Lines file, to which each line goes as soon as it is known.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

pub struct Journal {
    pub path: PathBuf,
    file: File,
    /// Each line with its newline.
    pub text: String,
}

impl Journal {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create(&path));
        Ok(Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path, text: String::new() })
    }

    /// One line with the fields of all these objects, in the order of their names.
    pub fn write(&mut self, kind: &str, parts: &[&Value]) -> Result<()> {
        let mut fields: Map<_, _> = parts.iter().filter_map(|part| part.as_object().cloned()).flatten().collect();
        fields.insert("kind".into(), kind.into());
        fields.insert("ts".into(), jiff::Timestamp::now().strftime("%FT%T+00:00").to_string().into());
        fields.sort_keys();
        let line = format!("{}\n", Value::Object(fields));
        self.text += &line;
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
