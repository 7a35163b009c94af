//! Users' grammars. One that compiles allows some token.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tokenmill_engine::Constraint;
use tokenmill_text::format::{OutputFormat, ReasoningFormat, Thinking, Tool, tool_formats};
use tokenmill_text::grammar::{Calls, Grammar, GrammarCompiler, JsonSchema, Whitespace};

use super::owned;

/// Each other token is the byte of its id.
const END: u32 = 255;

/// `format` picks a format for calls.
fn compile(grammar: &Grammar, format: usize, thinking: Thinking) -> Option<Box<dyn Constraint>> {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..END as u8).collect());
    static COMPILER: LazyLock<GrammarCompiler> =
        LazyLock::new(|| GrammarCompiler::new(256, &[END], |id| BYTES.get(id as usize..=id as usize)).unwrap());
    let tools = Some(tool_formats()[format % tool_formats().len()].clone());
    let format = OutputFormat { tools, reasoning: ReasoningFormat::named("think") };
    let mut constraint = COMPILER.compile(grammar, &format, thinking, 1).ok()?;
    assert!(constraint.allowed().unwrap().iter().any(|&word| word != 0));
    Some(constraint)
}

pub fn gbnf_seeds() -> Vec<Vec<u8>> {
    owned([
        "root ::= item (\", \" item){0,3}\nitem ::= [a-z\\x41-\\u00e9]+ | \"\\n\\\"\" | [^-]? # note",
        "root ::= \"(\" inner \")\"\ninner ::= root* | . {2} |",
    ])
}

pub fn gbnf(input: &[u8]) -> bool {
    compile(&Grammar::Source(String::from_utf8_lossy(input).into()), 0, Thinking::Closed).is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let schema = json!({
        "type": "object", "required": ["n"], "$defs": {"n": {"type": "integer"}},
        "properties": {"n": {"$ref": "#/$defs/n"}, "s": {"type": "string"}, "e": {"enum": ["a", 1]}},
    });
    let calls = |format: usize| {
        let required = format.is_multiple_of(2);
        json!({"tools": [["f\"", schema]], "format": format, "required": required, "parallel": true})
    };
    let others = [
        json!({"regex": "a/[b-d]{1,3}\\d|é", "thinking": 1}),
        json!({"choice": ["yes", "", "a\"\\\n\u{7F}é"]}),
        json!({"schema": schema, "whitespace": " ?", "thinking": 2}),
        json!({"tagged": {"type": "triggered_tags", "triggers": ["<f"], "tags": [
            {"begin": "<f=a>", "content": {"type": "json_schema", "json_schema": {"type": "boolean"}}, "end": "</f>"},
            {"begin": "<f=b>", "content": {"type": "sequence", "elements": [{"type": "any_text"}]}, "end": ["</f>"]},
        ]}}),
        json!({"either": [{"choice": ["no"]}, {"schema": true, "whitespace": false}]}),
    ];
    owned(others.into_iter().chain((0..tool_formats().len()).map(calls)).map(|seed| seed.to_string()))
}

fn grammar(fields: &Value) -> Option<Grammar> {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let (kind, value) = fields.as_object()?.iter().next()?;
    let texts = || value.as_array()?.iter().map(text).collect::<Option<_>>();
    Some(match kind.as_str() {
        "regex" => Grammar::Regex(text(value)?),
        "choice" => Grammar::Choice(texts()?),
        "schema" => {
            let usual = if fields["whitespace"] == false { Whitespace::Fixed } else { Whitespace::Bounded };
            let whitespace = text(&fields["whitespace"]).map_or(usual, Whitespace::Pattern);
            Grammar::Json(JsonSchema { schema: value.clone(), whitespace })
        }
        "tagged" => Grammar::Tagged(serde_json::from_value(value.clone()).ok()?),
        "tools" => {
            let tool = |tool: &Value| Some(Tool { name: text(&tool[0])?, parameters: tool[1].clone() });
            Grammar::Calls(Calls {
                tools: value.as_array()?.iter().map(tool).collect::<Option<_>>()?,
                required: fields["required"] == true,
                parallel: fields["parallel"] == true,
            })
        }
        _ => Grammar::Either([grammar(&value[0])?, grammar(&value[1])?].into()),
    })
}

/// The input is JSON, whose first key tells the kind of grammar. Any texts can be chosen from, and each can be written.
pub fn run(input: &[u8]) -> bool {
    let Ok(fields) = serde_json::from_slice::<Value>(input) else { return false };
    let Some(grammar) = grammar(&fields) else { return false };
    if let Grammar::Choice(choices) = &grammar {
        for choice in choices.iter().take(4) {
            let mut constraint = compile(&grammar, 0, Thinking::Closed).unwrap();
            for token in choice.bytes().map(u32::from).chain([END]) {
                assert_eq!(constraint.allowed().unwrap()[token as usize / 32] >> (token % 32) & 1, 1, "{choice:?}");
                constraint.accept(token).unwrap();
            }
        }
    }
    let thinking = fields["thinking"].as_u64().unwrap_or(0) as usize % 3;
    compile(
        &grammar,
        fields["format"].as_u64().unwrap_or(0) as usize,
        [Thinking::Closed, Thinking::Open, Thinking::Possible][thinking],
    )
    .is_some()
}
