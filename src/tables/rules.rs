//! How text and gaps become a model's inputs. The rules are learnt from the training rows and stored with
//! the model, so a change to these types needs a migration.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::Table;
use super::array::MAX_WIDTH;
use super::cells::{is_missing, shown};
use super::contents::{Contents, Dictionary, Reading};
use super::encoding::{Scaling, Standard};
use super::naming::is_id_name;
use super::spelling::{Matcher, by_case, composed, is_typo, tidied};
use crate::error::{ReadError, Result};

/// The most categories of one column that get an input. They are the commonest.
const MAX_CATEGORIES: usize = 1000;
const SHOWN_CATEGORIES: usize = 6;

/// What is done with a column that is more than numbers. A column with no rule gives one input, and the
/// training rows' mean stands in for a gap in it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rule {
    /// The column's name, or its number from 1 if it has none.
    pub(super) column: String,
    /// The value's position among a row's features, from 0.
    pub(super) place: usize,
    #[serde(flatten)]
    action: RuleAction,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "rule", rename_all = "snake_case")]
enum RuleAction {
    /// The number, or `fill` for a gap, and then an input that is 1 for a gap.
    Fill { fill: f64 },
    /// An input for each category and then, if `flags_gaps`, one for a gap. Any other text sets none.
    Categories {
        categories: Vec<String>,
        flags_gaps: bool,
        #[serde(skip)]
        matcher: OnceLock<Box<Matcher>>,
    },
    /// The column gives no input.
    LeaveOut { reason: String },
}

impl RuleAction {
    fn leave_out(reason: &str) -> Self {
        Self::LeaveOut { reason: reason.to_owned() }
    }

    /// Chooses the action for a column of text. `counts` has the number of training rows with each of the
    /// dictionary's texts.
    fn for_text(dictionary: &Dictionary, counts: &[usize]) -> Self {
        // From a text on fewer rows, a model would learn those rows by heart.
        let least = (counts.iter().sum::<usize>() / 100).clamp(2, 10);
        let texts = || {
            let texts = dictionary.texts.iter().map(|text| &**text);
            texts.zip(counts.iter().copied()).filter(|(_, count)| *count > 0)
        };
        // Beside empty cells, a common `NA` or `None` says something else than they do.
        let has_empty = texts().any(|(text, _)| text.is_empty());
        let is_gap = |&(text, count): &(&str, usize)| {
            text.is_empty() || is_missing(text) && !(has_empty && count >= least)
        };
        let (flags_gaps, mut common) = (texts().any(|text| is_gap(&text)), Vec::new());
        let groups = by_case(texts().filter(|text| !is_gap(text)));
        for group in &groups {
            let (usual, usual_count) = group[0];
            let (typos, others): (Vec<_>, Vec<_>) =
                group[1..].iter().partition(|(_, count)| is_typo(*count, usual_count));
            common.push((usual, usual_count + typos.iter().map(|(_, count)| count).sum::<usize>()));
            common.extend(others);
        }
        common.retain(|(_, count)| *count >= least);
        common.sort_unstable_by_key(|&(text, count)| (Reverse(count), text));
        let mut categories: Vec<_> =
            common.iter().take(MAX_CATEGORIES).map(|(text, _)| composed(text).into_owned()).collect();
        categories.sort();
        if groups.is_empty() {
            return Self::leave_out("it is empty");
        }
        if categories.is_empty() && !flags_gaps {
            return Self::leave_out(&format!("no text is on {least} or more rows, so it has no categories"));
        }
        Self::Categories { categories, flags_gaps, matcher: OnceLock::new() }
    }

    /// Whether the action has categories, and they cover under a tenth of the texts that `counts` counts.
    fn covers_little(&self, dictionary: &Dictionary, counts: &[usize]) -> bool {
        let Self::Categories { categories, .. } = self else { return false };
        let (matcher, mut filled, mut covered) = (Matcher::new(categories), 0, 0);
        for (text, count) in dictionary.texts.iter().zip(counts).filter(|(text, _)| !is_missing(text)) {
            filled += count;
            covered += matcher.find(text).map_or(0, |_| *count);
        }
        covered * 10 < filled
    }
}

impl Rule {
    /// The number of inputs that the column gives.
    pub(super) fn inputs(&self) -> usize {
        match &self.action {
            RuleAction::Fill { .. } => 2,
            RuleAction::Categories { categories, flags_gaps, .. } => {
                categories.len() + usize::from(*flags_gaps)
            }
            RuleAction::LeaveOut { .. } => 0,
        }
    }

    /// How the column is read, unless it is as numbers.
    pub(super) fn reading(&self) -> Option<Reading> {
        match self.action {
            RuleAction::Fill { .. } => None,
            RuleAction::Categories { .. } => Some(Reading::Text),
            RuleAction::LeaveOut { .. } => Some(Reading::Skipped),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "column `{}`: ", self.column)?;
        match &self.action {
            RuleAction::Fill { fill } => {
                write!(f, "gaps are filled with the mean, {}, and flagged", *fill as f32)
            }
            RuleAction::Categories { categories, .. } if categories.is_empty() => {
                write!(f, "no text is common enough for a category, so only its gaps are flagged")
            }
            RuleAction::Categories { categories, flags_gaps, .. } => {
                let names: Vec<_> =
                    categories.iter().take(SHOWN_CATEGORIES).map(|name| shown(name)).collect();
                let more = if categories.len() > names.len() { ", ..." } else { "" };
                let noun = if categories.len() == 1 { "category" } else { "categories" };
                write!(
                    f,
                    "{} {noun} ({}{more}), and none for other text",
                    categories.len(),
                    names.join(", ")
                )?;
                f.write_str(if *flags_gaps { "; gaps are flagged" } else { "" })
            }
            RuleAction::LeaveOut { reason } => write!(f, "left out, because {reason}"),
        }
    }
}

/// The rules for `rows` of `table`, and the scaling of the inputs that they give.
pub(super) fn fit(table: &Table, contents: &Contents, rows: &[usize]) -> Result<(Vec<Rule>, Standard)> {
    let (numbers, gaps) = Standard::with_gaps(&table.features, rows).map_err(ReadError::into_error)?;
    let (mut actions, barely_covered) =
        text_and_id_actions(table, contents, rows).map_err(ReadError::into_error)?;
    for (place, &gaps) in gaps.iter().enumerate().filter(|(_, gaps)| **gaps > 0) {
        let fill = RuleAction::Fill { fill: numbers.mean[place] };
        actions.entry(place).or_insert(if gaps == rows.len() {
            RuleAction::leave_out("it is empty")
        } else {
            fill
        });
    }
    let rules: Vec<_> = actions
        .into_iter()
        .map(|(place, action)| Rule { column: table.name_at(place), place, action })
        .collect();
    let inputs = table.width() - rules.len() + rules.iter().map(Rule::inputs).sum::<usize>();
    if let (0, Some(first)) = (inputs, rules.first()) {
        return Err(table.error(format_args!("no column can be a feature; {first}")));
    }
    let is_idle = |rule: &Rule| rule.inputs() == 0 || barely_covered.contains(&rule.place);
    if let Some(&place) =
        barely_covered.first().filter(|_| rules.len() == table.width() && rules.iter().all(is_idle))
    {
        return Err(table.error(format_args!(
            "no column can be a feature; the texts of `{}` are nearly all rare, and only categories can be \
             learnt from, so turn free text into numbers first",
            table.name_at(place)
        )));
    }
    if inputs > MAX_WIDTH {
        let problem =
            format_args!("its categories and flags make {inputs} features, and the limit is {MAX_WIDTH}");
        return Err(table.error(format_args!("{problem}; leave some columns out with --ignore-columns")));
    }
    let (mut standard, mut next) = (Standard { mean: Vec::new(), std: Vec::new() }, rules.iter().peekable());
    for place in 0..table.width() {
        let rule = next.next_if(|rule| rule.place == place);
        let end = standard.mean.len() + rule.map_or(1, Rule::inputs);
        if rule.is_none_or(|rule| rule.reading().is_none()) {
            standard.mean.push(numbers.mean[place]);
            standard.std.push(numbers.std[place]);
        }
        // Categories and flags stay 0 or 1, since standardising would make the rarest the loudest.
        standard.mean.resize(end, 0.0);
        standard.std.resize(end, 1.0);
    }
    Ok((rules, standard))
}

/// The actions by place, and the places of the columns whose categories cover under a tenth of their texts.
fn text_and_id_actions(
    table: &Table,
    contents: &Contents,
    rows: &[usize],
) -> Result<(BTreeMap<usize, RuleAction>, Vec<usize>), ReadError> {
    let mut texts: Vec<_> = contents
        .dictionaries
        .iter()
        .map(|(&place, found)| (place, found, vec![0; found.texts.len()]))
        .collect();
    let may_be_id = |place: &usize| {
        !contents.is_in_list(*place)
            && !contents.dictionaries.contains_key(place)
            && is_id_name(&table.name_at(*place))
    };
    let named = 0..if table.columns.is_some() { table.width() } else { 0 };
    let mut ids: Vec<_> = named.filter(may_be_id).map(|place| (place, HashSet::new())).collect();
    if texts.is_empty() && ids.is_empty() {
        return Ok(Default::default());
    }
    let mut values = vec![0.0; table.width()];
    for &row in rows {
        table.features.read(row, &mut values)?;
        for (place, _, counts) in &mut texts {
            counts[values[*place] as usize] += 1;
        }
        ids.retain(|(place, _)| values[*place].fract() == 0.0);
        for (place, seen) in &mut ids {
            seen.insert((values[*place] as f32).to_bits());
        }
    }
    // Long ids that are near each other round to one float.
    ids.retain(|(_, seen)| seen.len() * 10 > rows.len() * 9);
    let mut actions: BTreeMap<_, _> =
        ids.iter().map(|(place, _)| (*place, RuleAction::leave_out("it is an id"))).collect();
    let mut barely_covered = Vec::new();
    for (place, dictionary, counts) in &texts {
        let action = RuleAction::for_text(dictionary, counts);
        if action.covers_little(dictionary, counts) {
            barely_covered.push(*place);
        }
        actions.insert(*place, action);
    }
    Ok((actions, barely_covered))
}

/// Fills `out` with the scaled inputs for a row's `values`.
pub(super) fn apply(rules: &[Rule], scaling: &Scaling, contents: &Contents, values: &[f64], out: &mut [f32]) {
    let (mut rules, mut input) = (rules.iter().peekable(), 0);
    out.fill(0.0);
    for (place, &value) in values.iter().enumerate() {
        let rule = rules.next_if(|rule| rule.place == place);
        match rule.map(|rule| &rule.action) {
            // The mean is 0 once it is standardised.
            None if value.is_nan() => {}
            None => out[input] = scaling.apply(input, value),
            Some(&RuleAction::Fill { fill }) => {
                out[input] = scaling.apply(input, if value.is_nan() { fill } else { value });
                out[input + 1] = value.is_nan().into();
            }
            Some(RuleAction::Categories { categories, flags_gaps, matcher }) => {
                let text = contents.text(place, value);
                let matcher = matcher.get_or_init(|| Box::new(Matcher::new(categories)));
                let category = matcher.find(&text).or_else(|| matcher.find(&tidied(&text)));
                let gap = (*flags_gaps && is_missing(&text)).then_some(categories.len());
                if let Some(offset) = category.or(gap) {
                    out[input + offset] = 1.0;
                }
            }
            Some(RuleAction::LeaveOut { .. }) => {}
        }
        input += rule.map_or(1, Rule::inputs);
    }
}
