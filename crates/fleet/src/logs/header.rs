//! What stands before a line's figures: when it was written, and by whom.
//!
//! It is read backwards from the figures, and only known forms count. Line numbers, and the remains of
//! other lines where breaks were lost, can still pass for names: [`super::hosts`] sorts those out.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use memchr::memmem::FinderRev;
use memchr::{memchr, memrchr, memrchr_iter, memrchr2};

use crate::clock::Time;

/// How much may stand between a time and the figures, and between a process's prefix and the time.
const AFTER_TIME: usize = 200;
const BEFORE_TIME: usize = 48;

static PID: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new("pid="));
static IP: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new(" ip="));
static JSON_PID: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new("\"pid"));
static JSON_START: LazyLock<FinderRev> = LazyLock::new(|| FinderRev::new("{\""));

#[derive(Debug, Default, PartialEq)]
pub struct Origin<'a> {
    /// From Ray's prefix, which leaves it out on the head node.
    pub ip: &'a [u8],
    /// A container, pod or host.
    pub label: &'a [u8],
    /// Other words stand before the label, so the end of one may be stuck to it.
    pub is_mid_line: bool,
    /// Innermost first: a server may run inside a Ray actor.
    pub pids: [&'a [u8]; 3],
    pub engine: &'a [u8],
}

/// `before` and `after` surround the figures, and may reach into other lines.
pub fn parse<'a>(before: &'a [u8], after: &[u8]) -> Option<(Time, Origin<'a>)> {
    let mut origin = Origin::default();
    let mut text = before.trim_ascii_end();
    if let Some((rest, digits)) = text.strip_suffix(b":").map(|text| split_end(text, u8::is_ascii_digit))
        && let Some(rest) = rest.trim_ascii_end().strip_suffix(b"Engine")
    {
        origin.engine = digits;
        text = rest.trim_ascii_end();
    }
    // A line may be wrapped after its `[loggers.py:118]`.
    let before = if text.ends_with(b"]") { text } else { before };
    let head = last_line(before);
    let (at, time) = last_time(head).filter(|found| head.len() - found.0 < AFTER_TIME).or_else(|| {
        // JSON may have its time after its message.
        let record = first_line(after);
        Some((head.len(), last_time(record).filter(|_| head.contains(&b'"') && record.contains(&b'"'))?.1))
    })?;

    let mut lead = without_level(&head[..at]);
    lead = &lead[..lead.len().min(read_processes(head, at, &mut origin).len())];
    if origin.pids[0].is_empty() {
        if let Some(pid) = json_pid(head) {
            origin.pids[0] = pid;
        } else if let Some(prefix) = prefix_before_bar(before) {
            lead = read_processes(prefix, prefix.len(), &mut origin);
        }
    }
    if lead.ends_with(b"\"") {
        lead = &lead[..JSON_START.rfind(lead).unwrap_or(lead.len())];
    }
    (origin.label, origin.is_mid_line) = label(lead).filter(|label| is_name(label.0)).unwrap_or_default();
    Some((time, origin))
}

/// Its quotes are escaped inside Docker's own JSON.
fn json_pid(head: &[u8]) -> Option<&[u8]> {
    JSON_PID.rfind_iter(head).find_map(|start| {
        let rest = &head[start + "\"pid".len()..];
        let value = rest.strip_prefix(b"\\").unwrap_or(rest).strip_prefix(b"\":")?;
        Some(leading_digits(value.trim_ascii_start()))
    })
}

/// Reads the `(Name pid=1, ip=10.0.0.1)` prefixes that end shortly before `at`, and returns what precedes them.
fn read_processes<'a>(mut rest: &'a [u8], at: usize, origin: &mut Origin<'a>) -> &'a [u8] {
    for (depth, pid) in origin.pids.iter_mut().enumerate() {
        let Some(start) = PID.rfind(rest) else { break };
        let Some(end) = memchr(b')', &rest[start..]).map(|length| start + length) else { break };
        let is_ours = if depth == 0 { end + BEFORE_TIME > at } else { rest[end + 1..].trim_ascii().is_empty() };
        if !is_ours {
            break;
        }
        let inside = &rest[start + "pid=".len()..end];
        *pid = leading_digits(inside);
        origin.ip = IP.rfind(inside).map_or(origin.ip, |ip| &inside[ip + " ip=".len()..]);
        rest = &rest[..memrchr(b'(', &rest[..start]).unwrap_or(0)];
    }
    rest
}

/// A progress bar does not end its line, so the process's prefix stands before the bar and its carriage returns.
fn prefix_before_bar(before: &[u8]) -> Option<&[u8]> {
    let line = &before[memrchr(b'\n', before).map_or(0, |at| at + 1)..];
    let start = PID.rfind(line)?;
    let (prefix, bar) = line.split_at(start + memchr(b')', &line[start..])? + 1);
    (bar.contains(&b'\r') || bar.windows(2).any(|pair| pair == b"%|")).then_some(prefix)
}

/// A name, an address, or a number that may be a task's rank.
fn is_name(label: &[u8]) -> bool {
    let is_address = || str::from_utf8(label).is_ok_and(|text| text.parse::<Ipv4Addr>().is_ok());
    has_letters(label) || is_address() || is_rank(label)
}

pub fn is_rank(label: &[u8]) -> bool {
    (1..=5).contains(&label.len()) && label.iter().all(u8::is_ascii_digit)
}

fn is_in_name(c: &u8) -> bool {
    c.is_ascii_alphanumeric() || b"-_.".contains(c)
}

fn has_letters(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_alphabetic)
}

/// With whether the end of another line may be stuck to it.
fn label(lead: &[u8]) -> Option<(&[u8], bool)> {
    let is_spaced = lead.ends_with(b" ");
    let mut lead = lead.trim_ascii_end();
    // Docker's `--timestamps`.
    if let (rest, word) = last_word(lead)
        && last_time(word).is_some()
    {
        lead = rest;
    }
    let (rest, word) = last_word(lead);
    if let Some(service) = lead.strip_suffix(b"|").map(<[u8]>::trim_ascii_end) {
        // Compose: `vllm-1  | `. A log viewer's table may have a time or a line number there.
        let (rest, name) = split_end(service, is_in_name);
        let is_service = last_time(last_word(service).1).is_none() && !is_rank(name);
        return is_service.then(|| (name, has_letters(rest) || name.contains(&b'.')));
    }
    let name = if word.ends_with(b"]") {
        // kubectl: `[pod/vllm-0/server] `. Launchers: `[node1] `.
        let bracketed = &word[memrchr(b'[', word)?..];
        let name = &bracketed[1..bracketed.len() - 1];
        let is_host = is_spaced && name.iter().all(is_in_name) && name != b"INFO" && name != b"DEBUG";
        (is_host || name.starts_with(b"pod/")).then_some(name)
    } else if word.ends_with(b"]:") {
        // torchrun: `[rank0]:`. syslog: `host unit[123]: `.
        let open = memrchr(b'[', word)?;
        let is_syslog = open > 0 && word[open + 1].is_ascii_digit();
        Some(if is_syslog { &lead[last_word(rest).0.len()..] } else { &word[open..] }.trim_ascii_start())
    } else if let Some(word) = word.strip_suffix(b":").filter(|_| !has_letters(rest)) {
        // pdsh: `node1: `. grep: `a.log:` or `a.log:12:`. srun: `1: `. A progress bar's title: `Capturing: `.
        let is_title = |name: &[u8]| name[0].is_ascii_uppercase() && name[1..].iter().all(u8::is_ascii_lowercase);
        let name = word.split(|&c| c == b':').find(|part| !part.iter().all(u8::is_ascii_digit));
        name.filter(|name| !is_title(name)).or((is_spaced && is_rank(word)).then_some(word))
    } else {
        // stern: `vllm-0 server `, perhaps after a namespace.
        let (rest, pod) = last_word(rest);
        let is_kubernetes = |name: &[u8]| has_letters(name) && name.iter().all(is_in_name);
        let is_stern = is_spaced && pod.contains(&b'-') && is_kubernetes(pod) && is_kubernetes(word);
        (is_stern && !has_letters(last_word(rest).0)).then(|| lead[rest.len()..].trim_ascii_start())
    };
    name.map(|name| (name, false))
}

/// Removes the `INFO `, and any year, from what precedes a time.
fn without_level(text: &[u8]) -> &[u8] {
    let text = text.strip_suffix(b"-").map_or(text, |text| &text[..text.len().saturating_sub(4)]).trim_ascii_end();
    let bare = text.strip_suffix(b":").unwrap_or(text);
    bare.strip_suffix(b"INFO").or_else(|| bare.strip_suffix(b"DEBUG")).unwrap_or(text)
}

fn last_time(text: &[u8]) -> Option<(usize, Time)> {
    memrchr_iter(b':', text).find_map(|colon| {
        let start = colon.checked_sub("MM-DD HH:MM".len())?;
        Some((start, Time::parse(text.get(start..start + Time::WIDTH)?)?))
    })
}

pub fn last_line(text: &[u8]) -> &[u8] {
    &text[memrchr2(b'\n', b'\r', text).map_or(0, |at| at + 1)..]
}

pub fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())]
}

fn last_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (rest, word) = split_end(text, |c| !c.is_ascii_whitespace());
    (rest.trim_ascii_end(), word)
}

fn split_end(text: &[u8], belongs: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.len() - text.iter().rev().take_while(|c| belongs(c)).count())
}

fn leading_digits(text: &[u8]) -> &[u8] {
    &text[..text.iter().take_while(|c| c.is_ascii_digit()).count()]
}
