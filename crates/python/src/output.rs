//! Outputs as tuples, which are the cheapest for Python to make and take apart. `_native.pyi` has their layout.

use std::time::Duration;

use pyo3::prelude::*;
use tokenmill::{Logprob, Output, Prompted, Sample, Scores, StopReason, Timings, Tokenizer, experts_as_npy};

/// A position's token and then its alternatives: id, logprob, rank and text.
type Position = Vec<(u32, f64, u32, Option<String>)>;

#[derive(IntoPyObject)]
pub struct Update(u64, Option<PromptFields>, Vec<SampleFields>, bool, TimingFields, Option<String>);

#[derive(IntoPyObject)]
struct PromptFields(Option<String>, Vec<u32>, Option<Vec<Position>>, usize);

#[derive(IntoPyObject)]
struct SampleFields(usize, String, Vec<u32>, Vec<Position>, Option<&'static str>, Option<Stop>, Option<Vec<u8>>);

#[derive(IntoPyObject)]
enum Stop {
    Text(String),
    Token(u32),
}

#[derive(IntoPyObject)]
struct TimingFields(usize, usize, Option<f64>, Option<f64>, Option<f64>);

pub fn update(output: Output, tokenizer: Option<&Tokenizer>) -> Update {
    let entry = |&Logprob { id, logprob, rank }: &Logprob| {
        (id, logprob.into(), rank, tokenizer.map(|tokenizer| String::from_utf8_lossy(tokenizer.bytes_of(id)).into()))
    };
    let position = |scores: &Scores| [&scores.chosen].into_iter().chain(&scores.top).map(entry).collect();
    let prompt = output.is_first.then(|| {
        let Prompted { text, ids, scores, cached_tokens } = &*output.prompt;
        PromptFields(
            text.clone(),
            ids.clone(),
            scores.as_ref().map(|all| all.iter().map(position).collect()),
            *cached_tokens,
        )
    });
    let sample = |Sample { index, text, tokens, finish_reason, stop_reason, report }| {
        let stop = stop_reason.map(|reason| match reason {
            StopReason::Text(text) => Stop::Text(text),
            StopReason::Token(id) => Stop::Token(id),
        });
        let positions = tokens.iter().filter_map(|token| token.scores.as_ref()).map(position).collect();
        let experts = report.and_then(|report| report.routed_experts).as_ref().map(experts_as_npy);
        SampleFields(
            index,
            text,
            tokens.iter().map(|token| token.id).collect(),
            positions,
            finish_reason,
            stop,
            experts,
        )
    };
    let Timings { generated_tokens, preemptions, scheduled, first_token, last_token } = output.timings;
    let seconds = |time: Option<Duration>| time.as_ref().map(Duration::as_secs_f64);
    Update(
        output.id,
        prompt,
        output.samples.into_iter().map(sample).collect(),
        output.finished,
        TimingFields(generated_tokens, preemptions, seconds(scheduled), seconds(first_token), seconds(last_token)),
        output.error.map(|error| error.to_string()),
    )
}
