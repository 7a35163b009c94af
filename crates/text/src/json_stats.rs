//! Counts what a JSON text holds before it is parsed, since parsing can take 60 times its bytes.

use anyhow::{Result, ensure};

/// As deep as `serde_json` reads.
const MAX_DEPTH: usize = 127;
const MAX_CONTAINERS: usize = 1 << 18;
const MAX_VALUES: usize = 1 << 20;
const MAX_IDS: usize = 1 << 23;

/// Fields whose lists of numbers are read in place. Any other value is copied several times on its way to a template.
const ID_FIELDS: [&[u8]; 4] = [b"prompt", b"input", b"token_ids", b"tokens"];
/// The same, at any depth.
const TENSOR_FIELDS: [&[u8]; 2] = [b"forward_backward_input", b"forward_input"];

/// The sum over any number of texts. One that is not JSON is left for the parser to refuse.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct JsonStats {
    containers: usize,
    values: usize,
    ids: usize,
}

impl JsonStats {
    /// Adds a request's body, whose token ids have a limit of their own.
    pub fn add_body(&mut self, json: &[u8]) -> Result<()> {
        self.count(json, Some(1))
    }

    /// Adds an object that has a request's body as a field.
    pub fn add_batch_line(&mut self, json: &[u8]) -> Result<()> {
        self.count(json, Some(2))
    }

    pub fn add(&mut self, json: &[u8]) -> Result<()> {
        self.count(json, None)
    }

    /// About how much memory the parsed values take, besides their text.
    pub fn parsed_bytes(&self) -> usize {
        (self.ids + self.values + 4 * self.containers) * size_of::<serde_json::Value>()
    }

    fn count(&mut self, json: &[u8], body_depth: Option<usize>) -> Result<()> {
        // A bit for each open container, the innermost lowest, which is set for an object.
        let mut objects = 0u128;
        let mut depth = 0usize;
        let mut at = 0;
        let mut last_string = &json[..0];
        let mut ends_number = false;
        let mut in_ids = false;
        let mut in_tensors = false;
        while let Some(&byte) = json.get(at) {
            at += 1;
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'"' => {
                    last_string = string_at(&json[at..]);
                    at += last_string.len() + 1;
                }
                b':' if body_depth.is_some_and(|body_depth| depth <= body_depth) => {
                    (in_ids, in_tensors) = (ID_FIELDS.contains(&last_string), TENSOR_FIELDS.contains(&last_string));
                }
                b'[' | b'{' => {
                    (objects, depth) = (objects << 1 | u128::from(byte == b'{'), depth + 1);
                    ensure!(depth <= MAX_DEPTH, "JSON may be nested at most {MAX_DEPTH} levels deep");
                    self.containers += 1;
                }
                b']' | b'}' => (objects, depth) = (objects >> 1, depth.saturating_sub(1)),
                b',' if ends_number
                    && objects & 1 == 0
                    && (in_tensors || (in_ids && Some(objects.count_ones() as usize) == body_depth)) =>
                {
                    self.ids += 1
                }
                b',' => self.values += 1,
                _ => {}
            }
            ends_number = byte.is_ascii_digit();
        }
        ensure!(self.containers <= MAX_CONTAINERS, "JSON may have at most {MAX_CONTAINERS} objects and lists");
        ensure!(self.values < MAX_VALUES, "JSON may have at most {MAX_VALUES} values besides a prompt's token ids");
        ensure!(self.ids < MAX_IDS, "JSON may have at most {MAX_IDS} token ids or values of tensors");
        Ok(())
    }
}

/// What comes before the closing quote.
fn string_at(rest: &[u8]) -> &[u8] {
    let mut end = 0;
    while let Some(&byte) = rest.get(end).filter(|&&byte| byte != b'"') {
        end += if byte == b'\\' { 2 } else { 1 };
    }
    &rest[..end.min(rest.len())]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn stats(body: &str) -> JsonStats {
        let mut stats = JsonStats::default();
        stats.add_body(body.as_bytes()).unwrap();
        stats
    }

    /// A value, with how many containers it has and how many commas.
    fn random(rng: &mut fastrand::Rng, depth: usize) -> (Value, [usize; 2]) {
        if depth == 0 || rng.bool() {
            let text: String = (0..rng.usize(..6)).map(|_| b"\"\\,[{:1"[rng.usize(..7)] as char).collect();
            return (if rng.bool() { text.into() } else { rng.u8(..).into() }, [0, 0]);
        }
        let (items, counts): (Vec<_>, Vec<_>) = (0..rng.usize(..4)).map(|_| random(rng, depth - 1)).unzip();
        let sum = counts.iter().fold([1, items.len().saturating_sub(1)], |a, b| [a[0] + b[0], a[1] + b[1]]);
        let keys = (0..).map(|index| format!("\",{index}\\"));
        (if rng.bool() { items.into() } else { keys.zip(items).collect() }, sum)
    }

    #[test]
    fn punctuation_counts_only_outside_of_strings_and_any_beginning_can_be_counted() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (value, [containers, values]) = random(&mut rng, 5);
            let text = format!("{value:#}");
            assert_eq!(stats(&text), JsonStats { containers, values, ids: 0 }, "{text}");
            stats(&text[..rng.usize(..text.len())]);
        }
    }

    #[test]
    fn only_numbers_that_are_read_in_place_are_ids() {
        let ids = |body: Value| stats(&format!("{body:#}")).ids;
        assert_eq!(ids(json!({"prompt": [[1, 2, 3], [4, 5]], "stop_token_ids": [1, 2]})), 3);
        assert_eq!(ids(json!({"input": [{"content": [1, 2]}, "1", "2"], "tools": {"prompt": [1, 2]}})), 0);
        assert_eq!(ids(json!({"forward_input": {"a": 1, "data": [0.5, 2, 3]}})), 2);
        let mut line = JsonStats::default();
        line.add_batch_line(br#"{"prompt": [1, 2], "body": {"prompt": [1, 2, 3]}, "x": [[1, 2]]}"#).unwrap();
        assert_eq!(line.ids, 2);
    }

    #[test]
    fn the_depth_is_the_parsers() {
        for depth in [MAX_DEPTH, MAX_DEPTH + 1] {
            let text = "[".repeat(depth) + &"]".repeat(depth);
            assert_eq!(JsonStats::default().add(text.as_bytes()).is_ok(), serde_json::from_str::<Value>(&text).is_ok());
        }
    }
}
