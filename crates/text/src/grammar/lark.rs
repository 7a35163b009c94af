//! Writes grammars in llguidance's dialect of Lark.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Grammar, JsonSchema, MAX_GRAMMAR_BYTES, Whitespace};
use crate::format::{OutputFormat, ReasoningFormat, Thinking};
use crate::schema;

/// The parser tracks each alternative of a rule, and gives up at 2,000.
const MAX_ALTERNATIVES: usize = 256;
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
const BOUNDED_WHITESPACE: &str = r"[ \t\n\r]{1,24}";

/// Named grammars that refer to each other. The first is the root, and the others are users' own, in Lark or GBNF.
pub(super) fn sources(grammar: &Grammar, format: &OutputFormat, thinking: Thinking) -> Result<Vec<(String, String)>> {
    let reasoning = format.reasoning.as_ref().filter(|_| thinking != Thinking::Closed);
    let may_think = reasoning.filter(|_| thinking == Thinking::Possible).map(|format| format.start.clone());
    let mut writer = Writer { format: format.clone(), may_think, ..Writer::default() };
    let answer = writer.answer(grammar)?;
    let start = match reasoning {
        None => answer,
        Some(format) if thinking == Thinking::Open => writer.after_reasoning(format, &answer),
        Some(format) => format!("{} {} | {answer}", literal(&format.start), writer.after_reasoning(format, &answer)),
    };
    writer.grammars.insert(0, ("root".into(), format!("start: {start}\n{}", writer.rules.join("\n"))));
    Ok(writer.grammars)
}

pub(super) fn literal(text: &str) -> String {
    // Lark takes JSON's strings, but not a raw DEL.
    Value::from(text).to_string().replace('\x7F', "\\u007F")
}

pub(super) fn one_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}

#[derive(Default)]
pub(super) struct Writer {
    pub format: OutputFormat,
    rules: Vec<String>,
    /// Each rule's name by its definition. Tools often share a schema, and the parser has only 65,000 symbols.
    names: HashMap<String, String>,
    /// Of the rules so far. Schemas may each repeat a tool's definitions.
    bytes: usize,
    grammars: Vec<(String, String)>,
    /// The opening tag of reasoning, if the output may start with it.
    pub may_think: Option<String>,
    /// The opening of calls at which the parser ends reasoning, and what must follow it.
    pub ending_call: Option<(String, String)>,
    /// What may stand before each key of arguments in tags.
    pub before_key: &'static str,
    /// Rules that a recursive schema may refer to before they are written, by the schema's address.
    pub declared: HashMap<usize, String>,
    declarations: usize,
}

impl Writer {
    fn define(&mut self, kind: &str, definition: String) -> String {
        let name = self.names.entry(format!("{kind}{definition}")).or_insert_with(|| {
            let name = format!("{kind}{}", self.rules.len());
            self.bytes += definition.len();
            self.rules.push(format!("{name}{definition}"));
            name
        });
        name.clone()
    }

    /// A name for a rule that is written later.
    pub fn declare(&mut self) -> String {
        self.declarations += 1;
        format!("later{}", self.declarations)
    }

    /// Writes a rule that was declared by this name.
    pub fn complete(&mut self, name: &str, body: &str) {
        self.bytes += body.len();
        self.rules.push(format!("{name}: {body}"));
    }

    pub fn check_size(&self) -> Result<()> {
        ensure!(self.bytes <= MAX_GRAMMAR_BYTES, "its grammar may have at most {MAX_GRAMMAR_BYTES} bytes");
        Ok(())
    }

    pub fn rule(&mut self, attributes: &str, body: String) -> String {
        self.define("rule", format!("{attributes}: {body}"))
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.define("TEXT", format!(": {body}"))
    }

    /// As one terminal, which counts as one alternative.
    pub fn any_of(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        self.terminal(one_of(texts.into_iter().map(|text| literal(text.as_ref()))))
    }

    /// Any one of the names, and then the expression that is paired with it.
    pub fn by_name(&mut self, pairs: &[(&str, &str)]) -> String {
        let mut by_expression = BTreeMap::<_, Vec<_>>::new();
        for &(name, expression) in pairs {
            by_expression.entry((expression, name.is_empty())).or_default().push(name);
        }
        let mut options = Vec::new();
        if by_expression.len() <= MAX_ALTERNATIVES {
            for ((expression, is_nameless), names) in by_expression {
                let name = if is_nameless { String::new() } else { self.any_of(names) };
                options.push(format!("{name} {expression}"));
            }
            return self.rule("", one_of(options));
        }

        // Too many for one rule: branch where the names first differ.
        let shared = |a: &str, b: &str| a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
        let common = pairs.iter().map(|pair| shared(pair.0, pairs[0].0)).min().unwrap_or(0);
        let mut branches = BTreeMap::<_, Vec<_>>::new();
        for &(name, expression) in pairs {
            let (start, rest) = name.split_at(name.char_indices().nth(common + 1).map_or(name.len(), |next| next.0));
            branches.entry(start).or_default().push((rest, expression));
        }
        for (start, rest) in branches {
            match start {
                "" => options.extend(rest.iter().map(|pair| pair.1.to_owned())),
                _ => options.push(format!("{} {}", literal(start), self.by_name(&rest))),
            }
        }
        self.rule("", one_of(options))
    }

    /// Any text up to and including the first `marker`.
    pub fn text_through(&mut self, marker: &str) -> String {
        self.rule("[lazy]", format!("{ANY_TEXT} {}", literal(marker)))
    }

    fn after_reasoning(&mut self, format: &ReasoningFormat, answer: &str) -> String {
        let mut ends = vec![format!("{} {} {answer}", self.text_through(&format.end), literal(&format.resume))];
        if let Some((opening, calls)) = self.ending_call.clone() {
            ends.push(format!("{} {calls}", self.text_through(&opening)));
        }
        one_of(ends)
    }

    /// All that follows the reasoning.
    fn answer(&mut self, grammar: &Grammar) -> Result<String> {
        Ok(match grammar {
            Grammar::Calls(calls) => self.calls(calls)?,
            Grammar::Either(both) => one_of([self.answer(&both[0])?, self.answer(&both[1])?]),
            // A structural tag spells out the model's own marks.
            Grammar::Tagged(_) => self.expression(grammar)?,
            _ => format!("{} {}", literal(self.format.answer_start()), self.expression(grammar)?),
        })
    }

    pub fn expression(&mut self, grammar: &Grammar) -> Result<String> {
        Ok(match grammar {
            Grammar::Json(JsonSchema { schema, whitespace }) => self.json(schema, whitespace)?,
            Grammar::Regex(pattern) => format!("/{}/", llguidance::regex_to_lark(pattern, "")),
            Grammar::Choice(choices) => {
                ensure!(!choices.is_empty(), "there is nothing to choose from");
                self.any_of(choices)
            }
            Grammar::Source(source) => {
                let name = format!("given{}", self.grammars.len());
                self.grammars.push((name.clone(), source.clone()));
                format!("@{name}")
            }
            Grammar::Tagged(region) => self.region(region, &[])?,
            Grammar::Calls(_) | Grammar::Either(_) => self.answer(grammar)?,
        })
    }

    /// It enforces what it can of the schema, and the caller checks the rest.
    pub fn json(&mut self, schema: &Value, whitespace: &Whitespace) -> Result<String> {
        let mut schema = if schema == true { json!({}) } else { schema.clone() };
        ensure!(schema.is_object(), "a JSON schema must be an object");
        schema::relax(&mut schema);
        self.exact_json(schema, whitespace, true)
    }

    pub fn exact_json(&mut self, mut schema: Value, whitespace: &Whitespace, one_of_is_any_of: bool) -> Result<String> {
        schema::respell_numbers(&mut schema);
        schema::escape_references(&mut schema);
        schema["x-guidance"] = match whitespace {
            Whitespace::Bounded => json!({"whitespace_pattern": BOUNDED_WHITESPACE}),
            Whitespace::Fixed => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
            Whitespace::Pattern(pattern) => json!({"whitespace_pattern": pattern}),
        };
        schema["x-guidance"]["coerce_one_of"] = one_of_is_any_of.into();
        let rule = self.rule("", format!("%json {schema}"));
        self.check_size().map(|()| rule)
    }
}
