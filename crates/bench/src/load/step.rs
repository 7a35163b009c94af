//! A step of a run, and when its requests arrive.

use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Load {
    /// Each user sends again as soon as it has its reply.
    Closed,
    /// Requests a second.
    Constant(f64),
    Poisson(f64),
}

pub struct Step {
    pub id: String,
    pub users: usize,
    pub duration: Duration,
    pub load: Load,
}

impl Step {
    /// When requests arrive whatever the server does, from the start of the step.
    pub fn arrivals(&self, mut random: fastrand::Rng) -> impl Iterator<Item = Duration> {
        let (load, mut clock) = (self.load, 0.0);
        let seconds = (0u64..).map_while(move |number| match load {
            Load::Closed => None,
            Load::Constant(rate) => Some(number as f64 / rate),
            Load::Poisson(rate) => {
                let next = clock - (1.0 - random.f64()).ln() / rate;
                Some(std::mem::replace(&mut clock, next))
            }
        });
        seconds.map_while(|seconds| Duration::try_from_secs_f64(seconds).ok()).take_while(|at| *at < self.duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arrivals(load: Load, seconds: u64) -> Vec<f64> {
        let step = Step { id: String::new(), users: 1, duration: Duration::from_secs(seconds), load };
        step.arrivals(fastrand::Rng::with_seed(1)).map(|at| at.as_secs_f64()).collect()
    }

    #[test]
    fn constant_arrivals_start_at_once_and_do_not_drift() {
        assert_eq!(arrivals(Load::Constant(2.0), 2), [0.0, 0.5, 1.0, 1.5]);
        assert_eq!(arrivals(Load::Constant(0.1), 2), [0.0]);
        assert_eq!(arrivals(Load::Constant(30.0), 1000).len(), 30_000);
        assert!(arrivals(Load::Closed, 2).is_empty());
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let times = arrivals(Load::Poisson(50.0), 1000);
        assert!(times.len().abs_diff(50_000) < 700, "{}", times.len());
        for means in [0.1, 1.0, 3.0] {
            let longer = times.windows(2).filter(|pair| pair[1] - pair[0] > means / 50.0).count();
            assert!((longer as f64 / times.len() as f64 - f64::exp(-means)).abs() < 0.01);
        }
    }
}
