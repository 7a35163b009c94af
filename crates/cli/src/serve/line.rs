//! A command line that may name several models, read into each one's flags.

use std::ffi::OsStr;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use tokenmill_library::config::{inert, refuse_for};
use tokenmill_library::settings::cause_of;
use tokenmill_library::values::Object;
use tokenmill_service::observe::python_literal;
use tokenmill_service::{VERSION, VLLM_VERSION};
use tracing::{info, warn};

use super::ServeFlags;
use super::http_flags::HttpFlags;
use crate::argv::{self, CommandLine};

/// With those of [`HttpFlags`].
const SERVER_WIDE: [&str; 7] =
    ["config", "memory-budget", "resume-timeout", "threads", "log-level", "log-format", "uvicorn-log-level"];

pub fn is_server_wide(flag: &str) -> bool {
    static HTTP: LazyLock<Command> = LazyLock::new(|| HttpFlags::augment_args(Command::new("http")));
    SERVER_WIDE.contains(&flag) || HTTP.get_arguments().any(|known| known.get_long() == Some(flag))
}

/// A value after a switch, as in `--trust-remote-code true`, must not become a model.
fn refuse_stray_words(matches: &ArgMatches) -> Result<()> {
    let placed =
        |id| matches.get_many::<String>(id).into_iter().flatten().zip(matches.indices_of(id).into_iter().flatten());
    let names: Vec<_> = placed("model_tag").chain(placed("more_models")).collect();
    for [(before, at), (name, place)] in names.array_windows() {
        let is_truth = |word: &&&String| ["true", "false"].contains(&&*word.to_lowercase());
        if let Some(word) = [before, name].into_iter().find(is_truth).or((at + 1 != *place).then_some(name)) {
            bail!(
                "unexpected argument '{word}': a switch takes no value, and models are named one right after another"
            );
        }
    }
    Ok(())
}

pub struct ServeLine {
    /// The flags that are no model's own.
    pub server: ServeFlags,
    /// At least one, each with the shared flags and its own.
    pub models: Vec<ServeFlags>,
    /// The flags that differ from their defaults: the shared ones, and each model's own.
    given: Object,
    given_to_each: Vec<Object>,
    warnings: Vec<String>,
}

impl ServeLine {
    pub fn read(definition: &Command, line: &CommandLine) -> Result<Self> {
        let parse = |words: &[String]| {
            let command = definition.clone().infer_long_args(true).args_override_self(true).no_binary_name(true);
            let matches = command.try_get_matches_from(words).map_err(|error| anyhow!(cause_of(&error)))?;
            anyhow::Ok((ServeFlags::from_arg_matches(&matches)?, argv::given_flags(definition, &matches), matches))
        };
        let shared = &line.words[2..];
        let (server, given, shared_matches) = parse(shared)?;
        let more = &server.standby.more_models;
        let listed = &server.standby.with_model;
        refuse_stray_words(&shared_matches)?;
        let read_model = |(name, words): (&str, &[String])| {
            let (mut flags, mut own, matches) = parse(words).with_context(|| format!("in the flags of {name}"))?;
            let raw = |matches: &ArgMatches, id: &str| {
                matches.get_raw(id).map(|words| Vec::from_iter(words.map(OsStr::to_owned)))
            };
            for flag in definition.get_arguments() {
                let id = flag.get_id().as_str();
                let long = flag.get_long().unwrap_or_default();
                if raw(&matches, id) != raw(&shared_matches, id) {
                    ensure!(
                        !is_server_wide(long),
                        "--{long} is for the whole server, and cannot be among the flags of {name}"
                    );
                    let names_a_model = flag.is_positional() || ["model", "with-model"].contains(&long);
                    ensure!(
                        !names_a_model,
                        "a model stands among the flags of {name}; put --with-model before each model"
                    );
                }
            }
            own.retain(|key, value| given.get(key) != Some(value));
            flags.load.model.rename(name);
            Ok((flags, own))
        };
        ensure!(listed.len() == line.models.len(), "--with-model cannot be shortened");
        let plain = server.load.model.name().ok().into_iter().chain(more.iter().map(|name| &**name));
        let named = plain.map(|name| (name, shared)).chain(line.models.iter().map(|own| (&*own.name, &*own.words)));
        let (models, given_to_each) = named.map(read_model).collect::<Result<_>>()?;
        Ok(Self { server, models, given, given_to_each, warnings: line.warnings.clone() })
    }

    /// Starts the log with what was asked for, and refuses what cannot be done.
    pub fn announce(&self) -> Result<()> {
        self.server.load.log.init();
        info!("Tokenmill {VERSION}, in place of vLLM API server version {VLLM_VERSION}");
        info!("non-default args: {}", python_literal(&self.given.clone().into()));
        for (index, own) in self.given_to_each.iter().enumerate().filter(|(_, own)| !own.is_empty()) {
            info!("Engine {index:03}: its own args: {}", python_literal(&own.clone().into()));
        }
        self.check()
    }

    pub fn check(&self) -> Result<()> {
        for warning in &self.warnings {
            warn!("{warning}");
        }
        let mut causes = Vec::new();
        for (flags, own) in self.models.iter().zip(&self.given_to_each) {
            let faults = flags.load.faults(&self.given.clone().into_iter().chain(own.clone()).collect());
            causes.extend(Vec::from_iter(faults.into_iter().filter(|cause| !causes.contains(cause))));
        }
        if self.models.len() > 1 && self.models.iter().any(|flags| flags.load.engine.data_parallel_size.get() > 1) {
            causes.push("--data-parallel-size needs a server with one model".into());
        }
        refuse_for(causes)?;
        [&self.given].into_iter().chain(&self.given_to_each).for_each(inert::warn_of_idle);
        Ok(())
    }
}
