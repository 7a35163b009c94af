//! JSON schemas: what they say of a value, what of them a grammar can enforce, and the check of the rest.

mod check;
mod numbers;
mod patterns;
mod relax;
#[cfg(test)]
mod tests;

pub use check::check;
pub(crate) use check::check_here;
pub(crate) use numbers::respell_numbers;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
pub use relax::unenforced;
pub(crate) use relax::{APPROXIMATE, relax};
use serde_json::{Map, Value, json};

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Types(u8);

impl Types {
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// A number that is written with a point or an exponent.
    pub const FLOAT: Self = Self(64);
    pub const NUMBER: Self = Self(4 | 64);
    pub const STRING: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ANY: Self = Self(127);

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The type of a valid JSON text.
    pub fn of_json(json: &str) -> Self {
        match json.as_bytes()[0] {
            b'n' => Self::NULL,
            b't' | b'f' => Self::BOOLEAN,
            b'"' => Self::STRING,
            b'[' => Self::ARRAY,
            b'{' => Self::OBJECT,
            _ if json.contains(['.', 'e', 'E']) => Self::FLOAT,
            _ => Self::INTEGER,
        }
    }

    fn named(name: &str) -> Self {
        match name {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => Self::default(),
        }
    }

    fn union(all: impl IntoIterator<Item = Self>) -> Self {
        Self(all.into_iter().fold(0, |bits, types| bits | types.0))
    }
}

/// A part of a schema, with the whole that its references point into.
#[derive(Clone, Copy)]
pub(crate) struct Schema<'a> {
    root: &'a Value,
    pub value: &'a Value,
}

pub(crate) struct Property<'a> {
    pub key: &'a str,
    pub schema: Schema<'a>,
    pub is_required: bool,
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, value: root }
    }

    pub fn at(self, value: &'a Value) -> Self {
        Self { value, ..self }
    }

    /// Itself, and all that it reaches through references and these keywords, each once.
    fn reached(self, keywords: &[&str]) -> Vec<Self> {
        let mut found = vec![self];
        let mut references = std::collections::HashSet::new();
        let mut next = 0;
        while let Some(&Self { value, .. }) = found.get(next) {
            let reference = value["$ref"].as_str().filter(|reference| references.insert(*reference));
            let target = reference.and_then(|reference| self.root.pointer(reference.strip_prefix('#')?));
            let inner = keywords.iter().flat_map(|keyword| listed(&value[keyword]));
            found.extend(target.into_iter().chain(inner).map(|value| self.at(value)));
            next += 1;
        }
        found
    }

    /// The schemas that a value must all match.
    pub fn conjuncts(self) -> Vec<Self> {
        self.reached(&["allOf"])
    }

    fn branches(self) -> Vec<Self> {
        self.reached(&["allOf", "anyOf", "oneOf"])
    }

    /// The first value that a conjunct has for a keyword, or null.
    pub fn get(self, keyword: &str) -> &'a Value {
        self.conjuncts().iter().find_map(|schema| schema.value.get(keyword)).unwrap_or(&Value::Null)
    }

    /// The schemas of which a value must match one, if it has a choice.
    pub fn alternatives(self) -> Vec<Self> {
        let options = [self.get("anyOf"), self.get("oneOf")].map(listed);
        options[usize::from(options[0].is_empty())].iter().map(|option| self.at(option)).collect()
    }

    /// The values of `const` or `enum`.
    pub fn constants(self) -> Option<&'a [Value]> {
        self.conjuncts().iter().find_map(|schema| {
            schema.value.get("const").map(std::slice::from_ref).or(schema.value["enum"].as_array().map(Vec::as_slice))
        })
    }

    /// At least the types of all valid values.
    pub fn types(self) -> Types {
        let own = |Self { value, .. }: Self| {
            let constants = value.get("const").into_iter().chain(listed(&value["enum"]));
            let constants = Types::union(constants.map(|constant| Types::of_json(&constant.to_string())));
            let names = listed(&value["type"]).iter().chain([&value["type"]]).filter_map(Value::as_str);
            let nullable = (value["nullable"] == true).then_some(Types::NULL);
            if constants.has(Types::ANY) { constants } else { Types::union(names.map(Types::named).chain(nullable)) }
        };
        let named = |schema: Self| Types::union(schema.branches().into_iter().map(own));
        let is_open =
            |option: Self| option.value != false && option.value.get("not").is_none() && !named(option).has(Types::ANY);
        let has_own = self.conjuncts().into_iter().any(|schema| own(schema).has(Types::ANY));
        let is_any = !has_own && self.alternatives().into_iter().any(is_open);
        Some(named(self)).filter(|types| types.has(Types::ANY) && !is_any).unwrap_or(Types::ANY)
    }

    /// Whether `text` is among the constants of an object's value under `key`.
    pub fn lists_string(self, key: &str, text: &str) -> bool {
        let properties = self.branches().into_iter().filter_map(|branch| branch.value["properties"].get(key));
        let mut options = properties.flat_map(|value| self.at(value).branches());
        options
            .any(|option| option.constants().is_some_and(|constants| constants.iter().any(|constant| constant == text)))
    }

    pub fn lists(self, key: &str) -> bool {
        self.branches().iter().any(|branch| branch.value["properties"].get(key).is_some())
    }

    /// The types of an object's value under `key`, if the schema speaks of it.
    pub fn types_of(self, key: &str) -> Option<Types> {
        let is_listed = self.lists(key);
        let property = |branch: Self| match is_listed {
            true => branch.value["properties"].get(key),
            false => branch.value.get("additionalProperties").filter(|schema| schema.is_object()),
        };
        let types = Types::union(self.branches().into_iter().filter_map(property).map(|value| self.at(value).types()));
        types.has(Types::ANY).then_some(types)
    }

    /// Those that its conjuncts list or require, in their order.
    pub fn properties(self) -> Vec<Property<'a>> {
        let conjuncts = self.conjuncts();
        let required = conjuncts.iter().flat_map(|schema| listed(&schema.value["required"])).filter_map(Value::as_str);
        let required = Vec::from_iter(required);
        let is_required = std::collections::HashSet::<_>::from_iter(&required);
        let lists = conjuncts.iter().filter_map(|schema| schema.value["properties"].as_object()).flatten();
        let all = lists
            .map(|(key, value)| (key.as_str(), value))
            .chain(required.iter().map(|&key| (key, &Value::Bool(true))));
        let mut seen = std::collections::HashSet::new();
        all.filter(|(key, value)| seen.insert(*key) && **value != false)
            .map(|(key, value)| Property { key, schema: self.at(value), is_required: is_required.contains(&key) })
            .collect()
    }

    /// Those that only its alternatives list, as optional. One that several list may have any value.
    pub fn properties_of_alternatives(self) -> Vec<Property<'a>> {
        let own = std::collections::HashSet::<_>::from_iter(self.properties().into_iter().map(|own| own.key));
        let mut found = Vec::<Property>::new();
        let mut places = std::collections::HashMap::new();
        for Property { key, schema, .. } in self.alternatives().into_iter().flat_map(Self::properties) {
            if own.contains(key) {
                continue;
            }
            let place = *places.entry(key).or_insert(found.len());
            match found.get_mut(place) {
                Some(earlier) if earlier.schema.value != schema.value => earlier.schema = self.at(&Value::Bool(true)),
                Some(_) => {}
                None => found.push(Property { key, schema, is_required: false }),
            }
        }
        found
    }

    /// The schema of keys that it does not list, where it has no others or speaks of them.
    pub fn further_properties(self) -> Option<Self> {
        match self.get("additionalProperties") {
            Value::Bool(false) => None,
            described @ (Value::Object(_) | Value::Bool(true)) => Some(self.at(described)),
            _ => self.get("properties").is_null().then(|| self.at(&Value::Bool(true))),
        }
    }

    /// As a schema of its own, which has the whole among its definitions if it refers to that.
    pub fn standalone(self) -> Value {
        fn redirect(schema: &mut Value) -> bool {
            let Some(keywords) = schema.as_object_mut() else { return false };
            let mut refers = false;
            if let Some(Value::String(reference)) = keywords.get_mut("$ref")
                && let Some(path) = reference.strip_prefix('#')
            {
                (*reference, refers) = (format!("#/$defs/whole{path}"), true);
            }
            for_subschemas(keywords, &mut |inner| refers |= redirect(inner));
            refers
        }
        let mut schema = if self.value.is_object() { self.value.clone() } else { json!({}) };
        if redirect(&mut schema) {
            let mut whole = self.root.clone();
            redirect(&mut whole);
            whole
                .as_object_mut()
                .into_iter()
                .for_each(|keywords| keywords.retain(|key, _| key != "$id" && key != "$schema"));
            schema["$defs"] = json!({"whole": whole});
        }
        schema
    }
}

/// A reference must be a URI, and Pydantic writes a class's name into one as it is, in any script.
pub(crate) fn escape_references(schema: &mut Value) {
    const NOT_IN_URIS: &AsciiSet = &CONTROLS.add(b' ').add(b'<').add(b'>').add(b'[').add(b']').add(b'|');
    let Some(keywords) = schema.as_object_mut() else { return };
    if let Some(Value::String(reference)) = keywords.get_mut("$ref") {
        *reference = utf8_percent_encode(reference, NOT_IN_URIS).to_string();
    }
    for_all_subschemas(keywords, &mut escape_references);
}

/// As [`for_subschemas`], and also those that only test a value, which no grammar sees.
fn for_all_subschemas(keywords: &mut Map<String, Value>, visit: &mut dyn FnMut(&mut Value)) {
    for_subschemas(keywords, visit);
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("dependentSchemas", Value::Object(named)) => named.values_mut().for_each(&mut *visit),
            ("not" | "if" | "then" | "else" | "contains" | "propertyNames", inner) => visit(inner),
            ("unevaluatedItems" | "unevaluatedProperties", inner) => visit(inner),
            _ => {}
        }
    }
}

/// Visits the schemas right inside another that describe a value, and none of its data, such as a `const`.
pub fn for_subschemas(keywords: &mut Map<String, Value>, visit: &mut dyn FnMut(&mut Value)) {
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(&mut *visit);
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter_mut().for_each(&mut *visit)
            }
            ("items" | "additionalItems" | "additionalProperties", inner) => visit(inner),
            _ => {}
        }
    }
}
