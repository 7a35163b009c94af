use serde_json::{Value, json};

use super::*;
use crate::format::{Call, ReasoningFormat, ResponseTemplate, ToolFormat, tool_formats};

fn content(text: &str) -> Vec<Part> {
    vec![Part::Content(text.into())]
}

fn reasoning(text: &str) -> Vec<Part> {
    vec![Part::Reasoning(text.into())]
}

fn broken(name: &str, arguments: &str) -> Vec<Part> {
    vec![Part::Call(name.into()), Part::Arguments(arguments.into())]
}

fn call(name: &str, arguments: &str) -> Vec<Part> {
    [broken(name, arguments), vec![Part::CallEnd]].concat()
}

fn tools() -> Arc<[Tool]> {
    let properties = json!({
        "n": {"type": "integer"}, "s": {"type": "string"}, "on": {"type": "boolean"}, "list": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "shape": {"$ref": "#/$defs/shape"},
        "any": {"anyOf": [{}, {"type": "null"}]}, "mode": {"enum": ["None", null]},
    });
    let parameters = json!({"properties": properties, "$defs": {"shape": {"type": "object"}}});
    ["f", "get-time.now"].map(|name| Tool { name: name.into(), parameters: parameters.clone() }).into()
}

/// `parsers` names the tool parser and the reasoning parser.
fn expected(parsers: &str, thinking: Thinking) -> Expected {
    let (calls, thought) = parsers.split_once(' ').unwrap_or((parsers, "think"));
    let format = OutputFormat { tools: ToolFormat::named(calls), reasoning: ReasoningFormat::named(thought) };
    Expected { format: format.into(), thinking, tools: tools() }
}

fn parse<'a>(expected: &Expected, pieces: impl IntoIterator<Item = &'a str>) -> Vec<Part> {
    let (mut parser, mut parts) = (OutputParser::new(expected.clone()), Vec::new());
    let pieces = pieces.into_iter().map(|piece| (piece, false)).chain([("", true)]);
    pieces.flat_map(|(piece, end)| parser.push(piece, end)).for_each(|part| append(&mut parts, part));
    parts
}

fn cut<'a>(mut text: &'a str, rng: &mut fastrand::Rng) -> Vec<&'a str> {
    let pieces = std::iter::from_fn(|| {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(rng.usize(1..6)));
        Some(piece).filter(|piece| !piece.is_empty())
    });
    pieces.collect()
}

fn cases() -> Vec<(Expected, String, Vec<Part>)> {
    use Thinking::{Closed, Open, Possible};
    let after = |thinking, parsers, text: &str, parts: &[Vec<Part>]| {
        (expected(parsers, thinking), text.to_owned(), parts.concat())
    };
    let case = |parsers, text: &str, parts: &[Vec<Part>]| after(Closed, parsers, text, parts);
    let same = |parsers, text| case(parsers, text, &[content(text)]);
    let coder = |parameters: &str, arguments| {
        let text = format!("<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>");
        case("qwen3_coder", &text, &[call("f", arguments)])
    };
    let (one, two) = (call("f", r#"{"n": 1}"#), call("f", r#"{"s": "a"}"#));
    let (first, second) = ("<function=f><parameter=n>\n1\n", "<function=f><parameter=s>\na\n");
    let both = [one.clone(), two.clone()];
    vec![
        after(Open, "none", "<think>\na <b</think>\n\nc", &[reasoning("\na <b"), content("\n\nc")]),
        after(Open, "none", "never closed </thi", &[reasoning("never closed </thi")]),
        after(Possible, "none", "\n<think>a</think>b", &[reasoning("a"), content("b")]),
        after(Possible, "none", " plain </think> <think>", &[content(" plain </think> <think>")]),
        same("none", "<think>a</think>"),
        after(Open, "hermes", r#"hm<tool_call>{"name": "f"}</tool_call>"#, &[reasoning("hm"), call("f", "{}")]),
        case(
            "hermes",
            "Sure.\n<tool_call>\n{\"name\":\"f\",\"arguments\":{\"s\":\"é</tool_call>\",\"n\":-1.5e1}}\n</tool_call>\n<tool_call>{\"arguments\": {}, \"name\": \"g\"}",
            &[content("Sure."), call("f", r#"{"s": "é</tool_call>", "n": -1.5e1}"#), call("g", "{}")],
        ),
        case(
            "hermes",
            r#"<tool_call>{'name': 'f', 'arguments': {'s': '\ud83e\udd80\d', 'n': 123456789012345678901234567890, 'list': (True, None,)}}"#,
            &[call("f", r#"{"s": "🦀\\d", "n": 123456789012345678901234567890, "list": [true, null]}"#)],
        ),
        same("hermes", "a <tool_call>{\"name\": oops}</tool_call> b \n"),
        case("hermes", r#"<tool_call>{"name": "f", "arguments": {"n": 1"#, &[broken("f", r#"{"n": 1"#)]),
        case(
            "hermes",
            r#"<tool_call>{"name": "f", "arguments": {"n": one}}"#,
            &[broken("f", r#"{"n": "#), content("one}}")],
        ),
        case(
            "llama3_json",
            r#"<|python_tag|>{"name": "f", "parameters": {"n": 1}}; {"name": "f", "arguments": "{\"s\":\"a\"}"}"#,
            &both,
        ),
        same("llama3_json", r#"{"name": "Ada"}"#),
        same("llama3_json", r#"Like {"name": "f"}"#),
        coder(
            "<parameter=s>\n 12\n\n</parameter>\n<parameter=n>\n12\n<parameter=on>\nTrue\n</parameter>",
            r#"{"s": " 12\n", "n": 12, "on": true}"#,
        ),
        coder("<parameter=maybe>\nnull\n</parameter>", r#"{"maybe": null}"#),
        coder("<parameter=maybe>\nnullify\n</parameter>", r#"{"maybe": "nullify"}"#),
        coder("<parameter=s>\nnull\n</parameter>", r#"{"s": "null"}"#),
        coder("<parameter=s>\n<function>f</function>\n</parameter>", r#"{"s": "<function>f</function>"}"#),
        coder(
            "<parameter=s>\na\n</parameter> b\n<parameter=x>\n</parameter>",
            r#"{"s": "a\n</parameter> b\n<parameter=x>"}"#,
        ),
        coder("<parameter=shape>\n{'k': [1]}\n</parameter>", r#"{"shape": {"k": [1]}}"#),
        coder(
            "<parameter=list>\n[a, b]\n</parameter>\n<parameter=n>\n1\n</parameter>",
            r#"{"list": "[a, b]", "n": 1}"#,
        ),
        coder(
            "<parameter=any>\n42\n</parameter>\n<parameter=mode>\nNone\n</parameter>",
            r#"{"any": 42, "mode": "None"}"#,
        ),
        case(
            "qwen3_coder",
            &format!("<tool_call>{first}</parameter></function>{second}</parameter></function></tool_call>"),
            &both,
        ),
        case(
            "qwen3_coder",
            &format!("<tool_call>{first}</parameter></function><tool_call>{second}</parameter></function>"),
            &both,
        ),
        case(
            "qwen3_coder",
            &format!("<tool_call>{first}</function></tool_call>\n<tool_call>{second}</function></tool_call>"),
            &both,
        ),
        case(
            "qwen3_coder",
            &format!("So.\n<tool_call>{first}</parameter></function>\nDone."),
            &[content("So."), one.clone(), content("\nDone.")],
        ),
        same("hermes", r#"Write <tool_call>{"name": "NAME", "arguments": {...}}</tool_call> to call."#),
        coder("<parameter=s>\nunclosed", r#"{"s": "unclosed"}"#),
        case(
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n",
            &[broken("f", r#"{"n": 1"#)],
        ),
        case("qwen3_coder", "<function=f></function></tool_call> done", &[call("f", "{}"), content("done")]),
        case(
            "mistral",
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}}, {"name": "f", "arguments": {"s": "a"}}]"#,
            &both,
        ),
        case("mistral", r#"[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f{"s": "a"}"#, &both),
        after(
            Possible,
            "mistral mistral",
            r#"[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{"n":1}"#,
            &[reasoning("a"), one.clone()],
        ),
        after(
            Possible,
            "gemma4 gemma4",
            r#"<|channel>thought
hm<channel|><|tool_call>call:f{list:[{k:<|"|>\n"<|"|>}],n:1}<tool_call|>"#,
            &[reasoning("hm"), call("f", r#"{"list": [{"k": "\\n\""}], "n": 1}"#)],
        ),
        case(
            "glm45",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call><tool_call>f</tool_call>",
            &[one.clone(), call("f", "{}")],
        ),
        same("glm47", "A <tool_call> is a tag."),
        case(
            "deepseek_v31",
            r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"n":1}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
            std::slice::from_ref(&one),
        ),
        case(
            "kimi_k2",
            r#"<|tool_calls_section_begin|> <|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {"n":1} <|tool_call_end|><|tool_calls_section_end|>"#,
            std::slice::from_ref(&one),
        ),
        case(
            "minimax_m2",
            "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"n\">1</parameter>\n</invoke>\n<invoke name=\"f\"><parameter name=\"s\">a</parameter></invoke></minimax:tool_call>",
            &both,
        ),
        case(
            "lfm2",
            "<|tool_call_start|>[f(n=1), f(s='a')]<|tool_call_end|>Done",
            &[one.clone(), two.clone(), content("Done")],
        ),
        case("olmo3", "<function_calls>f(n=1)\nf(s=\"a\")</function_calls>", &both),
        case("pythonic", r#"[f(n = 1), f(s="""a""")]"#, &both),
        same("pythonic", "[print(1)] and [f(n=1)]"),
        after(
            Possible,
            "openai openai_gptoss",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Go to=functions.f",
            &[reasoning("hm"), content("Go to=functions.f")],
        ),
        after(
            Possible,
            "openai openai_gptoss",
            r#"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}"#,
            &[content("Wait."), reasoning("hm"), one.clone()],
        ),
        case(
            "openai openai_gptoss",
            r#" to=functions.f<|channel|>commentary json<|message|>{"n":1}"#,
            std::slice::from_ref(&one),
        ),
        case("functionary_v32", "all\nOn it.>>>f\n{\"n\": 1}", &[content("On it."), one]),
    ]
}

#[test]
fn each_format_parses() {
    for (expected, text, parts) in cases() {
        assert_eq!(parse(&expected, [&*text]), parts, "{text}");
    }
}

#[test]
fn the_result_does_not_depend_on_how_the_text_is_cut() {
    let (mut rng, cases) = (fastrand::Rng::with_seed(1), cases());
    for _ in 0..3000 {
        // A beginning of one case and an end of another, so that most are broken somewhere.
        let ((expected, first, _), second) = (&cases[rng.usize(..cases.len())], &cases[rng.usize(..cases.len())].1);
        let first = &first[..first.floor_char_boundary(rng.usize(..2 * first.len()))];
        let text =
            format!("{first}{}", &second[second.floor_char_boundary(rng.usize(..2 * second.len()) * rng.usize(..2))..]);
        let whole = parse(expected, [&*text]);
        assert_eq!(parse(expected, cut(&text, &mut rng)), whole, "{text:?}");
        for (index, part) in whole.iter().enumerate() {
            if let Part::Arguments(json) = part {
                assert_eq!(json.parse::<Value>().is_ok(), whole.get(index + 1) == Some(&Part::CallEnd), "{text:?}");
            }
        }
    }
}

fn random_arguments(rng: &mut fastrand::Rng) -> Value {
    let bits = [
        "a",
        " ",
        "\n",
        "\"",
        "'",
        "\\",
        "\\n",
        "é🦀",
        "{",
        "]",
        ")",
        ",",
        "<",
        "</function>",
        "</tool_call>",
        "12",
        "true",
    ];
    let mut text = || String::from_iter((0..rng.usize(..6)).map(|_| bits[rng.usize(..bits.len())]));
    let all = json!({"list": [text(), -0.5, [], null], "maybe": null, "n": -7, "on": false, "s": text(), "shape": {"k": {"t": text()}}});
    all.as_object().unwrap().clone().into_iter().filter(|_| rng.bool()).collect()
}

#[test]
fn every_syntax_reads_back_exactly_what_it_writes() {
    let mut rng = fastrand::Rng::with_seed(2);
    for format in tool_formats().iter().flat_map(ToolFormat::variants) {
        let output = OutputFormat { tools: Some(format.clone()), reasoning: None };
        let expected = Expected { format: output.into(), thinking: Thinking::Closed, tools: tools() };
        for _ in 0..40 {
            let arguments = Vec::from_iter((0..rng.usize(1..4)).map(|_| random_arguments(&mut rng)));
            let names = ["get-time.now", "f"].into_iter().cycle();
            let calls = Vec::from_iter(names.zip(&arguments).map(|(name, given)| Call {
                id: "123456789",
                name,
                arguments: given.as_object().unwrap(),
            }));
            let text = format.write(&calls);
            let parts = calls
                .iter()
                .zip(&arguments)
                .flat_map(|(given, json)| call(given.name, &crate::python_json::python_json(json)));
            assert_eq!(parse(&expected, cut(&text, &mut rng)), Vec::from_iter(parts), "{text}");
        }
    }
}

#[test]
fn a_name_and_a_long_value_stream_before_the_call_ends() {
    let arguments = json!({"maybe": "n".repeat(200) + "END"});
    for format in tool_formats() {
        let text = format.write(&[Call { id: "1", name: "f", arguments: arguments.as_object().unwrap() }]);
        let so_far = OutputParser::new(expected(&format.names[0], Thinking::Closed))
            .push(text.split_once("END").unwrap().0, false);
        assert_eq!(so_far, broken("f", &format!("{{\"maybe\": \"{}", "n".repeat(200))), "{text}");
    }
}

#[test]
fn a_long_list_in_a_tag_streams_too() {
    let items = "1, ".repeat(300);
    let so_far = OutputParser::new(expected("glm47", Thinking::Closed))
        .push(&format!("<tool_call>f<arg_key>list</arg_key><arg_value>[{items}2,"), false);
    assert_eq!(so_far, broken("f", &format!("{{\"list\": [{items}2")));
}

#[test]
fn a_response_template_describes_a_format() {
    let named = r"\s*<do>\s*<fn (?P<name>\w+)>";
    let tags = json!({"tag_pattern": r"<arg (?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>"});
    let fields = json!({"function": {"name": "{content.tool}", "arguments": "{content.args}"}});
    let cases = [
        (
            json!({"open": "<do>", "close": "</do>", "content": "json", "transform": fields}),
            r#"<do> {"tool": "f", "args": {"n": 1}}</do>"#,
        ),
        (
            json!({"open": ["<do>"], "close": "</do>", "content": "json", "transform_each": true}),
            r#"<do>[{"name": "f", "arguments": {"n": 1}}]</do>"#,
        ),
        (
            json!({"open_pattern": named, "close": "</do>", "content": "json", "content_args": {"string_delims": [["`", "`"]]}}),
            "<do><fn f>{n:1}</do>",
        ),
        (
            json!({"open_pattern": named, "close_pattern": r"</fn>\s*</do>", "content": "xml-inline", "content_args": tags}),
            "<do>\n<fn f>\n<arg n>\n1\n</arg>\n</fn>\n</do>",
        ),
        (json!({"open": "<do>", "close": "</do>", "content": "python-call-list"}), "<do>[f(n=1)]</do>"),
    ];
    let template = |calls: &Value| {
        let thought = json!({"open": "((", "close": "))"});
        ResponseTemplate(json!({"fields": {"thinking": thought, "tool_calls": calls, "content": {"close": ["<eot>"]}}}))
            .format()
    };
    for (field, text) in cases {
        let expected =
            Expected { format: template(&field).unwrap().into(), thinking: Thinking::Possible, tools: tools() };
        let parts = [reasoning("hm"), content("So"), call("f", r#"{"n": 1}"#), call("f", r#"{"n": 1}"#)].concat();
        assert_eq!(parse(&expected, ["((hm))So ", text, "\n", text, "<eot>"]), parts, "{text}");
    }
    let refusal = template(&json!({"open_pattern": "<a>|<b>", "content": "json"})).unwrap_err();
    assert!(format!("{refusal:#}").contains("cannot follow `<a>|<b>`"));
}
