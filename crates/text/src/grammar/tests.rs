use std::sync::LazyLock;

use serde_json::json;

use super::*;
use crate::format::{Call, ReasoningFormat, ToolFormat, tool_formats};
use crate::parse::{Expected, OutputParser, Part};

pub(super) const END: u32 = 256;
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..=254).collect());
static COMPILER: LazyLock<GrammarCompiler> =
    LazyLock::new(|| GrammarCompiler::new(300, &[END], |id| BYTES.get(id as usize..=id as usize)).unwrap());

pub(super) fn allowed(constraint: &mut dyn Constraint) -> Vec<u32> {
    let mask = constraint.allowed().unwrap();
    (0..300).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

fn format_of(tools: Option<ToolFormat>) -> OutputFormat {
    OutputFormat { tools, reasoning: ReasoningFormat::named("think") }
}

pub(super) fn compile(
    grammar: &Grammar,
    tools: Option<&ToolFormat>,
    thinking: Thinking,
) -> Result<Box<dyn Constraint>> {
    COMPILER.compile(grammar, &format_of(tools.cloned()), thinking, 1)
}

fn matches_after(thinking: Thinking, grammar: &Grammar, text: &str) -> bool {
    matches(compile(grammar, None, thinking).unwrap(), text)
}

fn parse(format: &ToolFormat, thinking: Thinking, tools: &[Tool], text: &str) -> Vec<Part> {
    let format = format_of(Some(format.clone())).into();
    OutputParser::new(Expected { format, thinking, tools: tools.into() }).push(text, true)
}

fn write(format: &ToolFormat, name: &str, arguments: &Value) -> String {
    let id = if format.ids == crate::format::CallIds::NineCharacters { "abcdefgh1" } else { "0" };
    format.write(&[Call { id, name, arguments: arguments.as_object().unwrap() }])
}

/// An output that the constraint allows, of random tokens.
fn sample(constraint: &dyn Constraint, rng: &mut fastrand::Rng) -> String {
    let (mut constraint, mut bytes) = (constraint.fork(), Vec::new());
    while let id @ ..END = rng.choice(allowed(&mut *constraint)).unwrap() {
        constraint.accept(id).unwrap();
        bytes.push(id as u8);
    }
    String::from_utf8(bytes).unwrap()
}

fn matches(mut constraint: Box<dyn Constraint>, text: &str) -> bool {
    let mut tokens = text.bytes().map(u32::from).chain([END]);
    tokens.all(|id| allowed(&mut *constraint).contains(&id) && constraint.accept(id).is_ok())
}

pub(super) fn check(grammar: Grammar, good: &[&str], bad: &[&str]) {
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts {
            assert_eq!(matches_after(Thinking::Closed, &grammar, text), expected, "{text:?} in {grammar:?}");
        }
    }
}

fn lamp() -> Value {
    json!({"type": "object", "properties": {"on": {"type": "boolean"}, "room": {"enum": ["hall", "attic"]}},
        "required": ["on"], "additionalProperties": false})
}

#[test]
fn each_kind_matches_its_language_and_nothing_else() {
    let json = |whitespace| Grammar::Json(JsonSchema { schema: lamp(), whitespace });
    let lost = format!("{{{}\"on\":true}}", " ".repeat(25));
    check(json(Whitespace::Bounded), &["{\n  \"on\": true\n}", r#"{"on":false}"#], &["{}", r#"{"on":1}"#, &lost]);
    check(json(Whitespace::Fixed), &[r#"{"on": true, "room": "hall"}"#], &[r#"{ "on": true}"#]);
    check(Grammar::Regex(r"\d{2}/[a-c]+".into()), &["12/ab"], &["12/", "1/a"]);
    check(Grammar::Choice(vec!["a\"b".into(), "a".into(), "é/\n".into()]), &["a", "a\"b", "é/\n"], &["a\"", ""]);
    check(Grammar::Source("start: \"(\" start? \")\"".into()), &["(())"], &["(()"]);
    let tags = vec![Tag::around_json("<f=lamp>".into(), lamp(), "</f>".into())];
    let tagged = Grammar::Tagged(Region::triggered(vec!["<f=".into()], tags));
    check(tagged, &["plain", r#"a <f=lamp>{"on":true}</f> b"#], &["a <f=other>", "<f=lamp>{}</f>"]);
}

#[test]
fn a_narrow_range_never_gives_a_bound_that_it_excludes() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let whole = f64::from(rng.i8(-2..=2)) * [1.0, 1e9][rng.usize(..2)];
        let other = whole + [0.5, 0.99, 0.001, 0.25][rng.usize(..4)] * [1.0, -1.0][rng.usize(..2)];
        let [near, far] = if other > whole { ["Minimum", "Maximum"] } else { ["Maximum", "Minimum"] };
        let mut schema = json!({"type": "number", format!("exclusive{near}"): whole});
        let far = if rng.bool() { format!("exclusive{far}") } else { far.to_lowercase() };
        if rng.bool() {
            schema[far] = other.into();
        } else {
            schema["allOf"] = json!([{far: other}]);
        }
        let grammar = Grammar::Json(JsonSchema { schema: schema.clone(), whitespace: Whitespace::Fixed });
        let inside = (whole + (other - whole) / 8.0).to_string();
        let excluded = ["", ".0"].map(|end| format!("{}{end}", whole + 0.0));
        check(grammar, &[&inside], &[&excluded[0], &excluded[1], if whole == 0.0 { "-0" } else { "" }]);
    }
}

#[test]
fn a_long_integer_among_constants_can_be_written_and_frees_no_other() {
    let schema = json!({"enum": ["all", 1, 1234567890123456789i64, -9007199254740993i64, i64::MAX]});
    let lowest = JsonSchema { schema: json!({"const": i64::MIN}), whitespace: Whitespace::Fixed };
    check(Grammar::Json(lowest), &["-9223372036854775808"], &["null"]);
    let good = [r#""all""#, "1", "1234567890123456789", "-9007199254740993", "9223372036854775807"];
    let bad = [r#""any""#, "2", "1234567890123450000", "9007199254740993"];
    check(Grammar::Json(JsonSchema { schema: schema.clone(), whitespace: Whitespace::Fixed }), &good, &bad);

    let tools = vec![Tool { name: "get".into(), parameters: json!({"properties": {"id": schema}}) }];
    let grammar = Grammar::Calls(Calls { tools, required: true, parallel: false });
    let format = ToolFormat::named("qwen3_coder").unwrap();
    let allows = |id: i64| {
        matches(compile(&grammar, Some(&format), Thinking::Closed).unwrap(), &write(&format, "get", &json!({"id": id})))
    };
    assert!(allows(1234567890123456789) && !allows(1234567890123456790));
}

#[test]
fn javascripts_patterns_and_pydantics_references_compile() {
    let json = |schema| Grammar::Json(JsonSchema { schema, whitespace: Whitespace::Fixed });
    check(json(json!({"type": "string", "pattern": r"^[^[\]][\w-\.]$"})), &[r#""a-""#], &[r#""[a""#, r#""a,""#]);
    check(json(json!({"$ref": "#/$defs/用户", "$defs": {"用户": {"type": "null"}}})), &["null"], &["1"]);
}

#[test]
fn arguments_that_are_not_json_keep_their_keys_and_types() {
    let text_or_count = json!({"anyOf": [{"type": "string"}, {"type": "integer"}]});
    let headers = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let parameters = json!({"type": "object", "properties": {"a": text_or_count, "b": text_or_count, "c": headers,
        "limit": {"type": "integer"}}, "additionalProperties": {"type": "string"}});
    let tools = vec![Tool { name: "get".into(), parameters }];
    let arguments = json!({"a": "1.5", "b": 2, "c": {"2024": "x", "Content-Type": "y", "first name": "", "城市": "z"},
        "line": "w"});
    for format in ["gemma4", "qwen3_coder", "glm47", "minimax_m2"].map(|name| ToolFormat::named(name).unwrap()) {
        let text = write(&format, "get", &arguments);
        let grammar = Grammar::Calls(Calls { tools: tools.clone(), required: true, parallel: false });
        assert!(matches(compile(&grammar, Some(&format), Thinking::Closed).unwrap(), &text), "{text}");
        let parts = parse(&format, Thinking::Closed, &tools, &text);
        let [_, Part::Arguments(json), Part::CallEnd] = &parts[..] else { panic!("{parts:?}") };
        assert_eq!(json.parse::<Value>().unwrap(), arguments, "{text}");
    }
}

#[test]
fn no_option_of_a_schema_hides_another() {
    let beside_null = |limit: Value| json!({"anyOf": [limit, {"type": "null"}]});
    let object = |p: Value| json!({"type": "object", "properties": {"p": p}});
    let only = |key: &str| json!({"properties": {key: {"type": "integer"}}, "required": [key]});
    let cases = [
        (object(beside_null(json!({"type": "string", "minLength": 8}))), json!({"p": null}), json!({"p": "short"})),
        (object(beside_null(json!({"type": "string", "pattern": r"\.py$"}))), json!({"p": null}), json!({"p": "a.c"})),
        (object(json!({"type": "integer", "nullable": true})), json!({"p": null}), json!({"p": "a"})),
        (object(json!({"type": "string", "nullable": true})), json!({"p": null}), json!({"q": "a"})),
        (object(json!({"type": "object", "additionalProperties": true})), json!({"p": {"a": 1}}), json!({"p": 1})),
        (object(json!({"enum": ["n", null]})), json!({"p": null}), json!({"p": true})),
        (object(json!({"anyOf": [{"enum": ["a", "b"]}, {"type": "string"}]})), json!({"p": "ab"}), json!({"q": 1})),
        (
            json!({"properties": {"limit": {"type": "integer"}}, "additionalProperties": true}),
            json!({"line": "a"}),
            json!({"limit": "a"}),
        ),
        (
            json!({"properties": {"p": {"type": "integer"}}, "oneOf": [only("x"), only("y")]}),
            json!({"p": 1, "y": 2}),
            json!({"p": 1, "y": "a"}),
        ),
    ];
    for name in ["hermes", "qwen3_coder", "glm47", "minimax_m2", "deepseek_v32", "gemma4", "pythonic"] {
        let format = ToolFormat::named(name).unwrap();
        for (parameters, good, bad) in &cases {
            let tools = vec![Tool { name: "get".into(), parameters: parameters.clone() }];
            let grammar = Grammar::Calls(Calls { tools, required: true, parallel: false });
            let compiled = compile(&grammar, Some(&format), Thinking::Closed).unwrap();
            let [good, bad] = [good, bad].map(|arguments| write(&format, "get", arguments));
            assert!(matches(compiled.fork(), &good), "{good}");
            // JSON may have keys that its schema does not list.
            assert!(bad.contains("\"q\": ") || !matches(compiled, &bad), "{bad}");
        }
    }
}

#[test]
fn keys_that_are_not_listed_may_stand_anywhere() {
    let parameters = json!({"properties": {"b": true, "d": true}, "required": ["d"], "additionalProperties": true});
    for format in ["qwen3_coder", "gemma4", "pythonic"].map(|name| ToolFormat::named(name).unwrap()) {
        let tools = vec![Tool { name: "get".into(), parameters: parameters.clone() }];
        let grammar = Grammar::Calls(Calls { tools, required: true, parallel: false });
        let compiled = compile(&grammar, Some(&format), Thinking::Closed).unwrap();
        for subset in 0..32 {
            let keys = ["a", "b", "c", "d", "e"].into_iter().enumerate().filter(|(at, _)| subset >> at & 1 == 1);
            let arguments = Value::from_iter(keys.map(|(_, key)| (key, 1)));
            let text = write(&format, "get", &arguments);
            assert_eq!(matches(compiled.fork(), &text), arguments.get("d").is_some(), "{text}");
        }
    }
}

#[test]
fn a_json_answer_is_possible_beside_bare_calls() {
    let format = ToolFormat::named("llama3_json").unwrap();
    let calls =
        Calls { tools: vec![Tool { name: "lamp".into(), parameters: lamp() }], required: true, parallel: false };
    let answer = JsonSchema { schema: lamp(), whitespace: Whitespace::Bounded };
    let grammar = Grammar::Either([Grammar::Calls(calls), Grammar::Json(answer)].into());
    for text in [r#"{"on": true}"#, &write(&format, "lamp", &json!({"on": true}))] {
        assert!(matches(compile(&grammar, Some(&format), Thinking::Closed).unwrap(), text), "{text}");
    }
}

#[test]
fn broken_grammars_are_refused_with_their_cause() {
    let json = |schema| Grammar::Json(JsonSchema { schema, whitespace: Whitespace::Bounded });
    for (grammar, cause) in [
        (json(json!({"type": "string", "pattern": "(["})), "unclosed"),
        (json(json!({"type": "strng"})), "strng"),
        (json(json!({"$ref": "https://schemas.invalid/a.json"})), "schemas.invalid"),
        (Grammar::Regex("(".into()), "unclosed"),
        (Grammar::Choice(Vec::new()), "nothing to choose"),
    ] {
        let error = compile(&grammar, None, Thinking::Closed).err().expect("it is refused").to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_grammar_starts_where_reasoning_ends() {
    let grammar = Grammar::Choice(vec!["yes".into()]);
    for (thinking, text, expected) in [
        (Thinking::Open, "no, </thin\n</think>yes", true),
        (Thinking::Open, "yes", false),
        (Thinking::Open, "</think>no</think>yes", false),
        (Thinking::Possible, "yes", true),
        (Thinking::Possible, "<think>no</think>yes", true),
        (Thinking::Possible, "no</think>yes", false),
    ] {
        assert_eq!(matches_after(thinking, &grammar, text), expected, "{text:?}");
    }
}

#[test]
fn whatever_a_call_grammar_allows_parses_as_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(3);
    let none = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let tools = vec![Tool { name: "lamp".into(), parameters: lamp() }, Tool { name: "wait".into(), parameters: none }];
    for (format, parallel) in tool_formats().iter().flat_map(|format| [(format, false), (format, true)]) {
        let [required, optional] = [true, false].map(|required| {
            let calls = Grammar::Calls(Calls { tools: tools.clone(), required, parallel });
            compile(&calls, Some(format), Thinking::Closed).unwrap()
        });
        let mut most = 0;
        for _ in 0..4 {
            let text = sample(&*required, &mut rng);
            let parts = parse(format, Thinking::Closed, &tools, &text);
            for call in parts.chunks(3) {
                let [Part::Call(name), Part::Arguments(json), Part::CallEnd] = call else {
                    panic!("{call:?} in {text:?}")
                };
                let arguments: Value = json.parse().unwrap();
                assert!(if name == "wait" { arguments == json!({}) } else { arguments["on"].is_boolean() }, "{text}");
            }
            most = most.max(parts.len() / 3);
            assert!(matches(optional.fork(), &text), "{text:?}");
        }
        assert!(matches(optional.fork(), "Just words."));
        assert!(most == 1 || parallel && most > 1, "{:?}", format.names);
        let none = serde_json::Map::new();
        let two = [Call { id: "0", name: "wait", arguments: &none }; 2];
        assert_eq!(matches(required, &format.write(&two)), parallel, "{:?}", format.names);
    }
}

#[test]
fn no_way_of_starting_a_call_gets_past_its_grammar() {
    let tools = vec![Tool { name: "lamp".into(), parameters: lamp() }];
    let leads = ["", "\n", "So ", " <|python_tag|> ", "<think>hm", "<think>hm</think>\n"];
    for format in tool_formats() {
        let meets_reasoning = ["hermes", "qwen3_coder", "llama3_json", "mistral"].contains(&&*format.names[0]);
        for thinking in
            [Thinking::Closed, Thinking::Open, Thinking::Possible].into_iter().take(if meets_reasoning { 3 } else { 1 })
        {
            let calls = Grammar::Calls(Calls { tools: tools.clone(), required: false, parallel: false });
            let optional = compile(&calls, Some(format), thinking).unwrap();
            for ((index, variant), lead) in
                format.variants().enumerate().flat_map(|variant| leads.map(|lead| (variant.clone(), lead)))
            {
                let [good, bad] =
                    [json!(true), json!(7)].map(|on| lead.to_owned() + &write(&variant, "lamp", &json!({"on": on})));
                if parse(format, thinking, &tools, &good).contains(&Part::CallEnd) {
                    let is_usual = index == 0 && (lead.is_empty() || format.names[0] != "functionary_v32");
                    assert!(!is_usual || matches(optional.fork(), &good), "{thinking:?} {good:?}");
                    assert!(!matches(optional.fork(), &bad), "{thinking:?} {bad:?}");
                }
            }
        }
    }
}

#[test]
fn reasoning_may_speak_of_calls() {
    let tools = vec![Tool { name: "lamp".into(), parameters: lamp() }];
    let grammar = Grammar::Calls(Calls { tools, required: false, parallel: false });
    for name in ["hermes", "llama3_json", "qwen3_coder", "mistral"] {
        for thinking in [Thinking::Open, Thinking::Possible] {
            let text = "<think>{ <function= [TOOL_CALLS] <|python_tag|></think>No.";
            assert!(
                matches(compile(&grammar, ToolFormat::named(name).as_ref(), thinking).unwrap(), text),
                "{name} {thinking:?}"
            );
        }
    }
}

#[test]
fn every_notation_enforces_the_schema() {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "size": {"type": "integer", "maximum": 9}},
        "required": ["size"], "additionalProperties": false});
    let properties = json!({
        "code": {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "kind": {"enum": ["a b", 2]},
        "node": {"$ref": "#/$defs/node"},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["code"], "additionalProperties": false, "$defs": {"node": node}});
    let good = [
        json!({"code": "AB"}),
        json!({"code": "A", "day": null, "kind": 2, "tags": ["x", "y"]}),
        json!({"code": "A", "day": "2026-12-31", "kind": "a b", "node": {"next": {"size": 1}, "size": 2}}),
    ];
    let changes = [
        ("code", json!("ab")),
        ("code", json!("ABCD")),
        ("day", json!("tomorrow")),
        ("kind", json!("b")),
        ("node", json!({"next": {"size": 10}, "size": 2})),
        ("tags", json!([])),
        ("tags", json!(["x", "y", "z"])),
        ("unknown", json!(1)),
    ];
    let bad =
        Vec::from_iter(changes.into_iter().map(|(key, value)| json!({"code": "A", key: value})).chain([json!({})]));
    let calls =
        Grammar::Calls(Calls { tools: vec![Tool { name: "f".into(), parameters }], required: true, parallel: false });
    for format in ["hermes", "qwen3_coder", "glm45", "deepseek_v32", "gemma4", "lfm2"]
        .map(|name| ToolFormat::named(name).unwrap())
    {
        let compiled = compile(&calls, Some(&format), Thinking::Closed).unwrap();
        for (all, is_allowed) in [(&good[..], true), (&bad, false)] {
            for text in all.iter().map(|arguments| write(&format, "f", arguments)) {
                assert_eq!(matches(compiled.fork(), &text), is_allowed, "{text}");
            }
        }
    }
}

#[test]
fn an_answer_follows_the_marks_of_its_format() {
    let format = OutputFormat { tools: None, reasoning: ReasoningFormat::named("openai_gptoss") };
    let compiled = COMPILER.compile(&Grammar::Choice(vec!["yes".into()]), &format, Thinking::Possible, 1).unwrap();
    let (thought, answer) =
        ("<|channel|>analysis<|message|>no<|end|><|start|>assistant", "<|channel|>final<|message|>yes");
    assert!(matches(compiled.fork(), answer) && matches(compiled.fork(), &format!("{thought}{answer}")));
    assert!(!matches(compiled, "yes"));
}

#[test]
fn structural_tags_compose() {
    let region = |json: Value| Grammar::Tagged(serde_json::from_value(json).unwrap());
    let text = |value: &str| json!({"type": "const_string", "value": value});
    let tag = |begin: &str, content: Value| json!({"type": "tag", "begin": begin, "content": content, "end": "</>"});
    let any = json!({"type": "any_text", "excludes": ["no"]});
    let (lamp_tag, digits) = (
        tag("<f=a>", json!({"type": "json_schema", "json_schema": lamp()})),
        json!({"type": "regex", "pattern": "[0-9]+"}),
    );
    let sequence = json!({"type": "sequence", "elements": [tag("<t>", any.clone()), any, text("="), {"type": "or", "elements": [digits, text("x")]}]});
    check(region(sequence), &["<t>a<b</>so=12", "<t></>=x"], &["<t>no</>=x", "<t></></>", "<t></>=y"]);
    let triggered = |at_least_one, stop_after_first| {
        region(
            json!({"type": "triggered_tags", "triggers": ["<f="], "tags": [lamp_tag], "at_least_one": at_least_one, "stop_after_first": stop_after_first}),
        )
    };
    let call = r#"<f=a>{"on":true}</>"#;
    check(triggered(true, false), &[call, &format!("{call} and {call}.")], &["plain", &format!("So {call}")]);
    check(triggered(false, true), &["plain", &format!("So {call}")], &[&format!("{call}.")]);
    let separated = json!({"type": "tags_with_separator", "tags": [lamp_tag], "separator": ","});
    check(region(separated), &["", &format!("{call},{call}")], &[&format!("{call}{call}"), "plain"]);
    check(
        region(json!({"type": "repeat", "content": text("ab"), "min": 1, "max": 2})),
        &["ab", "abab"],
        &["", "ababab"],
    );
    let some = json!({"type": "regex", "pattern": ".{2,}"});
    let bounded = json!({"type": "sequence", "elements": [tag("<t>", some.clone()), some, text("="), lamp_tag]});
    check(region(bounded), &[&format!("<t>a<b</>=c={call}")], &[&format!("<t>a</>cd={call}"), "<t>ab</>cd=e"]);
    let xml = tag("<f>\n", json!({"type": "json_schema", "json_schema": lamp(), "style": "qwen_xml"}));
    let on = "<f>\n<parameter=on>\ntrue\n</parameter>";
    check(
        region(xml),
        &[&format!("{on}</>"), &format!("{on}\n<parameter=room>\nhall\n</parameter></>")],
        &["<f>\n</>"],
    );
    let lines = json!({"type": "tags_with_separator", "tags": [lamp_tag], "separator": "\n"});
    let block = json!({"type": "tag", "begin": "<all>", "content": lines, "end": "\n</all>"});
    check(region(block), &[&format!("<all>{call}\n{call}\n</all>")], &[&format!("<all>{call}\n\n</all>")]);
    for (broken, cause) in [
        (json!({"type": "star", "content": {"type": "any_text"}}), "free text must be last"),
        (json!({"type": "json_schema", "json_schema": {"uniqueItems": true}}), "`uniqueItems`"),
    ] {
        assert!(compile(&region(broken), None, Thinking::Closed).err().unwrap().to_string().contains(cause));
    }
}

fn many_tools(count: usize, distinct_schemas: usize) -> Vec<Tool> {
    let tool = |number: usize| {
        let key = format!("key{}", number % distinct_schemas);
        let properties = json!({&key: {"type": "integer", "description": format!("Of {number}.")}, "title": true});
        let parameters = json!({"type": "object", "properties": properties, "required": [key], "title": "Arguments"});
        Tool { name: format!("tool{number}"), parameters }
    };
    (0..count).map(tool).collect()
}

#[test]
fn each_of_thousands_of_tools_keeps_its_own_schema() {
    for (format, count, schemas) in [("hermes", 3000, 300), ("qwen3_coder", 3000, 3000)] {
        let calls = Calls { tools: many_tools(count, schemas), required: true, parallel: true };
        let compiled = compile(&Grammar::Calls(calls), ToolFormat::named(format).as_ref(), Thinking::Closed).unwrap();
        let allows = |tool: usize, key: usize| {
            let call = match format {
                "hermes" => {
                    format!(r#"{{"name": "tool{tool}", "arguments": {{"key{key}": 1, "title": 2}}}}"#)
                }
                _ => format!("<function=tool{tool}>\n<parameter=key{key}>\n1\n</parameter>\n</function>"),
            };
            matches(compiled.fork(), &format!("<tool_call>\n{call}\n</tool_call>"))
        };
        for tool in [0, 1, 10, 299, 2999] {
            assert!(allows(tool, tool % schemas) && !allows(tool, (tool + 1) % schemas), "{format:?} {tool}");
        }
        assert!(!allows(3000, 0));
    }
}

#[test]
fn tags_that_start_alike_are_told_apart() {
    let tag = |begin: String, number: usize| Tag::around_json(begin, json!({"const": [number]}), ">".into());
    let tags = (0..400).map(|number| tag(format!("<f{number}"), number)).chain([tag("<f".into(), 0)]).collect();
    let good = ["<f[0]>", "a <f3[3]> b <f39[39]><f399[399]>"];
    check(Grammar::Tagged(Region::triggered(vec!["<f".into()], tags)), &good, &["<f3[39]>", "<f400[400]>"]);
}
