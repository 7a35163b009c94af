//! The grammar of a tool's arguments. JSON is llguidance's work, and other notations are built here from the schema.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Whitespace;
use super::lark::{ANY_TEXT, Writer, literal, one_of};
use crate::format::{Arguments, Piece, write_value};
use crate::schema::{Schema, Types, for_subschemas, relax};

/// A key that the schema does not list.
const FREE_KEY: &str = "/[A-Za-z_][A-Za-z0-9_]{0,63}/";
/// The same in [`Arguments::Delimited`], where it is also a key of any nested dictionary.
const FREE_DELIMITED_KEY: &str = r#"/[^\s\x00-\x1F"'<>(){}\[\],:][^\x00-\x1F"'<>(){}\[\],:]{0,63}/"#;
/// Of schemas inside each other, through references too.
const MAX_DEPTH: usize = 100;
/// An array's length is checked afterwards beyond this.
const MAX_COUNTED_ITEMS: u64 = 256;
/// The formats whose syntax is short. The others are checked afterwards.
const FORMATS: [(&str, &str); 4] = [
    ("date", "DATE"),
    ("time", "TIME"),
    ("date-time", "DATETTIME"),
    ("uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
];
const DATE: &str = "[0-9]{4}-((0[13578]|1[02])-31|(0[13-9]|1[0-2])-30|(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]))";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
/// JSON's words, each with Python's.
const WORDS: [(Types, Value, &str); 3] = [
    (Types::BOOLEAN, Value::Bool(true), "True"),
    (Types::BOOLEAN, Value::Bool(false), "False"),
    (Types::NULL, Value::Null, "None"),
];

enum Key<'a> {
    Listed(&'a str),
    /// Any that this terminal matches.
    Free(String),
}

impl Writer {
    pub fn arguments(&mut self, style: &Arguments, parameters: &Value) -> Result<String> {
        let mut relaxed = parameters.clone();
        relax(&mut relaxed);
        // Arguments are an object, whether or not their schema says so.
        if let Some(keywords) = relaxed.as_object_mut() {
            keywords.entry("type").or_insert("object".into());
        }
        let schema = Schema::new(&relaxed);
        self.declared.clear();
        Ok(match style {
            Arguments::Json => self.json(&relaxed, &Whitespace::Fixed)?,
            Arguments::InObject { .. } => format!(r#"{} "}}""#, self.json(&relaxed, &Whitespace::Fixed)?),
            Arguments::Delimited { .. } => format!(r#""{{" {} "}}""#, self.fields(style, schema, 0)?),
            Arguments::Keywords => format!(r#"{} ")""#, self.fields(style, schema, 0)?),
            Arguments::Tags { .. } => self.fields(style, schema, 0)?,
        })
    }

    /// An object's keys and values, in the schema's order.
    fn fields(&mut self, style: &Arguments, schema: Schema, depth: usize) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "a schema may be nested at most {MAX_DEPTH} deep");
        self.check_size()?;
        let mut properties = schema.properties();
        let alternatives = schema.alternatives();
        if properties.is_empty() && !alternatives.is_empty() && depth == 0 {
            let options =
                alternatives.into_iter().map(|option| self.fields(style, option, 1)).collect::<Result<Vec<_>>>()?;
            return Ok(one_of(options));
        }
        properties.extend(schema.properties_of_alternatives());
        let comma = match style {
            Arguments::Keywords => literal(", "),
            Arguments::Delimited { .. } => {
                properties.sort_by_key(|property| property.key.to_lowercase());
                literal(",")
            }
            _ => String::new(),
        };
        // Keys that are not listed may stand anywhere, since a model may sort them in.
        let mut free_field = None;
        if let Some(further) = schema.further_properties() {
            let mut key =
                if let Arguments::Delimited { .. } = style { FREE_DELIMITED_KEY } else { FREE_KEY }.to_owned();
            if !properties.is_empty() {
                key += &format!(" & ~{}", self.any_of(properties.iter().map(|property| property.key)));
            }
            let key = Key::Free(self.terminal(key));
            free_field = Some(self.field(style, key, further, depth)?);
        }
        let free = free_field.as_ref().map_or(String::new(), |field| self.rule("", format!("({comma} {field})*")));
        // What may come from here on, if nothing came before and if something did.
        let mut first = literal("");
        let mut later = literal("");
        for property in properties.iter().rev() {
            self.check_size()?;
            let field = self.field(style, Key::Listed(property.key), property.schema, depth)?;
            let (skip_first, mark) =
                if property.is_required { (String::new(), "") } else { (format!(" | {first}"), "?") };
            first = self.rule("", format!("{field} {free} {later}{skip_first}"));
            later = self.rule("", format!("({comma} {field} {free}){mark} {later}"));
        }
        Ok(match free_field {
            _ if comma.is_empty() => format!("{free} {later}"),
            Some(field) => one_of([format!("{field} {free} {later}"), first]),
            None => first,
        })
    }

    fn field(&mut self, style: &Arguments, key: Key, schema: Schema, depth: usize) -> Result<String> {
        let spell = |text: String| match &key {
            Key::Listed(key) => literal(&text.replace('\0', key)),
            Key::Free(key) => Vec::from_iter(text.split('\0').map(literal)).join(&format!(" {key} ")),
        };
        let Arguments::Tags { key: tag, end, is_padded } = style else {
            return Ok(match style {
                Arguments::Keywords => format!("{} {}", spell("\0=".into()), self.literal_value(schema, Types::ANY)?),
                _ => format!("{} {}", spell("\0:".into()), self.delimited(style, schema, depth + 1)?),
            });
        };
        let pad = if *is_padded { "\n" } else { "" };
        let end = format!("{pad}{end}");
        // One terminal, or the lexer would read on into a listed key that starts like a free one.
        let [string_opening, other_opening] = ["true", "false"].map(|is_string| {
            let opening = spell(tag.write(|hole| if *hole == Piece::Key { "\0" } else { is_string }) + pad);
            self.terminal(format!("{} {opening}", self.before_key))
        });
        let mut options = Vec::new();
        let types = schema.types();
        if let Some(constants) = schema.constants() {
            for (is_string, opening) in [(true, &string_opening), (false, &other_opening)] {
                let values = constants.iter().filter(|value| value.is_string() == is_string);
                let values = Vec::from_iter(values.map(|value| write_value(style, value) + &end));
                if !values.is_empty() {
                    options.push(format!("{opening} {}", self.any_of(values)));
                }
            }
            ensure!(!options.is_empty(), "an `enum` has no values");
            return Ok(one_of(options));
        }
        if types.has(Types::STRING) {
            options.push(format!("{string_opening} {}", self.bare_string("", schema, &end)));
        }
        // Free text also spells every literal, unless the tag says which it is.
        let is_spelt = types.has(Types::STRING) && string_limits(schema).is_none() && !tag.0.contains(&Piece::IsString);
        if types != Types::STRING && !is_spelt {
            let value = self.literal_value(schema, types.without(Types::STRING))?;
            options.push(format!("{other_opening} {value} {}", literal(&end)));
            // A string that is too short would read on through a word and into its end.
            let words = words_of(schema).flat_map(|(json, python)| [format!("{json}{end}"), format!("{python}{end}")]);
            let words = Vec::from_iter(words);
            if types.has(Types::STRING) && !words.is_empty() {
                options.push(format!("{other_opening} {}", self.any_of(words)));
            }
        }
        Ok(one_of(options))
    }

    /// JSON of these types, or Python's words for true, false and null.
    fn literal_value(&mut self, schema: Schema, types: Types) -> Result<String> {
        let mut own = schema.standalone();
        if schema.types().has(Types::STRING) && !types.has(Types::STRING) {
            let definitions =
                own.as_object_mut().and_then(|keywords| keywords.shift_remove("$defs")).unwrap_or(json!({}));
            let others = json!({"type": ["null", "boolean", "number", "array", "object"]});
            own = json!({"allOf": [own, others], "$defs": definitions});
        }
        let mut options = vec![self.json(&own, &Whitespace::Fixed)?];
        options.extend(words_of(schema).map(|(_, python)| literal(python)));
        Ok(one_of(options))
    }

    /// A string without escapes, between two marks.
    fn bare_string(&mut self, start: &str, schema: Schema, end: &str) -> String {
        let [start, end] = [start, end].map(literal);
        let text = string_limits(schema).map(|limits| format!("({limits} & ~({ANY_TEXT} {end} {ANY_TEXT}))"));
        self.rule("[lazy]", format!("{start} {} {end}", text.as_deref().unwrap_or(ANY_TEXT)))
    }

    /// A value in [`Arguments::Delimited`].
    fn delimited(&mut self, style: &Arguments, schema: Schema, depth: usize) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "a schema may be nested at most {MAX_DEPTH} deep");
        let address = std::ptr::from_ref(schema.value) as usize;
        if let Some(name) = self.declared.get(&address) {
            return Ok(name.clone());
        }
        let name = self.declare();
        self.declared.insert(address, name.clone());
        let body = self.delimited_options(style, schema, depth)?;
        self.complete(&name, &one_of(body));
        self.check_size().map(|()| name)
    }

    fn delimited_options(&mut self, style: &Arguments, schema: Schema, depth: usize) -> Result<Vec<String>> {
        let Arguments::Delimited { quote } = style else { unreachable!("only that style has such values") };
        if let Some(constants) = schema.constants() {
            ensure!(!constants.is_empty(), "an `enum` has no values");
            return Ok(vec![self.any_of(constants.iter().map(|value| write_value(style, value)))]);
        }
        let alternatives = schema.alternatives();
        if !alternatives.is_empty() && schema.get("properties").is_null() {
            return alternatives.into_iter().map(|option| self.delimited(style, option, depth + 1)).collect();
        }
        let mut options = Vec::new();
        let types = schema.types();
        if types.has(Types::STRING) {
            // The opening quote is in the same lexeme, as that of a constant beside it is.
            options.push(self.bare_string(quote, schema, quote));
        }
        if types.has(Types::NUMBER) {
            let is_whole = |name: &Value| {
                name == "integer" || name.as_array().is_some_and(|names| !names.contains(&json!("number")))
            };
            let mut number = json!({"type": if is_whole(schema.get("type")) { "integer" } else { "number" }});
            for keyword in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"] {
                if let Value::Number(limit) = schema.get(keyword) {
                    number[keyword] = limit.clone().into();
                }
            }
            options.push(self.json(&number, &Whitespace::Fixed)?);
        }
        options.extend(words_of(schema).map(|(json, _)| literal(&json.to_string())));
        if types.has(Types::ARRAY) {
            options.push(format!(r#""[" {} "]""#, self.delimited_items(style, schema, depth + 1)?));
        }
        if types.has(Types::OBJECT) {
            options.push(format!(r#""{{" {} "}}""#, self.fields(style, schema, depth + 1)?));
        }
        Ok(options)
    }

    fn delimited_items(&mut self, style: &Arguments, schema: Schema, depth: usize) -> Result<String> {
        let tuple = [schema.get("prefixItems"), schema.get("items")].into_iter().find_map(Value::as_array);
        if let Some(tuple) = tuple.filter(|tuple| !tuple.is_empty()) {
            let items =
                tuple.iter().map(|item| self.delimited(style, schema.at(item), depth)).collect::<Result<Vec<_>>>()?;
            return Ok(items.join(r#" "," "#));
        }
        let item = self.delimited(style, schema.at(schema.get("items")), depth)?;
        let [least, most] = ["minItems", "maxItems"]
            .map(|keyword| schema.get(keyword).as_u64().filter(|&count| count <= MAX_COUNTED_ITEMS));
        let more = format!(
            "{},{}",
            least.unwrap_or(0).saturating_sub(1),
            most.map_or(String::new(), |most| most.saturating_sub(1).to_string())
        );
        let rest = if most == Some(1) { String::new() } else { format!(r#"("," {item}){{{more}}}"#) };
        Ok(match (least.unwrap_or(0), most) {
            (_, Some(0)) => literal(""),
            (0, _) => format!("({item} {rest})?"),
            _ => format!("{item} {rest}"),
        })
    }
}

/// Those of [`WORDS`] that a schema allows.
fn words_of(schema: Schema) -> impl Iterator<Item = (Value, &'static str)> {
    let is_allowed = move |(kind, json, _): &(Types, Value, _)| {
        schema.types().has(*kind) && schema.constants().is_none_or(|constants| constants.contains(json))
    };
    WORDS.into_iter().filter(is_allowed).map(|(_, json, python)| (json, python))
}

/// A `format` in the schema that a bare string is not held to, if there is any.
pub(super) fn unwritten_format(schema: &mut Value) -> Option<Value> {
    let keywords = schema.as_object_mut()?;
    let mut found = keywords.get("format").filter(|name| FORMATS.iter().all(|format| *name != format.0)).cloned();
    for_subschemas(keywords, &mut |inner| found = found.take().or_else(|| unwritten_format(inner)));
    found
}

/// A terminal for the strings of a schema, unless it allows any.
fn string_limits(schema: Schema) -> Option<String> {
    let own = |schema: Schema| {
        if let Some(constants) = schema.constants() {
            let strings = Vec::from_iter(constants.iter().filter_map(Value::as_str).map(literal));
            return (!strings.is_empty()).then(|| one_of(strings));
        }
        let patterns = schema.conjuncts().into_iter().filter_map(|schema| schema.value["pattern"].as_str());
        let mut limits = Vec::from_iter(patterns.filter_map(whole_match));
        let format = FORMATS.iter().find(|format| schema.get("format") == format.0);
        limits.extend(format.map(|format| format.1.replace("DATE", DATE).replace("TIME", TIME)));
        let [least, most] = ["minLength", "maxLength"].map(|keyword| schema.get(keyword).as_u64());
        if least.or(most).is_some() {
            limits.push(format!(
                "(?s:.{{{},{}}})",
                least.unwrap_or(0),
                most.map_or(String::new(), |most| most.to_string())
            ));
        }
        let limits = Vec::from_iter(limits.iter().map(|regex| format!("/{}/", llguidance::regex_to_lark(regex, "dw"))));
        (!limits.is_empty()).then(|| format!("({})", limits.join(" & ")))
    };
    let strings = Vec::from_iter(schema.alternatives().into_iter().filter(|option| option.types().has(Types::STRING)));
    own(schema).or_else(|| {
        Some(one_of(strings.into_iter().map(own).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())?))
    })
}

/// A schema's pattern matches anywhere, and a terminal's the whole text. Anchors inside it are left to the later check.
fn whole_match(pattern: &str) -> Option<String> {
    use regex_syntax::hir::{Hir, HirKind, Look};
    let parsed = regex_syntax::parse(pattern).ok()?;
    let parts = if let HirKind::Concat(parts) = parsed.kind() { &parts[..] } else { std::slice::from_ref(&parsed) };
    let is = |part: Option<&Hir>, look| part.is_some_and(|part| *part.kind() == HirKind::Look(look));
    let (starts, ends) = (
        is(parts.first(), Look::Start) && pattern.starts_with('^'),
        is(parts.last(), Look::End) && pattern.ends_with('$'),
    );
    let inner = parts.get(usize::from(starts)..parts.len() - usize::from(ends))?;
    if inner.iter().any(|part| !part.properties().look_set().is_empty()) {
        return None;
    }
    let free = |is_anchored| if is_anchored { "" } else { "(?s:.*)" };
    Some(format!(
        "{}(?:{}){}",
        free(starts),
        &pattern[usize::from(starts)..pattern.len() - usize::from(ends)],
        free(ends)
    ))
}
