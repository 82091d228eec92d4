//! Numbers as people and spreadsheets write them.

/// Whether a cell is one of the ways to say that a value is unknown.
pub(super) fn is_missing(cell: &str) -> bool {
    ["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"]
        .iter()
        .any(|marker| cell.eq_ignore_ascii_case(marker))
}

/// A cell's value, reading a lone comma as a decimal one.
pub(super) fn number(cell: &str) -> Option<f64> {
    Notation::default().parse(cell, 0)
}

/// The start of a cell, for a message.
pub(super) fn shown(cell: &str) -> String {
    cell.chars().take(40).map(|mark| if mark.is_control() { ' ' } else { mark }).collect()
}

/// A cell that showed something about the notation: its line and its text.
type Evidence = Option<(u64, String)>;

/// Reads a file's numbers, and keeps track of whether their commas and points are unambiguous.
#[derive(Default)]
pub(super) struct Notation {
    /// Fields are separated by semicolons, as where a point groups thousands.
    pub is_continental: bool,
    /// A cell with this mark is no number.
    pub refused: Option<char>,
    comma: Evidence,
    point: Evidence,
    /// Whether any cell had that mark where it cannot be grouping thousands.
    comma_is_decimal: bool,
    point_is_decimal: bool,
}

/// "1,234" or "1.234", for the given mark.
fn may_be_thousands(cell: &str, mark: char) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    cell.trim_start_matches(['-', '+', '−']).split_once(mark).is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len())
            && !head.starts_with('0')
            && tail.len() == 3
            && is_digits(head)
            && is_digits(tail)
    })
}

impl Notation {
    /// A finite number, `true` or `false`. The cell must be trimmed.
    pub fn parse(&mut self, cell: &str, line: u64) -> Option<f64> {
        if self.refused.is_some_and(|mark| cell.contains(mark)) {
            return None;
        }
        let value = cell
            .parse::<f64>()
            .ok()
            .or_else(|| self.parse_unusual(cell, line))
            .filter(|value| value.is_finite())?;
        if !self.point_is_decimal && cell.contains('.') {
            self.point.get_or_insert_with(|| (line, cell.to_owned()));
            self.point_is_decimal = !may_be_thousands(cell, '.');
        }
        Some(value)
    }

    fn parse_unusual(&mut self, cell: &str, line: u64) -> Option<f64> {
        if let Some(truth) = ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word)) {
            return Some(truth as f64);
        }
        let value = cell.replace('−', "-").replace(',', ".").parse().ok().filter(|_| !cell.ends_with(','))?;
        if cell.contains(',') {
            self.comma.get_or_insert_with(|| (line, cell.to_owned()));
            self.comma_is_decimal |= !may_be_thousands(cell, ',');
        }
        Some(value)
    }

    /// The mark that is out of place, if `check` fails.
    pub fn unclear_mark(&self) -> char {
        if self.is_continental && self.point.is_some() && (self.comma_is_decimal || self.comma.is_none()) {
            '.'
        } else {
            ','
        }
    }

    /// Fails if the numbers could have been meant otherwise than they were read.
    pub fn check(&self) -> Result<(), String> {
        let remedy = "save the numbers without thousands separators";
        match (&self.comma, &self.point) {
            (Some((line, comma)), Some((other, point))) => Err(format!(
                "line {line} has `{comma}` and line {other} has `{point}`; {remedy}, and with one decimal mark"
            )),
            (Some((line, cell)), None) if !self.comma_is_decimal => Err(format!(
                "line {line}: the comma in `{cell}` may mark decimals or thousands; {remedy}, and with decimal points"
            )),
            (None, Some((line, cell))) if self.is_continental && !self.point_is_decimal => Err(format!(
                "line {line}: the point in `{cell}` may mark decimals or thousands; {remedy}, and with commas between fields"
            )),
            _ => Ok(()),
        }
    }
}

/// Keeps a spreadsheet from running a name as a formula.
pub fn as_text(name: &str) -> String {
    let is_formula =
        name.len() > 1 && name.starts_with(['=', '+', '-', '@', '\t', '\r']) && name.parse::<f64>().is_err();
    if is_formula { format!("'{name}") } else { name.to_owned() }
}
