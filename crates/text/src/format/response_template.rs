//! A model's own description of its output, `response_template` in `tokenizer_config.json`, as our formats.

use anyhow::{Context, Result, bail, ensure};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::Value;

use super::{Arguments, CallIds, Framing, OutputFormat, Pattern, Piece, ReasoningFormat, Syntax, ToolFormat};

pub struct ResponseTemplate(pub Value);

impl ResponseTemplate {
    /// vLLM's name for both parsers.
    pub const NAME: &str = "hf";

    /// The error says what in it the parser cannot do.
    pub fn format(&self) -> Result<OutputFormat> {
        let fields = &self.0["fields"];
        let find = |names: &[&str]| names.iter().find_map(|name| fields.get(name));
        let answer = find(&["content"]).map(|field| edge(field, "open")).transpose()?.unwrap_or_default();
        let closers = match &fields["content"]["close"] {
            Value::Array(marks) => marks.iter().filter_map(Value::as_str).map(Into::into).collect(),
            mark => mark.as_str().map(Into::into).into_iter().collect(),
        };
        let framing = Framing { answer: answer.text(), ignored: closers };
        let reasoning = |field| {
            let [start, end] = [edge(field, "open")?.text(), edge(field, "close")?.text()];
            ensure!(!start.trim().is_empty() && !end.is_empty(), "reasoning needs marks at both ends");
            let names = vec![Self::NAME.into()];
            Ok(ReasoningFormat { names, start, end, framing: framing.clone(), ..ReasoningFormat::default() })
        };
        let tools = |field| {
            let syntaxes = vec![syntax(field).context("in `tool_calls`")?];
            let names = vec![Self::NAME.into()];
            anyhow::Ok(ToolFormat {
                names,
                syntaxes,
                ids: CallIds::Any,
                ends_reasoning: false,
                framing: framing.clone(),
            })
        };
        Ok(OutputFormat {
            tools: find(&["tool_calls"]).map(tools).transpose()?,
            reasoning: find(&["reasoning_content", "reasoning", "thinking"]).map(reasoning).transpose()?,
        })
    }
}

/// A field's `open` or `close`, without whitespace before it. Of a list, the first counts.
fn edge(field: &Value, side: &str) -> Result<Pattern> {
    let mut pattern = Pattern::default();
    if let Some(text) = field[side].as_str().or(field[side][0].as_str()) {
        for letter in text.chars() {
            pattern.push(letter.into());
        }
    } else if let Some(regex) = field[format!("{side}_pattern")].as_str() {
        append(&mut pattern, &regex_syntax::parse(regex)?).with_context(|| format!("cannot follow `{regex}`"))?;
    }
    pattern.0.drain(..usize::from(matches!(pattern.0.first(), Some(Piece::Space(_)))));
    Ok(pattern)
}

fn append(pattern: &mut Pattern, regex: &Hir) -> Result<()> {
    let is_space = |regex: &Hir| match regex.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().all(|range| range.start().is_whitespace() && range.end().is_whitespace())
        }
        HirKind::Literal(text) => text.0.trim_ascii().is_empty(),
        _ => false,
    };
    match regex.kind() {
        HirKind::Empty => {}
        HirKind::Literal(text) => str::from_utf8(&text.0)?.chars().for_each(|letter| pattern.push(letter.into())),
        HirKind::Concat(parts) => parts.iter().try_for_each(|part| append(pattern, part))?,
        HirKind::Repetition(repeated) if is_space(&repeated.sub) => {
            pattern.push(Piece::Space(" ".repeat(repeated.min.min(1) as usize)));
        }
        HirKind::Capture(group) => match group.name.as_deref() {
            Some("name") => pattern.push(Piece::Name),
            Some("key") => pattern.push(Piece::Key),
            Some("value") => pattern.0.push(VALUE),
            Some(_) => pattern.push(Piece::Id),
            None => append(pattern, &group.sub)?,
        },
        _ => bail!("it has more than text, whitespace and named groups"),
    }
    Ok(())
}

/// Stands for an argument's value in a `tag_pattern`.
const VALUE: Piece = Piece::Any(String::new());

fn syntax(field: &Value) -> Result<Syntax> {
    let mut opening = edge(field, "open")?;
    let closing = edge(field, "close")?;
    let between = Pattern([&[Piece::Space(String::new())], &opening.0[..]].concat());
    let Some(Piece::Word(open)) = opening.0.drain(..opening.0.len().min(1)).next() else {
        bail!("a call must open with fixed text")
    };
    let after_space = |pattern: &Pattern| Pattern([&[Piece::Space(String::new())], &pattern.0[..]].concat());
    let options = &field["content_args"];
    let is_named = opening.0.contains(&Piece::Name);
    // What stands before the name is the same in every call.
    let head = Pattern(
        opening.0.split_off(opening.0.iter().position(|piece| piece.text().is_none()).unwrap_or(opening.0.len())),
    );
    let between = Pattern(between.0[..2 + opening.0.len()].to_vec());
    let each = Syntax { open, lead: opening, head, tail: after_space(&closing), between, ..Syntax::default() };
    let list = |head: Pattern, arguments| {
        let lead = Pattern([each.lead.0.clone(), Pattern::from("~[~").0].concat());
        let close = Pattern([Pattern::from("~]~").0, closing.0.clone()].concat());
        Syntax { lead, head, arguments, tail: Pattern::default(), between: "~, ".into(), close, ..each.clone() }
    };
    Ok(match field["content"].as_str().unwrap_or("text") {
        "json" if is_named => match options["string_delims"][0][0].as_str().filter(|quote| !quote.is_empty()) {
            Some(quote) => Syntax { arguments: Arguments::Delimited { quote: quote.into() }, ..each },
            None => each,
        },
        "json" => {
            let key = |name: &'static str| {
                let path = field["transform"]["function"][name].as_str().unwrap_or(name);
                path.trim_matches(['{', '}']).trim_start_matches("content.")
            };
            let head = format!(r#"{{"{}": "$NAME", "{}": "#, key("name"), key("arguments"));
            ensure!(
                matches!(key("arguments"), "arguments" | "parameters" | "args"),
                "its arguments have an unknown key"
            );
            let arguments = Arguments::InObject { name_key: key("name").into() };
            match field["transform_each"] == true {
                true => list(head.as_str().into(), arguments),
                false => Syntax {
                    head: head.as_str().into(),
                    arguments,
                    lead: Pattern([each.lead.0.clone(), Pattern::from("~").0].concat()),
                    ..each
                },
            }
        }
        "python-call-list" => list("$NAME(".into(), Arguments::Keywords),
        "xml-inline" if is_named => Syntax { arguments: tags(options)?, ..each },
        other => bail!("calls with `{other}` content are not supported"),
    })
}

fn tags(options: &Value) -> Result<Arguments> {
    let mut tag = Pattern::from("~");
    append(&mut tag, &regex_syntax::parse(options["tag_pattern"].as_str().context("`tag_pattern` is missing")?)?)?;
    let at = tag.0.iter().position(|piece| *piece == VALUE).context("`tag_pattern` has no value")?;
    let end = Pattern(tag.0.split_off(at)).text().trim().to_owned();
    let is_padded = tag.0.pop_if(|piece| matches!(piece, Piece::Space(_))).is_some();
    ensure!(!end.is_empty() && tag.0.contains(&Piece::Key), "`tag_pattern` needs a key, and text after the value");
    Ok(Arguments::Tags { key: tag, end, is_padded })
}
