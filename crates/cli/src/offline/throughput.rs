//! `tokenmill bench throughput`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde_json::json;
use tokenmill_bench::{DatasetFlags, print};
use tokenmill_library::values::Object;
use tokenmill_library::{Llm, Prompt, Request, Sampling};
use tokio::signal::unix::SignalKind;

use super::{OfflineFlags, exit_on};

#[derive(clap::Args)]
pub struct ThroughputFlags {
    #[command(flatten)]
    dataset: DatasetFlags,
    /// Samples for each prompt
    #[arg(long, default_value = "1")]
    n: usize,
    /// Leave out turning tokens into text
    #[arg(long)]
    disable_detokenize: bool,
    /// Write the result to this file too
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
    #[arg(long, hide = true, value_parser = ["vllm"])]
    backend: Option<String>,
    #[arg(long, hide = true)]
    async_engine: bool,
    #[command(flatten)]
    offline: OfflineFlags,
}

pub fn run(flags: ThroughputFlags, given: &Object, warnings: &[String]) -> Result<()> {
    let runtime = flags.offline.begin(given, warnings)?;
    exit_on(&runtime, SignalKind::terminate(), || {})?;
    exit_on(&runtime, SignalKind::interrupt(), || {})?;
    let mut config = flags.offline.load;
    config.engine.max_num_queued_reqs = usize::MAX / 2;
    let llm = Llm::load(&config)?;
    let tokenizer = llm.tokenizer().context("the prompts need a tokenizer; leave out --skip-tokenizer-init")?;
    let (warmups, samples) = flags.dataset.samples(tokenizer, config.engine.seed.unwrap_or(0))?;
    let request = |sample: tokenmill_bench::Sample| {
        let prompt = tokenizer.encode(&sample.prompt, true)?;
        let len = prompt.len() + sample.output_tokens;
        let context = llm.limits().max_model_len;
        anyhow::ensure!(len <= context, "a request has {len} tokens with its output, and the context is {context}");
        let sampling = Sampling {
            n: Some(flags.n),
            temperature: Some(1.0),
            top_p: Some(1.0),
            ignore_eos: true,
            max_tokens: Some(sample.output_tokens as i64),
            detokenize: Some(!flags.disable_detokenize),
            ..Sampling::default()
        };
        Ok(Request::new(Prompt::Tokens(prompt), sampling.into()))
    };
    let [warmups, requests] =
        [warmups, samples].map(|samples| samples.into_iter().map(request).collect::<Result<Vec<_>>>());
    let requests = requests?;
    llm.generate(warmups?)?;

    let began = Instant::now();
    let outputs = llm.generate(requests)?;
    let seconds = began.elapsed().as_secs_f64();
    if let Some(error) = outputs.iter().find_map(|output| output.error.as_ref()) {
        bail!("a request failed: {error}");
    }
    let prompt_tokens: usize = outputs.iter().map(|output| output.prompt.ids.len()).sum();
    let output_tokens: usize =
        outputs.iter().flat_map(|output| &output.samples).map(|sample| sample.tokens.len()).sum();
    let [requests, all, generated] =
        [outputs.len(), prompt_tokens + output_tokens, output_tokens].map(|count| count as f64 / seconds);
    print(&format!(
        "Throughput: {requests:.2} requests/s, {all:.2} total tokens/s, {generated:.2} output tokens/s\n\
         Total num prompt tokens:  {prompt_tokens}\nTotal num output tokens:  {output_tokens}\n"
    ))?;
    let Some(path) = flags.output_json else { return Ok(()) };
    let result = json!({
        "model_id": config.model.name()?, "elapsed_time": seconds, "num_requests": outputs.len(),
        "total_num_tokens": prompt_tokens + output_tokens, "requests_per_second": requests, "tokens_per_second": all,
    });
    std::fs::write(&path, format!("{result:#}\n")).with_context(|| format!("cannot write {}", path.display()))
}
