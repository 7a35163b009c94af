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
    /// The file holds earlier results, so lines are held back until a request succeeds.
    pub is_spared: bool,
}

impl Journal {
    pub fn create(path: PathBuf) -> Result<Self> {
        let open = |()| File::options().create(true).append(true).open(&path);
        let file = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(open);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, is_spared: crate::output::is_taken(&path), path, text: String::new() })
    }

    /// One line with the fields of all these objects, in the order of their names.
    pub fn write(&mut self, kind: &str, parts: &[&Value]) -> Result<()> {
        let mut fields: Map<_, _> = parts.iter().filter_map(|part| part.as_object().cloned()).flatten().collect();
        let is_success = fields.get("ok") == Some(&Value::Bool(true));
        fields.insert("kind".into(), kind.into());
        fields.insert("ts".into(), jiff::Timestamp::now().strftime("%FT%T+00:00").to_string().into());
        fields.sort_keys();
        let line = format!("{}\n", Value::Object(fields));
        self.text += &line;
        let written = match (self.is_spared, is_success) {
            (false, _) => self.file.write_all(line.as_bytes()),
            (true, false) => Ok(()),
            (true, true) => self.file.set_len(0).and_then(|()| self.file.write_all(self.text.as_bytes())),
        };
        self.is_spared &= !is_success;
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[test]
fn earlier_results_stay_until_a_request_succeeds() {
    let path = std::env::temp_dir().join(format!("tokenmill-journal-{}.jsonl", std::process::id()));
    std::fs::write(&path, "earlier\n").unwrap();
    let mut journal = Journal::create(path.clone()).unwrap();
    for (ok, is_spared) in [(false, true), (true, false), (false, false)] {
        journal.write("request", &[&serde_json::json!({"ok": ok})]).unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), if is_spared { "earlier\n" } else { &journal.text });
    }
    std::fs::remove_file(path).unwrap();
}
