//! Everything that is wrong with a configuration and shows without the model's files, so that one run names it all.

use anyhow::{Result, anyhow, ensure};

use super::{Config, inert};
use crate::values::Object;

/// One error, with a line for each cause if there are several.
pub fn refuse_for(causes: Vec<String>) -> Result<()> {
    match &causes[..] {
        [] => Ok(()),
        [sole] => Err(anyhow!("{sole}")),
        _ => Err(anyhow!("{} flags cannot be used:\n- {}", causes.len(), causes.join("\n- "))),
    }
}

impl Config {
    /// `given` has the flags that differ from their defaults, by their names in Python.
    pub fn faults(&self, given: &Object) -> Vec<String> {
        let checks = [
            self.model.check_method(),
            self.engine.options().and_then(|options| options.check()),
            self.device.requested().map(drop),
            self.speculation.check(&self.model, self.engine.ranks()),
            self.check_parallelism(),
            self.kv_cache.disk().map(drop),
            self.kv_cache.events().map(drop),
            self.adapters.options().map(drop),
            self.chat.template_file().map(drop),
            self.chat.fixed_json_whitespace().map(drop),
            self.media.images().map(drop),
            self.media.sources().map(drop),
        ];
        let own = checks.into_iter().filter_map(Result::err).map(|error| format!("{error:#}"));
        inert::refusals(given).into_iter().chain(own).collect()
    }

    /// Also warns of the flags that do nothing.
    pub fn check(&self, given: &Object) -> Result<()> {
        refuse_for(self.faults(given)).map(|()| inert::warn_of_idle(given))
    }

    pub(crate) fn check_parallelism(&self) -> Result<()> {
        ensure!(
            self.engine.ranks() == 1 || self.engine.data_parallel_size.get() == 1,
            "--data-parallel-size cannot be combined with --tensor-parallel-size; run several servers behind a router"
        );
        Ok(())
    }
}
