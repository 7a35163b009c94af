//! The file of results, which is also the only record of how far a batch has come.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Progress;
use super::input::Lines;
use super::record::record_id;

/// A power cut loses at most about this much work.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

pub struct Output {
    pub file: File,
    pub name: String,
    /// How much of it to keep. `None` for a stream, which cannot be read back.
    kept_bytes: Option<u64>,
    synced: Instant,
    /// The fingerprint of the model that wrote the last record, if that has one.
    pub model: Option<String>,
}

#[derive(Deserialize)]
struct Written {
    id: String,
    error: Option<IgnoredAny>,
    #[serde(default)]
    response: WrittenResponse,
}

#[derive(Default, Deserialize)]
struct WrittenResponse {
    request_id: String,
}

impl Output {
    /// Changes nothing that is in the file.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if name == "-" || name == "/dev/stdout" {
            let file = std::io::stdout().as_fd().try_clone_to_owned()?.into();
            return Ok(Self {
                file,
                name: "standard output".into(),
                kept_bytes: None,
                synced: Instant::now(),
                model: None,
            });
        }
        let is_file = path.metadata().map_or(true, |about| about.is_file());
        let file = File::options().read(is_file).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        // Some file systems have no locks.
        if is_file && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!("another run is writing {name}");
        }
        Ok(Self { file, name, kept_bytes: is_file.then_some(0), synced: Instant::now(), model: None })
    }

    /// Moves `lines` past those that have their records. Anything else in the file is an error, and stays as it is.
    pub fn resume(&mut self, lines: &mut Lines, settings: &str, progress: &mut Progress) -> Result<()> {
        let Some(kept_bytes) = &mut self.kept_bytes else { return Ok(()) };
        let mut reader = BufReader::new(&self.file);
        let mut record = Vec::new();
        while reader.read_until(b'\n', &mut record)? > 0 {
            // An editor may have added blank lines, which then lead the next record, if there is any.
            if record.trim_ascii().is_empty() {
                continue;
            }
            let place = progress.done + 1;
            let line = lines.read().context("cannot read the input")?;
            let line =
                line.with_context(|| format!("it has more lines than the input's {} requests", progress.done))?;
            let id = record_id(settings, &line);
            let written = serde_json::from_slice::<Written>(&record).ok().filter(|_| record.ends_with(b"\n"));
            if written.is_none() && reader.fill_buf()?.is_empty() && is_cut_off(&record, &id) {
                lines.put_back(line);
                break;
            }
            let written = written.with_context(|| format!("its line {place} is not a result"))?;
            ensure!(
                written.id == id,
                "its line {place} is not for line {} of the input: the request, the model or a flag that changes \
                 results was different",
                line.number
            );
            self.model = written.response.request_id.split('-').nth(3).map(str::to_owned);
            progress.done += 1;
            progress.failed += u64::from(written.error.is_some());
            *kept_bytes += record.len() as u64;
            record.clear();
        }
        Ok(())
    }

    /// Drops what follows the records that are kept.
    pub fn begin(&mut self) -> Result<()> {
        let cut = self.kept_bytes.map_or(Ok(()), |len| self.file.set_len(len));
        cut.with_context(|| format!("cannot write {}", self.name))
    }

    pub fn append(&mut self, records: &[u8]) -> Result<()> {
        self.file.write_all(records).with_context(|| format!("cannot write {}", self.name))?;
        if self.synced.elapsed() < SYNC_INTERVAL { Ok(()) } else { self.sync() }
    }

    pub fn sync(&mut self) -> Result<()> {
        if self.kept_bytes.is_some() {
            self.file.sync_data().with_context(|| format!("cannot write {}", self.name))?;
        }
        self.synced = Instant::now();
        Ok(())
    }
}

/// Whether these are the first bytes of the record `id`. After a power cut, zeros may stand for the rest.
fn is_cut_off(bytes: &[u8], id: &str) -> bool {
    let start = format!("{{\"id\":\"{id}\"");
    let written = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    let is_blank = || bytes.iter().all(|&byte| byte == 0);
    if written.is_empty() { is_blank() } else { written.iter().zip(start.as_bytes()).all(|(one, other)| one == other) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::results_for;

    const INPUT: &[u8] = b"one\n\ntwo\nthree\n";

    /// What is kept of the file, and how many lines are left to run.
    fn resume(content: &[u8], settings: &str) -> Result<(Vec<u8>, usize)> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, content)?;
        let (mut output, mut lines) = (Output::open(file.path())?, Lines::new(INPUT));
        output.resume(&mut lines, settings, &mut Progress::default())?;
        output.begin()?;
        Ok((std::fs::read(&file)?, std::iter::from_fn(|| lines.read().unwrap()).count()))
    }

    #[test]
    fn a_file_that_ends_anywhere_keeps_its_whole_records() {
        let (all, each) = (results_for(INPUT), results_for(INPUT).len() / 3);
        for (len, zeros) in (0..all.len()).flat_map(|len| [(len, 0), (len, 9)]).chain([(all.len(), 0)]) {
            let found = resume(&[&all[..len], &vec![0; zeros]].concat(), "").unwrap();
            assert_eq!(found, (all[..len / each * each].to_vec(), 3 - len / each), "{len} bytes");
        }
    }

    #[test]
    fn blank_last_lines_are_no_records() {
        let all = results_for(INPUT);
        assert_eq!(resume(&[&all[..], b"\r\n\n"].concat(), "").unwrap(), (all, 0));
    }

    #[test]
    fn a_file_with_anything_else_is_refused() {
        let records = results_for(INPUT);
        let refusal = |content: &[u8], settings| resume(content, settings).unwrap_err().to_string();
        assert_eq!(refusal(b"notes with no newline", ""), "its line 1 is not a result");
        assert_eq!(refusal(b"\0binary", ""), "its line 1 is not a result");
        assert_eq!(refusal(&[&records[..20], b"\n", &records].concat(), ""), "its line 1 is not a result");
        assert_eq!(refusal(&records.repeat(2), ""), "it has more lines than the input's 3 requests");
        assert!(refusal(&records, "other").starts_with("its line 1 is not for line 1 of the input"));
    }
}
