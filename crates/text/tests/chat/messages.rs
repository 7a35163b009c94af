//! Where templates come from, and how clients' messages are prepared for them.

use serde_json::{Value, json};
use tokenmill_text::{ChatTemplate, ContentFormat, Conversation, ModelText};

const PLAIN: &str = "{{ messages[0].content }}";
const LOOPS: &str = "{% for part in messages[0]['content'] %}[{{ part.text }}{{ part.lang }}]{% endfor %}";

fn render(source: &str, message: Value) -> Result<String, String> {
    let conversation = Conversation { messages: vec![serde_json::from_value(message).unwrap()], ..Default::default() };
    let rendered = ChatTemplate::new(source, ContentFormat::Auto)
        .and_then(|template| template.render(conversation, &Default::default()));
    rendered.map_err(|error| format!("{error:#}"))
}

fn user(content: Value) -> Value {
    json!({"role": "user", "content": content})
}

#[test]
fn content_takes_the_form_that_the_template_reads() {
    let parts = || user(json!([{"type": "text", "text": "a", "lang": "de"}, {"type": "input_text", "text": "b"}]));
    assert_eq!(render(PLAIN, parts()).unwrap(), "a\nb");
    assert_eq!(render(LOOPS, parts()).unwrap(), "[ade][b]");
    assert_eq!(render(LOOPS, user("ab".into())).unwrap(), "[ab]");
    assert_eq!(render("{{ messages[0].content[0].lang }}", parts()).unwrap(), "de");
    assert_eq!(render(PLAIN, user(Value::Null)).unwrap(), "");
}

#[test]
fn tool_arguments_arrive_as_text_and_reach_the_template_as_an_object() {
    let call = json!({"function": {"name": "grind", "arguments": "{\"z\":1.0,\"a\":\"é\"}"}});
    let message = json!({"role": "assistant", "content": null, "tool_calls": [call]});
    let rendered = render("{{ messages[0].tool_calls[0].function.arguments | tojson }}", message);
    assert_eq!(rendered.unwrap(), r#"{"z": 1.0, "a": "é"}"#);
}

#[test]
fn failures_name_their_cause() {
    let cases = [
        (
            LOOPS,
            user(json!([{"type": "image_url", "image_url": {"url": "data:,"}}])),
            "`image_url` content is not supported",
        ),
        (PLAIN, user(json!([{"type": "text"}])), "in messages[0]: a `text` part needs a string"),
        (PLAIN, user(7.into()), "`content` must be"),
        (PLAIN, json!({"content": "a"}), "`role` must be"),
        ("{{ raise_exception('Roles must alternate') }}", user("a".into()), "Roles must alternate"),
        ("{% if %}", user("a".into()), "the chat template is not valid"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", user("a".into()), "recursion"),
    ];
    for (source, message, cause) in cases {
        let error = render(source, message).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

fn read_folder(files: &[(&str, &str)]) -> ModelText {
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = json!({
        "model": {"type": "BPE", "vocab": {"a": 0, "<end>": 1}, "merges": []},
        "decoder": {"type": "Fuse"},
    });
    for (name, text) in files.iter().chain(&[("tokenizer.json", tokenizer.to_string().as_str())]) {
        std::fs::write(folder.path().join(name), format!("\u{FEFF}{text}")).unwrap();
    }
    ModelText::from_folder(folder.path()).unwrap()
}

#[test]
fn a_folder_may_keep_its_template_in_three_places() {
    let files = [
        ("chat_template.jinja", "own file"),
        ("tokenizer_config.json", r#"{"chat_template": "tokenizer", "eos_token": {"content": "<end>"}}"#),
        ("chat_template.json", r#"{"chat_template": "processor"}"#),
    ];
    let found = [0, 1, 2, 3].map(|first| read_folder(&files[first..]).template);
    assert_eq!(found.each_ref().map(Option::as_deref), [Some("own file"), Some("tokenizer"), Some("processor"), None]);
    assert_eq!(read_folder(&files).eos_token_id(), Some(1));

    let named = json!({"chat_template": [{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}]});
    let text = read_folder(&[("tokenizer_config.json", &named.to_string())]);
    assert_eq!([text.template.unwrap(), text.tool_template.unwrap()], ["d", "t"]);
}
