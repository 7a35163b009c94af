//! `tokenmill bench serve`: a fixed number of requests, with the flags, figures and file of vLLM's command.

mod dataset;
mod flags;
mod summary;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub use self::dataset::{DatasetFlags, Sample};
pub use self::flags::ServingFlags;
use self::summary::{Outcome, Summary};
use crate::client::Client;
use crate::load::stream::{Conversation, Sender};
use crate::output::{self, tell};
use crate::prompts::{Counted, Turn};
use crate::target::Target;

/// vLLM's.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// The status is 1 if any request failed.
pub async fn run(flags: ServingFlags) -> Result<ExitCode> {
    let target = flags.target()?;
    let (probe, began) = (Client::new(&target.url, &target.api_key, 1)?, Instant::now());
    while began.elapsed().as_secs() < flags.ready_check_timeout_sec.into() && probe.get("/v1/models").await.is_err() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let Target { client, model, tokenizer, tokenizer_name, .. } =
        target.open(flags.max_concurrency.unwrap_or(1)).await?;
    let (warmups, samples) = flags.dataset.samples(&tokenizer, flags.seed)?;
    let saves = flags.save_result || flags.append_result;
    if saves {
        let folder = &flags.result_dir;
        std::fs::create_dir_all(folder).with_context(|| format!("cannot write {}", folder.display()))?;
    }
    tell(&format!("Measuring {model} at {}.", client.base));
    let model_id = flags.model.clone().unwrap_or_else(|| model.clone());
    let (route, extra_fields) = (flags.route(), flags.fields());
    let sender = Arc::new(Sender { client, tokenizer, route, model, extra_fields, timeout: REQUEST_TIMEOUT });

    for outcome in send_all(&sender, warmups, f64::INFINITY, &flags).await? {
        outcome.reply.map_err(anyhow::Error::msg).context("a warm-up request failed")?;
    }
    let began = Instant::now();
    let outcomes = send_all(&sender, samples, flags.request_rate, &flags).await?;
    let summary = Summary::of(&outcomes, began.elapsed().as_secs_f64(), &flags);
    let printed = output::print(&summary.text);
    let failure = outcomes.iter().find_map(|outcome| outcome.reply.as_ref().err());
    failure.iter().for_each(|cause| tell(&format!("error: the first failed request says: {cause}")));
    if saves {
        save(&flags, [&model_id, &tokenizer_name], outcomes.len(), summary.fields)?;
    }
    printed.map(|()| if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// In the order of `samples`. A request's times start once --max-concurrency lets it go.
async fn send_all(sender: &Arc<Sender>, samples: Vec<Sample>, rate: f64, flags: &ServingFlags) -> Result<Vec<Outcome>> {
    let bar = if flags.disable_tqdm { ProgressBar::hidden() } else { ProgressBar::new(samples.len() as u64) };
    let places = Arc::new(Semaphore::new(flags.max_concurrency.unwrap_or(Semaphore::MAX_PERMITS)));
    let times = arrivals(samples.len(), rate, flags.burstiness, &mut fastrand::Rng::with_seed(!flags.seed));
    let (began, mut requests) = (Instant::now(), JoinSet::new());
    for (index, (sample, seconds)) in samples.into_iter().zip(times).enumerate() {
        if seconds > 0.0 {
            tokio::time::sleep_until((began + Duration::from_secs_f64(seconds)).into()).await;
        }
        let (place, sender, bar) = (places.clone().acquire_owned().await?, sender.clone(), bar.clone());
        requests.spawn(async move {
            let prompt = Counted { text: sample.prompt, tokens: sample.prompt_tokens };
            let mut conversation = Conversation::new([Turn { prompt, max_tokens: Some(sample.output_tokens) }].into());
            let start = began.elapsed().as_secs_f64();
            let reply = sender.send(&mut conversation).await.map_err(|error| format!("{error:#}"));
            drop(place);
            bar.inc(1);
            (index, Outcome { start, reply })
        });
    }
    let mut outcomes = requests.join_all().await;
    bar.finish_and_clear();
    outcomes.sort_by_key(|outcome| outcome.0);
    Ok(outcomes.into_iter().map(|outcome| outcome.1).collect())
}

/// In seconds. As in vLLM, they are stretched so that the last comes exactly when the rate says.
fn arrivals(count: usize, rate: f64, shape: f64, random: &mut fastrand::Rng) -> Vec<f64> {
    let mut clock = 0.0;
    let times = Vec::from_iter((0..count).map(|_| {
        clock += if shape.is_finite() { gamma(shape, random) } else { 1.0 };
        clock
    }));
    times.into_iter().map(|time| time / clock.max(f64::MIN_POSITIVE) * count as f64 / rate).collect()
}

/// By Marsaglia and Tsang's method.
fn gamma(shape: f64, random: &mut fastrand::Rng) -> f64 {
    if shape < 1.0 {
        return gamma(shape + 1.0, random) * random.f64().powf(1.0 / shape);
    }
    let offset = shape - 1.0 / 3.0;
    loop {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        let cube = (1.0 + normal / (9.0 * offset).sqrt()).powi(3);
        if cube > 0.0 && random.f64().ln() < normal * normal / 2.0 + offset * (1.0 - cube + cube.ln()) {
            return offset * cube;
        }
    }
}

fn save(flags: &ServingFlags, [model, tokenizer]: [&str; 2], count: usize, figures: Map<String, Value>) -> Result<()> {
    let date = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string();
    let number = |value: f64| if value.is_finite() { json!(value) } else { json!("inf") };
    let mut result = json!({
        "date": date, "endpoint_type": flags.backend, "backend": flags.backend, "label": flags.label, "model_id": model,
        "tokenizer_id": tokenizer, "num_prompts": count, "request_rate": number(flags.request_rate),
        "burstiness": number(flags.burstiness), "max_concurrency": flags.max_concurrency,
    });
    let metadata = flags.metadata.iter().map(|(key, value)| (key.clone(), json!(value)));
    result.as_object_mut().expect("it was just made").extend(metadata.chain(figures));

    let (label, model) = (flags.label.as_ref().unwrap_or(&flags.backend), model.rsplit('/').next().unwrap_or(model));
    let users = flags.max_concurrency.map_or(String::new(), |users| format!("-concurrency{users}"));
    let name = format!("{label}-{:?}qps{users}-{model}-{date}.json", flags.request_rate).replace('/', "_");
    let path = flags.result_dir.join(flags.result_filename.clone().unwrap_or(name.into()));
    if flags.append_result {
        let line = format!("{}{result}", if output::is_taken(&path) { "\n" } else { "" });
        let file = std::fs::File::options().create(true).append(true).open(&path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
    } else {
        output::replace(&path, &result.to_string())?;
    }
    output::tell_place(&path, false);
    Ok(())
}

#[test]
fn gaps_have_the_rate_and_the_variance_that_were_asked_for() {
    for shape in [0.25, 1.0, 4.0, f64::INFINITY] {
        let times = arrivals(50_000, 100.0, shape, &mut fastrand::Rng::with_seed(1));
        let squares: f64 = times.windows(2).map(|pair| (100.0 * (pair[1] - pair[0]) - 1.0).powi(2)).sum();
        assert!(
            (times[49_999] - 500.0).abs() < 1e-6 && (squares / 50_000.0 - 1.0 / shape).abs() <= 0.06 / shape + 1e-9
        );
    }
    assert_eq!(arrivals(2, f64::INFINITY, 1.0, &mut fastrand::Rng::with_seed(1)), [0.0; 2]);
}
