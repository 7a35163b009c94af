//! `--with-model NAME`: the flags that follow it are that model's own.

use anyhow::{Context, Result};
use clap::Command;
use tokenmill_library::settings::find_flag;

use super::split_flag;

pub const WITH_MODEL: &str = "with-model";

pub struct ModelWords {
    pub name: String,
    pub words: Vec<String>,
    /// The shared flags that a file's empty values take back for this model, without their dashes.
    pub cleared: Vec<String>,
}

impl ModelWords {
    pub fn named(name: String) -> Self {
        Self { name, words: Vec::new(), cleared: Vec::new() }
    }

    /// The `shared` words that it has not cleared, and then its own.
    pub fn after(&self, shared: &[String], command: &Command) -> Vec<String> {
        let positives = self.cleared.iter().map(|name| name.trim_start_matches("no-"));
        let names = positives.flat_map(|name| [name.to_owned(), format!("no-{name}")]);
        let cleared = Vec::from_iter(names.filter_map(|name| find_flag(command, &name)));
        // Any harmless flag will do in a cleared one's place, so that a list before it does not run on.
        let separator = shared.iter().find(|word| word.starts_with("--config="));
        let mut kept = Vec::new();
        let mut words = shared.iter().peekable();
        while let Some(word) = words.next() {
            let flag = split_flag(word).and_then(|(name, rest)| Some((find_flag(command, name)?, rest)));
            let Some((flag, rest)) = flag.filter(|(flag, _)| cleared.contains(flag)) else {
                kept.push(word.clone());
                continue;
            };
            kept.extend(separator.cloned());
            if rest.is_empty() && flag.get_action().takes_values() {
                for _ in 0..flag.get_num_args().map_or(1, |count| count.max_values()) {
                    if words.next_if(|word| !is_flag(word)).is_none() {
                        break;
                    }
                }
            }
        }
        [kept, self.words.clone()].concat()
    }
}

fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| c == '-' || c.is_ascii_alphabetic()))
}

/// The words that are for all models, and each model's own. A flag of the whole server may stand anywhere.
pub fn split(words: Vec<String>, is_server_wide: impl Fn(&str) -> bool) -> Result<(Vec<String>, Vec<ModelWords>)> {
    let mut shared = Vec::new();
    let mut models = Vec::<ModelWords>::new();
    let mut is_shared = false;
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        if let Some((WITH_MODEL, rest)) = split_flag(&word) {
            let name = rest.strip_prefix('=').map(Into::into).or_else(|| words.next());
            let name = name.filter(|name| !name.is_empty() && !is_flag(name)).context("--with-model needs a model")?;
            models.push(ModelWords::named(name));
            is_shared = false;
            continue;
        }
        if is_flag(&word) {
            is_shared = split_flag(&word).is_some_and(|(name, _)| is_server_wide(name.trim_start_matches("no-")));
        }
        models.last_mut().filter(|_| !is_shared).map_or(&mut shared, |model| &mut model.words).push(word);
    }
    Ok((shared, models))
}
