//! A digest of the files that decide a configuration's results.

use anyhow::Result;
use blake3::{Hash, Hasher};
use tokenmill_common::files::{expand_home, read_text};
use tokenmill_model::fingerprint::{of_model, of_settings};

use super::Config;

impl Config {
    /// Downloads what is missing, and loads nothing.
    pub fn fingerprint(&self) -> Result<Hash> {
        let mut digests = vec![of_model(&self.model.locate()?.0)?];
        for folder in self.adapters.locate(self.model.hub())? {
            digests.push(of_model(&folder)?);
        }
        if let Some(tower) = &self.media.mmproj {
            digests.push(of_model(tower)?);
        }
        if let Some(folder) = self.model.locate_tokenizer()? {
            digests.push(of_settings(&folder)?);
        }
        if !["auto", "vllm"].contains(&&*self.model.generation_config) {
            digests.push(of_settings(&expand_home(&self.model.generation_config))?);
        }
        // A pipe can be read only once.
        if let Some(template) = self.chat.template_file()?.filter(|path| path.is_file()) {
            digests.push(blake3::hash(read_text(&template)?.as_bytes()));
        }
        let mut hasher = Hasher::new();
        for digest in digests {
            hasher.update(digest.as_bytes());
        }
        Ok(hasher.finalize())
    }
}
