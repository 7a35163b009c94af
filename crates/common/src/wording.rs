//! Values as people read them in messages.

pub fn byte_size(bytes: usize) -> String {
    let within = |shift: u32| bytes as f64 / f64::from(1 << shift);
    match bytes >> 20 {
        0 => format!("{:.1} KiB", within(10)),
        1..1024 => format!("{:.1} MiB", within(20)),
        _ => format!("{:.2} GiB", within(30)),
    }
}

/// With nothing that could start a line or drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        match c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

#[test]
fn a_size_has_the_largest_unit_that_it_fills() {
    let sizes = [0, 1536, 1 << 20, 1023 << 20, 5 << 28].map(byte_size);
    assert_eq!(sizes, ["0.0 KiB", "1.5 KiB", "1.0 MiB", "1023.0 MiB", "1.25 GiB"]);
}
