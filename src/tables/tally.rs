//! Tells a column of text from a column of numbers with some bad cells.

use xxhash_rust::xxh3::xxh3_64;

use super::cells::{is_missing, number};

/// The most different values that count as few.
pub(super) const FEW: usize = 20;

/// A count of cells, and of how many of them differ, up to one more than `FEW`.
#[derive(Clone, Default)]
struct Count {
    cells: usize,
    hashes: Vec<u32>,
}

impl Count {
    fn add(&mut self, cell: &str) {
        self.cells += 1;
        if self.hashes.len() <= FEW {
            let hash = xxh3_64(cell.as_bytes()) as u32;
            if !self.hashes.contains(&hash) {
                self.hashes.push(hash);
            }
        }
    }

    fn different(&self) -> usize {
        self.hashes.len()
    }
}

/// What a column's cells look like.
#[derive(Clone, Default)]
pub(super) struct Tally {
    numbers: Count,
    words: Count,
    /// The words that are a number and a unit.
    with_units: usize,
    has_fractions: bool,
}

impl Tally {
    pub fn add(&mut self, cell: &str) {
        if let Some(value) = number(cell) {
            self.numbers.add(cell);
            self.has_fractions |= value.fract() != 0.0;
        } else if is_decorated_number(cell) {
            self.numbers.add(cell);
        } else if !is_missing(cell) && !is_formula_error(cell) {
            self.words.add(cell);
            self.with_units += usize::from(has_unit(cell));
        }
    }

    /// Whether the column is text. If it is not, each of its words is a bad cell.
    pub fn is_text(&self) -> bool {
        let Self { numbers, words, .. } = self;
        let all = numbers.cells + words.cells;
        let is_measured = numbers.different() > FEW && words.different() <= 2
            || words.different() > FEW && self.with_units * 10 > words.cells * 9;
        if words.cells == 0 || is_measured {
            return false;
        }
        // Rooms may be 1, 2, 3 or `4+`. A typo does not come again and again.
        let is_graded = numbers.different() <= FEW
            && words.cells >= (3 * words.different()).max(5)
            && words.cells * 100 >= all;
        // Tickets may be `113803` or `PC 17599`.
        let is_coded = !self.has_fractions
            && (words.different() >= 4 && words.cells * 6 > all
                || words.different() > FEW && words.cells * 10 > all);
        words.cells >= numbers.cells || is_graded || is_coded
    }
}

/// Whether a cell is what a spreadsheet shows for a formula that failed, such as `#DIV/0!`.
fn is_formula_error(cell: &str) -> bool {
    cell.starts_with('#') && cell.ends_with(['!', '?']) && !cell.contains(char::is_lowercase)
}

/// Whether a cell is meant as a number and cannot be read as one, such as `$5`, `12%`, `1 200.5` or `inf`.
fn is_decorated_number(cell: &str) -> bool {
    let is_decoration = |mark: char| mark.is_whitespace() || "$€£¥₹%()+-−'<>~".contains(mark);
    let bare = cell.trim_matches(is_decoration);
    // `4+` and `<18` name groups, and not amounts.
    if cell.ends_with('+') || cell.starts_with(['<', '>']) {
        return false;
    }
    if bare.parse::<f64>().is_ok_and(|value| !value.is_nan()) || number(bare).is_some() {
        return true;
    }
    let groups: Vec<_> = bare.split([',', '.', ' ', '\'', '’', '_', '\u{a0}', '\u{202f}']).collect();
    let is_digits = |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    match &groups[..] {
        [first, second, rest @ ..] => {
            groups.iter().all(is_digits)
                && first.len() <= 3
                && second.len() == 3
                && rest.iter().rev().skip(1).all(|group| group.len() == 3)
        }
        _ => false,
    }
}

/// Whether a cell is like `12 kg` or `5.1cm`, and not like the seat `12A`.
fn has_unit(cell: &str) -> bool {
    let amount = cell.trim_end_matches(|mark: char| mark.is_alphabetic() || "°/²³".contains(mark));
    let unit = cell.len() - amount.len();
    (unit > 1 || amount.contains([' ', '.'])) && unit <= 8 && number(amount.trim_end()).is_some()
}
