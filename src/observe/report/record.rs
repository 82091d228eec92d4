//! What a run's folder says about it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::de::IgnoredAny;

use super::chart::short;
use super::resumes::Resumes;
use crate::error::{Error, Result};
use crate::log::{LOGS_FOLDER, METRICS_FILE, Metrics, RESERVED_NAMES};
use crate::run::settings::read_text;
use crate::run::{CONFIG_FILE, MACHINE_FILE};

/// A curve has between half this many points and this many, so a long run takes no more memory.
const POINTS: usize = 600;
const MAX_EVENTS: usize = 10_000;

/// One metric, as the means of equally many neighbouring values.
#[derive(Default)]
pub(super) struct Series {
    /// The sums of the steps and of the values, and their number.
    groups: Vec<[f64; 3]>,
    /// The doublings of the groups' size so far.
    doublings: i32,
    pub last: f64,
}

impl Series {
    fn add(&mut self, step: u64, value: f64) {
        let sum = |one: [f64; 3], other: [f64; 3]| [0, 1, 2].map(|at| one[at] + other[at]);
        if self.groups.last().is_none_or(|group| group[2] >= 2f64.powi(self.doublings)) {
            if self.groups.len() == POINTS {
                self.groups = self.groups.chunks(2).map(|pair| sum(pair[0], pair[1])).collect();
                self.doublings += 1;
            }
            self.groups.push([0.0; 3]);
        }
        let group = self.groups.last_mut().expect("one has been added");
        *group = sum(*group, [step as f64, value, 1.0]);
        self.last = value;
    }

    pub fn points(&self) -> Vec<[f64; 2]> {
        self.groups
            .iter()
            .map(|[steps, values, count]| [steps / count, values / count])
            .filter(|[_, value]| value.abs() < 1e300)
            .collect()
    }
}

/// A replaced process, or a resume.
pub(super) struct RunEvent {
    /// The seconds since the run's start.
    pub time: f64,
    pub is_replacement: bool,
    pub text: String,
}

impl RunEvent {
    /// Reads a line of the owner's log. These two forms of line are part of the run folder's stored format.
    fn parse(time: f64, line: &str) -> Option<Self> {
        match line.strip_prefix("starting at step ") {
            Some("0") => None,
            Some(step) => Some(Self { time, is_replacement: false, text: format!("resumed at step {step}") }),
            None => line.ends_with("was replaced").then(|| Self {
                time,
                is_replacement: true,
                text: line.to_owned(),
            }),
        }
    }
}

pub(super) struct RunRecord {
    pub name: String,
    pub series: BTreeMap<String, Series>,
    steps: u64,
    /// The time from the run's first sign of life to its last.
    pub seconds: f64,
    pub events: Vec<RunEvent>,
    pub config: Vec<(String, String)>,
    pub machine: Vec<(String, String)>,
}

fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
    let file = File::open(path).map_err(|cause| Error::in_file(path, cause))?;
    Ok(BufReader::new(file).split(b'\n').map(move |line| line.map_err(|cause| Error::in_file(path, cause))))
}

/// Finds where the metrics go back. Also returns the number of lines, since the file may still be growing.
fn find_resumes(path: &Path) -> Result<(Resumes, usize)> {
    /// A line's names. Unlike [`Metrics`], it has the names whose values are not finite.
    #[derive(serde::Deserialize)]
    struct Names {
        step: u64,
        #[serde(flatten)]
        values: BTreeMap<String, IgnoredAny>,
    }

    let (mut resumes, mut count) = (Resumes::default(), 0);
    for line in lines(path)? {
        if let Ok(Names { step, values }) = serde_json::from_slice(&line?) {
            for name in values.into_keys().filter(|name| !RESERVED_NAMES.contains(&name.as_str())) {
                resumes.note(name, count, step);
            }
        }
        count += 1;
    }
    Ok((resumes, count))
}

/// The keys and values of a file, if it is there.
fn entries<E: std::fmt::Display>(
    path: &Path,
    parse: impl Fn(&str) -> Result<BTreeMap<String, serde_json::Value>, E>,
) -> Result<Vec<(String, String)>> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    let parsed = parse(&read_text(path)?).map_err(|cause| Error::in_file(path, cause))?;
    let entries = parsed.into_iter().filter(|(key, value)| key != "version" && !value.is_null());
    Ok(entries
        .map(|(key, value)| (key, value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
        .collect())
}

impl RunRecord {
    pub fn read(folder: &Path) -> Result<Self> {
        let (mut series, mut steps, mut span) = (BTreeMap::<_, Series>::new(), 0, [f64::INFINITY, 0.0]);
        let mut see = |time: f64| span = [span[0].min(time), span[1].max(time)];
        let path = folder.join(METRICS_FILE);
        if !path.exists() {
            return Err(Error::in_file(
                folder,
                format_args!("this is no run's folder: it has no {METRICS_FILE}"),
            ));
        }
        let (resumes, count) = find_resumes(&path)?;
        for (number, line) in lines(&path)?.take(count).enumerate() {
            let Some(Metrics { step, time, values }) = Metrics::from_json(&line?) else { continue };
            see(time);
            for (name, value) in values {
                if !resumes.hides(&name, number, step) {
                    steps = steps.max(step);
                    series.entry(name).or_default().add(step, value);
                }
            }
        }
        let mut events = Vec::new();
        let logs =
            folder.join(LOGS_FOLDER).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        for log in logs.filter(|path| path.extension().is_some_and(|ending| ending == "log")) {
            for line in lines(&log)? {
                if let Some((time, message)) = owners_message(&String::from_utf8_lossy(&line?)) {
                    see(time);
                    events.extend(RunEvent::parse(time, message));
                }
            }
        }
        events.sort_by(|one, other| one.time.total_cmp(&other.time));
        events.truncate(MAX_EVENTS);
        for event in &mut events {
            event.time -= span[0];
        }
        Ok(Self {
            name: folder.display().to_string(),
            series,
            steps,
            seconds: (span[1] - span[0]).max(0.0),
            events,
            config: entries(&folder.join(CONFIG_FILE), |text| toml::from_str(text))?,
            machine: entries(&folder.join(MACHINE_FILE), |text| serde_json::from_str(text))?,
        })
    }

    pub fn summary(&self) -> Vec<(String, String)> {
        let replaced = self.events.iter().filter(|event| event.is_replacement).count();
        let own = [
            ("steps", self.steps.to_string()),
            ("seconds", short(self.seconds)),
            ("processes replaced", replaced.to_string()),
        ];
        let scores = super::LEADING.iter().filter_map(|name| {
            Some((format!("last {name}"), format!("{:.4}", self.series.get(*name)?.last)))
        });
        own.map(|(key, value)| (key.to_owned(), value)).into_iter().chain(scores).collect()
    }
}

/// The time and the text of a log's line, if the owner wrote it.
fn owners_message(line: &str) -> Option<(f64, &str)> {
    let (time, rest) = line.strip_prefix("owner ")?.trim_start().split_once(' ')?;
    let (_level, message) = rest.trim_start().split_once(' ')?;
    Some((chrono::DateTime::parse_from_rfc3339(time).ok()?.timestamp_millis() as f64 / 1e3, message))
}
