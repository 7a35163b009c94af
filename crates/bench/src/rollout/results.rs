//! Reads the sweep's lines back, and sums them up by case.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::flags::Case;
use crate::results::ratio;

#[derive(Default)]
pub struct Sweep {
    pub meta: Map<String, Value>,
    cases: Vec<Case>,
    requests: Vec<Request>,
    /// Batches that were begun, by their case's number and their repeat.
    batches: BTreeMap<(u64, u64), Case>,
    is_cut_off: bool,
}

#[derive(Deserialize)]
struct Batch {
    case_idx: u64,
    #[serde(default)]
    repeat: u64,
    #[serde(flatten)]
    case: Case,
}

#[derive(Deserialize)]
struct Request {
    #[serde(flatten)]
    batch: Batch,
    ok: bool,
    error: Option<String>,
    batch_wall_s: Option<f64>,
    output_tokens: Option<f64>,
    prompt_len: Option<f64>,
    cached_tokens: Option<f64>,
}

/// Times are means over the batches in which every request succeeded.
pub struct CaseResult {
    pub case: Case,
    pub batches: usize,
    pub failed_requests: usize,
    pub batch_seconds: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub cache_hit_rate: Option<f64>,
}

impl Sweep {
    /// A `meta` line starts a sweep, so files may have been joined.
    pub fn read_all(text: &str) -> Result<Vec<Self>> {
        let (mut sweeps, mut lines) = (Vec::<Self>::new(), serde_json::Deserializer::from_str(text).into_iter());
        while let Some(line) = lines.next() {
            if sweeps.is_empty() || line.as_ref().is_ok_and(|line: &Value| line["kind"] == "meta") {
                sweeps.push(Self::default());
            }
            let sweep = sweeps.last_mut().expect("there is one by now");
            match line {
                Err(error) if error.is_eof() => sweep.is_cut_off = true,
                line => sweep.add(line?).with_context(|| {
                    format!("line {} is not a sweep's", text[..lines.byte_offset()].lines().count())
                })?,
            }
        }
        Ok(sweeps)
    }

    fn add(&mut self, line: Value) -> Result<()> {
        match line["kind"].as_str().context("it has no `kind`")? {
            "meta" => self.meta = line.as_object().cloned().unwrap_or_default(),
            kind @ ("case" | "request") => {
                let Batch { case_idx, repeat, case } = Batch::deserialize(&line)?;
                self.batches.insert((case_idx, repeat), case);
                self.cases.extend((!self.cases.contains(&case)).then_some(case));
                self.requests.extend((kind == "request").then(|| Request::deserialize(&line)).transpose()?);
            }
            _ => {}
        }
        Ok(())
    }

    fn requests_of(&self, key: (u64, u64)) -> Vec<&Request> {
        self.requests.iter().filter(|request| (request.batch.case_idx, request.batch.repeat) == key).collect()
    }

    pub fn results(&self) -> Vec<CaseResult> {
        let result = |&case: &Case| {
            let batches = self.batches.iter().filter(|batch| *batch.1 == case).map(|batch| self.requests_of(*batch.0));
            let is_whole = |batch: &Vec<&Request>| batch.len() == case.n_prompts && batch.iter().all(|one| one.ok);
            let whole: Vec<_> = batches.filter(is_whole).collect();
            let seconds = whole.iter().filter_map(|batch| batch.first()?.batch_wall_s).sum();
            let sum = |field: fn(&Request) -> Option<f64>| {
                whole.iter().flatten().filter_map(|request| field(request)).reduce(|a, b| a + b)
            };
            CaseResult {
                case,
                batches: whole.len(),
                failed_requests: self.requests.iter().filter(|one| one.batch.case == case && !one.ok).count(),
                batch_seconds: ratio(seconds, whole.len() as f64),
                tokens_per_second: sum(|one| one.output_tokens).and_then(|tokens| ratio(tokens, seconds)),
                cache_hit_rate: sum(|one| one.cached_tokens)
                    .and_then(|cached| ratio(cached, sum(|one| one.prompt_len)?)),
            }
        };
        self.cases.iter().map(result).collect()
    }

    pub fn notes(&self) -> Vec<String> {
        let mut causes = BTreeMap::new();
        for request in self.requests.iter().filter(|request| !request.ok) {
            *causes.entry(request.error.as_deref().unwrap_or("no cause given")).or_insert(0) += 1;
        }
        let failed = causes.iter().map(|(cause, count)| format!("{count} requests failed: {cause}"));
        let unended = self.batches.iter().filter(|(key, case)| self.requests_of(**key).len() < case.n_prompts);
        let unended = unended.map(|(_, case)| format!("{case}: a batch was begun, and its results are missing."));
        failed.chain(unended).chain(self.is_cut_off.then(|| "The file's last line is cut off.".to_owned())).collect()
    }
}
