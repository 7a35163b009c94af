//! The kinds of value that flags take.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// `90`, `90s`, `1m 30s` or `500ms`.
pub fn duration(text: &str) -> Result<Duration> {
    let text = text.trim();
    let seconds = text.parse().ok().or_else(|| Some(text.parse::<jiff::SignedDuration>().ok()?.as_secs_f64()));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| *duration <= LONGEST).context("expected a duration such as 120s, 2m or 500ms")
}

pub fn positive_duration(text: &str) -> Result<Duration> {
    Some(duration(text)?).filter(|duration| !duration.is_zero()).context("expected a duration above zero")
}

pub fn count(text: &str) -> Result<usize> {
    let count = text.trim().parse().ok().filter(|count| (1..=10_000_000).contains(count));
    count.context("expected a whole number from 1 to 10000000")
}

pub fn rate(text: &str) -> Result<f64> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-4..=1e6).contains(rate));
    rate.context("expected requests a second, from 0.0001 to 1000000")
}

pub fn object(text: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(text).map_err(|error| anyhow::anyhow!("expected a JSON object: {error}"))
}

/// `key=value,key=value`.
pub fn pairs(text: &str) -> Result<Map<String, Value>> {
    let pair = |item: &str| {
        let (key, value) = item.split_once('=').with_context(|| format!("expected key=value, and found `{item}`"))?;
        Ok((key.trim().to_owned(), value.trim().into()))
    };
    text.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect()
}

#[test]
fn durations_are_read_with_or_without_a_unit() {
    let seconds = ["90", "120s", "0.5", "1m 30s", "2min", "250ms", "1h", "0s"].map(|text| duration(text).unwrap());
    assert_eq!(seconds.map(|duration| duration.as_secs_f64()), [90., 120., 0.5, 90., 120., 0.25, 3600., 0.]);
    for bad in ["", "-1", "-1s", "nan", "1e18", "soon"] {
        assert!(duration(bad).is_err(), "{bad}");
    }
}
