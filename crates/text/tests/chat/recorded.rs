//! Renderings against those that `scripts/record_templates.py` recorded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenmill_text::{ChatTemplate, ContentFormat, Conversation};

/// Each rendering is `None` where Transformers raised an error.
#[derive(Deserialize)]
struct Recording {
    variables: Map<String, Value>,
    conversations: BTreeMap<String, Value>,
    templates: BTreeMap<String, BTreeMap<String, Option<String>>>,
    snippets: BTreeMap<String, Option<String>>,
}

/// `TOKENMILL_TEMPLATES` names a folder of other templates, with their recording.
fn folder() -> PathBuf {
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/chat/templates");
    std::env::var_os("TOKENMILL_TEMPLATES").map_or(usual, Into::into)
}

impl Recording {
    fn read() -> Self {
        serde_json::from_slice(&std::fs::read(folder().join("expected.json")).unwrap()).unwrap()
    }

    fn render(&self, source: &str, conversation: &str) -> anyhow::Result<String> {
        let chat = &self.conversations[conversation];
        let mut variables = self.variables.clone();
        variables.extend(chat["variables"].as_object().cloned().unwrap_or_default());
        // Transformers passes parts on as they are, whether or not the template reads them.
        let format = if chat["messages"][0]["content"].is_array() { ContentFormat::Parts } else { ContentFormat::Auto };
        ChatTemplate::new(source, format)?.render(
            Conversation {
                is_verbatim: false,
                must_show_tools: false,
                must_show_documents: false,
                messages: serde_json::from_value(chat["messages"].clone())?,
                tools: chat["tools"].as_array().cloned(),
                documents: chat["documents"].as_array().cloned(),
                add_generation_prompt: chat["add_generation_prompt"] != false,
                continue_final_message: chat["continue_final_message"] == true,
                variables,
            },
            &Default::default(),
        )
    }
}

fn difference(label: &str, found: anyhow::Result<String>, expected: &Option<String>) -> Option<String> {
    (found.as_ref().ok() != expected.as_ref()).then(|| {
        format!("{label}\n  found    {:?}\n  expected {expected:?}\n", found.map_err(|error| error.to_string()))
    })
}

#[test]
fn templates_render_byte_for_byte() {
    let (recording, mut differences) = (Recording::read(), String::new());
    assert!(!recording.templates.is_empty());
    for (file, renderings) in &recording.templates {
        let source = std::fs::read_to_string(folder().join(file)).unwrap();
        for source in [source.replace('\n', "\r\n"), source] {
            for (name, expected) in renderings {
                differences.extend(difference(&format!("{file}: {name}"), recording.render(&source, name), expected));
            }
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn expressions_mean_what_they_mean_in_python() {
    let recording = Recording::read();
    assert!(!recording.snippets.is_empty());
    let check = |(source, expected): (&String, _)| difference(source, recording.render(source, "two calls"), expected);
    let differences: String = recording.snippets.iter().filter_map(check).collect();
    assert!(differences.is_empty(), "{differences}");
}
