//! Finds a template's tool format: the one that reads back the calls which the template writes.

use std::sync::Arc;

use super::adapt::Adaptation;
use super::probe::{Parser, Prober, TOOL_NAME, arguments, mark, tool};
use crate::format::{Call, OutputFormat, ReasoningFormat, Thinking, Tool, ToolFormat, tool_formats};
use crate::parse::{Expected, OutputParser, Part};

/// An assistant's turn with calls, as a template wrote it.
struct Sample {
    /// From the end of the user's text to the first result.
    turn: String,
    /// What follows the user's text when the model is to write, and before a plain answer.
    openings: [String; 2],
    reasoning: Option<ReasoningFormat>,
}

impl Prober<'_> {
    pub fn detect_tool_format(&mut self) {
        let named = match &self.hints.tool_parser {
            Parser::Off => return,
            Parser::Named(format) => Some(format),
            Parser::FromTemplate => None,
        };
        let own = self.hints.own_format.tools.as_ref();
        if self.profile.needs(Adaptation::CallsAsText) {
            self.profile.format.tools = named.or(own).cloned().or_else(|| self.announced_format());
            return;
        }
        let Some(sample) = self.sample() else { return };
        let built_in = || sample.best(tool_formats());
        let found = match named.or(own).and_then(|format| sample.best(std::slice::from_ref(format))) {
            None if named.is_some() => {
                self.profile.better_parser = built_in().map(|format| format.names[0].clone());
                return;
            }
            found => found.or_else(built_in),
        };
        self.profile.is_confirmed = found.is_some();
        self.profile.format.tools = found;
    }

    fn sample(&self) -> Option<Sample> {
        let after_user = |script| Some(self.render(script, Some(tool()))?.rsplit_once(&mark(1))?.1.to_owned());
        let until = |text: String, number| Some(text.split_once(&mark(number))?.0.to_owned());
        Some(Sample {
            turn: until(after_user("u cc t t")?, 4)?,
            openings: [after_user("u")?, until(after_user("u a u")?, 2)?],
            reasoning: ReasoningFormat::detect(&self.template.source),
        })
    }

    /// For a template that lists tools and writes no calls: the format that its instructions show, or whose opening is
    /// a token.
    fn announced_format(&self) -> Option<ToolFormat> {
        let prompt = self.render("u", Some(tool())).filter(|prompt| prompt.contains(TOOL_NAME))?;
        let variants =
            tool_formats().iter().flat_map(ToolFormat::variants).filter(|format| !format.syntaxes[0].is_bare);
        let evidence = |format: &ToolFormat| {
            let syntax = &format.syntaxes[0];
            let is_mentioned = syntax.open.starts_with(['<', '[']) && prompt.contains(&syntax.open);
            let marks = syntax.words().into_iter().filter(|word| word.starts_with('<') && prompt.contains(word));
            let shown = marks.collect::<std::collections::HashSet<_>>().len();
            (is_mentioned || self.hints.call_tokens.contains(&syntax.open)).then_some((is_mentioned, shown))
        };
        let ranked = variants.filter_map(|format| Some((evidence(&format)?, format)));
        ranked.min_by_key(|(evidence, _)| std::cmp::Reverse(*evidence)).map(|(_, format)| format)
    }
}

impl Sample {
    fn best(&self, formats: &[ToolFormat]) -> Option<ToolFormat> {
        let ranked = formats.iter().filter_map(|format| Some((self.unread_bytes(format.clone())?, format)));
        let format = ranked.min_by_key(|(unread, _)| *unread)?.1;
        // A grammar writes the first syntax, which should be the template's own.
        let agreement = |variant: &ToolFormat| {
            let arguments = arguments(2);
            let mut alone = variant.clone();
            alone.syntaxes.truncate(1);
            let written = variant.write(&[Call { id: "", name: TOOL_NAME, arguments: arguments.as_object()? }]);
            let start = written.split_once(&mark(2))?.0;
            Some((self.unread_bytes(alone)?, !self.turn.contains(start)))
        };
        let ranked = format.variants().filter_map(|variant| Some((agreement(&variant)?, variant)));
        Some(ranked.min_by_key(|(agreement, _)| *agreement).map_or_else(|| format.clone(), |(_, variant)| variant))
    }

    /// How much of the turn is left as content, if the format reads each call exactly and no stray text stands before
    /// them.
    fn unread_bytes(&self, format: ToolFormat) -> Option<usize> {
        let (text, openings) = match self.turn.strip_prefix(&self.openings[0]) {
            Some(output) => (output, &[][..]),
            None => (&*self.turn, &self.openings[..]),
        };
        let tools = [Tool { name: TOOL_NAME.into(), parameters: tool()["function"]["parameters"].take() }];
        let mut format = OutputFormat { tools: Some(format), reasoning: None };
        format.drop_framing();
        let format = Arc::new(format);
        let parts =
            OutputParser::new(Expected { format, thinking: Thinking::Closed, tools: tools.into() }).push(text, true);
        let (before, mut rest) = match &parts[..] {
            [Part::Content(before), rest @ ..] => (self.essence(before), rest),
            rest => (String::new(), rest),
        };
        if !before.is_empty() && !openings.iter().any(|opening| self.essence(opening).starts_with(&before)) {
            return None;
        }
        for number in (2..=3).filter(|&number| number == 2 || text.contains(&mark(number))) {
            let [Part::Call(name), Part::Arguments(json), Part::CallEnd, later @ ..] = rest else { return None };
            if name != TOOL_NAME || json.parse::<serde_json::Value>().ok()? != arguments(number) {
                return None;
            }
            rest = later;
        }
        Some(
            before.len()
                + rest.iter().map(|part| if let Part::Content(text) = part { text.len() } else { 0 }).sum::<usize>(),
        )
    }

    /// Without whitespace and the marks of empty reasoning, in which a template's turns differ.
    fn essence(&self, text: &str) -> String {
        let marks = self.reasoning.iter().flat_map(|format| [&format.start, &format.end]);
        marks.fold(text.to_owned(), |text, mark| text.replace(mark, "")).split_whitespace().collect()
    }
}
