//! The CSV. Every cell is a time or a number, so none can become a formula.

use std::io::{self, Write};

use crate::Figures;
use crate::clock::Time;

/// Those of OpenThoughts-Agent's `vllm_metrics` files.
pub const COLUMNS: [&str; 17] = [
    "datetime_str",
    "n_engines_reporting",
    "unique_ips",
    "total_prompt_throughput_tokens_per_sec",
    "total_generation_throughput_tokens_per_sec",
    "total_running_requests",
    "total_waiting_requests",
    "avg_prompt_throughput_per_engine",
    "avg_generation_throughput_per_engine",
    "avg_running_requests_per_engine",
    "avg_waiting_requests_per_engine",
    "avg_gpu_kv_cache_usage_pct",
    "avg_prefix_cache_hit_rate_pct",
    "min_running_requests",
    "max_running_requests",
    "min_generation_throughput",
    "max_generation_throughput",
];

pub struct Table<W: Write> {
    out: W,
    line: Vec<u8>,
    rows: u64,
}

impl<W: Write> Table<W> {
    /// Nothing is written until there is a row.
    pub fn new(out: W) -> Self {
        Self { out, line: Vec::new(), rows: 0 }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// `engines` is not empty.
    pub(crate) fn write(&mut self, start: Time, hosts: usize, engines: &[Figures]) -> io::Result<()> {
        let each = |read: fn(&Figures) -> f64| engines.iter().map(read);
        let (prompt, generation) = (each(|e| e.prompt).sum::<f64>(), each(|e| e.generation).sum::<f64>());
        let (running, waiting) = (each(|e| e.running.into()).sum::<f64>(), each(|e| e.waiting.into()).sum::<f64>());
        let hit_rates = engines.iter().filter_map(|engine| engine.hit_rate);
        let (count, with_hit_rate) = (engines.len() as f64, hit_rates.clone().count() as f64);

        self.line.clear();
        if self.rows == 0 {
            writeln!(self.line, "{}", COLUMNS.join(","))?;
        }
        self.line.extend(start.text());
        self.whole(count);
        self.whole(hosts as f64);
        self.decimal(prompt);
        self.decimal(generation);
        self.whole(running);
        self.whole(waiting);
        for sum in [prompt, generation, running, waiting, each(|e| e.cache_usage).sum()] {
            self.decimal(sum / count);
        }
        self.decimal(hit_rates.sum::<f64>() / with_hit_rate);
        self.whole(each(|e| e.running.into()).fold(f64::INFINITY, f64::min));
        self.whole(each(|e| e.running.into()).fold(0.0, f64::max));
        self.decimal(each(|e| e.generation).fold(f64::INFINITY, f64::min));
        self.decimal(each(|e| e.generation).fold(0.0, f64::max));
        self.line.push(b'\n');
        self.rows += 1;
        self.out.write_all(&self.line)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn whole(&mut self, value: f64) {
        self.line.push(b',');
        self.line.extend_from_slice(itoa::Buffer::new().format(value as u64).as_bytes());
    }

    /// To six places, so that 0.1 and 0.2 give 0.3. The mean of nothing is an empty cell.
    fn decimal(&mut self, value: f64) {
        self.line.push(b',');
        if value.is_finite() {
            let millionths = (value * 1e6 + 0.5) as u64;
            self.line.extend_from_slice(itoa::Buffer::new().format(millionths / 1_000_000).as_bytes());
            self.line.push(b'.');
            let mut fraction = millionths % 1_000_000;
            loop {
                self.line.push(b'0' + (fraction / 100_000) as u8);
                fraction = fraction % 100_000 * 10;
                if fraction == 0 {
                    break;
                }
            }
        }
    }
}

#[test]
fn decimals_are_written_with_one_to_six_places() {
    let mut table = Table::new(io::sink());
    for value in [0.0, 47.0, 0.1 + 0.2, 0.05, 1002.8, 2.0 / 3.0, 0.000_001, 9.999_999_9, f64::NAN] {
        table.decimal(value);
    }
    assert_eq!(table.line, b",0.0,47.0,0.3,0.05,1002.8,0.666667,0.000001,10.0,");
}
