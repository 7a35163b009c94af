//! Prompts from a ShareGPT or JSON Lines file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokenmill_common::files::read_text;
use tokenmill_hub::Hub;

use crate::output::tell;

const USUAL_FILE: &str = "share_gpt_filtered_small.json";
const CONVERSATION_KEYS: [&str; 4] = ["conversations", "conversation", "messages", "prompt"];
const TEXT_KEYS: [&str; 3] = ["prompt", "text", "question"];

/// What the user says, turn by turn. A system message goes before the first turn.
#[derive(Deserialize)]
#[serde(from = "Value")]
pub struct UserTurns(pub Vec<String>);

impl From<Value> for UserTurns {
    fn from(entry: Value) -> Self {
        // A line of an OpenAI batch file holds its request in `body`.
        let entry = entry.get("body").filter(|body| body.is_object()).unwrap_or(&entry);
        let Some(messages) = CONVERSATION_KEYS.iter().find_map(|key| entry[key].as_array()) else {
            let text = TEXT_KEYS.iter().map(|key| &entry[key]).chain([entry]).find_map(text_of);
            return Self(text.into_iter().collect());
        };
        let said_by = |roles: [&'static str; 2]| {
            let is_theirs = move |message: &&Value| {
                let role = message["role"].as_str().or(message["from"].as_str());
                role.is_some_and(|role| roles.iter().any(|theirs| role.eq_ignore_ascii_case(theirs)))
            };
            messages.iter().filter(is_theirs).filter_map(|said| text_of(said.get("content").unwrap_or(&said["value"])))
        };
        let mut turns: Vec<_> = said_by(["user", "human"]).collect();
        if let (Some(system), Some(first)) = (said_by(["system", "developer"]).next(), turns.first_mut()) {
            *first = format!("{system}\n\n{first}");
        }
        Self(turns)
    }
}

/// A string or a list of text parts, unless it is blank.
fn text_of(content: &Value) -> Option<String> {
    let text = match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n"),
        other => other.as_str()?.to_owned(),
    };
    (!text.trim().is_empty()).then_some(text)
}

/// `dataset` is a file, a folder, or a Hub data set that has been downloaded.
pub fn locate(dataset: Option<&str>, file: Option<&str>) -> Result<Option<PathBuf>> {
    let Some(dataset) = dataset else { return Ok(file.map(PathBuf::from)) };
    let (path, name) = (Path::new(dataset), file.unwrap_or(USUAL_FILE));
    if path.exists() {
        ensure!(path.is_dir() || file.is_none(), "--dataset {dataset} is a file, so leave out --dataset-file");
        return Ok(Some(if path.is_dir() { path.join(name) } else { path.to_owned() }));
    }
    let repo = Hub::from_env().cache.join(format!("datasets--{}", dataset.replace('/', "--")));
    match std::fs::read_to_string(repo.join("refs/main")) {
        Ok(commit) => Ok(Some(repo.join("snapshots").join(commit.trim()).join(name))),
        Err(_) => bail!(
            "--dataset {dataset} is no file or folder, and is not in Hugging Face's cache; \
             `hf download --repo-type dataset {dataset} {name}` puts a data set there"
        ),
    }
}

pub fn read(path: &Path) -> Result<Vec<UserTurns>> {
    let mut entries: Vec<UserTurns> =
        parse(&read_text(path)?).with_context(|| format!("{} is not JSON or JSON Lines", path.display()))?;
    let all = entries.len();
    entries.retain(|turns| !turns.0.is_empty());
    ensure!(
        !entries.is_empty(),
        "{} has no prompt: an entry needs a user's turn in `conversations` or `messages`, or text in one of `{}`",
        path.display(),
        TEXT_KEYS.join("`, `")
    );
    if entries.len() < all {
        tell(&format!("warning: {} of the {all} entries of {} have no prompt.", all - entries.len(), path.display()));
    }
    Ok(entries)
}

pub fn parse<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<Vec<T>> {
    match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::Deserializer::from_str(text).into_iter().collect(),
    }
}

#[test]
fn every_usual_shape_gives_the_users_turns() {
    let lines = [
        r#"{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "x"}, {"from": "human", "value": "b"}]}"#,
        r#"{"conversations": [{"role": "system", "content": "s"}, {"role": "user", "content": "c"}]}"#,
        r#"{"body": {"messages": [{"role": "user", "content": [{"type": "text", "text": "d"}]}]}}"#,
        r#"{"prompt": "e", "text": "x"}"#,
        r#""f""#,
        r#"{"conversations": [{"from": "gpt", "value": "x"}]}"#,
    ];
    for text in [lines.join("\r\n\r\n"), format!(" [{}]", lines.join(","))] {
        let turns: Vec<_> = parse::<UserTurns>(&text).unwrap().into_iter().map(|turns| turns.0.join("|")).collect();
        assert_eq!(turns, ["a|b", "s\n\nc", "d", "e", "f", ""]);
    }
}
