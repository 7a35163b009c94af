//! The three spellings of structured output, as one grammar.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_engine::Constraint;
use tokenmill_text::format::{OutputFormat, Thinking};
use tokenmill_text::grammar;
use tokenmill_text::grammar::{Grammar, Region, Tag, TooCostly, Whitespace};
use tokenmill_text::sandbox::Busy;

use super::{Job, Service};
use crate::error::{ApiError, ApiResult, blame, require};
use crate::lenient;

/// What a usual grammar leaves mapped. It lies in pages of its compiler's thread, which no other thread fills.
const COMPILER_BYTES: usize = 8 << 20;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Structure {
    pub response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    /// As `structured_outputs.json`.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
    structural_tag: Option<Value>,
}

/// Exactly one constraint, and options for JSON.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StructuredOutputs {
    /// A JSON schema, or a string that holds one.
    pub json: Option<Value>,
    pub json_object: bool,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    /// GBNF or Lark.
    pub grammar: Option<String>,
    /// `format`, or `structures` and `triggers`, as in `response_format`.
    pub structural_tag: Option<Value>,
    pub whitespace_pattern: Option<String>,
    pub disable_any_whitespace: bool,
    pub disable_additional_properties: bool,
}

#[derive(Clone, Deserialize, JsonSchema)]
pub struct ResponseFormat {
    #[serde(rename = "type")]
    kind: FormatKind,
    json_schema: Option<NamedSchema>,
    /// Where the Responses and Messages APIs put the schema.
    schema: Option<Value>,
    structures: Option<Value>,
    triggers: Option<Value>,
    format: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
    StructuralTag,
}

#[derive(Clone, Deserialize, JsonSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

#[derive(Deserialize)]
struct TaggedRegion {
    begin: String,
    schema: Value,
    end: String,
}

/// A grammar, and the field that it came from.
pub type RequestedGrammar = (&'static str, Grammar);

impl Structure {
    pub fn of_format(response_format: Option<ResponseFormat>) -> Self {
        Self { response_format, ..Self::default() }
    }

    pub fn of(structured_outputs: Option<StructuredOutputs>) -> Self {
        Self { structured_outputs, ..Self::default() }
    }

    pub fn requested(self, service: &Service) -> ApiResult<Option<RequestedGrammar>> {
        let given = self.structured_outputs.is_some();
        let new = self.structured_outputs.unwrap_or_default();
        let whitespace = match new.whitespace_pattern.or(self.guided_whitespace_pattern) {
            Some(pattern) => Whitespace::Pattern(pattern),
            None if new.disable_any_whitespace || service.options.fixed_json_whitespace => Whitespace::Fixed,
            None => Whitespace::Bounded,
        };
        let json = |param, schema| {
            let mut schema = unquote(param, schema)?;
            if new.disable_additional_properties {
                close_objects(&mut schema);
            }
            Ok(Grammar::Json(grammar::JsonSchema { schema, whitespace: whitespace.clone() }))
        };
        let any_object = || json!({"type": "object"});
        let format = self.response_format.and_then(|format| match format.kind {
            FormatKind::Text => None,
            FormatKind::JsonObject => Some(json("response_format", any_object())),
            FormatKind::JsonSchema => Some(match format.json_schema.and_then(|named| named.schema).or(format.schema) {
                Some(schema) => json("response_format", schema),
                None => Err(ApiError::malformed("response_format", "the type `json_schema` needs a schema")),
            }),
            FormatKind::StructuralTag => {
                let ResponseFormat { structures, triggers, format, .. } = format;
                Some(tagged(
                    "response_format",
                    json!({"structures": structures, "triggers": triggers, "format": format}),
                ))
            }
        });

        const NEW: &str = "structured_outputs";
        let candidates: [(_, Option<ApiResult<_>>); _] = [
            (NEW, new.json.map(|schema| json(NEW, schema))),
            (NEW, new.json_object.then(|| json(NEW, any_object()))),
            (NEW, new.regex.map(|pattern| Ok(Grammar::Regex(pattern)))),
            (NEW, new.choice.map(|choices| Ok(Grammar::Choice(choices)))),
            (NEW, new.grammar.map(|source| Ok(Grammar::Source(source)))),
            (NEW, new.structural_tag.map(|tags| tagged(NEW, tags))),
            ("response_format", format),
            ("guided_json", self.guided_json.map(|schema| json("guided_json", schema))),
            ("guided_regex", self.guided_regex.map(|pattern| Ok(Grammar::Regex(pattern)))),
            ("guided_choice", self.guided_choice.map(|choices| Ok(Grammar::Choice(choices)))),
            ("guided_grammar", self.guided_grammar.map(|source| Ok(Grammar::Source(source)))),
            ("structural_tag", self.structural_tag.map(|tags| tagged("structural_tag", tags))),
        ];
        let mut found = candidates.into_iter().filter_map(|(param, grammar)| Some((param, grammar?)));
        let Some((param, grammar)) = found.next() else {
            let message =
                "structured_outputs needs one of json, json_object, regex, choice, grammar and structural_tag.";
            return require(!given, NEW, message).map(|()| None);
        };
        if let Some((other, _)) = found.next() {
            let message = format!("Only one output constraint may be given, and `{other}` adds one to `{param}`.");
            return Err(ApiError::invalid(other, message));
        }
        Ok(Some((param, grammar?)))
    }
}

/// JSON, which may have been sent inside a string.
fn unquote(param: &str, value: Value) -> ApiResult<Value> {
    let Value::String(text) = value else { return Ok(value) };
    lenient::parse_inner(param, &text)
}

/// Forbids further keys wherever a schema lists an object's keys and says nothing of others.
fn close_objects(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    // A part of an `allOf` must allow the keys of the other parts.
    let conjuncts = keywords.get_mut("allOf").map(Value::take);
    tokenmill_text::schema::for_subschemas(keywords, &mut close_objects);
    keywords.extend(conjuncts.map(|conjuncts| ("allOf".into(), conjuncts)));
    if keywords.contains_key("properties") {
        keywords.entry("additionalProperties").or_insert(false.into());
    }
}

fn tagged(param: &str, spec: Value) -> ApiResult<Grammar> {
    let spec = unquote(param, spec)?;
    if !spec["format"].is_null() {
        let place = format!("{param}.format");
        return Region::deserialize(&spec["format"])
            .map(Grammar::Tagged)
            .map_err(|error| ApiError::malformed(&place, format!("{:.300}", error.to_string())));
    }
    require(!spec["structures"].is_null(), param, "A structural tag needs `format`, or `structures` and `triggers`.")?;
    let regions: Vec<TaggedRegion> = lenient::read(&format!("{param}.structures"), &spec["structures"])?;
    let tags = regions.into_iter().map(|TaggedRegion { begin, schema, end }| Tag::around_json(begin, schema, end));
    Ok(Grammar::Tagged(Region::triggered(
        lenient::read(&format!("{param}.triggers"), &spec["triggers"])?,
        tags.collect(),
    )))
}

impl Job {
    /// Holds the output to a grammar, and checks afterwards what of a schema that cannot enforce.
    pub(super) fn hold_to(
        &mut self,
        service: &Service,
        requested: &RequestedGrammar,
        thinking: Thinking,
    ) -> ApiResult<()> {
        self.constraint = Some(service.try_to_constrain(self, requested, thinking)??);
        match requested {
            (param, Grammar::Json(json)) => self.checks.add_answer(param, &json.schema),
            _ => Ok(()),
        }
    }
}

impl Service {
    /// The inner error is for a grammar that is not supported, and the outer for any other cause.
    pub(super) fn try_to_constrain(
        &self,
        job: &Job,
        (param, grammar): &RequestedGrammar,
        thinking: Thinking,
    ) -> ApiResult<ApiResult<Box<dyn Constraint>>> {
        job.check(self)?;
        let text = self.text(param)?;
        let mut format = OutputFormat::clone(&text.chat().map_err(blame(param))?.output);
        if !job.starts_a_turn {
            format.drop_framing();
        }
        let _reserved = tokenmill_memory::reserve_unless_small(COMPILER_BYTES, "compiling a grammar")?;
        let compiler = text.compiler(self.generator()?.info());
        let refuse = |error: anyhow::Error| blame(param)(error.context(format!("`{param}` cannot be used")));
        match compiler.and_then(|compiler| compiler.compile(grammar, &format, thinking, job.choices())) {
            Err(error) if error.is::<TooCostly>() || error.is::<Busy>() => Err(refuse(error)),
            compiled => Ok(compiled.map_err(refuse)),
        }
    }
}
