//! GBNF's syntax.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::Expr;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)#[^\n]*|::=|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[0-9, ]+\}|\S"#)
        .expect("the pattern is valid")
});

/// The rules' bodies, and the index of `root` among them.
pub fn rules(source: &str) -> Result<(Vec<Expr>, usize)> {
    let tokens = Vec::from_iter(TOKEN.find_iter(source).map(|token| token.as_str()).filter(|s| !s.starts_with('#')));
    let starts: Vec<_> = (1..tokens.len()).filter(|&at| tokens[at] == "::=").map(|at| at - 1).collect();
    ensure!(starts.first() == Some(&0), "the grammar must start with a rule, `name ::= …`");
    let mut names = HashMap::new();
    for (rule, name) in starts.iter().map(|&start| tokens[start]).enumerate() {
        ensure!(is_name(name), "`::=` must follow a rule's name");
        ensure!(names.insert(name, rule).is_none(), "the rule `{name}` is defined twice");
    }
    let mut parser = Parser { names, rest: &[] };
    let mut bodies = Vec::new();
    for (&start, &end) in starts.iter().zip(starts[1..].iter().chain([&tokens.len()])) {
        parser.rest = &tokens[start + 2..end];
        bodies.push(parser.alternatives()?);
        ensure!(parser.rest.is_empty(), "the grammar has a stray `)`");
    }
    Ok((bodies, parser.rule("root")?))
}

fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphanumeric() || c == '_')
}

struct Parser<'a> {
    names: HashMap<&'a str, usize>,
    rest: &'a [&'a str],
}

impl<'a> Parser<'a> {
    fn rule(&self, name: &str) -> Result<usize> {
        self.names.get(name).copied().with_context(|| format!("the rule `{name}` is not defined"))
    }

    fn next_if(&mut self, wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
        let (&token, rest) = self.rest.split_first().filter(|(token, _)| wanted(token))?;
        self.rest = rest;
        Some(token)
    }

    fn alternatives(&mut self) -> Result<Expr> {
        let mut options = vec![self.sequence()?];
        while self.next_if(|token| token == "|").is_some() {
            options.push(self.sequence()?);
        }
        Ok(Expr::any_of(options))
    }

    fn sequence(&mut self) -> Result<Expr> {
        let mut items = Vec::new();
        while let Some(token) = self.next_if(|token| token != "|" && token != ")") {
            let mut item = self.item(token)?;
            while let Some(operator) = self.next_if(|token| token.starts_with(['*', '+', '?', '{'])) {
                let (min, max) = counts(operator).with_context(|| format!("`{operator}` is no count of repeats"))?;
                item = item.repeated(min, max);
            }
            items.push(item);
        }
        Ok(Expr::sequence(items))
    }

    fn item(&mut self, token: &str) -> Result<Expr> {
        let inner = || characters(&token[1..token.len() - 1]);
        Ok(match token.as_bytes() {
            b"(" => {
                let group = self.alternatives()?;
                self.next_if(|token| token == ")").context("the grammar has a `(` without its `)`")?;
                group
            }
            b"." => Expr::Class("(?s:.)".into()),
            [b'"', _, ..] => Expr::Text(inner()?.iter().map(|character| character.0).collect()),
            [b'[', _, ..] => Expr::Class(class(&inner()?)),
            _ if is_name(token) => Expr::Rule(self.rule(token)?),
            _ => bail!("the grammar has a stray `{token}`"),
        })
    }
}

fn counts(operator: &str) -> Option<(u32, u32)> {
    let count = |text: &str, default| if text.trim().is_empty() { Some(default) } else { text.trim().parse().ok() };
    let (min, max) = match operator {
        "*" => (0, Expr::UNBOUNDED),
        "+" => (1, Expr::UNBOUNDED),
        "?" => (0, 1),
        _ => {
            let bounds = operator.strip_prefix('{')?.strip_suffix('}')?;
            let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
            (count(min, 0)?, count(max, Expr::UNBOUNDED)?)
        }
    };
    (min <= max).then_some((min, max))
}

/// A class of characters as a regular expression.
fn class(members: &[(char, bool)]) -> String {
    let is_negated = members.first() == Some(&('^', false));
    let member = |(at, &(c, escaped)): (usize, &(char, bool))| match c {
        '^' if at == 0 && is_negated => "^".into(),
        '-' if !escaped && at > usize::from(is_negated) && at + 1 < members.len() => "-".into(),
        _ => format!("\\x{{{:X}}}", c as u32),
    };
    format!("[{}]", String::from_iter(members.iter().enumerate().map(member)))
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
