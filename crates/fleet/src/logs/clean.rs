//! Removes colour codes, and the no-break spaces of web pages.

/// What terminals, JSON, syslog and web pages make of the escape character. Some just drop it.
const SPELT_ESCAPES: [&str; 7] = ["\\u001b", "\\x1b", "\\033", "#033", "^[", "\u{241b}", "\u{fffd}"];
const LONGEST_CODE: usize = 40;

#[derive(Default)]
pub struct Cleaner {
    /// The start of what may be a code, from the end of the last chunk.
    undecided: Vec<u8>,
}

impl Cleaner {
    pub fn push(&mut self, chunk: &[u8], out: &mut Vec<u8>) {
        let joined;
        let mut rest = chunk;
        if !self.undecided.is_empty() {
            joined = [&std::mem::take(&mut self.undecided), chunk].concat();
            rest = &joined;
        }
        while let Some(at) = memchr::memchr2(b'[', 0xc2, rest) {
            out.extend_from_slice(&rest[..at]);
            rest = &rest[at..];
            let parameters =
                rest[1..].iter().take(LONGEST_CODE).take_while(|c| matches!(c, b'0'..=b'9' | b';')).count();
            let Some(&last) = rest.get(1 + parameters) else {
                self.undecided = rest.to_vec();
                return;
            };
            let is_code = rest[0] == b'['
                && if out.ends_with(b"\x1b") { last.is_ascii_alphabetic() } else { last == b'm' && parameters > 0 };
            if is_code {
                let spelt = || SPELT_ESCAPES.iter().find(|escape| out.ends_with(escape.as_bytes()));
                let escape = if out.ends_with(b"\x1b") { 1 } else { spelt().map_or(0, |escape| escape.len()) };
                out.truncate(out.len() - escape);
                rest = &rest[parameters + 2..];
            } else if let Some(after) = rest.strip_prefix("\u{a0}".as_bytes()) {
                out.push(b' ');
                rest = after;
            } else {
                out.push(rest[0]);
                rest = &rest[1..];
            }
        }
        out.extend_from_slice(rest);
    }
}
