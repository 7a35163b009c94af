//! Images, and where requests may take images and recordings from.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokenmill_engine::TowerSource;
use tokenmill_service::{ImageOptions, MediaOptions};

use crate::environment;
use crate::values::{self, Object};

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
pub struct MediaConfig {
    /// The most images in a prompt, as in {"image": 4} [default: 999]
    #[arg(long, value_parser = limits, value_name = "JSON")]
    pub limit_mm_per_prompt: Option<Object>,
    /// Settings of the image processor, such as {"max_pixels": 1048576}
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub mm_processor_kwargs: Option<Object>,
    /// Let requests bring such settings
    #[arg(long)]
    pub trust_request_mm_kwargs: bool,
    /// Leave the vision tower out, and refuse images
    #[arg(long)]
    pub language_model_only: bool,
    /// A GGUF model's vision tower [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE", value_parser = crate::values::local_path())]
    pub mmproj: Option<PathBuf>,
    /// The folder whose files a file: URL may name
    #[arg(long, value_name = "FOLDER")]
    pub allowed_local_media_path: Option<String>,
    /// The only hosts that a URL may name [default: all at public addresses]
    #[arg(long, num_args = 1.., value_name = "HOST")]
    pub allowed_media_domains: Vec<String>,
    /// The caller is in this process, so its images have no limit of bytes.
    #[arg(skip)]
    pub is_embedded: bool,
}

/// JSON, or vLLM's older `image=4,video=0`.
fn limits(text: &str) -> Result<Object> {
    let pair = |pair: &str| {
        pair.split_once('=')
            .and_then(|(kind, count)| Some((kind.trim().into(), count.trim().parse::<u64>().ok()?.into())))
    };
    text.split(',').map(pair).collect::<Option<_>>().map_or_else(|| values::object(text), Ok)
}

impl MediaConfig {
    /// Limits on video and sound are met whatever they are.
    fn most_images(&self) -> Result<usize> {
        let Some(limit) = self.limit_mm_per_prompt.as_ref().and_then(|limits| limits.get("image")) else {
            return Ok(ImageOptions::default().most_per_prompt);
        };
        match limit.get("count").unwrap_or(limit) {
            Value::Object(_) => Ok(ImageOptions::default().most_per_prompt),
            Value::Number(count) if let Some(count) = count.as_u64() => Ok(count as usize),
            other => bail!("--limit-mm-per-prompt must have a whole number of images, not {other}"),
        }
    }

    pub fn tower(&self) -> Result<TowerSource> {
        Ok(match &self.mmproj {
            _ if self.language_model_only => TowerSource::Off("the server was started with --language-model-only"),
            _ if self.most_images()? == 0 => TowerSource::Off("--limit-mm-per-prompt allows none"),
            Some(path) => TowerSource::Mmproj(path.clone()),
            None => TowerSource::Model,
        })
    }

    pub fn images(&self) -> Result<ImageOptions> {
        let timeout =
            environment::read("VLLM_IMAGE_FETCH_TIMEOUT", |text| Ok(Duration::from_secs(text.parse::<u16>()?.into())))?;
        Ok(ImageOptions {
            most_per_prompt: self.most_images()?,
            processor_kwargs: self.mm_processor_kwargs.clone().unwrap_or_default(),
            takes_any_data_url: self.is_embedded,
            trust_request_kwargs: self.trust_request_mm_kwargs,
            fetch_timeout: timeout.unwrap_or(ImageOptions::default().fetch_timeout),
        })
    }

    pub fn sources(&self) -> Result<MediaOptions> {
        // vLLM's default is the empty path.
        let folder = self
            .allowed_local_media_path
            .as_deref()
            .filter(|path| !path.is_empty())
            .map(tokenmill_common::files::expand_home);
        if let Some(folder) = &folder {
            ensure!(folder.is_dir(), "--allowed-local-media-path {} is not a folder", folder.display());
        }
        Ok(MediaOptions { folder, domains: values::words(&self.allowed_media_domains) })
    }
}
