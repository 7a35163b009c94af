//! Whatever a template's habits, the prompt has every text of the conversation, and the parser reads the template's
//! calls.

use serde_json::{Value, json};
use tokenmill_text::format::{Thinking, Tool};
use tokenmill_text::parse::{Expected, OutputParser, Part};
use tokenmill_text::{ChatTemplate, ContentFormat, Conversation, Hints, Parser, Profile};

const LIST_TOOLS: &str = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}";
const HERMES: &str = r#"{% for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}"#;

/// A template with this body for each message `m`.
fn template(body: &str) -> String {
    format!("{LIST_TOOLS}{{% for m in messages %}}{}{{% endfor %}}<assistant>", body.replace("CALLS", HERMES))
}

/// One for each way in which published templates lose, mangle or refuse text.
fn fussy_templates() -> Vec<String> {
    let usual = "<{{ m.role }}>{{ m.content }}CALLS";
    let refusing =
        |condition: &str| format!("{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}{usual}");
    let bodies = [
        format!("{{% if m.role in ['system', 'user', 'assistant', 'tool'] %}}{usual}{{% endif %}}"),
        format!("{{% if m.role != 'system' or loop.first %}}{usual}{{% endif %}}"),
        "<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}CALLS".into(),
        "<{{ m.role }}>{% if m.content is string or m.role == 'tool' %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}CALLS".into(),
        "<{{ m.role }}>{% if m.tool_calls %}CALLS{% else %}{{ m.content }}{% endif %}".into(),
        "<{{ m.role }}>{% if m.content is none %}CALLS{% else %}{{ m.content }}{% endif %}".into(),
        usual.replace("CALLS", &HERMES.replace("call.function.arguments | tojson", "'' + call.function.arguments")),
        usual.replace("CALLS", &HERMES.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
        "{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% endif %}".into(),
        refusing("m.role == 'system'"),
        refusing("m.role == 'system' and not loop.first"),
        refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
        refusing("m.role == 'tool' and not m.name"),
        refusing("m.tool_calls and m.content and m.thinking").replace("{{ m.content }}", "{{ m.thinking }}{{ m.content }}"),
        refusing("(m.role == 'user') != (loop.index0 % 2 == 0)"),
        refusing("m.role == 'user' and not loop.first and loop.previtem.role in ['tool', 'user']"),
    ];
    bodies.iter().map(|body| template(body)).collect()
}

fn tool(name: &str) -> Value {
    let properties = json!({"path": {"type": "string"}, "depth": {"type": "integer"}});
    json!({"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}})
}

/// A conversation as agents send it. Its texts are `Text1.` and so on, and each request ends at one of the returned
/// lengths.
fn agent_conversation(rng: &mut fastrand::Rng) -> (Vec<Value>, Vec<usize>, usize) {
    let count = std::cell::Cell::new(0);
    let text = || format!("Text{}.", count.replace(count.get() + 1));
    let message = |role: &str, rng: &mut fastrand::Rng| {
        let content = if rng.bool() {
            json!(text())
        } else {
            (0..rng.usize(1..3)).map(|_| json!({"type": "text", "text": text()})).collect()
        };
        json!({"role": role, "content": content})
    };
    let instruction = |rng: &mut fastrand::Rng| message(["system", "developer"][rng.usize(..2)], rng);
    let mut messages = Vec::from_iter((0..rng.usize(..3)).map(|_| instruction(rng)));
    let (mut ends, mut is_answered) = (Vec::new(), true);
    for turn in 0..4 {
        let users = if is_answered { rng.usize(1..3) } else { rng.usize(..4) / 3 };
        messages.extend((0..users).map(|_| message("user", rng)));
        messages.extend((rng.usize(..4) == 0).then(|| instruction(rng)));
        ends.push(messages.len());
        let ids = Vec::from_iter((0..rng.usize(..3)).map(|number| format!("toolu_01_{turn}_{number}")));
        is_answered = ids.is_empty();
        let mut reply =
            if is_answered || rng.bool() { message("assistant", rng) } else { json!({"role": "assistant"}) };
        let call = |id| json!({"id": id, "type": "function", "function": {"name": "read", "arguments": json!({"path": text()}).to_string()}});
        (reply["tool_calls"], reply["reasoning_content"]) = (ids.iter().map(call).collect(), "Hm.".into());
        messages.push(reply);
        for id in ids {
            messages.push(message("tool", rng));
            messages.last_mut().unwrap()["tool_call_id"] = id.into();
        }
    }
    messages.push(message("user", rng));
    (messages, ends, count.get())
}

struct Probed {
    template: ChatTemplate,
    profile: Profile,
}

fn variables() -> serde_json::Map<String, Value> {
    serde_json::from_value(json!({"bos_token": "<s>", "eos_token": "</s>"})).unwrap()
}

impl Probed {
    fn new(source: &str, hints: Hints) -> anyhow::Result<Self> {
        let template = ChatTemplate::new(source, ContentFormat::Auto)?;
        Ok(Self { profile: template.probe(&Hints { variables: variables(), ..hints })?, template })
    }

    fn parser(&self) -> Option<&str> {
        self.profile.format.tools.as_ref().map(|format| &*format.names[0])
    }

    fn render(&self, messages: &[Value]) -> anyhow::Result<String> {
        let conversation = Conversation {
            messages: serde_json::from_value(messages.into())?,
            tools: Some(vec![tool("read")]),
            must_show_tools: self.parser().is_some(),
            add_generation_prompt: true,
            variables: variables(),
            ..Default::default()
        };
        self.template.render(conversation, &self.profile)
    }

    /// The first fault in some conversations. With `keeps_prefix`, each request's prompt must start as the one before
    /// did.
    fn fault(&self, keeps_prefix: bool) -> Option<String> {
        (0..40).find_map(|seed| {
            let (messages, ends, count) = agent_conversation(&mut fastrand::Rng::with_seed(seed));
            let prompts = ends.into_iter().chain([messages.len()]).map(|end| self.render(&messages[..end]));
            let prompts = match prompts.collect::<anyhow::Result<Vec<_>>>() {
                Ok(prompts) => prompts,
                Err(error) => return Some(format!("seed {seed}: {error:#}")),
            };
            // A template may drop reasoning after its turn, so each text need only be in some prompt.
            let lost = (0..count)
                .map(|number| format!("Text{number}."))
                .find(|text| !prompts.iter().any(|prompt| prompt.contains(text)));
            let last = prompts.last()?;
            let is_mangled =
                last.contains("'text': 'Text") || last.contains(r#""text": "Text"#) || last.contains(r#"\"path\""#);
            let is_rewritten = keeps_prefix
                && prompts.windows(2).any(|pair| !pair[1].starts_with(pair[0].trim_end_matches("<assistant>")));
            (lost.is_some() || is_mangled || is_rewritten)
                .then(|| format!("seed {seed}: lost {lost:?}, mangled {is_mangled}, in {last:?}"))
        })
    }

    /// Whether the parser reads back a call that has passed through the template.
    fn round_trips(&self) -> bool {
        let arguments = json!({"depth": 3, "path": "a \"b\"\n<c>"});
        let call = json!({"id": "call_1", "type": "function", "function": {"name": "read", "arguments": arguments}});
        let messages = [
            json!({"role": "user", "content": "Go."}),
            json!({"role": "assistant", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": "call_1", "content": "Done."}),
        ];
        let Ok([opening, whole]) =
            self.render(&messages[..1]).and_then(|opening| Ok([opening, self.render(&messages)?]))
        else {
            return false;
        };
        let output = whole.strip_prefix(&opening).or(whole.rsplit_once("Go.").map(|split| split.1)).unwrap_or_default();
        let tools = [Tool { name: "read".into(), parameters: tool("read")["function"]["parameters"].take() }];
        let expected =
            Expected { format: self.profile.format.clone().into(), thinking: Thinking::Closed, tools: tools.into() };
        OutputParser::new(expected).push(output, true).windows(3).any(|parts| {
            matches!(parts, [Part::Call(name), Part::Arguments(json), Part::CallEnd] if name == "read" && json.parse::<Value>().unwrap() == arguments)
        })
    }
}

#[test]
fn no_text_is_lost_or_mangled_and_no_earlier_turn_changes() {
    for source in fussy_templates() {
        let probed = Probed::new(&source, Hints::default()).unwrap();
        assert_eq!(probed.fault(true), None, "{source}");
        let unadapted = Probed { profile: Profile::default(), ..probed };
        assert!(unadapted.fault(true).is_some(), "{source}");
    }
}

#[test]
fn a_template_that_takes_everything_gets_it_unchanged() {
    let probed = Probed::new(
        &template("{# 'developer' #}<{{ m.role }}>{{ m.content }}{{ m.tool_call_id }}CALLS"),
        Hints::default(),
    )
    .unwrap();
    let (messages, ..) = agent_conversation(&mut fastrand::Rng::with_seed(1));
    let prompt = probed.render(&messages).unwrap();
    assert_eq!(prompt, Probed { profile: Profile::default(), ..probed }.render(&messages).unwrap());
}

/// Conversations with a twist, each with a template that would lose `Kept.` or refuse it.
fn twists() -> Vec<(String, Vec<Value>)> {
    let say = |role: &str, text: &str| json!({"role": role, "content": text});
    let call = |text: &str, ids: &[&str]| {
        let calls = ids.iter().map(|id| json!({"id": id, "function": {"name": "read", "arguments": "{}"}}));
        json!({"role": "assistant", "content": text, "tool_calls": Value::from_iter(calls)})
    };
    let result = |id: &str, text: &str| json!({"role": "tool", "tool_call_id": id, "content": text});
    let (ask, kept) = (say("user", "Go."), say("user", "Kept."));
    let unless = |condition: &str, otherwise: &str| {
        template(&format!(
            "<{{{{ m.role }}}}>{{% if {condition} %}}{otherwise}{{% else %}}{{{{ m.content }}}}{{% endif %}}CALLS"
        ))
    };
    let refuse = "{{ raise_exception('No.') }}";
    let is_answered = "m.tool_calls and messages[-1].role == 'user' and loop.revindex > 3";
    let is_stray = "m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool')";
    vec![
        (unless(is_stray, ""), vec![ask.clone(), call("", &["a"]), say("assistant", "Hm."), result("a", "Kept.")]),
        (unless(is_stray, refuse), vec![ask.clone(), say("assistant", "Hm."), result("a", "Kept.")]),
        (
            unless("m.role == 'tool' and loop.previtem.tool_calls and loop.previtem.tool_calls[0].id != m.tool_call_id", ""),
            vec![ask.clone(), call("", &["a"]), call("", &["b"]), result("a", "Kept."), result("b", "")],
        ),
        (
            unless("tools and loop.index0 == 1 and m.role == 'assistant' and messages[0].role == 'system'", refuse),
            vec![say("system", "Hm."), call("Kept.", &["a"]), result("a", "")],
        ),
        (unless("m.role == 'system' and messages[-1].role == 'tool'", ""), vec![say("system", "Kept."), ask.clone(), call("", &["a"]), result("a", "")]),
        (unless("m.role == 'assistant' and not (m.content or m.tool_calls)", refuse), vec![ask.clone(), say("assistant", ""), kept.clone()]),
        (unless("m.tool_calls and loop.nextitem.role != 'tool'", refuse), vec![ask.clone(), call("", &["a"]), kept]),
        (unless("'</think>' in m.content and m.reasoning is undefined", ""), vec![ask.clone(), say("assistant", "Kept. It ends at </think>."), ask.clone()]),
        (
            unless("m.role == 'tool' and loop.previtem.role == 'system'", ""),
            vec![ask.clone(), call("", &["a", "b"]), result("a", ""), say("system", "Hm."), result("b", "Kept.")],
        ),
        (
            unless(is_answered, "").replace("{{ m.content }}", &format!("{{% if m.content and m.thinking and m.tool_calls %}}{refuse}{{% endif %}}{{{{ m.thinking }}}}{{{{ m.content }}}}")),
            vec![ask.clone(), call("Kept.", &["a"]), result("a", ""), say("assistant", "Done."), ask],
        ),
    ]
}

#[test]
fn unusual_turns_lose_nothing_either() {
    for (source, messages) in twists() {
        let probed = Probed::new(&source, Hints::default()).unwrap();
        assert!(probed.render(&messages).unwrap().contains("Kept."), "{source}");
    }
}

#[test]
fn nothing_of_the_assistants_stands_outside_its_turn() {
    let source = template(
        "{% if m.role != 'assistant' or loop.first or loop.previtem.role != 'assistant' %}<{{ m.role }}>{% endif %}\
         {% if m.tool_calls %}CALLS{% else %}{{ m.content }}{% endif %}<end>",
    );
    let probed = Probed::new(&source, Hints::default()).unwrap();
    assert_eq!(probed.fault(true), None);
    for seed in 0..20 {
        let prompt = probed.render(&agent_conversation(&mut fastrand::Rng::with_seed(seed)).0).unwrap();
        assert!(!prompt.contains("<end><tool_call>") && !prompt.contains("<end>Text"), "{prompt}");
    }
}

#[test]
fn a_tools_null_fields_count_as_absent_where_the_template_would_fail() {
    let source = template("{{ m.content }}CALLS").replace(";", "{{ ':' + tool.function.description | default('') }}");
    let probed = Probed::new(&source, Hints::default()).unwrap();
    let conversation = Conversation {
        messages: serde_json::from_value(json!([{"role": "user", "content": "Go."}])).unwrap(),
        tools: Some(vec![json!({"type": "function", "function": {"name": "read", "description": null}})]),
        ..Default::default()
    };
    assert!(probed.template.render(conversation.clone(), &Profile::default()).is_err());
    assert_eq!(probed.template.render(conversation, &probed.profile).unwrap(), "read:Go.<assistant>");
}

#[test]
fn a_role_that_would_vanish_is_refused() {
    let probed = Probed::new(&fussy_templates()[0], Hints::default()).unwrap();
    let error = probed.render(&[json!({"role": "critic", "content": "No."})]).unwrap_err();
    assert!(format!("{error:#}").contains("has no role `critic`"));
}

#[test]
fn the_parser_is_the_one_that_reads_the_templates_calls() {
    let calls = |call: &str| {
        template(&format!(
            "<{{{{ m.role }}}}>{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
        ))
    };
    let glm = calls(
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    );
    let deepseek = calls(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ c.function.name }}<｜tool▁sep｜>{{ c.function.arguments | tojson }}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    );
    let silent = template("<{{ m.role }}>{{ m.content }}");
    let with_token = || Hints { call_tokens: vec!["<|tool_call_start|>".into()], ..Hints::default() };
    let cases = [
        (glm.clone(), Hints::default(), Some("glm45")),
        (deepseek.replace(LIST_TOOLS, ""), Hints::default(), Some("deepseek_v31")),
        (
            calls("<tool_call>{{ c.function.name }}: {{ c.function.arguments | tojson }}</tool_call>"),
            with_token(),
            None,
        ),
        (
            template("<{{ m.role }}>{{ m.content }}<wrapper>CALLS")
                .replace("<wrapper>", "{% if m.tool_calls %}<wrapper>{% endif %}"),
            Hints::default(),
            None,
        ),
        (silent.clone(), Hints::default(), None),
        (silent.clone(), with_token(), Some("lfm2")),
        (format!("Answer with <|tool_call|> and a list. {silent}"), with_token(), Some("granite")),
    ];
    for (source, hints, parser) in cases {
        let probed = Probed::new(&source, hints).unwrap();
        assert_eq!((probed.parser(), probed.round_trips()), (parser, parser.is_some()), "{source}");
        assert!(probed.render(&[json!({"role": "user"})]).unwrap().contains("read"));
    }
    let hermes = Parser::Named(tokenmill_text::format::ToolFormat::named("hermes").unwrap());
    let named = Probed::new(&glm, Hints { tool_parser: hermes, ..Hints::default() }).unwrap();
    assert_eq!((named.parser(), named.profile.better_parser.as_deref()), (Some("hermes"), Some("glm45")));
}

#[test]
fn a_list_in_a_namespace_can_change() {
    let source = "{% set ns = namespace(ids=[]) %}{% for id in 'abc' %}{% set _ = ns.ids.append(id) %}{% endfor %}{{ ns.ids.pop(0) }}{{ ns.ids }}";
    assert_eq!(
        Probed::new(source, Hints::default()).unwrap().render(&[json!({"role": "user"})]).unwrap(),
        "a['b', 'c']"
    );
}

/// Prints a line for each template. A vocabulary is not at hand, so LFM2's token stands for all.
#[test]
#[ignore = "needs TOKENMILL_TEMPLATES, a folder of published templates"]
fn published_templates() {
    let folder = std::fs::read_dir(std::env::var_os("TOKENMILL_TEMPLATES").unwrap()).unwrap();
    let mut paths = Vec::from_iter(
        folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some_and(|kind| kind == "jinja")),
    );
    paths.sort();
    let (mut own, mut written, mut faults) = (0, 0, 0);
    for path in &paths {
        let name = path.file_stem().unwrap().to_string_lossy();
        let call_tokens = Vec::from_iter(name.starts_with("LFM").then(|| "<|tool_call_start|>".to_owned()));
        let probed = Probed::new(&std::fs::read_to_string(path).unwrap(), Hints { call_tokens, ..Hints::default() });
        let Ok(probed) = probed.inspect_err(|error| println!("{name}: {error:#}")) else { continue };
        let fault = probed.fault(false);
        println!("{name}: {:?} {} {fault:.700?}", probed.parser(), json!(probed.profile)["adaptations"]);
        assert_eq!(probed.round_trips(), probed.parser().is_some(), "{name}");
        for (index, (_, messages)) in twists().iter().enumerate() {
            if !probed.render(messages).is_ok_and(|prompt| prompt.contains("Kept.")) {
                println!("{name} loses or refuses twist {index}");
            }
        }
        *(if probed.profile.is_confirmed { &mut own } else { &mut written }) += usize::from(probed.parser().is_some());
        faults += usize::from(fault.is_some_and(|fault| fault.contains(": lost")));
    }
    println!(
        "Of {} templates, {own} write calls that are read back, and {written} have them written as text.",
        paths.len()
    );
    assert_eq!(faults, 0);
}
