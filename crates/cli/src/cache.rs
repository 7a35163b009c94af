//! `tokenmill cache`.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use tokenmill_common::{byte_size, printable};
use tokenmill_engine::CachedWeights;
use tokenmill_library::config::WeightCacheConfig;

#[derive(clap::Args)]
pub struct CacheCommand {
    #[arg(default_value = "list")]
    action: Action,
    /// Only the entries whose model has this in its path, such as a Hub name
    #[arg(value_name = "MODEL")]
    model: Option<String>,
    #[command(flatten)]
    cache: WeightCacheConfig,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    List,
    Clear,
}

/// A Hub model's folder as its name and commit, and any other path as it is.
fn model_name(path: &str) -> String {
    let hub_name = || {
        let (repo, rest) = path.split_once("/models--")?.1.split_once("/snapshots/")?;
        let (commit, file) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Some(format!("{}@{}{file}", repo.replacen("--", "/", 1), commit.get(..8)?))
    };
    hub_name().unwrap_or_else(|| path.to_owned())
}

fn size(bytes: u64) -> String {
    byte_size(bytes as usize)
}

fn row(entry: &CachedWeights) -> String {
    let used =
        jiff::Timestamp::try_from(entry.last_used).unwrap_or_default().to_zoned_datetime(jiff::tz::TimeZone::system());
    let (form, model) = match &entry.about {
        Ok((model, form)) => (form.as_str(), model_name(model)),
        Err(cause) => ("damaged", format!("{}: {cause}", entry.path.display())),
    };
    let row = format!("{:>10}  {}  {form:<22}  {model}", size(entry.bytes), used.strftime("%Y-%m-%d %H:%M"));
    // A folder's name may hold anything.
    printable(&row)
}

pub fn run(CacheCommand { action, model, cache }: CacheCommand) -> Result<()> {
    let cache = cache.locate()?.context("there is no home folder; give --weight-cache-dir")?;
    let is_chosen = |entry: &CachedWeights| match (&model, &entry.about) {
        (None, _) => true,
        (Some(part), about) => {
            about.as_ref().is_ok_and(|(path, _)| path.contains(part) || model_name(path).contains(part))
        }
    };
    let entries = match action {
        Action::List => cache.list()?.into_iter().filter(is_chosen).collect(),
        Action::Clear => cache.clear(is_chosen)?,
    };
    let folder = cache.folder.display();
    if let Some(model) = &model {
        ensure!(!entries.is_empty(), "{folder} has no entry for `{model}`; `tokenmill cache` lists what it has");
    }
    let mut lines: Vec<_> = entries.iter().rev().map(row).collect();
    if !lines.is_empty() {
        lines.insert(0, format!("{:>10}  {:<16}  {:<22}  MODEL", "SIZE", "LAST USED", "FORM"));
    }
    let total = size(entries.iter().map(|entry| entry.bytes).sum());
    let count = entries.len();
    let count = format!("{count} {}", if count == 1 { "entry" } else { "entries" });
    lines.push(match action {
        Action::List => format!("{count}, {total} of at most {}, in {folder}", size(cache.max_bytes)),
        Action::Clear => format!("Removed {count}, {total}, from {folder}"),
    });
    let in_use: u64 = entries.iter().filter(|entry| entry.is_in_use).map(|entry| entry.bytes).sum();
    if action == Action::Clear && in_use > 0 {
        lines.push(format!("Running servers use {} of that, which the disk gets back when they end.", size(in_use)));
    }
    match writeln!(std::io::stdout(), "{}", lines.join("\n")) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
