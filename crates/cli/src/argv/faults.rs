//! All that is wrong with a command line. Clap by itself stops at the first fault.

use clap::builder::Resettable;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command, FromArgMatches, Id};
use tokenmill_library::config::Config;
use tokenmill_library::settings::cause_of;

use super::given_flags;

/// A flag with its dashes, and whether its value is in the same word.
fn name_of(word: &str) -> Option<(&str, bool)> {
    let is_flag = word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic);
    is_flag.then(|| word.split_once('=').map_or((word, false), |(name, _)| (name, true)))
}

/// The flag that an error is about, and what to say of it.
fn fault_of(error: &clap::Error) -> Option<(String, String)> {
    let flag = error.get(ContextKind::InvalidArg)?.to_string();
    let name = name_of(flag.split(' ').next()?)?.0.to_owned();
    let cause = match (error.kind(), error.get(ContextKind::SuggestedArg)) {
        (ErrorKind::UnknownArgument, Some(similar)) => format!("{name} is not a flag; a similar one is {similar}"),
        (ErrorKind::UnknownArgument, None) => format!("{name} is not a flag; leave it out"),
        (ErrorKind::InvalidValue | ErrorKind::ValueValidation, _) => cause_of(error),
        _ => return None,
    };
    Some((name, cause))
}

/// Without a flag, which may be shortened, and its values.
fn without(words: &[String], name: &str, command: &Command) -> Vec<String> {
    let is_whole = |word: &str| command.get_arguments().any(|flag| flag.get_long() == word.strip_prefix("--"));
    let mut is_dropped = false;
    let is_kept = |word: &&String| {
        let Some((flag, has_value)) = name_of(word) else { return !is_dropped };
        let is_it = flag == name || (flag.starts_with("--") && name.starts_with(flag) && !is_whole(flag));
        is_dropped = is_it && !has_value;
        !is_it
    };
    words.iter().filter(is_kept).cloned().collect()
}

/// `words` start with the program's name and a subcommand that loads a model.
pub fn all_faults(command: &Command, mut words: Vec<String>) -> Vec<String> {
    let mut causes = Vec::new();
    let Some(subcommand) = words.get(1).and_then(|name| command.find_subcommand(name)) else { return causes };
    // What looked like an unknown flag's value may have been the model.
    let optional = |flag: Arg| flag.required_unless_present(Resettable::<Id>::Reset);
    let command = command.clone().mut_subcommand(subcommand.get_name(), |own| own.mut_args(optional));
    loop {
        match command.clone().try_get_matches_from(&words) {
            Ok(matches) => {
                let (_, matches) = matches.subcommand().expect("a subcommand is required");
                let loads_a_model = subcommand.get_arguments().any(|flag| flag.get_id() == "model_tag");
                if let Some(Ok(config)) = loads_a_model.then(|| Config::from_arg_matches(matches)) {
                    causes.extend(config.faults(&given_flags(subcommand, matches)));
                }
                return causes;
            }
            Err(error) => {
                let Some((name, cause)) = fault_of(&error) else { return causes };
                causes.push(cause);
                let fewer = without(&words, &name, subcommand);
                if fewer.len() == std::mem::replace(&mut words, fewer).len() {
                    return causes;
                }
            }
        }
    }
}
