//! What there is to say about a log, beside its figures.

use std::io;

use super::fields::Damage;

const EXAMPLES: usize = 5;

#[derive(Debug, Default)]
pub struct Findings {
    /// Statistics lines that were read.
    pub lines: u64,
    /// Those of them that stand for several workers' lines.
    pub folded: u64,
    pub damaged: u64,
    /// Look-alikes inside logged prompts and replies.
    pub quoted: u64,
    examples: Vec<(u64, Damage)>,
    /// Why the log could not be read to its end.
    pub(super) fault: Option<io::Error>,
}

impl Findings {
    pub(super) fn note_damage(&mut self, line: impl Fn() -> u64, damage: Damage) {
        self.damaged += 1;
        if self.examples.len() < EXAMPLES {
            self.examples.push((line(), damage));
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.damaged > 0 {
            let examples = self.examples.iter().map(|(line, damage)| format!("\n  line {line}: {damage}"));
            warnings.push(format!(
                "left out {} as damaged, and read {}{}{}",
                lines(self.damaged),
                self.lines,
                examples.collect::<String>(),
                if self.damaged > EXAMPLES as u64 { "\n  ..." } else { "" }
            ));
        }
        if self.quoted > 0 {
            warnings.push(format!("left out {} quoted in a request's prompt or reply", lines(self.quoted)));
        }
        if self.folded > 0 {
            warnings.push(format!(
                "Ray has folded other workers' lines into {} ([repeated Nx across cluster]), so the totals are lower \
                 bounds. Run Ray with RAY_DEDUP_LOGS=0, or give the workers' URLs in place of the log",
                lines(self.folded)
            ));
        }
        warnings
    }

    pub fn error(&self) -> Option<String> {
        match (&self.fault, self.lines) {
            (Some(fault), 0) => Some(format!("cannot read it: {fault}")),
            (Some(fault), read) => Some(format!("cannot read past its first {}: {fault}", lines(read))),
            (None, 0) if self.damaged > 0 => Some(format!("none of its statistics lines can be read. {WANTED}")),
            (None, 0) => Some(format!(
                "it has no statistics lines. {WANTED}\n\
                 A server logs none while it is idle, with --disable-log-stats, or above the INFO level"
            )),
            (None, _) => None,
        }
    }
}

const WANTED: &str = "Looked for lines like\n  INFO 06-12 06:27:40 [loggers.py:118] Engine 000: Avg prompt throughput: \
                      8.4 tokens/s, Avg generation throughput: 47.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV \
                      cache usage: 0.3%";

pub fn lines(count: u64) -> String {
    format!("{count} statistics line{}", if count == 1 { "" } else { "s" })
}
