//! The figures of all runs, as rows.

use serde::Serialize;

use super::runs::NamedRun;
use crate::results::{StepResult, ratio};
use crate::rollout::CaseResult;
use crate::table::{csv_text, markdown_text};

struct Figure {
    /// Its column in CSV.
    key: &'static str,
    /// Empty if only CSV has it.
    heading: &'static str,
    decimals: usize,
    value: Option<f64>,
}

struct Row {
    run: String,
    step: String,
    figures: Vec<Figure>,
}

/// A table for people, without the columns that no row has.
#[derive(Serialize)]
pub struct Shown {
    title: &'static str,
    headings: Vec<&'static str>,
    rows: Vec<Vec<String>>,
}

pub struct Summary {
    steps: Vec<Row>,
    cases: Vec<Row>,
}

fn figures<const N: usize>(list: [(&'static str, &'static str, usize, Option<f64>); N]) -> Vec<Figure> {
    list.map(|(key, heading, decimals, value)| Figure { key, heading, decimals, value }).into()
}

fn percent(share: Option<f64>) -> Option<f64> {
    share.map(|share| share * 100.0)
}

fn step_figures(step: &StepResult, first: Option<&StepResult>) -> Vec<Figure> {
    let (ttft, itl, e2e) = (&step.time_to_first_token_ms, &step.inter_token_latency_ms, &step.e2e_latency_ms);
    // Steps of one name may have had other numbers of users, which matters unless arrivals were paced and none dropped.
    let is_paced = |step: &StepResult| step.config.rate.is_some() && step.dropped_requests.unwrap_or(0) == 0;
    let first =
        first.filter(|first| first.config.max_vus == step.config.max_vus || (is_paced(first) && is_paced(step)));
    let lead = first.and_then(|first| ratio(step.token_throughput_secs?, first.token_throughput_secs?));
    figures([
        ("users", "", 0, Some(step.config.max_vus as f64)),
        ("offered_requests_per_s", "", 2, step.config.rate),
        ("requests_per_s", "Req/s", 2, step.request_rate),
        ("tokens_per_s", "Tokens/s", 1, step.token_throughput_secs),
        ("throughput_vs_first_run", "Tokens/s over first run's", 2, lead),
        ("ttft_avg_ms", "", 1, ttft.avg),
        ("ttft_p50_ms", "TTFT p50 (ms)", 1, ttft.p50),
        ("ttft_p90_ms", "", 1, ttft.p90),
        ("ttft_p99_ms", "TTFT p99 (ms)", 1, ttft.p99),
        ("itl_avg_ms", "", 1, itl.avg),
        ("itl_p50_ms", "ITL p50 (ms)", 1, itl.p50),
        ("itl_p90_ms", "", 1, itl.p90),
        ("itl_p99_ms", "ITL p99 (ms)", 1, itl.p99),
        ("e2e_avg_ms", "", 0, e2e.avg),
        ("e2e_p50_ms", "E2E p50 (ms)", 0, e2e.p50),
        ("e2e_p90_ms", "", 0, e2e.p90),
        ("e2e_p99_ms", "E2E p99 (ms)", 0, e2e.p99),
        ("longest_gap_ms", "", 1, step.stream_gap_ms.max),
        ("goodput_per_s", "Goodput (req/s)", 2, step.goodput),
        ("goodput_pct", "", 1, percent(step.goodput_share)),
        ("successful_requests", "Succeeded", 0, Some(step.successful_requests as f64)),
        ("failed_requests", "Failed", 0, Some(step.failed_requests as f64)),
        ("dropped_requests", "Dropped", 0, step.dropped_requests.map(|count| count as f64)),
        ("cache_hit_pct", "Cache hits (%)", 1, percent(step.cache_hit_rate)),
        ("prompt_tokens_avg", "", 1, step.per_request(step.total_tokens_sent)),
        ("decoded_tokens_avg", "", 1, step.per_request(step.total_tokens)),
    ])
}

fn case_figures(result: &CaseResult, first: Option<&CaseResult>) -> Vec<Figure> {
    let lead = first.and_then(|first| ratio(result.tokens_per_second?, first.tokens_per_second?));
    figures([
        ("n_prompts", "", 0, Some(result.case.n_prompts as f64)),
        ("n_samples", "", 0, Some(result.case.n_samples as f64)),
        ("prompt_logprobs", "", 0, Some(result.case.prompt_logprobs.into())),
        ("batch_s", "Batch (s)", 2, result.batch_seconds),
        ("tokens_per_s", "Tokens/s", 1, result.tokens_per_second),
        ("throughput_vs_first_run", "Tokens/s over first run's", 2, lead),
        ("batches", "Whole batches", 0, Some(result.batches as f64)),
        ("failed_requests", "Failed requests", 0, Some(result.failed_requests as f64)),
        ("cache_hit_pct", "Cache hits (%)", 1, percent(result.cache_hit_rate)),
    ])
}

/// Each row of a later run is compared with the first run's row of the same name.
fn rows<T>(
    runs: &[NamedRun],
    items: fn(&NamedRun) -> &[T],
    name: fn(&T) -> String,
    figures: fn(&T, Option<&T>) -> Vec<Figure>,
) -> Vec<Row> {
    let runs: Vec<_> = runs.iter().filter(|run| !items(run).is_empty()).collect();
    let mut rows = Vec::new();
    for (at, run) in runs.iter().enumerate() {
        for item in items(run) {
            let first = items(runs[0]).iter().find(|other| at > 0 && name(other) == name(item));
            rows.push(Row { run: run.name.clone(), step: name(item), figures: figures(item, first) });
        }
    }
    rows
}

impl Summary {
    pub fn of(runs: &[NamedRun]) -> Self {
        Self {
            steps: rows(runs, |run| &run.steps, |step| step.id.clone(), step_figures),
            cases: rows(runs, |run| &run.cases, |result| result.case.to_string(), case_figures),
        }
    }

    pub fn shown(&self) -> Vec<Shown> {
        let table = |(title, step_heading, rows): (_, _, &Vec<Row>)| {
            let columns = rows.first()?.figures.iter().enumerate().filter(|(at, figure)| {
                !figure.heading.is_empty() && rows.iter().any(|row| row.figures[*at].value.is_some())
            });
            let (places, headings): (Vec<_>, Vec<_>) = columns.map(|(at, figure)| (at, figure.heading)).unzip();
            let text =
                |figure: &Figure| figure.value.map_or(String::new(), |value| format!("{value:.*}", figure.decimals));
            let cells = |row: &Row| {
                [row.run.clone(), row.step.clone()]
                    .into_iter()
                    .chain(places.iter().map(|&at| text(&row.figures[at])))
                    .collect()
            };
            Some(Shown {
                title,
                headings: [vec!["Run", step_heading], headings].concat(),
                rows: rows.iter().map(cells).collect(),
            })
        };
        [("Steps", "Step", &self.steps), ("Rollout cases", "Prompts x samples", &self.cases)]
            .into_iter()
            .filter_map(table)
            .collect()
    }

    /// Every figure, unrounded, in one table.
    pub fn csv(&self) -> String {
        let (rows, mut keys) = (|| self.steps.iter().chain(&self.cases), Vec::new());
        for figure in rows().flat_map(|row| &row.figures) {
            keys.extend((!keys.contains(&figure.key)).then_some(figure.key));
        }
        let line = |row: &Row| {
            let value = |key: &&str| row.figures.iter().find(|figure| figure.key == *key)?.value;
            let values: String =
                keys.iter().map(|key| value(key).map_or(",".into(), |value| format!(",{value}"))).collect();
            format!("{},{}{values}\n", csv_text(&row.run), csv_text(&row.step))
        };
        [&["run", "step"], &keys[..]].concat().join(",") + "\n" + &rows().map(line).collect::<String>()
    }

    pub fn markdown(&self, notes: &[String]) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let table = |Shown { headings, rows, .. }: Shown| {
            let rule = (0..headings.len()).map(|at| if at < 2 { "---" } else { "---:" }.to_owned()).collect();
            let body = rows.iter().map(|row| row.iter().map(|cell| markdown_text(cell)).collect());
            [headings.into_iter().map(str::to_owned).collect(), rule].into_iter().chain(body).map(line).collect()
        };
        let list: String = notes.iter().map(|note| format!("- Note on {}\n", markdown_text(note))).collect();
        let blocks: Vec<String> =
            self.shown().into_iter().map(table).chain((!list.is_empty()).then_some(list)).collect();
        blocks.join("\n")
    }
}
