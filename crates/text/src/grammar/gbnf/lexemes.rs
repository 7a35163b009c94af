//! Which parts of a grammar are lexemes.
//!
//! llguidance's lexer reads on while any lexeme can, and never goes back. GBNF has no lexer, so a lexeme that could
//! read on past the end of another one, or past its own, would hide text that the grammar allows. Lexemes start as large
//! as they can be, and those that overlap so are split until none does.

use super::Expr;
use super::overlaps::{Graph, Lexer};

/// The parser gives up when 2,000 rules are open, and splitting may open one for each new lexeme.
const MAX_NEW_LEXEMES: usize = 1500;

/// Each rule's body with its lexemes marked.
///
/// If overlaps cannot be removed, the lexemes are what the author wrote as one: literals, repeated classes and regular rules.
pub fn choose(bodies: &[Expr], start: usize) -> Vec<Expr> {
    let splitter = Splitter { bodies, is_regular: regular_rules(bodies) };
    splitter
        .without_overlaps(start)
        .unwrap_or_else(|| bodies.iter().map(|body| splitter.as_written(body.clone())).collect())
}

/// Whether each rule reaches no cycle.
fn regular_rules(bodies: &[Expr]) -> Vec<bool> {
    let mut unsettled = vec![0; bodies.len()];
    let mut users = vec![Vec::new(); bodies.len()];
    for (rule, body) in bodies.iter().enumerate() {
        for used in body.rules() {
            unsettled[rule] += 1;
            users[used].push(rule);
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
    unsettled.iter().map(|&count| count == 0).collect()
}

struct Splitter<'a> {
    bodies: &'a [Expr],
    is_regular: Vec<bool>,
}

impl Splitter<'_> {
    /// `None` if a loop over letters overlaps, since the parser would follow it from every letter, or if it takes too long.
    fn without_overlaps(&self, start: usize) -> Option<Vec<Expr>> {
        let mut parsed = Vec::from_iter(self.bodies.iter().map(|body| self.marked(body.clone())));
        if self.is_regular[start] {
            return Some(parsed);
        }
        let mut work = 0;
        let mut lexemes_left = MAX_NEW_LEXEMES;
        loop {
            let graph = Graph::new(&mut parsed, start);
            let overlaps = Lexer::new(&graph, self.bodies, &mut work)?.overlaps()?;
            if overlaps.is_empty() {
                return Some(parsed);
            }
            for (node, lexeme) in graph.lexemes {
                let Some(overlap) = overlaps.get(&node) else { continue };
                let whole = self.definition(&lexeme.parts()[0]);
                if overlap.starts_with_letters && matches!(whole, Expr::Repeat(_, _, 2..)) {
                    return None;
                }
                *lexeme = self.split(whole.clone());
                lexemes_left = lexemes_left.checked_sub(lexeme.parts().len())?;
            }
        }
    }

    fn definition<'a>(&'a self, regular: &'a Expr) -> &'a Expr {
        if let Expr::Rule(rule) = regular { self.definition(&self.bodies[*rule]) } else { regular }
    }

    fn marked(&self, expr: Expr) -> Expr {
        if expr.rules().iter().all(|&rule| self.is_regular[rule]) {
            Expr::Lexeme(expr.into())
        } else {
            self.split(expr)
        }
    }

    fn split(&self, expr: Expr) -> Expr {
        match expr {
            Expr::Text(text) => Expr::sequence(text.chars().map(|c| Expr::Text(c.into())).collect()),
            _ => expr.map_parts(|part| self.marked(part)),
        }
    }

    fn as_written(&self, expr: Expr) -> Expr {
        match &expr {
            Expr::Rule(rule) if self.is_regular[*rule] => Expr::Lexeme(expr.into()),
            Expr::Repeat(part, ..) if matches!(**part, Expr::Class(_)) => Expr::Lexeme(expr.into()),
            _ => expr.map_parts(|part| self.as_written(part)),
        }
    }
}
