//! Which charts a report has.

use serde::Serialize;

use super::axis::short;
use super::plot::{Plot, Series};
use super::runs::NamedRun;
use crate::results::{Distribution, StepResult};
use crate::rollout::CaseResult;

const THROUGHPUT: &str = "Throughput (tokens/s)";

type Reading = fn(&StepResult) -> Option<f64>;

/// A rate, or a latency with its median and its tail.
#[derive(Clone, Copy)]
enum Measure {
    Rate(Reading),
    Latency(fn(&StepResult) -> &Distribution),
}

const MEASURES: [(&str, Measure); 5] = [
    (THROUGHPUT, Measure::Rate(|step| step.token_throughput_secs)),
    ("Goodput (req/s)", Measure::Rate(|step| step.goodput)),
    ("Time to first token (ms)", Measure::Latency(|step| &step.time_to_first_token_ms)),
    ("Inter-token latency (ms)", Measure::Latency(|step| &step.inter_token_latency_ms)),
    ("End-to-end latency (ms)", Measure::Latency(|step| &step.e2e_latency_ms)),
];

impl Measure {
    fn value(self, step: &StepResult, tail: bool) -> Option<f64> {
        match self {
            Self::Rate(read) => read(step).filter(|_| !tail),
            Self::Latency(times) if tail => times(step).p99,
            Self::Latency(times) => times(step).p50,
        }
    }

    fn percentile(self, tail: bool) -> &'static str {
        match self {
            Self::Rate(_) => "",
            Self::Latency(_) if tail => ", p99",
            Self::Latency(_) => ", p50",
        }
    }
}

#[derive(Serialize)]
pub struct Section {
    title: String,
    has_lines: bool,
    plots: Vec<Plot>,
}

pub fn sections(runs: &[NamedRun]) -> Vec<Section> {
    let users: Reading = |step| step.config.rate.is_none().then_some(step.config.max_vus as f64);
    let by_load =
        [("Offered rate", "req/s", (|step| step.config.rate) as Reading), ("Concurrent users", "users", users)];
    let sections = by_load.into_iter().map(|(title, unit, load)| against_load(runs, title, unit, load));
    sections.chain([rollouts(runs)]).filter(|section| !section.plots.is_empty()).collect()
}

/// `load` places a step on the x axis, if it belongs in this section.
fn against_load(runs: &[NamedRun], title: &str, unit: &str, load: Reading) -> Section {
    let in_order = |run| {
        let mut steps: Vec<_> = NamedRun::measured_steps(run).filter_map(|step| Some((load(step)?, step))).collect();
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        steps
    };
    let steps: Vec<_> = runs.iter().map(in_order).collect();
    let series = |measure: Measure, across: Reading| {
        let one = |(run, tail): (usize, bool)| {
            let point = |&(_, step): &(f64, &StepResult)| {
                let value = measure.value(step, tail)?;
                let tip = format!("{}, {}{}: {}", runs[run].name, step.id, measure.percentile(tail), short(value));
                Some((across(step)?, value, tip))
            };
            Series { run, dashed: tail, points: steps[run].iter().filter_map(point).collect() }
        };
        (0..runs.len()).flat_map(|run| [(run, false), (run, true)]).map(one).collect::<Vec<_>>()
    };

    let loads: Vec<_> = steps.iter().flatten().map(|step| step.0).collect();
    if let Some(&only) = loads.first().filter(|first| loads.iter().all(|load| load == *first)) {
        let bars = |(name, measure): (_, Measure)| {
            let bars = series(measure, load).into_iter().flat_map(|Series { run, dashed, points }| {
                let label = format!("{}{}", runs[run].name, measure.percentile(dashed));
                points.into_iter().map(move |point| (run, label.clone(), point.1))
            });
            Plot::bars(name, bars)
        };
        let plots = MEASURES.into_iter().filter_map(bars).collect();
        return Section { title: format!("At {} {unit}", short(only)), has_lines: false, plots };
    }
    let lines =
        |(name, measure)| Plot::lines(name, unit, series(measure, load), matches!(measure, Measure::Latency(_)));
    let (name, latency) = MEASURES[MEASURES.len() - 1];
    let trade = Plot::lines(name, THROUGHPUT, series(latency, |step| step.token_throughput_secs), true);
    Section {
        title: title.into(),
        has_lines: true,
        plots: MEASURES.into_iter().filter_map(lines).chain(trade).collect(),
    }
}

fn rollouts(runs: &[NamedRun]) -> Section {
    let mut results: Vec<_> =
        runs.iter().enumerate().flat_map(|(run, named)| named.cases.iter().map(move |result| (run, result))).collect();
    // The runs of one case stand together.
    let order: Vec<_> = results.iter().map(|(_, result)| result.case).collect();
    results.sort_by_key(|(_, result)| order.iter().position(|case| *case == result.case));
    let bars = |title, read: fn(&CaseResult) -> Option<f64>| {
        Plot::bars(
            title,
            results.iter().filter_map(|&(run, result)| Some((run, result.case.to_string(), read(result)?))),
        )
    };
    let plots =
        [bars("Batch time (s)", |result| result.batch_seconds), bars(THROUGHPUT, |result| result.tokens_per_second)];
    Section {
        title: "Rollouts, by prompts x samples".into(),
        has_lines: false,
        plots: plots.into_iter().flatten().collect(),
    }
}
