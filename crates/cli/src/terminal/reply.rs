//! A reply as it arrives. Only the answer goes to standard output.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

/// A shorter prefill shows no progress.
const PATIENCE_MS: u64 = 500;

pub struct Reply {
    began: Instant,
    /// When the first and the latest output came.
    times: Option<(Instant, Instant)>,
    prefill: Option<ProgressBar>,
    content: String,
    tokens: Option<u64>,
    is_cut_off: bool,
}

impl Reply {
    pub fn begin() -> Self {
        Self {
            began: Instant::now(),
            times: None,
            prefill: None,
            content: String::new(),
            tokens: None,
            is_cut_off: false,
        }
    }

    pub fn show(&mut self, chunk: &Value) -> Result<()> {
        let count = |name: &str| chunk["prompt_progress"][name].as_u64();
        if let [Some(processed), Some(total), Some(time_ms)] = ["processed", "total", "time_ms"].map(count) {
            if time_ms >= PATIENCE_MS {
                self.prefill.get_or_insert_with(|| prefill_bar(processed, total)).set_position(processed);
            }
            return Ok(());
        }
        self.prefill = None;
        self.tokens = chunk["usage"]["completion_tokens"].as_u64().or(self.tokens);
        let Some(choice) = chunk["choices"].get(0) else { return Ok(()) };
        let now = Instant::now();
        let delta = &choice["delta"];
        self.times = Some((self.times.map_or(now, |times| times.0), now));
        if let Some(reasoning) = delta["reasoning"].as_str().or(delta["reasoning_content"].as_str()) {
            write_faintly(reasoning);
        }
        let content = delta["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
        let mut out = stdout().lock();
        let shown = if out.is_terminal() { &printable(content) } else { content };
        out.write_all(shown.as_bytes()).and_then(|()| out.flush()).context("cannot write the reply")?;
        self.content += content;
        ensure!(choice["finish_reason"] != "abort", "the server aborted the reply");
        self.is_cut_off |= choice["finish_reason"] == "length";
        Ok(())
    }

    /// Returns the answer, unless `outcome` is an error.
    pub fn end(mut self, outcome: Result<()>, wants_speed: bool) -> Result<String> {
        self.prefill = None;
        if self.times.is_some() {
            writeln!(stdout())?;
        }
        outcome?;
        if self.is_cut_off {
            note("The reply reached --max-tokens or the end of the context.");
        }
        if let Some((tokens, (first, last))) =
            self.tokens.zip(self.times).filter(|_| wants_speed || stderr().is_terminal())
        {
            let rate = (tokens > 1 && last > first).then(|| (tokens - 1) as f64 / (last - first).as_secs_f64());
            let rate = rate.map_or(String::new(), |rate| format!(", {rate:.1} a second"));
            note(&format!("{tokens} tokens{rate}; the first after {:.2} s", (first - self.began).as_secs_f64()));
        }
        Ok(self.content)
    }
}

/// Dropping it clears it.
fn prefill_bar(processed: u64, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("Reading the prompt {bar:24} {pos}/{len} tokens, {eta} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid")).with_position(processed);
    bar.reset_eta();
    bar.with_finish(ProgressFinish::AndClear)
}

/// A model's text must not drive the terminal.
fn printable(text: &str) -> String {
    let show = |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

fn write_faintly(text: &str) {
    eprint!("{}", console::style(printable(text)).for_stderr().dim());
}

pub fn note(text: &str) {
    write_faintly(&format!("{text}\n"));
}
