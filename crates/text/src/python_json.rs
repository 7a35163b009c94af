//! JSON as Python writes it, which is how models have seen it.

use std::fmt::Write;

use serde_json::Value as Json;

pub struct JsonStyle {
    /// With an indent, writing stops past this many bytes.
    pub max_bytes: usize,
    pub indent: Option<String>,
    pub separators: [String; 2],
    pub ensure_ascii: bool,
    pub sort_keys: bool,
}

impl JsonStyle {
    pub fn write(&self, value: &Json, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Json::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Json::Object(items) if !items.is_empty() => {
                (['{', '}'], items.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            Json::Number(number) if number.is_f64() => {
                return out.push_str(&float(number.as_f64().unwrap_or_default()));
            }
            plain => return self.write_plain(plain, out),
        };
        if self.sort_keys {
            items.sort_by_key(|item| item.0);
        }
        let new_line =
            |depth: usize| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        out.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            // Indentation can make it far larger than the value.
            if self.indent.is_some() && out.len() > self.max_bytes {
                return;
            }
            *out += if index == 0 { "" } else { &self.separators[0] };
            *out += &new_line(depth + 1);
            if let Some(key) = key {
                self.write_plain(&key.as_str().into(), out);
                *out += &self.separators[1];
            }
            self.write(item, depth + 1, out);
        }
        *out += &new_line(depth);
        out.push(brackets[1]);
    }

    fn write_plain(&self, value: &Json, out: &mut String) {
        for c in value.to_string().chars() {
            if self.ensure_ascii && c > '~' {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| write!(out, "\\u{unit:04x}").expect("strings take any write"));
            } else {
                out.push(c);
            }
        }
    }
}

/// Rust's shortest form, with Python's signed two-digit exponent.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// As `json.dumps(value, ensure_ascii=False)` writes it.
pub fn python_json(value: &Json) -> String {
    let mut out = String::new();
    JsonStyle {
        max_bytes: usize::MAX,
        indent: None,
        separators: [", ", ": "].map(String::from),
        ensure_ascii: false,
        sort_keys: false,
    }
    .write(value, 0, &mut out);
    out
}
