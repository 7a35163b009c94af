//! The grammar of tool calls, from the data that the parser reads.

use anyhow::{Context, Result};

use super::Calls;
use super::lark::{ANY_TEXT, Writer, literal, one_of};
use crate::format::{CallIds, Piece, Syntax};

impl Writer {
    pub fn calls(&mut self, calls: &Calls) -> Result<String> {
        let format = self.format.tools.clone().context("the model has no format for calls")?;
        // Each opening that the parser knows must lead to a valid call, for which one syntax is enough.
        let mut runs: Vec<(&Syntax, String)> = Vec::new();
        for (index, syntax) in format.syntaxes.iter().enumerate() {
            if index == 0 || !calls.required && runs.iter().all(|(earlier, _)| earlier.open != syntax.open) {
                runs.push((syntax, self.run(syntax, format.ids, calls, index == 0)?));
            }
        }
        self.ending_call = format.end_of_reasoning().map(|opening| (opening.to_owned(), runs[0].1.clone()));
        if calls.required {
            return Ok(format!("{} {}", literal(&runs[0].0.open), runs[0].1));
        }

        // The lexer is greedy, and would take reasoning or a bare call for text if it could.
        let bare = runs.iter().filter(|run| run.0.is_bare);
        let starts = bare.flat_map(|run| first_marks(run.0, calls)).chain(self.may_think.clone());
        let starts = Vec::from_iter(starts.map(|start| literal(&start)));
        let unless =
            if starts.is_empty() { String::new() } else { format!(r" & ~(/\s*/ {} {ANY_TEXT})", one_of(starts)) };
        let text = format!("{}?", self.terminal(format!("/(?s:.+)/{unless}")));
        let options = runs.iter().map(|(syntax, run)| match (syntax.is_bare, literal(&syntax.open)) {
            (true, _) if syntax.open.is_empty() => format!(r"/\s+/? {run}"),
            (true, open) => format!("{} {run}", self.terminal(format!(r"/\s*/ {open} /\s*/"))),
            (false, open) => format!("{} {run}", self.rule("[lazy]", format!("({ANY_TEXT} {open}){unless}"))),
        });
        Ok(one_of(options.chain([text])))
    }

    /// All that follows a syntax's opening.
    fn run(&mut self, syntax: &Syntax, ids: CallIds, calls: &Calls, is_usual: bool) -> Result<String> {
        let name_at = syntax.head.0.iter().position(|piece| *piece == Piece::Name).context("a call has no name")?;
        let before = &syntax.head.0[..name_at];
        let after = &syntax.head.0[name_at + 1..];
        // The text after a name joins it, so that the lexer can tell a name from a longer one.
        let (fixed, after) = after.split_at(after.iter().take_while(|piece| piece.text().is_some()).count());
        let fixed: String = fixed.iter().filter_map(Piece::text).collect();
        let mut options = Vec::new();
        for tool in &calls.tools {
            let quoted = serde_json::Value::from(tool.name.as_str()).to_string();
            let name = if fixed.starts_with('"') { &quoted[1..quoted.len() - 1] } else { &tool.name };
            let arguments = self.arguments(&syntax.arguments, &tool.parameters)?;
            options.push((format!("{name}{fixed}"), format!("{} {arguments}", pieces(after, ids))));
        }
        let named = self.by_name(&Vec::from_iter(options.iter().map(|(name, rest)| (name.as_str(), rest.as_str()))));
        let call = self.rule("", format!("{named} {}", literal(&syntax.tail.text())));
        // What leads up to a name is one literal, since the lexer cannot go back into a closing that starts alike.
        let [lead, between] = [&syntax.lead, &syntax.between].map(|start| pieces(&[&start.0, before].concat(), ids));
        // A bare call's brace stands apart, or the lexer would take a JSON answer's for it.
        let lead = match lead.strip_prefix(r#""{"#).filter(|_| syntax.open.is_empty()) {
            Some(rest) => format!(r#""{{" "{rest}"#),
            None => lead,
        };
        let more = if calls.parallel { format!("({between} {call})*") } else { String::new() };
        let close = syntax.close.text();
        // Only the end of a list must be there, once the model has strayed from the usual syntax.
        let mark = if is_usual || close.is_empty() || close.starts_with(']') { "" } else { "?" };
        Ok(format!("{lead} {call} {more} {}{mark}", literal(&close)))
    }
}

/// What a bare syntax may start with.
fn first_marks(syntax: &Syntax, calls: &Calls) -> Vec<String> {
    let start = [syntax.open.clone(), syntax.lead.text(), syntax.head.write(|_| "\0")].concat();
    match start.split_once('\0') {
        Some(("", after)) => calls.tools.iter().map(|tool| format!("{}{after}", tool.name)).collect(),
        _ if syntax.open.is_empty() => vec![start.chars().take(1).collect()],
        _ => vec![syntax.open.clone()],
    }
}

/// Fixed text and ids.
fn pieces(pieces: &[Piece], ids: CallIds) -> String {
    let id = if ids == CallIds::NineCharacters { "/[A-Za-z0-9]{9}/" } else { "/[0-9]{1,4}/" };
    let runs = pieces.split(|piece| piece.text().is_none());
    let runs = Vec::from_iter(runs.map(|run| literal(&run.iter().filter_map(Piece::text).collect::<String>())));
    runs.join(&format!(" {id} "))
}
