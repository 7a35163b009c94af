//! `tokenmill report`: one HTML file that compares runs, and a summary.

mod axis;
mod charts;
pub mod page;
mod plot;
pub mod runs;
pub mod summary;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::summary::Summary;
use crate::output::{self, tell};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    #[value(alias = "md")]
    Markdown,
    Csv,
}

#[derive(clap::Args)]
pub struct ReportFlags {
    /// Results of `tokenmill bench`, of its rollout sweep, or of inference-benchmarker
    #[arg(required = true, value_name = "RESULT")]
    results: Vec<PathBuf>,
    /// The HTML file
    #[arg(short, long, default_value = "report.html")]
    output: PathBuf,
    /// The summary's, which goes to standard output
    #[arg(short, long, value_enum, ignore_case = true, default_value = "markdown")]
    format: Format,
    /// A name for each run, in order [default: the run's own]
    #[arg(short, long)]
    label: Vec<String>,
    /// The page's heading
    #[arg(long, default_value = "Benchmark report")]
    title: String,
}

pub fn report(flags: ReportFlags) -> Result<()> {
    let is_output =
        |path: &PathBuf| path.canonicalize().is_ok_and(|path| flags.output.canonicalize().ok() == Some(path));
    ensure!(!flags.results.iter().any(is_output), "--output {} is one of the results", flags.output.display());
    let runs = runs::read_all(&flags.results, &flags.label)?;
    let notes = runs.iter().flat_map(|run| run.notes.iter().map(|note| format!("{}: {note}", run.name)));
    let (notes, summary): (Vec<_>, _) = (notes.collect(), Summary::of(&runs));
    output::replace(&flags.output, &page::render(&runs, &summary, &notes, &flags.title)?)?;
    match flags.format {
        Format::Markdown => output::print(&summary.markdown(&notes))?,
        Format::Csv => {
            output::print(&summary.csv())?;
            notes.iter().for_each(|note| tell(&format!("warning: {note}")));
        }
    }
    tell(&format!("The report is in {}.", flags.output.display()));
    Ok(())
}
