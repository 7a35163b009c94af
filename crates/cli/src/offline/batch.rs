//! `tokenmill run-batch`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Arg, Args, Command};
use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokenmill_hub::Refresh;
use tokenmill_library::values::Object;
use tokio::signal::unix::SignalKind;
use tracing::{info, warn};

use super::{OfflineFlags, exit_on};
use crate::batch::{Batch, BatchOptions, Progress};

const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Enough for the prefixes that requests share. Uncapped, the cache would grow with the file until it is full.
const IDLE_CACHE_TOKENS: usize = 32_768;
/// vLLM's, for a metrics server and for uploads.
const IDLE_FLAGS: [&str; 4] = ["enable_metrics", "host", "port", "output_tmp_dir"];
/// These change no result, so a run may go on with other values. Nor do those under the headings after them.
const NEUTRAL_FLAGS: [&str; 8] =
    ["input_file", "output_file", "overwrite", "config", "download_dir", "hf_token", "max_loras", "stream_interval"];
const NEUTRAL_HEADINGS: [&str; 4] = ["Engine", "KV cache", "Weight cache", "Logs"];
const EXCEPTIONS: [&str; 8] = [
    "enable_return_routed_experts",
    "fp8_activations",
    "dtype",
    "kv_cache_dtype",
    "seed",
    "max_model_len",
    "max_logprobs",
    "logprobs_mode",
];

#[derive(clap::Args)]
#[command(after_help = "If the output has results from a run that stopped, this one goes on after them.")]
pub struct BatchFlags {
    /// Requests in OpenAI's batch format, one on each line; - is standard input
    #[arg(long, short, value_name = "FILE")]
    input_file: PathBuf,
    /// Their results, in the same order; - is standard output
    #[arg(long, short, value_name = "FILE")]
    output_file: PathBuf,
    /// Start again, whatever the output holds
    #[arg(long)]
    overwrite: bool,
    #[arg(long, hide = true)]
    enable_metrics: bool,
    #[arg(long, hide = true, alias = "url")]
    host: Option<String>,
    #[arg(long, hide = true)]
    port: Option<u16>,
    #[arg(long, hide = true)]
    output_tmp_dir: Option<PathBuf>,
    #[command(flatten)]
    offline: OfflineFlags,
}

pub fn run(mut flags: BatchFlags, given: &Object, warnings: &[String]) -> Result<()> {
    let runtime = flags.offline.begin(given, warnings)?;
    for idle in IDLE_FLAGS.into_iter().filter(|&name| given.contains_key(name)) {
        warn!("--{} does nothing in a batch.", idle.replace('_', "-"));
    }
    for path in [&flags.input_file, &flags.output_file] {
        let is_url = path.starts_with("http://") || path.starts_with("https://");
        ensure!(!is_url, "a batch takes files and not URLs; pipe it through curl, with - as the file's name");
    }
    // The output can be taken up from any byte, so there is nothing to finish first.
    let advise: fn() = match flags.overwrite {
        true => || warn!("Stopped. Leave out --overwrite to go on from here, if the output is a file."),
        false => || warn!("Stopped. The same command goes on from here, if the output is a file."),
    };
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        exit_on(&runtime, kind, advise)?;
    }

    let load = &mut flags.offline.load;
    let began = Instant::now();
    let engine = load.engine.options()?;
    let options = BatchOptions {
        settings: settings(given),
        seed: engine.seed,
        overwrite: flags.overwrite,
        // Twice what runs, so that the next request is always ready.
        concurrency: engine.max_num_seqs.saturating_mul(2),
        idle_cache_tokens: (!engine.sizes_cache()).then_some(IDLE_CACHE_TOKENS),
    };
    let batch = Batch::open(&flags.input_file, &flags.output_file, options)?;
    let before = batch.progress();
    let output = flags.output_file.display();
    if before.done > 0 {
        // A newer commit would put two models' results in one file.
        load.model.refresh = Refresh::Never;
        batch.check_model(|| load.fingerprint())?;
        if before.total == Some(before.done) {
            info!("{output} has all {} results already. --overwrite runs them again.", before.done);
            return judge(before);
        }
        info!("Going on after the {} results in {output}.", before.done);
    }

    let service = load.load()?;
    load.model.refresh = Refresh::Never;
    let model = load.fingerprint()?;
    let mut display = Display::new(before)?;
    let after = runtime.block_on(batch.run(&service, model, |progress| display.show(progress)));
    display.bar.finish_and_clear();
    service.flush();
    // The process is ending: there is no point in freeing memory piece by piece.
    std::mem::forget(service);
    let after = after?;
    info!("Wrote {} results in {:.1} s.", after.done - before.done, began.elapsed().as_secs_f64());
    judge(after)
}

fn judge(Progress { done, failed, .. }: Progress) -> Result<()> {
    ensure!(failed == 0 || failed < done, "every request failed; each record's `error` says why");
    if done == 0 {
        warn!("The input has no requests.");
    } else if failed > 0 {
        warn!("{failed} of {done} requests failed. Their records have an `error` and the input's `line`.");
    }
    Ok(())
}

/// The given flags that may change a result. One that is not known to be neutral counts.
fn settings(given: &Object) -> String {
    let definition = BatchFlags::augment_args(Command::new("run-batch"));
    let may_matter = |flag: &&Arg| {
        let name = flag.get_id().as_str();
        let is_listed = [&NEUTRAL_FLAGS[..], &IDLE_FLAGS, &["model", "model_tag"]].concat().contains(&name);
        let is_tuning = flag.get_help_heading().is_some_and(|heading| NEUTRAL_HEADINGS.contains(&heading));
        EXCEPTIONS.contains(&name) || !(is_listed || is_tuning)
    };
    let value = |flag: &Arg| given.get_key_value(&flag.get_long()?.replace('-', "_"));
    let flags: BTreeMap<_, _> = definition.get_arguments().filter(may_matter).filter_map(value).collect();
    serde_json::json!([given.get("model_tag").or(given.get("model")), flags]).to_string()
}

/// A bar on a terminal, and elsewhere a line now and then.
struct Display {
    bar: ProgressBar,
    logged: Instant,
}

impl Display {
    fn new(before: Progress) -> Result<Self> {
        let template = match before.total {
            Some(_) => "[{bar:30}] {human_pos}/{human_len} requests, {per_sec:0}, {eta} left{msg}",
            None => "{human_pos} requests, {per_sec:0}{msg}",
        };
        let bar = ProgressBar::with_draw_target(before.total, ProgressDrawTarget::stderr_with_hz(4))
            .with_style(ProgressStyle::with_template(template)?.progress_chars("=> "))
            .with_position(before.done);
        bar.reset_eta();
        bar.tick();
        Ok(Self { bar, logged: Instant::now() })
    }

    fn show(&mut self, Progress { total, done, failed }: Progress) {
        self.bar.set_position(done);
        if failed > 0 {
            self.bar.set_message(format!(", {failed} failed"));
        }
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            let left = |total| format!(", of {total} in all; about {} left", HumanDuration(self.bar.eta()));
            info!("{done} requests are done and {failed} of them failed{}.", total.map(left).unwrap_or_default());
        }
    }
}
