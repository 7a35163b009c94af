//! Structural tags: outputs built from fixed text, free text and constrained regions, in XGrammar's terms.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::lark::{ANY_TEXT, Writer, literal, one_of};
use super::values::unwritten_format;
use super::{Grammar, Whitespace};
use crate::format::ToolFormat;
use crate::schema;

/// Each tag is compared with each.
const MAX_TRIGGERS: usize = 1024;
const MAX_REPEATS: i64 = 1024;

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Region {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Value,
        /// `json`, or a model's way to write arguments.
        style: Option<String>,
    },
    QwenXmlParameter {
        json_schema: Value,
    },
    Grammar {
        grammar: String,
    },
    Regex {
        pattern: String,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
    },
    Sequence {
        elements: Vec<Region>,
    },
    Or {
        elements: Vec<Region>,
    },
    Optional {
        content: Box<Region>,
    },
    Star {
        content: Box<Region>,
    },
    Plus {
        content: Box<Region>,
    },
    Repeat {
        content: Box<Region>,
        min: i64,
        /// -1 is no limit.
        max: i64,
    },
    Tag(Tag),
    /// Free text, in which each trigger must go on to be one of the tags that start with it.
    TriggeredTags {
        triggers: Vec<String>,
        tags: Vec<Tag>,
        #[serde(default)]
        at_least_one: bool,
        #[serde(default)]
        stop_after_first: bool,
        #[serde(default)]
        excludes: Vec<String>,
    },
    TagsWithSeparator {
        tags: Vec<Tag>,
        separator: String,
        #[serde(default)]
        at_least_one: bool,
        #[serde(default)]
        stop_after_first: bool,
    },
}

#[derive(Clone, Debug, Deserialize)]
pub struct Tag {
    begin: String,
    content: Box<Region>,
    end: Ends,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Ends {
    One(String),
    Any(Vec<String>),
}

impl Tag {
    pub fn around_json(begin: String, json_schema: Value, end: String) -> Self {
        Self { begin, content: Region::JsonSchema { json_schema, style: None }.into(), end: Ends::One(end) }
    }
}

impl Region {
    pub fn triggered(triggers: Vec<String>, tags: Vec<Tag>) -> Self {
        Self::TriggeredTags { triggers, tags, at_least_one: false, stop_after_first: false, excludes: Vec::new() }
    }

    /// Whether it may end in free text, which would run on into whatever follows.
    fn is_open_ended(&self) -> bool {
        match self {
            Self::AnyText { .. } => true,
            Self::TriggeredTags { at_least_one, stop_after_first, .. } => !(*at_least_one && *stop_after_first),
            Self::Sequence { elements } => elements.last().is_some_and(Self::is_open_ended),
            Self::Or { elements } => elements.iter().any(Self::is_open_ended),
            Self::Optional { content }
            | Self::Star { content }
            | Self::Plus { content }
            | Self::Repeat { content, .. } => content.is_open_ended(),
            Self::Tag(tag) => matches!(&tag.end, Ends::One(end) if end.is_empty()) && tag.content.is_open_ended(),
            _ => false,
        }
    }

    /// The fixed text that it starts with, and the rest.
    fn split_start(&self) -> Option<(String, Self)> {
        match self {
            Self::ConstString { value } => Some((value.clone(), Self::ConstString { value: String::new() })),
            Self::Tag(tag) => Some((tag.begin.clone(), Self::Tag(Tag { begin: String::new(), ..tag.clone() }))),
            _ => None,
        }
        .filter(|(start, _)| !start.is_empty())
    }
}

impl Writer {
    /// The region, and then one of `ends` if there are any. Free text stops at the first of those.
    pub fn region(&mut self, region: &Region, ends: &[String]) -> Result<String> {
        self.check_size()?;
        let body = match region {
            Region::AnyText { excludes } => return Ok(self.free_text(excludes, ends)),
            Region::Sequence { elements } => return self.sequence(elements, ends),
            Region::Or { elements } => {
                ensure!(!elements.is_empty(), "an `or` has no elements");
                return Ok(one_of(
                    elements.iter().map(|element| self.region(element, ends)).collect::<Result<Vec<_>>>()?,
                ));
            }
            Region::Optional { content } => return Ok(one_of([self.region(content, ends)?, any_end(ends)])),
            Region::TriggeredTags { .. } => return self.triggered(region, ends),
            _ if region.is_open_ended() && !(ends.is_empty() && matches!(region, Region::Tag(_))) => bail!(RUNS_ON),
            Region::ConstString { value } => literal(value),
            Region::JsonSchema { json_schema, style } => {
                self.tag_schema(json_schema, style.as_deref().unwrap_or("json"))?
            }
            Region::QwenXmlParameter { json_schema } => self.tag_schema(json_schema, "qwen_xml")?,
            Region::Grammar { grammar } => self.expression(&Grammar::Source(grammar.clone()))?,
            Region::Regex { pattern } => {
                let regex = self.expression(&Grammar::Regex(pattern.clone()))?;
                // On its own it would read on through an end that it can match.
                let attributes = if ends.is_empty() || ends.contains(&String::new()) { "" } else { "[lazy]" };
                return Ok(self.rule(attributes, format!("{regex} {}", any_end(ends))));
            }
            Region::Star { content } => format!("({})*", self.region(content, &[])?),
            Region::Plus { content } => format!("({})+", self.region(content, &[])?),
            Region::Repeat { content, min, max } => {
                let is_valid =
                    (0..=MAX_REPEATS).contains(min) && (*max == -1 || (*min.max(&1)..=MAX_REPEATS).contains(max));
                ensure!(is_valid, "a `repeat` needs a `min` and a `max` that ascend, up to {MAX_REPEATS}");
                format!(
                    "({}){{{min},{}}}",
                    self.region(content, &[])?,
                    if *max == -1 { String::new() } else { max.to_string() }
                )
            }
            Region::Tag(tag) => format!("{} {}", literal(&tag.begin), self.after_begin(tag)?),
            Region::TagsWithSeparator { tags, separator, at_least_one, stop_after_first } => {
                let options = self.tag_options(tags.iter().map(|tag| (tag.begin.as_str(), tag)))?;
                // The separator joins each beginning, so that the lexer can tell it from an end that starts alike.
                let [tag, later] = ["", separator].map(|before| self.any_tag(before, &options));
                let more = if *stop_after_first { String::new() } else { format!("{later}*") };
                format!("({tag} {more}){}", if *at_least_one { "" } else { "?" })
            }
        };
        Ok(self.rule("", format!("{body} {}", any_end(ends))))
    }

    fn free_text(&mut self, excludes: &[String], ends: &[String]) -> String {
        let excludes = Vec::from_iter(excludes.iter().filter(|text| !text.is_empty()).map(|text| literal(text)));
        let text = match excludes.is_empty() {
            true => ANY_TEXT.to_owned(),
            false => format!("({ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT}))", one_of(excludes)),
        };
        match ends.is_empty() {
            true => format!("{}?", self.terminal(format!("{text} & /(?s:.+)/"))),
            false => self.rule("[lazy]", format!("{text} {}", any_end(ends))),
        }
    }

    fn sequence(&mut self, elements: &[Region], ends: &[String]) -> Result<String> {
        let mut written = Vec::new();
        let mut rest = None;
        for (index, element) in elements.iter().enumerate() {
            let element = rest.take().unwrap_or_else(|| element.clone());
            let own_ends = match elements.get(index + 1) {
                None => ends.to_vec(),
                Some(next)
                    if (element.is_open_ended() || matches!(element, Region::Regex { .. }))
                        && let Some((start, after)) = next.split_start() =>
                {
                    rest = Some(after);
                    vec![start]
                }
                Some(_) if element.is_open_ended() => bail!(RUNS_ON),
                Some(_) => Vec::new(),
            };
            written.push(self.region(&element, &own_ends)?);
        }
        Ok(if written.is_empty() { any_end(ends) } else { self.rule("", written.join(" ")) })
    }

    fn after_begin(&mut self, tag: &Tag) -> Result<String> {
        match &tag.end {
            Ends::One(end) if end.is_empty() => self.region(&tag.content, &[]),
            Ends::One(end) => self.region(&tag.content, std::slice::from_ref(end)),
            Ends::Any(ends) => self.region(&tag.content, ends),
        }
    }

    /// Each tag comes with what is still to be written of its beginning.
    fn tag_options<'a>(&mut self, tags: impl Iterator<Item = (&'a str, &'a Tag)>) -> Result<Vec<(&'a str, String)>> {
        let options = tags.map(|(begin, tag)| Ok((begin, self.after_begin(tag)?))).collect::<Result<Vec<_>>>()?;
        ensure!(!options.is_empty(), "it needs tags");
        Ok(options)
    }

    fn any_tag(&mut self, before: &str, options: &[(&str, String)]) -> String {
        let begins = Vec::from_iter(options.iter().map(|(begin, _)| format!("{before}{begin}")));
        self.by_name(&Vec::from_iter(begins.iter().zip(options).map(|(begin, (_, rest))| (&**begin, &**rest))))
    }

    fn triggered(&mut self, region: &Region, ends: &[String]) -> Result<String> {
        let Region::TriggeredTags { triggers, tags, at_least_one, stop_after_first, excludes } = region else {
            unreachable!("the caller matched it")
        };
        ensure!(!tags.is_empty() && !triggers.iter().any(String::is_empty), "it needs tags, and no empty trigger");
        ensure!(triggers.len() <= MAX_TRIGGERS, "it may have at most {MAX_TRIGGERS} triggers");
        let mut by_trigger = BTreeMap::<_, Vec<_>>::new();
        for tag in tags {
            let found = triggers.iter().find_map(|trigger| Some((trigger, tag.begin.strip_prefix(trigger)?)));
            let (trigger, name) = found.with_context(|| format!("the tag `{}` starts with no trigger", tag.begin))?;
            by_trigger.entry(trigger).or_default().push((name, tag));
        }
        let mut at_once = Vec::new();
        let mut after_text = Vec::new();
        for (trigger, tags) in by_trigger {
            let options = self.tag_options(tags.into_iter())?;
            let tag = self.any_tag("", &options);
            at_once.push(format!("{} {tag}", literal(trigger)));
            after_text.push(format!("{} {tag}", self.free_text(excludes, std::slice::from_ref(trigger))));
        }
        let first = one_of(at_once);
        let later = one_of(after_text);
        let text = self.free_text(excludes, ends);
        Ok(match (at_least_one, stop_after_first) {
            (true, true) => format!("({first} {})", any_end(ends)),
            (true, false) => format!("({first} {later}* {text})"),
            (false, true) => format!("({later} {} | {text})", any_end(ends)),
            (false, false) => format!("({later}* {text})"),
        })
    }

    /// Nothing checks a region afterwards, so the grammar must hold all of its schema.
    fn tag_schema(&mut self, given: &Value, style: &str) -> Result<String> {
        let mut relaxed = if given == true { serde_json::json!({}) } else { given.clone() };
        ensure!(relaxed.is_object(), "a JSON schema must be an object");
        if let Some(keyword) =
            schema::relax(&mut relaxed).filter(|keyword| !schema::APPROXIMATE.contains(keyword) || style != "json")
        {
            bail!("a schema in a structural tag cannot have this `{keyword}`");
        }
        let parser = match style {
            "json" => return self.exact_json(relaxed, &Whitespace::Bounded, false),
            "qwen_xml" => "qwen3_coder",
            "minimax_xml" => "minimax_m2",
            "deepseek_xml" => "deepseek_v32",
            "glm_xml" => "glm45",
            other => {
                bail!("the style `{other}` is not supported; json, qwen_xml, minimax_xml, deepseek_xml and glm_xml are")
            }
        };
        if let Some(format) = unwritten_format(&mut relaxed) {
            bail!("a schema in this style cannot have the format {format}");
        }
        let mut style = ToolFormat::named(parser).expect("it is built in").syntaxes.swap_remove(0).arguments;
        // The tag around the arguments may have the line break before the first, so each is optional.
        if let crate::format::Arguments::Tags { key, .. } = &mut style {
            key.0.remove(0);
        }
        self.before_key = r"/\n?/";
        let arguments = self.arguments(&style, &relaxed);
        self.before_key = "";
        arguments
    }
}

const RUNS_ON: &str = "free text must be last, or right before fixed text or a tag";

fn any_end(ends: &[String]) -> String {
    if ends.is_empty() { literal("") } else { one_of(ends.iter().map(|end| literal(end))) }
}
