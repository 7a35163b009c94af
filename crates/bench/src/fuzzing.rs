//! What `fuzz/` needs of the private parsers. Each target returns whether its input was accepted.

use std::sync::LazyLock;

use crate::client::Client;
use crate::load::cache::CacheCounters;
use crate::load::stream::reply_of;
use crate::prompts::file;
use crate::report::summary::Summary;
use crate::report::{page, runs};

/// The input has an event's data on each line. The gaps of a reply fit between its first and its last token.
pub fn chunks(input: &[u8]) -> bool {
    /// It only words errors, and never connects.
    static CLIENT: LazyLock<Client> = LazyLock::new(|| Client::new("http://127.0.0.1", "made-up-key", 1).unwrap());
    let Some(reply) = reply_of(input.split(|&byte| byte == b'\n'), &CLIENT) else { return false };
    let gaps: f64 = reply.gaps_ms.iter().copied().map(f64::from).sum();
    assert!(reply.first_token_ms > 0.0 && gaps <= reply.last_token_ms - reply.first_token_ms);
    true
}

/// No turn is blank.
pub fn data_set(input: &[u8]) -> bool {
    let Ok(entries) = file::parse::<file::UserTurns>(&String::from_utf8_lossy(input)) else { return false };
    assert!(entries.iter().flat_map(|turns| &turns.0).all(|turn| !turn.trim().is_empty()));
    entries.iter().any(|turns| !turns.0.is_empty())
}

/// Whatever is read gets a report, in which its text adds no tag to the page and no row to the table.
pub fn report(input: &[u8]) -> bool {
    let Ok(runs) = runs::read("run.json".as_ref(), &String::from_utf8_lossy(input)) else { return false };
    let (summary, notes) = (Summary::of(&runs), runs.iter().flat_map(|run| run.notes.clone()).collect::<Vec<_>>());
    assert!(!page::render(&runs, &summary, &notes, "").unwrap().contains("<script"));
    assert!(!summary.markdown(&notes).contains("<script>"));
    assert_eq!(
        summary.csv().lines().count(),
        1 + runs.iter().map(|run| run.steps.len() + run.cases.len()).sum::<usize>()
    );
    true
}

/// Between two pages of `/metrics`.
pub fn hit_rate_between(pages: [&str; 2], model: &str) -> Option<f64> {
    let [before, after] = pages.map(|page| CacheCounters::read(page, model));
    after?.hit_rate_since(&before?)
}
