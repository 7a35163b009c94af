//! Tables for a terminal, a spreadsheet and a Markdown page. In each, text stays text.

use tokenmill_common::printable;
use unicode_width::UnicodeWidthStr;

pub const ABSENT: &str = "N/A";

pub fn figure(value: Option<f64>, unit: &str) -> String {
    value.map_or(ABSENT.into(), |value| format!("{value:.2}{unit}"))
}

pub fn percent(share: Option<f64>) -> String {
    figure(share.map(|share| share * 100.0), "%")
}

pub fn boxed<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = [headings.map(str::to_owned)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [_; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let rule =
        |left, middle, right| format!("{left}{}{right}\n", widths.map(|width| "─".repeat(width + 2)).join(middle));
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| format!("│ {cell}{} ", " ".repeat(width - cell.width())));
        cells.collect::<String>() + "│\n"
    };
    let body: String = rows[1..].iter().map(line).collect();
    [rule('┌', "┬", '┐'), line(&rows[0]), rule('├', "┼", '┤'), body, rule('└', "┴", '┘')].concat()
}

/// A spreadsheet runs a cell that starts like a formula, quoted or not. Some also split cells at semicolons.
pub fn csv_text(text: &str) -> String {
    let defused = |part: &str| match part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').chars().next() {
        Some('=' | '+' | '-' | '@' | '＝' | '＋' | '－' | '＠') => format!("'{part}"),
        _ => part.to_owned(),
    };
    let text = printable(text).split(';').map(defused).collect::<Vec<_>>().join(";");
    if text.contains([',', ';', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

pub fn markdown_text(text: &str) -> String {
    let mut escaped = String::new();
    for c in printable(text).chars() {
        if "\\`*_[]<>|&~$".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// Rows whose cells line up on the left, two spaces apart.
pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let widths: [_; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.width()));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_fits_wide_characters_and_shows_control_characters() {
        let table = boxed(["A", "Name"], [["模型".into(), "a\nb".into()]]);
        assert_eq!(table, "┌──────┬──────┐\n│ A    │ Name │\n├──────┼──────┤\n│ 模型 │ a\\nb │\n└──────┴──────┘\n");
    }

    #[test]
    fn no_text_becomes_a_formula_or_another_cell() {
        assert_eq!(csv_text("constant@1.00req/s"), "constant@1.00req/s");
        assert_eq!(csv_text(" =SUM(1,\"2\")"), "\"' =SUM(1,\"\"2\"\")\"");
        let (mut random, alphabet) =
            (fastrand::Rng::with_seed(1), ['=', '+', '-', '@', ' ', '\t', '\n', '"', ';', 'a']);
        for _ in 0..2000 {
            let text: String = (0..random.usize(..6)).map(|_| random.choice(alphabet).unwrap()).collect();
            let cell = csv_text(&text);
            let is_formula = |part: &str| part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
            assert!(!cell.contains(['\n', '\t']) && !cell.split(';').any(is_formula), "{text:?} gave {cell:?}");
        }
    }
}
