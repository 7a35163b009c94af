//! `tokenmill pull`.

use anyhow::{Context, Result, ensure};
use tokenmill_hub::Refresh;

use super::ServeLine;

/// One model that fails does not keep the others from being pulled.
pub fn run(line: ServeLine) -> Result<()> {
    line.announce()?;
    let mut failures = Vec::new();
    for mut flags in line.models {
        flags.load.model.refresh = Refresh::Required;
        let name = flags.load.model.name()?;
        match flags.load.pull().with_context(|| format!("cannot pull {name}")) {
            Ok(true) => tracing::info!("{name} is downloaded and packed."),
            Ok(false) => tracing::info!("{name} is downloaded. The weight cache is only for decoders."),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    Ok(())
}
