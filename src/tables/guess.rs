//! Which column of a table holds the labels, if nobody has said.

use super::naming::{is_id_name, is_label_name, is_outcome_name};

/// A column that may hold the labels.
pub(super) struct Candidate<'a> {
    /// The column's name, which is empty if the table has no header.
    pub name: &'a str,
    pub is_text: bool,
    /// Whether each row has a list in it.
    pub is_list: bool,
}

/// A place among the candidates, and what speaks for it.
#[derive(Clone, Copy)]
pub(super) enum Guess {
    Named(usize),
    OnlyText(usize),
}

impl Guess {
    pub fn place(self) -> usize {
        let (Self::Named(place) | Self::OnlyText(place)) = self;
        place
    }
}

/// Guesses the label's column. Returns `None` if nothing speaks for any column, or as much for several.
pub(super) fn guess_label(columns: &[Candidate<'_>]) -> Option<Guess> {
    let those = |holds: &dyn Fn(&Candidate<'_>) -> bool| {
        Vec::from_iter((0..columns.len()).filter(|&place| holds(&columns[place])))
    };
    let called = |name: &str| columns.iter().position(|column| column.name.eq_ignore_ascii_case(name));
    let named = those(&|column| is_label_name(column.name) && !column.name.eq_ignore_ascii_case("y"));
    match (&named[..], &those(&|column| is_outcome_name(column.name))[..]) {
        // Beside `survived`, `class` may be the one that a passenger travelled in.
        ([_], [_, ..]) if called("class").is_some() => return None,
        (&[only], _) | ([], &[only]) => return Some(Guess::Named(only)),
        ([], []) => {}
        _ => return None,
    }
    let texts = those(&|column| column.is_text);
    let has_x = called("x").is_some_and(|x| !columns[x].is_list);
    let is_coordinate =
        |y: &usize| has_x && !columns[*y].is_text && (called("z").is_some() || !texts.is_empty());
    if let Some(y) = called("y").filter(|y| !is_coordinate(y)) {
        return (texts.len() != 1 || texts[0] == y).then_some(Guess::Named(y));
    }
    // Labels stand first or last. Text among the other columns is more likely a feature.
    let data = those(&|column| !is_id_name(column.name));
    match texts[..] {
        [only] if [data.first(), data.last()].contains(&Some(&only)) => Some(Guess::OnlyText(only)),
        _ => None,
    }
}
