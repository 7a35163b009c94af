//! llama.cpp's grammar notation, translated to Lark.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::lark::literal;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let repeat = r"(?:[*+?]|\{[0-9, ]+\})";
    Regex::new(&format!(r#"(?s)#[^\n]*|::=|[\w-]+|"(?:\\.|[^"\\])*"|(\[(?:\\.|[^\]\\])*\]|\.)({repeat}?)|{repeat}|\S"#))
        .expect("the pattern is valid")
});

enum Item<'a> {
    Name(&'a str),
    Defines,
    Lark(String),
}

pub(super) fn is_gbnf(source: &str) -> bool {
    source.lines().any(|line| line.trim_start().strip_prefix("root").is_some_and(|s| s.trim_start().starts_with("::=")))
}

pub(super) fn to_lark(source: &str) -> Result<String> {
    let items = items(source)?;
    let starts: Vec<_> = (1..items.len()).filter(|&at| matches!(items[at], Item::Defines)).map(|at| at - 1).collect();
    ensure!(starts.first() == Some(&0), "the grammar must start with a rule, `name ::= …`");
    let mut index = HashMap::new();
    let mut bodies = Vec::new();
    for (&start, &end) in starts.iter().zip(starts[1..].iter().chain([&items.len()])) {
        let (Item::Name(name), Some(body)) = (&items[start], items.get(start + 2..end)) else {
            bail!("`::=` must follow a rule's name")
        };
        ensure!(index.insert(*name, bodies.len()).is_none(), "the rule `{name}` is defined twice");
        bodies.push(body);
    }
    let find = |name: &str| index.get(name).copied().with_context(|| format!("the rule `{name}` is not defined"));

    // A rule that reaches no cycle is a regular expression, which is much quicker to match.
    let mut unsettled = vec![0; bodies.len()];
    let mut users = vec![Vec::new(); bodies.len()];
    for (rule, item) in bodies.iter().enumerate().flat_map(|(rule, body)| body.iter().map(move |item| (rule, item))) {
        if let Item::Name(name) = item {
            unsettled[rule] += 1;
            users[find(name)?].push(rule);
        }
    }
    let mut regular: Vec<_> = (0..bodies.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = regular.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            if unsettled[user] == 0 {
                regular.push(user);
            }
        }
    }

    let name_of = |rule: usize| format!("{}{rule}", if unsettled[rule] == 0 { "RULE" } else { "rule" });
    let mut lark = format!("start: {}", name_of(find("root")?));
    for (rule, body) in bodies.iter().enumerate() {
        // Lark has no empty alternative, so each starts with an empty string.
        lark += &format!("\n{}: \"\"", name_of(rule));
        for item in *body {
            match item {
                Item::Name(name) => lark += &format!(" {}", name_of(find(name)?)),
                Item::Lark(text) if text == "|" || text == "(" => lark += &format!(" {text} \"\""),
                Item::Lark(text) => lark += &format!(" {text}"),
                Item::Defines => unreachable!("each one starts a rule"),
            }
        }
    }
    Ok(lark)
}

fn items(source: &str) -> Result<Vec<Item<'_>>> {
    let mut items = Vec::new();
    for found in TOKEN.captures_iter(source) {
        let token = found.get_match().as_str();
        let inner = |text: &str| characters(&text[1..text.len() - 1]);
        items.push(match (token, found.get(1).map(|class| class.as_str())) {
            (_, Some(".")) => Item::Lark(format!("/(?s:.){}/", found[2].replace(' ', ""))),
            (_, Some(class)) => {
                let members = inner(class)?;
                let member = |(at, &(c, escaped)): (usize, &(char, bool))| match c {
                    '^' if at == 0 && !escaped => "^".into(),
                    '-' if !escaped && at > usize::from(class.starts_with("[^")) && at + 1 < members.len() => {
                        "-".into()
                    }
                    _ => format!("\\x{{{:X}}}", c as u32),
                };
                let members: String = members.iter().enumerate().map(member).collect();
                Item::Lark(format!("/[{members}]{}/", found[2].replace(' ', "")))
            }
            ("::=", _) => Item::Defines,
            _ if token.starts_with('#') => continue,
            _ if token.len() > 1 && token.starts_with('"') => {
                Item::Lark(literal(&inner(token)?.iter().map(|character| character.0).collect::<String>()))
            }
            _ if token.starts_with(|c: char| c.is_alphanumeric() || c == '_') => Item::Name(token),
            _ if token.starts_with(['(', ')', '|', '*', '+', '?', '{']) => Item::Lark(token.into()),
            _ => bail!("the grammar has a stray `{token}`"),
        });
    }
    Ok(items)
}

/// Each character, and whether it was escaped.
fn characters(text: &str) -> Result<Vec<(char, bool)>> {
    let mut rest = text.chars();
    let mut characters = Vec::new();
    while let Some(c) = rest.next() {
        let escape = if c == '\\' { rest.next() } else { None };
        let mut code = |digits| {
            let hex: String = rest.by_ref().take(digits).collect();
            u32::from_str_radix(&hex, 16)
                .ok()
                .and_then(char::from_u32)
                .with_context(|| format!("`{hex}` is no character"))
        };
        let character = match escape {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => code(2)?,
            Some('u') => code(4)?,
            Some('U') => code(8)?,
            other => other.unwrap_or(c),
        };
        characters.push((character, escape.is_some()));
    }
    Ok(characters)
}
