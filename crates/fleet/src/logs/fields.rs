//! The figures of a statistics line, in any of vLLM's wordings.

use crate::Figures;

/// Why a line cannot be read.
pub type Damage = &'static str;

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Prompt,
    Generation,
    Running,
    Waiting,
    GpuCache,
    CpuCache,
    HitRate,
}

const LONGEST_NAME: usize = 80;
const HIT_RATE: &[u8] = b"Prefix cache hit rate:";

impl Field {
    /// The field that `text` starts with, and what follows its colon.
    fn starting(text: &[u8]) -> Option<(Self, &[u8])> {
        let after = |name: &[u8], field| Some((field, text.strip_prefix(name)?));
        after(b"Avg prompt throughput:", Self::Prompt)
            .or_else(|| after(b"Avg generation throughput:", Self::Generation))
            .or_else(|| after(b"Running:", Self::Running))
            .or_else(|| after(b"Waiting:", Self::Waiting))
            .or_else(|| after(b"GPU KV cache usage:", Self::GpuCache))
            .or_else(|| after(HIT_RATE, Self::HitRate))
            .or_else(|| after(b"Pending:", Self::Waiting))
            .or_else(|| after(b"CPU KV cache usage:", Self::CpuCache))
    }

    fn allows(self, value: f64, unit: &[u8]) -> bool {
        match self {
            Self::Prompt | Self::Generation => unit == b"tokens/s",
            Self::Running | Self::Waiting => unit == b"reqs" && value == f64::from(value as u32),
            Self::GpuCache | Self::CpuCache | Self::HitRate => unit == b"%" && value <= 100.0,
        }
    }
}

/// `text` starts at `Avg prompt`. Also returns the length that was read.
pub fn figures(text: &[u8]) -> Result<(Figures, usize), Damage> {
    let mut values = [None; 7];
    let (mut rest, mut next) = (text, text);
    while let Some((field, after)) = name(next) {
        let amount = amount(after);
        if let Some(field) = field {
            let (value, ..) = amount.filter(|a| field.allows(a.0, a.1)).ok_or("a figure is cut short or garbled")?;
            if values[field as usize].replace(value).is_some() {
                return Err("another line runs into it");
            }
        }
        let Some((.., after)) = amount else { break };
        (rest, next) = (after, after.strip_prefix(b",").unwrap_or_default().trim_ascii_start());
    }
    let [Some(prompt), Some(generation), Some(running), Some(waiting), gpu, cpu, hit_rate] = values else {
        return Err("it is cut short");
    };
    let cache_usage = gpu.or(cpu).ok_or("it is cut short")?;
    // A line may well have no hit rate, but then it does not go on after a comma.
    if hit_rate.is_none() && rest.starts_with(b",") && is_cut_hit_rate(&rest[1..]) {
        return Err("it is cut short");
    }
    let figures =
        Figures { prompt, generation, running: running as u32, waiting: waiting as u32, cache_usage, hit_rate };
    Ok((figures, text.len() - rest.len()))
}

fn is_cut_hit_rate(text: &[u8]) -> bool {
    let text = text.strip_prefix(b" ").unwrap_or(text);
    text.first().is_none_or(|&first| first == HIT_RATE[0] || first.is_ascii_whitespace())
}

pub fn percentage(text: &[u8]) -> Option<f64> {
    amount(text).filter(|&(value, unit, _)| Field::HitRate.allows(value, unit)).map(|amount| amount.0)
}

/// Reads the words up to a colon, however the line was wrapped. They may name a field that we do not know.
fn name(text: &[u8]) -> Option<(Option<Field>, &[u8])> {
    if let Some((field, after)) = Field::starting(text) {
        return Some((Some(field), after));
    }
    let length =
        text.iter().take(LONGEST_NAME).take_while(|c| c.is_ascii_alphabetic() || c.is_ascii_whitespace()).count();
    let after = text[length..].strip_prefix(b":")?;
    let words: Vec<_> = text[..=length].split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    Some((Field::starting(&words.join(&b' ')).map(|found| found.0), after))
}

/// A number, its unit if it has one, and what follows.
fn amount(text: &[u8]) -> Option<(f64, &[u8], &[u8])> {
    let text = text.trim_ascii_start();
    // Python prints a tiny negative rounding error as -0.0.
    let text = if text.starts_with(b"-0.0%") { &text[1..] } else { text };
    let length = text.iter().take_while(|c| c.is_ascii_digit() || **c == b'.').count();
    let value: f64 = str::from_utf8(&text[..length]).ok().filter(|_| length <= 12)?.parse().ok()?;
    let spaced = text[length..].trim_ascii_start();
    let unit = [&b"tokens/s"[..], b"reqs", b"%"].into_iter().find(|unit| spaced.starts_with(unit));
    Some(unit.map_or((value, &[], &text[length..]), |unit| (value, unit, &spaced[unit.len()..])))
}
