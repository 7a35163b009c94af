//! A schema's patterns are JavaScript's, and the grammar and the check read Rust's.

/// Respells the idioms of JavaScript that Rust's regular expressions lack. A pattern that Rust reads is taken as Rust's,
/// as Pydantic takes it.
pub(super) fn in_common_syntax(pattern: &str) -> String {
    let pattern = pattern.replace("[^]", r"[\s\S]").replace(r"[^\0]", r"[^\x00]");
    // Rust reads no look-around, which may stand beside its own intersection of classes.
    if pattern.contains("&&[") || regex_syntax::ast::parse::Parser::new().parse(&pattern).is_ok() {
        return pattern;
    }
    let is_set =
        |text: &str| text.strip_prefix('\\').is_some_and(|name| name.starts_with(|set| "wdspWDSP".contains(set)));
    let mut respelt = String::new();
    let mut rest = &pattern[..];
    let mut previous = "";
    let mut is_in_class = false;
    while !rest.is_empty() {
        let letters = if rest.starts_with('\\') { 2 } else { 1 };
        let mut len = rest.chars().take(letters).map(char::len_utf8).sum();
        if rest.starts_with(r"\p{") || rest.starts_with(r"\P{") {
            len = rest.find('}').map_or(rest.len(), |end| end + 1);
        }
        // Rust has POSIX's classes, such as `[:alpha:]`, and whoever writes one means it.
        if is_in_class && let Some(name) = rest.strip_prefix("[:") {
            let after_name = name.trim_start_matches(|letter: char| letter.is_ascii_lowercase());
            len = after_name.strip_prefix(":]").map_or(len, |after| rest.len() - after.len());
        }
        let (item, after) = rest.split_at(len);
        match item {
            "[" if is_in_class => respelt.push('\\'),
            "-" if is_in_class && (is_set(previous) || is_set(after)) => respelt.push('\\'),
            "[" | "]" => is_in_class = item == "[",
            _ => {}
        }
        respelt += item;
        previous = item;
        rest = after;
    }
    respelt
}

/// For a regular expression with look-around, word boundaries or back-references: plain ones that each of its matches
/// also matches.
pub(super) fn without_assertions(pattern: &str) -> Option<Vec<String>> {
    let mut kept = String::new();
    let mut others = Vec::new();
    let mut depth = 0;
    let mut is_in_class = false;
    let mut has_choice = false;
    // The depth and the place of the look-around that is being left out.
    let mut skipped: Option<(i32, usize)> = None;
    let mut letters = pattern.char_indices();
    while let Some((at, letter)) = letters.next() {
        let mut text = &pattern[at..at + letter.len_utf8()];
        match letter {
            '\\' => match letters.next() {
                Some((_, '1'..='9' | 'k')) if !is_in_class => return Some(Vec::new()),
                Some((_, 'b' | 'B')) if !is_in_class => text = "",
                next => text = &pattern[at..at + 1 + next.map_or(0, |next| next.1.len_utf8())],
            },
            '[' | ']' => is_in_class = letter == '[',
            '(' if !is_in_class => {
                let looks_around = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| pattern[at..].starts_with(start));
                skipped = skipped.or(looks_around.then_some((depth, at)));
                depth += 1;
            }
            ')' if !is_in_class => {
                depth -= 1;
                if let Some((_, start)) = skipped.take_if(|skipped| skipped.0 == depth) {
                    // A look-ahead from the start is one more pattern to match.
                    let ahead = pattern[start..at].strip_prefix("(?=").filter(|_| kept == "^");
                    others.extend(ahead.map(|ahead| format!("^(?:{ahead})")));
                    text = "";
                }
            }
            '|' if !is_in_class && depth == 0 => has_choice = true,
            _ => {}
        }
        kept += if skipped.is_none() { text } else { "" };
    }
    if kept == pattern || skipped.is_some() {
        return None;
    }
    others.retain(|other| !has_choice && regex_syntax::parse(other).is_ok() && !other.contains("\\b"));
    Some([kept].into_iter().chain(others).collect())
}
