use serde_json::json;

use super::*;

#[test]
fn what_a_grammar_cannot_enforce_is_named_and_checked() {
    let cases = [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems", "[1, 2]", "[1, 1]"),
        (json!({"propertyNames": {"maxLength": 1}}), "propertyNames", r#"{"a": 1}"#, r#"{"ab": 1}"#),
        (json!({"oneOf": [{"type": "integer"}, {"minimum": 5}]}), "oneOf", "1", "7"),
        (json!({"items": {"pattern": "^(?!a)\\w+$"}}), "pattern", r#"["ba"]"#, r#"["ab"]"#),
        (json!({"properties": {"not": {"not": {"const": 1}}}}), "not", r#"{"not": 2}"#, r#"{"not": 1}"#),
        (json!({"minProperties": 2}), "minProperties", r#"{"a": 1, "b": 1}"#, r#"{"a": 1, "a": 1}"#),
        (json!({"format": "date", "description": null}), "date", r#""2024-02-29""#, r#""2023-02-29""#),
        (json!({"const": 9007199254740993u64}), "const", "9007199254740993", "9007199254740992"),
        (json!({"enum": ["a", [-1234567890123456789i64]]}), "enum", "[-1234567890123456789]", "[-1234567890123456768]"),
        (json!({"maximum": 1e300}), "maximum", "1", "1e301"),
        (json!({"properties": {"a": {}}, "maxProperties": 0}), "number of properties", "{}", r#"{"a": 1}"#),
        (json!({"format": "json-pointer"}), "format", r#""/a""#, r#""a""#),
    ];
    for (schema, keyword, good, bad) in cases {
        assert_eq!(unenforced(&schema), Some(keyword));
        let mut relaxed = schema.clone();
        relax(&mut relaxed);
        assert!(check(&schema, Some(good)).is_ok() && check(&relaxed, Some(good)).is_ok(), "{schema}");
        assert!(check(&schema, Some(bad)).is_err(), "{schema}");
    }
}

#[test]
fn the_check_takes_every_dialect_that_the_grammar_does() {
    let cases = [
        (json!({"multipleOf": 0.01}), "19.99", "19.991"),
        (json!({"multipleOf": 0.1}), "-0.3", "1e-300"),
        (json!({"multipleOf": 3}), "9007199254740993", "9007199254740992"),
        (json!({"items": [{"type": "null"}], "additionalItems": false}), "[null]", "[1]"),
        (json!({"pattern": r"^[\w-\.]+$"}), r#""a-.""#, r#""a,""#),
        (json!({"pattern": r"^[^[\]][[:digit:]]$"}), r#""a1""#, r#""[1""#),
        (json!({"minimum": 1, "exclusiveMinimum": true, "maximum": 2, "exclusiveMaximum": false}), "2", "1"),
        (
            json!({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": true}),
            "2",
            "1",
        ),
        (json!({"pattern": r"^[a-z&&[^aeiou]]$"}), r#""b""#, r#""a""#),
        (json!({"not": {"pattern": r"^[\p{L}-\.]$"}}), r#""1""#, r#""-""#),
        (json!({"type": "string", "required": true, "nullable": true}), "null", "1"),
        (json!({"$ref": "#/$defs/用户", "$defs": {"用户": {"type": "null"}}}), "null", "1"),
    ];
    for (schema, good, bad) in cases {
        check(&schema, None).unwrap();
        check(&schema, Some(good)).unwrap();
        assert!(check(&schema, Some(bad)).is_err(), "{schema}");
    }
    let cents = json!({"multipleOf": 0.01});
    assert!((0..2000).all(|count| check(&cents, Some(&format!("{}.{:02}", count / 100, count % 100))).is_ok()));
}

#[test]
fn notes_and_simple_records_need_no_check() {
    let cases = [
        (json!({"type": "string", "format": "path", "title": "Path"}), json!({"type": "string"})),
        (json!({"uniqueItems": false, "const": {"title": "kept"}}), json!({"const": {"title": "kept"}})),
        (json!({"anyOf": [{"not": {}}, {"pattern": "[^]"}]}), json!({"anyOf": [false, {"pattern": r"[\s\S]"}]})),
        (json!({"propertyNames": {"type": "string"}}), json!({})),
        (
            json!({"propertyNames": {"enum": ["a"]}, "additionalProperties": {"type": "null"}}),
            json!({"properties": {"a": {"type": "null"}}, "additionalProperties": false}),
        ),
        (
            json!({"propertyNames": {"$ref": "#/$defs/K"}, "$defs": {"K": {"enum": ["a"], "title": "K"}}}),
            json!({"properties": {"a": {}}, "additionalProperties": false, "$defs": {"K": {"enum": ["a"]}}}),
        ),
    ];
    for (mut schema, relaxed) in cases {
        assert_eq!((relax(&mut schema), schema), (None, relaxed));
    }
}

#[test]
fn a_pattern_keeps_all_but_its_assertions() {
    let cases: [(_, &[_]); 5] = [
        (r"^(?=.*\d)(?!x)[a-z\d(?=]{8,}$", &[r"^[a-z\d(?=]{8,}$", r"^(?:.*\d)"]),
        (r"^(?=a)\w|b", &[r"^\w|b"]),
        (r"\bcat(?<!(a|b)\))\B", &["cat"]),
        (r"^(a)\1$", &[]),
        (r"^(?!^[-+.]*$)[+-]?\d*$", &[r"^[+-]?\d*$"]),
    ];
    for (pattern, weaker) in cases {
        let mut schema = json!({"pattern": pattern});
        relax(&mut schema);
        assert_eq!(Vec::from_iter(listed(&schema["allOf"]).iter().map(|part| &part["pattern"])), weaker, "{pattern}");
    }
}

#[test]
fn types_are_found_through_references_that_loop() {
    let root = json!({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [{"$ref": "#"}], "properties": {"k": {"anyOf": [{"$ref": "#/$defs/b"}, {"const": null}]}}},
        "b": {"type": "integer", "anyOf": [{"$ref": "#/$defs/b"}]}}});
    assert_eq!(Schema::new(&root).types_of("k"), Some(Types::union([Types::INTEGER, Types::NULL])));
    assert_eq!(Schema::new(&root).types_of("other"), None);
}
