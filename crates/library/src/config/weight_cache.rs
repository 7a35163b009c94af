//! Where packed weights are kept.

use std::path::PathBuf;

use anyhow::Result;
use tokenmill_engine::WeightCache;

use crate::{environment, values};

const USUAL_SIZE: usize = 64 << 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Weight cache")]
pub struct WeightCacheConfig {
    /// For packed weights [default: ~/.cache/tokenmill] [env: TOKENMILL_CACHE_DIR]
    #[arg(long, value_name = "DIR", value_parser = crate::values::local_path())]
    pub weight_cache_dir: Option<PathBuf>,
    /// The most that it holds; 0 turns it off [default: 64G] [env: TOKENMILL_CACHE_SIZE]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    pub weight_cache_size: Option<usize>,
}

impl WeightCacheConfig {
    /// `None` if there is no home folder either.
    pub fn locate(&self) -> Result<Option<WeightCache>> {
        let usual = environment::own_folder("XDG_CACHE_HOME", ".cache");
        let folder = self.weight_cache_dir.clone().or(environment::path("TOKENMILL_CACHE_DIR")).or(usual);
        let size = self.weight_cache_size.or(environment::read("TOKENMILL_CACHE_SIZE", values::size)?);
        Ok(folder.map(|folder| WeightCache { folder, max_bytes: size.unwrap_or(USUAL_SIZE) as u64 }))
    }

    /// `None` if it is off.
    pub fn options(&self) -> Result<Option<WeightCache>> {
        Ok(self.locate()?.filter(|cache| cache.max_bytes > 0))
    }
}
