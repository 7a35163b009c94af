//! The requests of `bench serve` and `bench throughput`, by vLLM's flags.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokenmill_common::files::read_text;
use tokenmill_text::Tokenizer;

use crate::prompts::{Writer, file};
use crate::values;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Dataset {
    /// Random words
    Random,
    /// Each conversation's first turn, with an output as long as its answer
    Sharegpt,
    /// JSON Lines with `prompt`, and perhaps `output_tokens`
    Custom,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prompts")]
pub struct DatasetFlags {
    /// [default: random, or sharegpt with --dataset-path]
    #[arg(long, value_name = "NAME")]
    dataset_name: Option<Dataset>,
    /// The file of sharegpt or custom
    #[arg(long, alias = "dataset", value_name = "FILE")]
    dataset_path: Option<PathBuf>,
    /// Requests to time; a shorter file is repeated
    #[arg(long, default_value = "1000", value_parser = values::count, value_name = "N")]
    num_prompts: usize,
    /// Requests before those
    #[arg(long, default_value = "0", value_name = "N")]
    num_warmups: u16,
    /// Tokens in a random prompt
    #[arg(long, alias = "input-len", default_value = "1024", value_parser = values::count, value_name = "N")]
    random_input_len: usize,
    /// Tokens in each output [default: the data set's]
    #[arg(long, value_parser = values::count, value_name = "N")]
    output_len: Option<usize>,
    /// Those of random
    #[arg(long, default_value = "128", value_parser = values::count, value_name = "N")]
    random_output_len: usize,
    /// Those of sharegpt [default: the answer's]
    #[arg(long, value_parser = values::count, value_name = "N")]
    sharegpt_output_len: Option<usize>,
    /// Those of custom; -1 is each entry's own
    #[arg(long, default_value = "256", value_name = "N")]
    custom_output_len: isize,
    /// Random lengths vary by up to this share, either way
    #[arg(long, default_value = "0", value_name = "SHARE")]
    random_range_ratio: f64,
    /// Further tokens that start every random prompt
    #[arg(long, alias = "prefix-len", default_value = "0", value_name = "N")]
    random_prefix_len: u32,
    /// Keep the file's order
    #[arg(long)]
    disable_shuffle: bool,
}

#[derive(Clone)]
pub struct Sample {
    pub prompt: String,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
}

impl DatasetFlags {
    fn dataset(&self) -> Dataset {
        self.dataset_name.unwrap_or(if self.dataset_path.is_some() { Dataset::Sharegpt } else { Dataset::Random })
    }

    pub(super) fn is_random(&self) -> bool {
        self.dataset() == Dataset::Random
    }

    /// Those to warm up with, and those to time.
    pub fn samples(&self, tokenizer: &Arc<Tokenizer>, seed: u64) -> Result<(Vec<Sample>, Vec<Sample>)> {
        let (writer, mut random) = (Writer::new(tokenizer.clone()), fastrand::Rng::with_seed(seed));
        let count = self.num_prompts + usize::from(self.num_warmups);
        let mut samples = match (self.dataset(), &self.dataset_path) {
            (Dataset::Random, None) => self.invent(&writer, count, &mut random)?,
            (Dataset::Random, Some(_)) => bail!("--dataset-name random takes no --dataset-path"),
            (_, None) => bail!("this --dataset-name needs a --dataset-path"),
            (_, Some(path)) => {
                let entries = file::parse(&read_text(path)?);
                let mut entries: Vec<Value> =
                    entries.with_context(|| format!("{} is not JSON or JSON Lines", path.display()))?;
                if self.dataset() == Dataset::Custom {
                    let faulty = entries.iter().position(|entry| !entry["prompt"].is_string());
                    if let Some(index) = faulty {
                        bail!("entry {} of {} has no string as its `prompt`", index + 1, path.display());
                    }
                }
                if !self.disable_shuffle {
                    random.shuffle(&mut entries);
                }
                let usable = entries.iter().filter_map(|entry| self.read(entry, &writer).transpose());
                let usable = usable.take(count).collect::<Result<Vec<_>>>()?;
                ensure!(!usable.is_empty(), "{} has no usable entry; see --dataset-name", path.display());
                usable.into_iter().cycle().take(count).collect()
            }
        };
        Ok((samples.split_off(self.num_prompts), samples))
    }

    fn invent(&self, writer: &Writer, count: usize, random: &mut fastrand::Rng) -> Result<Vec<Sample>> {
        let spread = self.random_range_ratio;
        ensure!((0.0..1.0).contains(&spread), "--random-range-ratio must be at least 0 and below 1, not {spread}");
        let prefix = writer.words("", self.random_prefix_len as usize, random)?;
        let sample = |_| {
            let [input, output_tokens] = [self.random_input_len, self.output_len.unwrap_or(self.random_output_len)]
                .map(|mean| {
                    let (least, most) = (mean as f64 * (1.0 - spread), mean as f64 * (1.0 + spread));
                    random.usize((least as usize).max(1)..=most.ceil() as usize)
                });
            let prompt = writer.words(&prefix.text, prefix.tokens + input, random)?;
            Ok(Sample { prompt: prompt.text, prompt_tokens: prompt.tokens, output_tokens })
        };
        (0..count).map(sample).collect()
    }

    fn read(&self, entry: &Value, writer: &Writer) -> Result<Option<Sample>> {
        let turn = |index: usize| entry["conversations"][index]["value"].as_str();
        let (prompt, own_len) = match (self.dataset(), turn(0).zip(turn(1)), entry["prompt"].as_str()) {
            (Dataset::Sharegpt, Some((prompt, answer)), _) => {
                (prompt, self.sharegpt_output_len.map_or_else(|| writer.count(answer), Ok)?)
            }
            (Dataset::Custom, _, Some(prompt)) => {
                let len = usize::try_from(self.custom_output_len).ok().or(entry["output_tokens"]
                    .as_f64()
                    .filter(|len| *len >= 0.0 && len.fract() == 0.0)
                    .map(|len| len as usize));
                (
                    prompt,
                    len.context("with --custom-output-len -1, each entry needs a whole number as its `output_tokens`")?,
                )
            }
            _ => return Ok(None),
        };
        let (prompt_tokens, output_tokens) = (writer.count(prompt)?, self.output_len.unwrap_or(own_len));
        // vLLM's bounds, so that both draw from the same conversations.
        let is_usual = (4..=1024).contains(&prompt_tokens)
            && (output_tokens >= 4 || self.output_len.or(self.sharegpt_output_len).is_some())
            && prompt_tokens + output_tokens <= 2048;
        let is_usable = is_usual || self.dataset() == Dataset::Custom;
        Ok(is_usable.then(|| Sample { prompt: prompt.into(), prompt_tokens, output_tokens }))
    }
}
