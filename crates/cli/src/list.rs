//! `tokenmill list`.

use std::path::PathBuf;

use anyhow::Result;
use tokenmill_bench::{columns, print};
use tokenmill_common::byte_size;
use tokenmill_hub::{Downloaded, Hub};
use tokenmill_library::Options;

#[derive(clap::Args)]
pub struct ListFlags {
    /// Where downloads went, in place of the Hugging Face cache
    #[arg(long, value_name = "DIR", value_parser = tokenmill_library::values::local_path())]
    download_dir: Option<PathBuf>,
}

pub fn run(flags: ListFlags) -> Result<()> {
    let usual = Hub::from_env();
    let hub = Hub { cache: flags.download_dir.unwrap_or(usual.cache), ..usual };
    let config = Options::new("").config()?;
    let machine = config.engine.options()?.machine()?;
    let row = |Downloaded { name, revision, bytes, is_adapter, path }| {
        let status = match path.map(|path| config.inspect(&path, &Default::default(), &machine, None)) {
            Err(error) => format!("incomplete: {error:#}"),
            Ok(_) if is_adapter => "an adapter".into(),
            Ok(Ok(inspection)) if inspection.fits() => format!("loads, and {}", inspection.task),
            Ok(Ok(_)) => "too large for the free memory".into(),
            Ok(Err(error)) => format!("does not load: {}", error.root_cause()),
        };
        let revision = revision.map_or(String::new(), |commit| format!(" --revision {commit}"));
        [name + &revision, byte_size(bytes as usize), status]
    };
    let rows = Vec::from_iter(hub.downloaded().into_iter().map(row));
    if rows.is_empty() {
        return print(&format!("{} has no models. `tokenmill pull` downloads one.\n", hub.cache.display()));
    }
    print(&columns([["MODEL", "ON DISK", "STATUS"].map(String::from)].into_iter().chain(rows)))
}
