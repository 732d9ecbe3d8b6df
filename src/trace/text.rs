//! Names, times and counts as people read them.

use std::fmt;

/// The most characters of a name in a picture or a table.
const NAME_CHARS: usize = 40;

/// `name` on one line, cut to a width, with nothing that a terminal or an XML parser would act on.
pub(super) fn printable(name: &str) -> String {
    let mut text = String::new();
    for c in name.chars().take(NAME_CHARS) {
        let is_layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || is_layout || matches!(c, '\u{fffe}' | '\u{ffff}') {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    if name.chars().nth(NAME_CHARS).is_some() {
        text.push_str("...");
    }
    text
}

/// Nanoseconds, shown in a unit that suits them.
pub(super) struct Time(pub(super) u64);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.0 as f64;
        f.pad(&match self.0 {
            0..1_000 => format!("{} ns", self.0),
            1_000..1_000_000 => format!("{:.2} us", nanos / 1e3),
            1_000_000..1_000_000_000 => format!("{:.2} ms", nanos / 1e6),
            _ => format!("{:.2} s", nanos / 1e9),
        })
    }
}

/// A number and its noun, which takes an "s" in the plural.
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
