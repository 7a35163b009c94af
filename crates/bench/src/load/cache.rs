//! The prefix cache's counters in `/metrics`, for a server whose replies do not say what was cached.

use tokenmill_common::MetricSample;

use crate::client::Client;
use crate::results::ratio;

#[derive(Debug, PartialEq)]
pub struct CacheCounters {
    hits: f64,
    queries: f64,
}

impl CacheCounters {
    pub async fn fetch(client: &Client, model: &str) -> Option<Self> {
        Self::read(&String::from_utf8_lossy(&client.get("/metrics").await.ok()?), model)
    }

    /// Sums the model's engines, or all of them if none has its name, as with an alias or an adapter.
    pub fn read(page: &str, model: &str) -> Option<Self> {
        let mut samples: Vec<_> = page.lines().filter_map(MetricSample::parse).collect();
        let is_own = |sample: &MetricSample| sample.label("model_name") == model;
        if samples.iter().any(is_own) {
            samples.retain(is_own);
        }
        let sum = |name: String| {
            samples.iter().filter(|sample| sample.name == name).map(|sample| sample.value).reduce(|a, b| a + b)
        };
        ["vllm:prefix_cache", "vllm:gpu_prefix_cache"].iter().find_map(|family| {
            Some(Self { hits: sum(format!("{family}_hits_total"))?, queries: sum(format!("{family}_queries_total"))? })
        })
    }

    /// `None` if nothing was looked up, or if the server has restarted.
    pub fn hit_rate_since(&self, before: &Self) -> Option<f64> {
        ratio(self.hits - before.hits, self.queries - before.queries).filter(|rate| (0.0..=1.0).contains(rate))
    }
}

#[test]
fn counters_are_summed_over_the_models_engines() {
    let page = r#"# TYPE vllm:prefix_cache_hits_total counter
vllm:prefix_cache_hits_total{engine="0",model_name="a b"} 10.0
vllm:prefix_cache_hits_total{engine="1",model_name="a b"} 2e1 1700000000
vllm:prefix_cache_hits_total{engine="2",model_name="c"} 5
vllm:external_prefix_cache_hits_total{engine="0",model_name="a b"} 999
vllm:prefix_cache_queries_total{engine="0",model_name="a b"} 100
vllm:prefix_cache_queries_total{engine="2",model_name="c"} 20"#;
    let (own, all) = (CacheCounters { hits: 30.0, queries: 100.0 }, CacheCounters { hits: 35.0, queries: 120.0 });
    assert_eq!((all.hit_rate_since(&own), own.hit_rate_since(&all)), (Some(0.25), None));
    assert_eq!(CacheCounters::read(&page.replace(":prefix", ":gpu_prefix"), "a b"), Some(own));
    assert_eq!(CacheCounters::read(page, "an adapter"), Some(all));
    assert_eq!(CacheCounters::read("<html>", "c"), None);
}
