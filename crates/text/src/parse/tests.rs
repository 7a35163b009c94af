use serde_json::json;

use super::*;

fn content(text: &str) -> Part {
    Part::Content(text.into())
}

fn reasoning(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn call(name: &str, arguments: &str) -> Part {
    Part::Call { name: name.into(), arguments: arguments.into() }
}

fn parse<'a>(thinking: Thinking, format: Option<ToolFormat>, pieces: impl Iterator<Item = &'a str>) -> Vec<Part> {
    let parameters =
        json!({"properties": {"n": {"type": "integer"}, "s": {"type": "string"}, "on": {"type": "boolean"}}});
    let mut parser =
        OutputParser::new(thinking, format.map(|format| (format, vec![Tool { name: "f".into(), parameters }])));
    let mut parts = Vec::new();
    pieces
        .map(|piece| (piece, false))
        .chain([("", true)])
        .flat_map(|(piece, end)| parser.push(piece, end))
        .for_each(|part| append(&mut parts, part));
    parts
}

fn cases() -> Vec<(Thinking, Option<ToolFormat>, &'static str, Vec<Part>)> {
    use Thinking::{Closed, Open, Possible};
    let [hermes, llama, coder, mistral] =
        [ToolFormat::Hermes, ToolFormat::Llama3Json, ToolFormat::Qwen3Coder, ToolFormat::Mistral].map(Some);
    let same = |thinking, format, text| (thinking, format, text, vec![content(text)]);
    vec![
        (Open, None, "<think>\na <b</think>\n\nc", vec![reasoning("\na <b"), content("\n\nc")]),
        (Open, None, "never closed </thi", vec![reasoning("never closed </thi")]),
        (Possible, None, "\n<think>a</think>b", vec![reasoning("a"), content("b")]),
        same(Possible, None, " plain </think> <think>"),
        same(Closed, None, "<think>a</think>"),
        (Open, hermes, "hm<tool_call>{\"name\": \"f\"}</tool_call>", vec![reasoning("hm"), call("f", "{}")]),
        (
            Closed,
            hermes,
            "Sure.\n<tool_call>\n{\"name\":\"f\",\"arguments\":{\"s\":\"é</tool_call>\",\"n\":-1.5e1}}\n</tool_call>\n<tool_call>{\"arguments\": {}, \"name\": \"g\"}",
            vec![content("Sure."), call("f", "{\"s\": \"é</tool_call>\", \"n\": -15.0}"), call("g", "{}")],
        ),
        same(Closed, hermes, "a <tool_call>{\"name\": oops}</tool_call> b \n"),
        same(Closed, hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"n\": 1"),
        (
            Closed,
            llama,
            "<|python_tag|>{\"name\": \"f\", \"parameters\": {\"n\": 1}}; {\"name\": \"f\", \"arguments\": \"{}\"}",
            vec![call("f", "{\"n\": 1}"), call("f", "{}")],
        ),
        same(Closed, llama, "{\"name\": \"Ada\"}"),
        same(Closed, llama, "Like {\"name\": \"f\"}"),
        (
            Closed,
            coder,
            "Ok\n\n<tool_call>\n<function=f>\n<parameter=s>\n 12\n\n</parameter>\n<parameter=n>\n12\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>",
            vec![content("Ok"), call("f", "{\"s\": \" 12\\n\", \"n\": 12, \"on\": true}")],
        ),
        (Closed, coder, "<function=f></function> done", vec![call("f", "{}"), content("done")]),
        (
            Closed,
            mistral,
            "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": {\"n\": 2}}, {\"name\": \"g\", \"arguments\": {}}]",
            vec![call("f", "{\"n\": 2}"), call("g", "{}")],
        ),
        (
            Closed,
            mistral,
            "[TOOL_CALLS]f[ARGS]{\"n\": 2}[TOOL_CALLS]g{}",
            vec![call("f", "{\"n\": 2}"), call("g", "{}")],
        ),
    ]
}

#[test]
fn each_format_parses() {
    for (thinking, format, text, expected) in cases() {
        assert_eq!(parse(thinking, format, [text].into_iter()), expected, "{text}");
    }
}

#[test]
fn the_result_does_not_depend_on_how_the_text_is_cut() {
    let (mut rng, cases) = (fastrand::Rng::with_seed(1), cases());
    for _ in 0..6000 {
        // A beginning of one case and an end of another, so that most are broken somewhere.
        let ((thinking, format, first, _), second) =
            (&cases[rng.usize(..cases.len())], cases[rng.usize(..cases.len())].2);
        let first = &first[..first.floor_char_boundary(rng.usize(..2 * first.len()))];
        let text =
            format!("{first}{}", &second[second.floor_char_boundary(rng.usize(..2 * second.len()) * rng.usize(..2))..]);
        let mut rest = text.as_str();
        let pieces = std::iter::from_fn(|| {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..6)));
            Some(piece).filter(|piece| !piece.is_empty())
        });
        assert_eq!(
            parse(*thinking, *format, pieces),
            parse(*thinking, *format, [text.as_str()].into_iter()),
            "{format:?} {text:?}"
        );
    }
}
