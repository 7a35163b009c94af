//! `--prompt-options` and `--decode-options`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::values;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Lengths {
    pub num_tokens: Option<usize>,
    pub min_tokens: Option<usize>,
    pub max_tokens: Option<usize>,
    /// A standard deviation, despite inference-benchmarker's name for it.
    pub variance: Option<usize>,
}

impl Lengths {
    pub fn exactly(tokens: usize) -> Self {
        Self { num_tokens: Some(tokens), ..Self::default() }
    }

    pub fn least(&self) -> usize {
        self.min_tokens.unwrap_or(1).max(1)
    }

    pub fn most(&self) -> usize {
        self.max_tokens.unwrap_or(usize::MAX)
    }

    /// Normal around `num_tokens` and clamped, or else uniform between the bounds. `None` if there is no upper one.
    pub fn draw(&self, random: &mut fastrand::Rng) -> Option<usize> {
        let Some(mean) = self.num_tokens else {
            return self.max_tokens.map(|most| random.usize(self.min_tokens.unwrap_or(most).max(1)..=most));
        };
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        let drawn = mean as f64 + normal * self.variance.unwrap_or(0) as f64;
        Some((drawn.round() as usize).clamp(self.least(), self.most()))
    }
}

impl FromStr for Lengths {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut lengths = Self::default();
        for (key, value) in values::pairs(text)? {
            let (slot, may_be_zero) = match key.as_str() {
                "num_tokens" => (&mut lengths.num_tokens, false),
                "min_tokens" => (&mut lengths.min_tokens, true),
                "max_tokens" => (&mut lengths.max_tokens, false),
                "variance" => (&mut lengths.variance, true),
                _ => bail!("`{key}` is none of num_tokens, min_tokens, max_tokens and variance"),
            };
            // inference-benchmarker's table prints `Some(200)`, and people paste it back.
            *slot = match value.as_str().unwrap_or_default().trim_start_matches("Some(").trim_end_matches(')') {
                "None" => None,
                "0" if may_be_zero => Some(0),
                number => Some(values::count(number).ok().with_context(|| format!("{key} cannot be `{number}`"))?),
            };
        }
        ensure!(lengths.least() <= lengths.most(), "min_tokens is above max_tokens");
        Ok(lengths)
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { num_tokens, min_tokens, max_tokens, variance } = *self;
        let all = [
            ("num_tokens", num_tokens),
            ("min_tokens", min_tokens),
            ("max_tokens", max_tokens),
            ("variance", variance),
        ];
        let given = all.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?)));
        f.write_str(&Vec::from_iter(given).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(options: &str) -> Vec<f64> {
        let (lengths, mut random) = (options.parse::<Lengths>().unwrap(), fastrand::Rng::with_seed(1));
        (0..20_000).map(|_| lengths.draw(&mut random).unwrap() as f64).collect()
    }

    #[test]
    fn variance_is_a_standard_deviation_and_bounds_hold() {
        let free = draws("num_tokens=1000,variance=100");
        let spread = (free.iter().map(|drawn| (drawn - 1000.0).powi(2)).sum::<f64>() / 20_000.0).sqrt();
        assert!((free.iter().sum::<f64>() / 20_000.0 - 1000.0).abs() < 3.0 && (spread - 100.0).abs() < 3.0, "{spread}");
        for options in ["num_tokens=50,variance=400,min_tokens=20,max_tokens=60", "min_tokens=20,max_tokens=60"] {
            let extreme = |pick| draws(options).into_iter().reduce(pick).unwrap();
            assert_eq!((extreme(f64::min as fn(_, _) -> _), extreme(f64::max)), (20.0, 60.0));
        }
    }

    #[test]
    fn options_are_read_back_as_they_are_printed() {
        let printed = "min_tokens=0, max_tokens=90,num_tokens=50,variance=6,".parse::<Lengths>().unwrap().to_string();
        assert_eq!(printed, "num_tokens=50,min_tokens=0,max_tokens=90,variance=6");
        assert_eq!(printed.parse::<Lengths>().unwrap().to_string(), printed);
        for bad in ["200", "tokens=3", "num_tokens=0", "num_tokens=-1", "min_tokens=9,max_tokens=8"] {
            assert!(bad.parse::<Lengths>().is_err(), "{bad}");
        }
    }
}
