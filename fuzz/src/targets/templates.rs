//! Conversations, and the arguments of our filters and methods.
//!
//! The templates are fixed. Their syntax is MiniJinja's to read, and a server tries a client's in another process.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tokenmill_text::{ChatTemplate, ContentFormat, Conversation, Profile};

use super::owned;

/// Each is a template, so that one's error hides no other.
const EXPRESSIONS: [&str; 16] = [
    "any",
    "any | string | e",
    "[any is iterable, any is sequence]",
    "any | default(text, flag) ~ missing | d(default_value=any, boolean=flag)",
    "any | tojson(indent=number, sort_keys=flag)",
    "any | tojson(flag, indent=part, separators=pair)",
    "text | indent(number, flag, blank=flag)",
    "text | indent(width=part)",
    "digits | int(any, number)",
    "any | int",
    "text.rsplit(part, number)",
    "[text.find(part), text.rfind(part), text.rindex(part)]",
    "[text.partition(part), text.rpartition(part)]",
    "text.removeprefix(part).removesuffix(part)",
    "strftime_now(date)",
    "raise_exception(text) if not flag",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let variables = json!({
        "any": {"b": [1e300, -2, null, {}], "a": "é'1e5\u{1F30A}"}, "text": "é, a\n\n<b>, ", "part": ", ", "number": 2,
        "flag": true, "pair": [";", "="], "digits": "-101", "date": "%d %b %Y %-5H",
    });
    let call = json!({"function": {"name": "f", "arguments": "{\"n\": 1}"}});
    let messages = json!([
        {"role": "user", "content": ["a", {"type": "input_text", "text": "b"}, {"type": "refusal", "refusal": "c"}]},
        {"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [call]},
        {"role": "assistant", "content": "so "},
    ]);
    let chat = |continues: bool| {
        json!({
            "variables": variables, "messages": messages, "tools": [call],
            "add_generation_prompt": !continues, "continue_final_message": continues,
        })
    };
    owned([true, false].map(|continues| chat(continues).to_string()))
}

/// The input is a [`Conversation`] as JSON. What `tojson` writes is the value that it was given.
pub fn run(input: &[u8]) -> bool {
    fn template(expression: &str, format: ContentFormat) -> ChatTemplate {
        ChatTemplate::new(&format!("{{{{ {expression} }}}}"), format).unwrap()
    }
    static HELPERS: LazyLock<[ChatTemplate; EXPRESSIONS.len()]> =
        LazyLock::new(|| EXPRESSIONS.map(|expression| template(expression, ContentFormat::Auto)));
    static CHATS: LazyLock<[ChatTemplate; 2]> = LazyLock::new(|| {
        [ContentFormat::String, ContentFormat::Parts].map(|format| template("[tools, messages] | tojson", format))
    });
    static AS_JSON: LazyLock<ChatTemplate> =
        LazyLock::new(|| template("any | tojson(true, indent=1)", ContentFormat::Auto));

    let Ok(chat) = serde_json::from_slice::<Conversation>(input) else { return false };
    let messages = serde_json::from_value(json!([{"role": "user"}])).unwrap();
    let bare = Conversation { messages, variables: chat.variables.clone(), ..Default::default() };
    let plain = Profile::default();
    if let Some(any) = chat.variables.get("any") {
        assert_eq!(serde_json::from_str::<Value>(&AS_JSON.render(bare.clone(), &plain).unwrap()).unwrap(), *any);
    }
    let helpers = HELPERS.iter().map(|helper| helper.render(bare.clone(), &plain));
    helpers.chain(CHATS.iter().map(|template| template.render(chat.clone(), &plain))).filter(Result::is_err).count()
        == 0
}
