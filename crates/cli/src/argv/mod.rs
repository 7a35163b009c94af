//! Rewrites the spellings that vLLM's command line allows into the ones that clap reads.

mod config_file;
mod dotted;
mod faults;
mod models;
mod spelling;

use std::collections::HashSet;
use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use serde_json::Value;
use tokenmill_common::split_credentials;
use tokenmill_library::settings::{find_flag, is_switch};
use tokenmill_library::values::{self, Object};

pub use self::faults::all_faults;
use self::models::{ModelWords, WITH_MODEL};

const SECRETS: [&str; 2] = ["api-key", "hf-token"];
const SHORT_NAMES: [(&str, &str); 11] = [
    ("-q", "--quantization"),
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dcp", "--decode-context-parallel-size"),
    ("-pcp", "--prefill-context-parallel-size"),
    ("-ac", "--attention-config"),
    ("-ep", "--enable-expert-parallel"),
    ("-cc", "--compilation-config"),
    ("-sc", "--speculative-config"),
];

#[derive(Default)]
pub struct CommandLine {
    /// Without the models' own flags.
    pub words: Vec<String>,
    /// Each model that has flags of its own, with the shared ones before them.
    pub models: Vec<ModelWords>,
    pub warnings: Vec<String>,
}

/// `is_server_wide` tells the flags that belong to no one model, wherever they stand.
pub fn standardize(
    arguments: Vec<OsString>,
    command: &Command,
    is_server_wide: fn(&str) -> bool,
) -> Result<CommandLine> {
    let text = |word: OsString| word.into_string().map_err(|word| anyhow!("the argument {word:?} is not UTF-8"));
    let mut words = arguments.into_iter().map(text).collect::<Result<Vec<_>>>()?;
    // vLLM's container takes flags with no subcommand.
    if words.get(1).is_some_and(|first| first.starts_with("--") && !["--help", "--version"].contains(&&**first)) {
        words.insert(1, "serve".into());
    }
    let Some(subcommand) = words.get(1).and_then(|name| command.find_subcommand(name)) else {
        return Ok(CommandLine { words, ..Default::default() });
    };
    let own: Vec<_> = words.drain(2..).map(respell).collect();
    let (own, models) = match find_flag(subcommand, WITH_MODEL) {
        Some(_) => models::split(own, is_server_wide)?,
        None => (own, Vec::new()),
    };
    let CommandLine { words: mut shared, models: mut all_models, mut warnings } = config_file::read(&own, subcommand)?;
    warnings.extend(models.iter().map(|model| &model.words).chain([&own]).flat_map(|words| repeats(words)));
    all_models.extend(models);
    shared.extend(own);
    shared.extend(all_models.iter().map(|model| format!("--{WITH_MODEL}={}", model.name)));

    let finish = |words| anyhow::Ok(cancel_negated(dotted::merge(words)?, subcommand));
    // The shared dotted keys are merged first, so that a model's own JSON replaces them.
    let shared = finish(shared)?;
    for model in &mut all_models {
        model.words = finish(model.after(&shared, subcommand))?;
    }
    words.extend(shared);
    Ok(CommandLine { words, models: all_models, warnings })
}

/// The name of a long flag, and what follows it in the same word.
fn split_flag(word: &str) -> Option<(&str, &str)> {
    let flag = word.strip_prefix("--")?;
    Some(flag.split_at(flag.find(['.', '=']).unwrap_or(flag.len())))
}

fn respell(word: String) -> String {
    if let Some((name, rest)) = split_flag(&word) {
        return format!("--{}{rest}", name.replace('_', "-"));
    }
    let (name, rest) = word.split_at(word.find(['.', '=']).unwrap_or(word.len()));
    match SHORT_NAMES.iter().find(|names| names.0 == name) {
        Some((_, long)) => format!("{long}{rest}"),
        None => word,
    }
}

fn repeats(words: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    let flags = words.iter().filter_map(|word| split_flag(word)).filter(|flag| !flag.1.starts_with('.'));
    flags
        .filter(|flag| !seen.insert(flag.0))
        .map(|flag| format!("--{} is repeated; the last one counts.", flag.0))
        .collect()
}

/// `--no-x` takes back every earlier `--x`, for any switch that has no opposite of its own.
fn cancel_negated(words: Vec<String>, command: &Command) -> Vec<String> {
    let mut kept: Vec<String> = Vec::new();
    for word in words {
        match word.strip_prefix("--no-").filter(|name| is_switch(command, name) && !is_switch(command, &word[2..])) {
            Some(name) => kept.retain(|earlier| earlier.strip_prefix("--") != Some(name)),
            None => kept.push(word),
        }
    }
    kept
}

/// The flags that differ from their defaults, by their names in Python, and with secrets hidden.
pub fn given_flags(command: &Command, matches: &ArgMatches) -> Object {
    let given = |flag: &clap::Arg| {
        let id = flag.get_id().as_str();
        let raw: Vec<_> =
            matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?.collect();
        if raw == flag.get_default_values() {
            return None;
        }
        let typed = |text: &&std::ffi::OsStr| match text.to_string_lossy() {
            _ if flag.get_long().is_some_and(|name| SECRETS.contains(&name)) => "***".into(),
            text if flag.get_id() == "otlp_traces_endpoint" => split_credentials(&text).0.into(),
            text => values::json(&text).unwrap_or_else(|_| text.into()),
        };
        let mut values: Vec<_> = raw.iter().map(typed).collect();
        let is_list = flag.get_num_args().is_some_and(|count| count.max_values() > 1);
        let value = if is_list { Value::Array(values) } else { values.pop().unwrap_or(true.into()) };
        Some((flag.get_long().unwrap_or(id).replace('-', "_"), value))
    };
    command.get_arguments().filter_map(given).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(line: &str) -> Result<Value> {
        let command = crate::commands::command();
        let words = ["tokenmill"].into_iter().chain(line.split(' ')).map(Into::into).collect();
        let matches =
            command.clone().try_get_matches_from(standardize(words, &command, crate::serve::is_server_wide)?.words)?;
        Ok(given_flags(command.find_subcommand("serve").unwrap(), matches.subcommand_matches("serve").unwrap()).into())
    }

    #[test]
    fn every_spelling_of_a_flag_is_read() {
        let found = parse("--model a_b --max_model_len=32K --port 1 --por 2 --host 127.0.0.1 -tp 1 -O3 --api-key x y");
        let expected = json!({
            "model": "a_b", "port": 2, "api_key": ["***", "***"], "max_model_len": 32768, "optimization_level": 3,
        });
        assert_eq!(found.unwrap(), expected);
        let negated = parse("serve m --enable-log-requests --no-enable_log_requests --no-enable-prefix-caching");
        assert_eq!(negated.unwrap(), json!({"model_tag": "m", "no_enable_prefix_caching": true}));
        assert!(parse("serve m --no-port").is_err() && parse("serve m --nonsense").is_err());
    }

    #[test]
    fn dotted_keys_build_on_the_json_flag() {
        let line =
            r#"serve --hf-overrides {"a":{"b":1}} --hf_overrides.a.c_d 2k m --hf-overrides.e+ x,2 --hf-overrides.f=hi"#;
        let expected =
            json!({"model_tag": "m", "hf_overrides": {"a": {"b": 1, "c_d": 2000}, "e": ["x", 2], "f": "hi"}});
        assert_eq!(parse(line).unwrap(), expected);
        assert!(parse("serve m --hf-overrides.a").unwrap_err().to_string().contains("--hf-overrides.a needs a value"));
    }

    #[test]
    fn the_command_line_beats_a_config_file_however_that_was_saved() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("serve.yaml");
        let text = "\u{FEFF}# ours\r\nmodel: theirs\r\nport: 9000.0\r\nmax_model_len: 4k\r\nuds:\r\nenable-log-requests: yes\r\n\
                    enable-log-outputs: false\r\nenable-prefix-caching: false\r\nhf-overrides: {a: 1.0}\r\n\
                    served-model-name: [x, y]\r\n";
        std::fs::write(&path, text).unwrap();
        let expected = json!({
            "model_tag": "mine", "model": "theirs", "port": 9000, "served_model_name": ["x", "y"], "max_model_len": 8,
            "hf_overrides": {"a": 1.0}, "no_enable_prefix_caching": true, "enable_log_requests": true, "config": path,
        });
        assert_eq!(parse(&format!("serve mine --max-model-len 8 --config {}", path.display())).unwrap(), expected);

        std::fs::write(&path, "prot: 1").unwrap();
        let error = parse(&format!("serve m --config={}", path.display())).unwrap_err();
        assert!(format!("{error:#}").contains("serve.yaml: `prot` is not a flag"), "{error:#}");
    }

    #[test]
    fn a_files_dotted_key_yields_to_the_command_line_and_its_idle_keys_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "hf-overrides.a.b: 1\nhf-overrides.c: 1").unwrap();
        let config = format!("--config={}", file.path().display());
        let found = parse(&format!(r#"serve m {config} --hf-overrides {{"a":{{"b":2}}}}"#)).unwrap();
        assert_eq!(found["hf_overrides"], json!({"a": {"b": 2}, "c": 1}));
        for (text, cause) in [
            ("api_key:", "is empty"),
            ("api-key: []", "is empty"),
            ("api-key: [a, ~]", "is empty"),
            ("config: a", "name another"),
            ("port: 1\nport: 2", "not allowed here"),
        ] {
            std::fs::write(&file, text).unwrap();
            assert!(format!("{:#}", parse(&format!("serve m {config}")).unwrap_err()).contains(cause), "{text}");
        }
    }

    #[test]
    fn a_bare_no_is_false_inside_json_as_in_pyyaml_and_elsewhere_a_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "model: no\nserved-model-name: [on]\nhf-overrides: {a: no, n: [On, 'no', y], off: {b: true}}\nhf-overrides.c: no",
        )
        .unwrap();
        let found = parse(&format!("serve --config={}", file.path().display())).unwrap();
        assert_eq!(found["hf_overrides"], json!({"a": false, "n": [true, "no", "y"], "off": {"b": true}, "c": false}));
        assert_eq!([&found["model"], &found["served_model_name"]], [&json!("no"), &json!(["on"])]);
    }

    #[test]
    fn a_models_empty_value_takes_back_the_shared_flag() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "enable-prefix-caching: false\npin: true\nlora-modules: [a=b, c=d]\nhf-overrides.a: 1\nmodels:\n- kept\n\
                    - {model: own, quantization: null, pin: ~, enable-prefix-caching: ~, lora_modules: [], hf-overrides: ~, max-model-len: ~}";
        std::fs::write(&file, text).unwrap();
        let config = format!("--config={}", file.path().display());
        let words = ["tokenmill", "serve", &config, "-q", "int8", "--max-model-len", "8", "plain"].map(Into::into);
        let mut line = standardize(words.into(), &crate::commands::command(), crate::serve::is_server_wide).unwrap();
        assert_eq!(line.models[0].words, line.words[2..]);
        line.models[1].words.retain(|word| *word != config);
        assert_eq!(line.models[1].words, ["plain", "--with-model=kept", "--with-model=own"]);
    }

    #[test]
    fn a_name_in_a_file_stays_as_it_is_written() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "served-model-name: [1.10, 0x1F]\napi_key: 007\nport: 0x10\nhf-overrides: {model: 1.10}\n\
                    models: [1.50, &pinned {model: 2.0, revision: 1234e56}, {<<: *pinned, model: 010}]";
        std::fs::write(&file, text).unwrap();
        let given = [format!("--config={}", file.path().display())];
        let command = crate::commands::command();
        let CommandLine { words: shared, models, .. } =
            config_file::read(&given, command.find_subcommand("serve").unwrap()).unwrap();
        let expected = r#"--served-model-name 1.10 0x1F --api-key=007 --port=16 --hf-overrides={"model":1.1}"#;
        assert_eq!(shared.join(" "), format!("{expected} {}", given[0]));
        let models = Vec::from_iter(models.iter().map(|model| format!("{} {}", model.name, model.words.join(" "))));
        assert_eq!(models, ["1.50 ", "2.0 --revision=1234e56", "010 --revision=1234e56"]);
    }
}
