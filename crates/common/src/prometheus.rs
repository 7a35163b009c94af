//! A line of a Prometheus page.

/// `name{label="text",...} 1.0`, perhaps with a time after it.
#[derive(Debug, PartialEq)]
pub struct MetricSample<'a> {
    pub name: &'a str,
    labels: Vec<(&'a str, String)>,
    /// Finite.
    pub value: f64,
}

impl<'a> MetricSample<'a> {
    /// Tells which lines are worth reading, also of those that are garbled.
    pub fn name_of(line: &str) -> &str {
        &line[..line.find(['{', ' ']).unwrap_or(0)]
    }

    pub fn parse(line: &'a str) -> Option<Self> {
        let name = Self::name_of(line);
        let mut labels = Vec::new();
        let mut rest = &line[name.len()..];
        if let Some(inside) = rest.strip_prefix('{') {
            rest = inside;
            while !rest.starts_with('}') {
                let (label, quoted) = rest.split_once("=\"")?;
                let (text, after) = unquote(quoted)?;
                labels.push((label, text));
                rest = after.trim_start_matches([',', ' ']);
            }
            rest = &rest[1..];
        }
        let value = rest.split_whitespace().next()?.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { name, labels, value })
    }

    /// Empty if it has none, which is the same to Prometheus.
    pub fn label(&self, name: &str) -> &str {
        self.labels.iter().find(|label| label.0 == name).map_or("", |label| &label.1)
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(quoted: &str) -> Option<(String, &str)> {
    let mut text = String::new();
    let mut characters = quoted.chars();
    loop {
        text.push(match characters.next()? {
            '"' => return Some((text, characters.as_str())),
            '\\' => characters.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
            plain => plain,
        });
    }
}

#[test]
fn a_sample_has_its_labels_unescaped() {
    let sample = MetricSample::parse(r#"a:b{x="} \"é\\\n", y="1",} 2e1 1700000000"#).unwrap();
    assert_eq!((sample.name, sample.value), ("a:b", 20.0));
    assert_eq!(["x", "y", "z"].map(|name| sample.label(name)), ["} \"é\\\n", "1", ""]);
    assert_eq!(MetricSample::parse("a 1").map(|sample| sample.value), Some(1.0));
    for garbled in ["# TYPE a counter", "a{x=\"1} 2", "a{x=\"1\"", "a{} NaN", "a", ""] {
        assert_eq!(MetricSample::parse(garbled), None, "{garbled}");
    }
}
