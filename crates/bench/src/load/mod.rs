//! A run of steps under load, saved after each.

pub mod cache;
pub mod events;
mod flags;
pub mod goodput;
mod progress;
mod step;
pub mod stream;
mod system;
mod tables;
mod tally;
mod traffic;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use self::cache::CacheCounters;
use self::flags::Kind;
pub use self::flags::TrafficFlags;
use self::progress::Progress;
use self::step::Step;
use self::stream::Sender;
use self::tally::Tally;
use self::traffic::Traffic;
use crate::output::{self, tell};
use crate::prompts::{PromptOptions, Prompts};
use crate::results::{Run, Status};
use crate::signals::{Interrupted, Signals};
use crate::table::figure;
use crate::target::Target;

/// How long Ctrl-C may wait for the server's last counters.
const LAST_LOOK: Duration = Duration::from_secs(1);

pub async fn run(flags: TrafficFlags) -> Result<ExitCode> {
    flags.check()?;
    let options = flags.prompt_options()?;
    flags.results.check(options.file.as_deref())?;
    options.notes().iter().for_each(|note| tell(&format!("warning: {note}")));
    let target = flags.target.open(flags.max_vus()).await?;
    let (config, random) = (config(&flags, &target, &options), fastrand::Rng::with_seed(!options.seed));
    let prompts = Prompts::start(target.tokenizer.clone(), options, flags.max_vus())?;
    let Target { client, model, tokenizer, tokenizer_name, .. } = target;
    tell(&format!("Measuring {model} at {}.", client.base));

    let ignore_eos = flags.ignore_eos.then(|| ("ignore_eos".to_owned(), true.into()));
    let extra_fields = ignore_eos.into_iter().chain(flags.extra_body.clone().unwrap_or_default()).collect();
    let sender =
        Sender { client, tokenizer, model, extra_fields, route: flags.route, timeout: flags.request_timeout() };
    let (start_time, system) = (Some(jiff::Timestamp::now().to_string()), system::describe());
    let path = flags.results.path(&tokenizer_name, "json")?;
    let mut session = Session {
        flags: &flags,
        traffic: Traffic { sender: sender.into(), prompts, random },
        signals: Signals::listen()?,
        is_spared: output::is_taken(&path),
        path,
        run: Run { config, results: vec![], status: Status::Running, error: None, start_time, end_time: None, system },
    };
    // A path that cannot be written must show now, and not after the first step.
    session.save()?;

    let ended = session.run_steps().await;
    (session.run.status, session.run.error) = match &ended {
        Ok(None) => (Status::Complete, None),
        Ok(Some(_)) => (Status::Interrupted, None),
        Err(error) => (Status::Failed, Some(format!("{error:#}"))),
    };
    let (saved, steps) = (session.save(), &session.run.results);
    let tables = [tables::parameters(&flags, &tokenizer_name), tables::averages(steps), tables::details(steps)];
    let printed = output::print(&tables.concat());
    steps.iter().flat_map(|step| step.notes()).for_each(|note| tell(&format!("warning: {note}")));
    saved?;
    output::tell_place(&session.path, session.is_spared);
    printed.and(ended).map(|interrupted| interrupted.map_or(ExitCode::SUCCESS, ExitCode::from))
}

struct Session<'a> {
    flags: &'a TrafficFlags,
    traffic: Traffic,
    signals: Signals,
    path: PathBuf,
    /// The file holds earlier results, which stay until a request succeeds.
    is_spared: bool,
    run: Run,
}

impl Session<'_> {
    fn save(&mut self) -> Result<()> {
        self.is_spared &= self.run.results.iter().all(|step| step.successful_requests == 0);
        if self.is_spared {
            return output::check_replaceable(&self.path);
        }
        self.run.end_time = Some(jiff::Timestamp::now().to_string());
        output::replace(&self.path, &(serde_json::to_string_pretty(&self.run)? + "\n"))
    }

    async fn run_steps(&mut self) -> Result<Option<Interrupted>> {
        let (mut steps, is_sweep) = (VecDeque::from(self.flags.steps()), self.flags.benchmark_kind == Kind::Sweep);
        let all = steps.len() + if is_sweep { self.flags.num_rates.into() } else { 0 };
        while let Some(step) = steps.pop_front() {
            if let Some(interrupted) = self.measure(&step, all).await? {
                return Ok(Some(interrupted));
            }
            self.save()?;
            let result = self.run.results.last().expect("the step was measured");
            let Some(rate) = result.request_rate.filter(|rate| *rate > 0.0) else {
                let cause = result.errors.iter().max_by_key(|(_, count)| **count).map_or("", |(cause, _)| cause);
                bail!("no request of the step {} succeeded: {cause}", step.id);
            };
            let (number, throughput) = (self.run.results.len(), figure(result.token_throughput_secs, " tokens/sec"));
            tell(&format!("{number}/{all} {}: {rate:.2} req/s, {throughput}", step.id));
            if is_sweep && step.id == "throughput" {
                steps.extend(self.flags.sweep_steps(rate));
            }
        }
        Ok(None)
    }

    /// Adds the step's result to the run, however it ends.
    async fn measure(&mut self, step: &Step, steps: usize) -> Result<Option<Interrupted>> {
        let sender = self.traffic.sender.clone();
        let counters = || CacheCounters::fetch(&sender.client, &sender.model);
        let prepare = async {
            self.traffic.prompts.stocked().await;
            counters().await
        };
        let before = match self.signals.during(prepare).await {
            Ok(before) => before,
            Err(interrupted) => return Ok(Some(interrupted)),
        };

        let progress = Progress::new(step, self.run.results.len() + 1, steps, !self.flags.no_console);
        let (mut tally, began) = (Tally::default(), Instant::now());
        let ended = self.signals.during(self.traffic.run(step, &mut tally, &progress)).await;
        let took = began.elapsed();

        let hit_rate =
            async { before.as_ref().zip(counters().await).and_then(|(before, after)| after.hit_rate_since(before)) };
        let hit_rate = match ended {
            Ok(_) => hit_rate.await,
            Err(_) => tokio::time::timeout(LAST_LOOK, hit_rate).await.unwrap_or_default(),
        };
        self.run.results.push(tally.result(step, took, &self.flags.goodput, hit_rate));
        ended.map_or_else(|interrupted| Ok(Some(interrupted)), |ran| ran.map(|()| None))
    }
}

fn config(flags: &TrafficFlags, target: &Target, options: &PromptOptions) -> Map<String, Value> {
    let file_name =
        flags.results.output.as_ref().and_then(|path| Some(path.file_stem()?.to_string_lossy().into_owned()));
    let run_id =
        flags.run_id.clone().or(file_name).unwrap_or_else(|| (0..7).map(|_| fastrand::alphanumeric()).collect());
    let [prompt_options, decode_options] = flags.lengths();
    let config = json!({
        "run_id": run_id,
        "url": *target.client.base,
        "server_version": target.server_version,
        "model_name": target.model,
        "tokenizer": target.tokenizer_name,
        "route": flags.route,
        "benchmark_kind": flags.benchmark_kind,
        "max_vus": flags.max_vus(),
        "duration_secs": flags.duration.as_secs_f64(),
        "warmup_duration_secs": flags.warmup.as_secs_f64(),
        "request_timeout_secs": flags.request_timeout().as_secs_f64(),
        "rates": Some(&flags.rates).filter(|rates| !rates.is_empty()),
        "num_rates": flags.num_rates,
        "concurrencies": Some(&flags.concurrencies).filter(|users| !users.is_empty()),
        "profile": flags.profile,
        "prompt_options": prompt_options,
        "decode_options": decode_options,
        "dataset": options.file.as_ref().map(|path| path.to_string_lossy()),
        "turns": options.turns,
        "reuse_prompts": options.reuse,
        "seed": options.seed,
        "ignore_eos": flags.ignore_eos,
        "extra_body": flags.extra_body,
        "goodput": Some(&flags.goodput).filter(|goals| !goals.is_empty()),
        "meta": flags.extra_meta,
        "generator": concat!("tokenmill ", env!("CARGO_PKG_VERSION")),
    });
    config.as_object().cloned().unwrap_or_default()
}
