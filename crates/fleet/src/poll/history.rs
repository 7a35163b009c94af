//! From a worker's successive pages to its engines' figures.

use std::collections::BTreeMap;
use std::time::Instant;

use super::exposition::{Page, Series};
use crate::Figures;

#[derive(Default)]
pub struct History {
    last: Option<(Instant, Page)>,
    /// When nothing was last found listening, if that was since the last page.
    refused: Option<Instant>,
    /// They hold through windows without lookups, as the log's do.
    hit_rates: BTreeMap<[String; 2], f64>,
}

#[derive(Default)]
pub struct Change {
    /// Empty for a worker's first page, since a rate needs two.
    pub engines: Vec<Figures>,
    pub restarted: bool,
}

impl History {
    pub fn note_refusal(&mut self, at: Instant) {
        self.refused = Some(at);
    }

    pub fn advance(&mut self, now: Instant, page: Page) -> Change {
        let (mut change, refused) = (Change::default(), self.refused.take());
        if let Some((mut then, mut before)) = self.last.take() {
            change.restarted = is_new_process(&before, &page);
            if change.restarted {
                (then, before) = (refused.unwrap_or(then), Page::default());
                self.hit_rates.clear();
            }
            for (name, series) in &page.engines {
                let before = before.engines.get(name).filter(|before| !went_back(before, series));
                let seconds = (now - then).as_secs_f64();
                change.engines.push(self.figures(name, &before.copied().unwrap_or_default(), series, seconds));
            }
        }
        self.last = Some((now, page));
        change
    }

    fn figures(&mut self, name: &[String; 2], before: &Series, now: &Series, seconds: f64) -> Figures {
        let computed = |series: &Series| series.prompt_tokens - series.cached_tokens;
        if now.queries > before.queries {
            self.hit_rates.insert(name.clone(), (now.hits - before.hits) / (now.queries - before.queries));
        }
        let lifetime = (now.queries > 0.0).then(|| now.hits / now.queries);
        Figures {
            prompt: (computed(now) - computed(before)).max(0.0) / seconds,
            generation: (now.generated_tokens - before.generated_tokens) / seconds,
            running: now.running as u32,
            waiting: now.waiting as u32,
            cache_usage: now.cache_usage * 100.0,
            hit_rate: self.hit_rates.get(name).copied().or(lifetime).or(now.hit_rate).map(|rate| rate * 100.0),
        }
    }
}

fn went_back(before: &Series, now: &Series) -> bool {
    before.counters().into_iter().zip(now.counters()).any(|(before, now)| now < before)
}

/// A busy new process may already have passed the old one's token counts.
fn is_new_process(before: &Page, now: &Page) -> bool {
    let reset = |(name, now)| before.engines.get(name).is_some_and(|before| went_back(before, now));
    before.started != now.started || now.http_requests < before.http_requests || now.engines.iter().all(reset)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    struct Worker(History, Instant);

    impl Worker {
        fn new() -> Self {
            Self(History::default(), Instant::now())
        }

        fn at(&self, second: u64) -> Instant {
            self.1 + Duration::from_secs(second)
        }

        fn gives(&mut self, second: u64, page: &str) -> Change {
            self.0.advance(self.at(second), Page::parse(page).unwrap())
        }

        fn rates(&mut self, second: u64, page: &str) -> (Vec<f64>, bool) {
            let change = self.gives(second, page);
            (change.engines.iter().map(|engine| engine.generation).collect(), change.restarted)
        }
    }

    fn page(tokens: u32, others: &str) -> String {
        format!(
            "vllm:generation_tokens_total{{engine=\"0\"}} {tokens}\nvllm:prompt_tokens_total{{engine=\"0\"}} 0\n{others}"
        )
    }

    #[test]
    fn figures_are_those_of_the_window_under_either_name() {
        let page = |step: f64, lookups: f64, prefixes: &[&str]| {
            let labels = r#"{model_name="a \"b\"}, c\\",engine="0",}"#;
            let mut series = vec![
                ("prompt_tokens_total".to_owned(), 1000.0 * step),
                ("prompt_tokens_cached_total".to_owned(), 400.0 * step),
                ("generation_tokens_total".to_owned(), 50.0 * step),
                ("num_requests_running".to_owned(), 3.0),
                ("num_requests_waiting".to_owned(), 2.0),
                ("num_requests_waiting_by_reason".to_owned(), 2.0),
            ];
            for prefix in prefixes {
                series.push((format!("{prefix}prefix_cache_queries_total"), 1000.0 + 100.0 * lookups));
                series.push((format!("{prefix}prefix_cache_hits_total"), 100.0 + 75.0 * lookups));
                series.push((format!("{}cache_usage_perc", if prefix.is_empty() { "kv_" } else { prefix }), 0.25));
            }
            series.iter().map(|(name, value)| format!("# TYPE x\nvllm:{name}{labels} {value:e}\n")).collect::<String>()
        };
        for prefixes in [&[""][..], &["gpu_"], &["", "gpu_"]] {
            let mut worker = Worker::new();
            assert!(worker.gives(0, &page(7.0, 0.0, prefixes)).engines.is_empty());
            let usual =
                Figures { prompt: 120.0, generation: 10.0, running: 3, waiting: 2, cache_usage: 25.0, hit_rate: None };
            for (step, lookups, hit_rate) in [(1, 0.0, 10.0), (2, 1.0, 75.0), (3, 1.0, 75.0)] {
                let engines = worker.gives(5 * step, &page(7.0 + step as f64, lookups, prefixes)).engines;
                assert_eq!(engines, [Figures { hit_rate: Some(hit_rate), ..usual }]);
            }
        }
    }

    #[test]
    fn each_witness_of_a_restart_makes_counters_start_from_zero() {
        for (before, after) in [
            (page(900, ""), page(100, "")),
            (page(20, "process_start_time_seconds 1.7e9"), page(100, "process_start_time_seconds 1.8e9")),
            (page(20, "http_requests_total{handler=\"/metrics\"} 9"), page(100, "")),
        ] {
            let mut worker = Worker::new();
            worker.gives(0, &before);
            assert_eq!(worker.rates(5, &after), (vec![20.0], true));
        }
    }

    #[test]
    fn a_gap_is_spread_over_its_length_unless_the_process_is_new() {
        let mut worker = Worker::new();
        worker.gives(0, &page(1000, ""));
        worker.0.note_refusal(worker.at(15));
        assert_eq!(worker.rates(20, &page(1200, "")), (vec![10.0], false));
        worker.0.note_refusal(worker.at(95));
        assert_eq!(worker.rates(100, &page(50, "")), (vec![10.0], true));
    }

    #[test]
    fn one_engine_may_appear_or_start_over_beside_another() {
        let second = |tokens: u32| format!("vllm:generation_tokens_total{{engine=\"1\"}} {tokens}");
        let mut worker = Worker::new();
        worker.gives(0, &page(100, ""));
        assert_eq!(worker.rates(1, &page(110, &second(30))), (vec![10.0, 30.0], false));
        assert_eq!(worker.rates(2, &page(120, &second(5))), (vec![10.0, 5.0], false));
    }

    #[test]
    fn a_page_without_usable_figures_is_refused() {
        for page in ["", "<html>", "up 1", "vllm:num_requests_running NaN", "vllm:num_requests_running{a=\"b"] {
            assert!(Page::parse(page).is_err(), "{page}");
        }
        for page in ["vllm:num_requests_running 4", "vllm:generation_tokens_total 4", "vllm:prompt_tokens_total 4"] {
            assert!(Page::parse(page).unwrap_err().to_string().contains("_tokens_total"), "{page}");
        }
    }
}
