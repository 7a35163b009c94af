//! llama.cpp's grammar notation, translated to Lark.

mod lexemes;
mod loops;
mod overlaps;
mod parse;
#[cfg(test)]
mod tests;

use anyhow::Result;

use super::lark::literal;

#[derive(Clone)]
enum Expr {
    Text(String),
    /// One character, as a regular expression.
    Class(String),
    Rule(usize),
    Sequence(Vec<Expr>),
    AnyOf(Vec<Expr>),
    /// With the least and the most times.
    Repeat(Box<Expr>, u32, u32),
    /// A regular part of a rule, which llguidance's lexer matches. That is much quicker than its parser.
    Lexeme(Box<Expr>),
}

impl Expr {
    const UNBOUNDED: u32 = u32::MAX;
    const EMPTY: Self = Self::Text(String::new());

    fn sequence(mut items: Vec<Self>) -> Self {
        if items.len() > 1 { Self::Sequence(items) } else { items.pop().unwrap_or(Self::EMPTY) }
    }

    fn any_of(mut options: Vec<Self>) -> Self {
        if options.len() > 1 { Self::AnyOf(options) } else { options.pop().expect("there is an option") }
    }

    fn repeated(self, min: u32, max: u32) -> Self {
        if max == 0 { Self::EMPTY } else { Self::Repeat(self.into(), min, max) }
    }

    fn parts(&self) -> &[Self] {
        match self {
            Self::Text(_) | Self::Class(_) | Self::Rule(_) => &[],
            Self::Sequence(parts) | Self::AnyOf(parts) => parts,
            Self::Repeat(part, ..) | Self::Lexeme(part) => std::slice::from_ref(part),
        }
    }

    fn map_parts(self, map: impl Fn(Self) -> Self) -> Self {
        match self {
            Self::Text(_) | Self::Class(_) | Self::Rule(_) => self,
            Self::Sequence(parts) => Self::Sequence(parts.into_iter().map(map).collect()),
            Self::AnyOf(parts) => Self::AnyOf(parts.into_iter().map(map).collect()),
            Self::Repeat(part, min, max) => Self::Repeat(map(*part).into(), min, max),
            Self::Lexeme(part) => Self::Lexeme(map(*part).into()),
        }
    }

    /// The rules that it names, as often as it names them.
    fn rules(&self) -> Vec<usize> {
        if let Self::Rule(rule) = self { vec![*rule] } else { self.parts().iter().flat_map(Self::rules).collect() }
    }
}

pub(super) fn is_gbnf(source: &str) -> bool {
    source.lines().any(|line| line.trim_start().strip_prefix("root").is_some_and(|s| s.trim_start().starts_with("::=")))
}

pub(super) fn to_lark(source: &str) -> Result<String> {
    let (mut bodies, root) = parse::rules(source)?;
    loops::replace_tail_calls(&mut bodies);
    let start = bodies.len();
    bodies.push(Expr::Rule(root));
    let parsed = lexemes::choose(&bodies, start);
    let is_written = vec![[false; 2]; bodies.len()];
    let mut writer = Writer { bodies: &bodies, parsed: &parsed, is_written, lines: Vec::new() };
    let start = writer.text(&Expr::Rule(start), false);
    Ok(format!("start: {start}\n{}", writer.lines.join("\n")))
}

/// Writes a rule when it is first named: from `bodies` inside a lexeme, and otherwise from `parsed`.
struct Writer<'a> {
    bodies: &'a [Expr],
    parsed: &'a [Expr],
    /// For each rule: as a rule of Lark's, and as a terminal.
    is_written: Vec<[bool; 2]>,
    lines: Vec<String>,
}

impl Writer<'_> {
    fn text(&mut self, expr: &Expr, in_lexeme: bool) -> String {
        match expr {
            Expr::Text(text) => literal(text),
            Expr::Class(class) => format!("/{class}/"),
            Expr::Lexeme(part) => self.atom(part, true),
            Expr::Sequence(items) => Vec::from_iter(items.iter().map(|item| self.atom(item, in_lexeme))).join(" "),
            Expr::AnyOf(options) => Vec::from_iter(options.iter().map(|item| self.text(item, in_lexeme))).join(" | "),
            Expr::Repeat(part, min, Expr::UNBOUNDED) => format!("{}{{{min},}}", self.atom(part, in_lexeme)),
            Expr::Repeat(part, min, max) => format!("{}{{{min},{max}}}", self.atom(part, in_lexeme)),
            Expr::Rule(rule) => {
                let (kind, bodies) = if in_lexeme { ("RULE", self.bodies) } else { ("rule", self.parsed) };
                if !std::mem::replace(&mut self.is_written[*rule][usize::from(in_lexeme)], true) {
                    let body = self.text(&bodies[*rule], in_lexeme);
                    self.lines.push(format!("{kind}{rule}: {body}"));
                }
                format!("{kind}{rule}")
            }
        }
    }

    /// A compound gets a name, since llguidance limits how deep brackets nest.
    fn atom(&mut self, expr: &Expr, in_lexeme: bool) -> String {
        let text = self.text(expr, in_lexeme);
        if !matches!(expr, Expr::Sequence(_) | Expr::AnyOf(_) | Expr::Repeat(..)) {
            return text;
        }
        let name = format!("{}{}", if in_lexeme { "PART" } else { "part" }, self.lines.len());
        self.lines.push(format!("{name}: {text}"));
        name
    }
}
