//! The formats that models use. Where two read a template equally well, the earlier wins.

use std::sync::LazyLock;

use super::{Arguments, CallIds, Framing, ReasoningFormat, Syntax, ToolFormat};

pub fn tool_formats() -> &'static [ToolFormat] {
    static FORMATS: LazyLock<Vec<ToolFormat>> =
        LazyLock::new(|| [json_objects(), named_json(), tagged(), pythonic()].concat());
    &FORMATS
}

fn format(names: &str, syntaxes: impl Into<Vec<Syntax>>) -> ToolFormat {
    let names = names.split(' ').map(Into::into).collect();
    ToolFormat {
        names,
        syntaxes: syntaxes.into(),
        ids: CallIds::Any,
        ends_reasoning: false,
        framing: Framing::default(),
    }
}

fn ending_reasoning(format: ToolFormat) -> ToolFormat {
    ToolFormat { ends_reasoning: true, ..format }
}

fn framing(answer: &str, ignored: &[&str]) -> Framing {
    Framing { answer: answer.into(), ignored: ignored.iter().map(|&mark| mark.into()).collect() }
}

fn call(head: &str, arguments: Arguments, tail: &str) -> Syntax {
    Syntax { head: head.into(), arguments, tail: tail.into(), ..Syntax::default() }
}

/// A call that is `{"name": …, KEY: …}`.
fn object(key: &str, tail: &str) -> Syntax {
    call(&format!(r#"{{"name": "$NAME", "{key}": "#), Arguments::InObject { name_key: "name".into() }, tail)
}

impl Syntax {
    /// Each call starts with `open` and `lead`, and `gap` stands between two.
    fn each(self, open: &str, lead: &str, gap: &str) -> Self {
        self.run(open, lead, &format!("{gap}~{open}{lead}"), "")
    }

    fn run(self, open: &str, lead: &str, between: &str, close: &str) -> Self {
        Self { open: open.into(), lead: lead.into(), between: between.into(), close: close.into(), ..self }
    }

    /// The calls stand in brackets, with commas.
    fn list(self, open: &str, close: &str) -> Self {
        self.run(open, "~[~", "~, ", &format!("~]~{close}"))
    }

    fn bare(self) -> Self {
        Self { is_bare: true, ..self }
    }
}

/// Formats whose calls are JSON objects.
fn json_objects() -> Vec<ToolFormat> {
    let listed = |open, close| object("arguments", "").list(open, close);
    let llama = |open| object("parameters", "").run(open, "~", "~; ", "").bare();
    let mistral = |head| call(head, Arguments::Json, "").each("[TOOL_CALLS]", "~", "");
    let cohere = |head| call(head, Arguments::InObject { name_key: "tool_name".into() }, "");
    let gigachat = |open, lead| object("arguments", "").each(open, lead, "");
    vec![
        ending_reasoning(format(
            "hermes qwen3_json granite4",
            [object("arguments", "\n</tool_call>").each("<tool_call>", "\n", "\n")],
        )),
        ToolFormat {
            ids: CallIds::NineCharacters,
            ..format(
                "mistral",
                [
                    listed("[TOOL_CALLS]", ""),
                    mistral("$NAME[ARGS]"),
                    mistral("$NAME[CALL_ID]$ID[ARGS]"),
                    mistral("$NAME"),
                ],
            )
        },
        format("llama3_json llama4_json", [llama(""), llama("<|python_tag|>")]),
        format("granite", [listed("<|tool_call|>", ""), listed("<tool_call>", "")]),
        format("apriel jamba", [listed("<tool_calls>", "</tool_calls>")]),
        format("nemotron_json", [listed("<TOOLCALL>", "</TOOLCALL>")]),
        format("firefunction phi4_mini_json", [listed("functools", "")]),
        format(
            "gigachat3",
            [gigachat("<|function_call|>", "~"), gigachat("<|message_sep|>", "\n\nfunction call<|role_sep|>\n")],
        ),
        ToolFormat {
            framing: cohere_framing(),
            ..format(
                "cohere_command3 cohere_command4",
                [cohere(r#"{"tool_call_id": "$ID", "tool_name": "$NAME", "parameters": "#).run(
                    "<|START_ACTION|>",
                    "~[\n    ",
                    "~,\n    ",
                    "\n]~<|END_ACTION|>",
                )],
            )
        },
        format(
            "command_r",
            [cohere("{\n        \"tool_name\": \"$NAME\",\n        \"parameters\": ").run(
                "Action:",
                "\n```json\n[\n    ",
                "~,\n    ",
                "\n]~```",
            )],
        ),
    ]
}

/// Formats in which a name is followed by its arguments as JSON.
fn named_json() -> Vec<ToolFormat> {
    let json = |head, tail| call(head, Arguments::Json, tail);
    let deepseek = |call: Syntax, gap: &str| {
        let between = format!("{gap}<｜tool▁call▁begin｜>");
        [call.run("<｜tool▁calls▁begin｜>", "~<｜tool▁call▁begin｜>", &between, "~<｜tool▁calls▁end｜>")]
    };
    let harmony = |open, head| json(head, "").each(open, "", "<|end|><|start|>assistant");
    let functionary = json("$NAME\n", "").each(">>>", "", "");
    let gemma = call("call:$NAME", Arguments::Delimited { quote: "<|\"|>".into() }, "~<tool_call|>");
    vec![
        format("deepseek_v31", deepseek(json("$NAME<｜tool▁sep｜>", "~<｜tool▁call▁end｜>"), "~")),
        format(
            "deepseek_v3",
            deepseek(json("function<｜tool▁sep｜>$NAME\n```json\n", "\n```~<｜tool▁call▁end｜>"), "\n"),
        ),
        ToolFormat {
            ids: CallIds::Numbered,
            ..ending_reasoning(format(
                "kimi_k2",
                [json("~functions.$NAME:$ID~<|tool_call_argument_begin|>", "~<|tool_call_end|>").run(
                    "<|tool_calls_section_begin|>",
                    "~<|tool_call_begin|>",
                    "~<|tool_call_begin|>",
                    "~<|tool_calls_section_end|>",
                )],
            ))
        },
        ending_reasoning(format("gemma4", [gemma.each("<|tool_call>", "", "")])),
        ToolFormat {
            framing: harmony_framing(),
            ..format(
                "openai",
                [
                    harmony("<|channel|>commentary to=", "functions.$NAME$( <|constrain|>json)<|message|>"),
                    harmony("<|channel|>analysis to=", "functions.$NAME$( <|constrain|>json)<|message|>"),
                    harmony("to=functions.", "$NAME~<|channel|>$(commentary json)<|message|>"),
                    harmony("<|channel|>commentary to=", "$NAME$()<|message|>"),
                    harmony("<|channel|>analysis to=", "$NAME$()<|message|>"),
                ],
            )
        },
        format("apertus", [json(r#"{~"$NAME"~: "#, "~}").list("<|tools_prefix|>", "<|tools_suffix|>")]),
        format("functionary_v31", [json("$NAME>", "~</function>").each("<function=", "", "")]),
        ToolFormat {
            framing: framing("all\n", &[]),
            ..format("functionary_v32", [Syntax { open: String::new(), ..functionary.clone() }.bare(), functionary])
        },
    ]
}

/// Formats with a tag for each argument.
fn tagged() -> Vec<ToolFormat> {
    let tags = |key: &str, end: &str, is_padded| Arguments::Tags { key: key.into(), end: end.into(), is_padded };
    let function =
        |is_padded, tail| call("<function=$NAME>", tags("\n<parameter=$KEY>", "</parameter>", is_padded), tail);
    // Qwen3-Coder sometimes leaves the first tag out.
    let unopened = Syntax { head: "$NAME>".into(), ..function(true, "\n</function>") };
    let glm = |gap: &str| {
        let arguments = tags(&format!("{gap}<arg_key>$KEY</arg_key>{gap}<arg_value>"), "</arg_value>", false);
        call("$NAME", arguments, &format!("{gap}</tool_call>")).each("<tool_call>", "~", gap)
    };
    let invoke = |prefix: &str, attribute: &str, block: &str| {
        let key = format!("\n<{prefix}parameter name=\"$KEY\"{attribute}>");
        let arguments = tags(&key, &format!("</{prefix}parameter>"), false);
        let call = call(&format!("<{prefix}invoke name=\"$NAME\">"), arguments, &format!("\n</{prefix}invoke>"));
        [call.run(&format!("<{block}>"), "\n", "\n", &format!("\n</{block}>"))]
    };
    let dsml = |block| invoke("｜DSML｜", " string=\"$IS_STRING\"", block);
    vec![
        ending_reasoning(format(
            "qwen3_coder qwen3_xml step3p5",
            [
                function(true, "\n</function>\n</tool_call>").each("<tool_call>", "\n", "\n"),
                unopened.run("<function=", "", "\n<function=", "\n</tool_call>"),
            ],
        )),
        format("seed_oss", [function(false, "\n</function>\n</seed:tool_call>").each("<seed:tool_call>", "\n", "\n")]),
        ending_reasoning(format("glm45 glm47", [glm("\n"), glm("~")])),
        ending_reasoning(format("minimax_m2", invoke("", "", "minimax:tool_call"))),
        format("deepseek_v32", dsml("｜DSML｜function_calls")),
        format("deepseek_v4", dsml("｜DSML｜tool_calls")),
    ]
}

fn pythonic() -> Vec<ToolFormat> {
    let call = || call("$NAME(", Arguments::Keywords, "");
    vec![
        format("lfm2", [call().list("<|tool_call_start|>", "<|tool_call_end|>")]),
        format("olmo3", [call().run("<function_calls>", "~", "\n", "~</function_calls>")]),
        format(
            "pythonic llama4_pythonic",
            [call().list("", "").bare(), call().list("<|python_start|>", "<|python_end|>").bare()],
        ),
    ]
}

fn harmony_framing() -> Framing {
    let answer = "<|channel|>final<|message|>";
    let others = ["<|channel|>final <|constrain|>json<|message|>", "<|channel|>commentary<|message|>"];
    framing(answer, &[answer, others[0], others[1], "<|end|>", "<|start|>assistant"])
}

fn cohere_framing() -> Framing {
    framing("", &["<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"])
}

pub fn reasoning_formats() -> &'static [ReasoningFormat] {
    static FORMATS: LazyLock<Vec<ReasoningFormat>> = LazyLock::new(|| {
        let format = |names: &str, start: &str, end: &str| ReasoningFormat {
            names: names.split(' ').map(Into::into).collect(),
            start: start.into(),
            end: end.into(),
            ..ReasoningFormat::default()
        };
        let tagged = "think deepseek_v3 deepseek_v4 glm45 glm47 kimi_k2 minimax_m2 nemotron_v3 olmo3 step3 step3p5";
        vec![
            format(tagged, "<think>", "</think>"),
            ReasoningFormat { is_expected: true, ..format("qwen3 deepseek_r1", "<think>", "</think>") },
            ReasoningFormat {
                resume: "<|start|>assistant".into(),
                repeats: true,
                framing: harmony_framing(),
                ..format("openai_gptoss", "<|channel|>analysis<|message|>", "<|end|>")
            },
            format("gemma4", "<|channel>thought\n", "<channel|>"),
            format("mistral", "[THINK]", "[/THINK]"),
            format("seed_oss", "<seed:think>", "</seed:think>"),
            format("apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
            ReasoningFormat {
                framing: cohere_framing(),
                ..format("cohere_command3 cohere_command4", "<|START_THINKING|>", "<|END_THINKING|>")
            },
            ReasoningFormat {
                framing: framing("", &["[END FINAL RESPONSE]"]),
                ..format("apriel", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]")
            },
        ]
    });
    &FORMATS
}
