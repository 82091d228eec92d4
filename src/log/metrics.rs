//! `metrics.jsonl`, and the TensorBoard events that mirror it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::media::MediaRecord;
use super::resume::EarlierSteps;
use super::{EVENTS_FILE, tensorboard};
use crate::error::{Attempt, Result};

/// One JSON object a line, with `version`, `step`, `time` and the step's values.
pub const METRICS_FILE: &str = "metrics.jsonl";
const VERSION: u32 = 1;

/// The keys that every line has, and that no value can therefore be called.
pub const RESERVED_NAMES: [&str; 3] = ["step", "time", "version"];

/// Numbers that belong to one step.
#[derive(Serialize, Deserialize)]
pub struct Metrics {
    /// The step, which is the horizontal axis of a chart.
    pub step: u64,
    /// Seconds since 1970.
    pub time: f64,
    /// The names and the numbers.
    pub values: Vec<(String, f64)>,
}

/// A line of the file.
#[derive(Serialize, Deserialize)]
struct JsonLine {
    step: u64,
    time: f64,
    #[serde(flatten)]
    values: BTreeMap<String, Value>,
    #[serde(default)]
    version: u32,
}

impl Metrics {
    fn to_json(&self) -> Vec<u8> {
        let number =
            |value: f64| if value == value as i64 as f64 { Value::from(value as i64) } else { value.into() };
        let values = self.values.iter().map(|(name, value)| (name.clone(), number(*value))).collect();
        let line = JsonLine { step: self.step, time: self.time, values, version: VERSION };
        serde_json::to_vec(&line).expect("its keys are strings")
    }

    pub(crate) fn from_json(line: &[u8]) -> Option<Self> {
        let JsonLine { step, time, values, .. } = serde_json::from_slice(line).ok()?;
        let values = values.into_iter().filter_map(|(name, value)| Some((name, value.as_f64()?)));
        Some(Self { step, time, values: values.collect() })
    }
}

/// A file that only grows, in whole records.
struct AppendFile {
    path: PathBuf,
    file: File,
    len: u64,
    pending: Vec<u8>,
    is_synced: bool,
}

impl AppendFile {
    /// Drops whatever follows the first `len` bytes.
    fn open(path: PathBuf, len: u64) -> Result<Self> {
        let file = File::options().create(true).append(true).open(&path).writing(&path)?;
        let found = file.metadata().writing(&path)?.len();
        if found > len {
            file.set_len(len).writing(&path)?;
        }
        Ok(Self { path, file, len: len.min(found), pending: Vec::new(), is_synced: false })
    }

    fn write(&mut self) -> Result<u64> {
        if let Err(cause) = self.file.write_all(&self.pending) {
            // On a full disk, half a record would make the file unreadable.
            let _ = self.file.set_len(self.len);
            return Err(cause).writing(&self.path);
        }
        self.len += self.pending.len() as u64;
        self.is_synced &= self.pending.is_empty();
        self.pending.clear();
        Ok(self.len)
    }

    fn sync(&mut self) -> Result<()> {
        if !self.is_synced {
            self.file.sync_data().writing(&self.path)?;
            self.is_synced = true;
        }
        Ok(())
    }
}

/// The length of the file up to its last line break.
fn whole_lines(mut file: BufReader<File>, _len: u64) -> std::io::Result<u64> {
    let (mut whole, mut line) = (0, Vec::new());
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        whole += line.len() as u64;
        line.clear();
    }
    Ok(whole)
}

pub(super) struct MetricsFiles {
    lines: AppendFile,
    events: AppendFile,
}

impl MetricsFiles {
    pub fn open(folder: &Path, [lines, events]: [u64; 2]) -> Result<Self> {
        let lines = AppendFile::open(folder.join(METRICS_FILE), lines)?;
        Ok(Self { lines, events: AppendFile::open(folder.join(EVENTS_FILE), events)? })
    }

    /// Cuts off the steps after `last_step` and any unfinished line, and writes the events anew
    /// from what is left. Returns the files' lengths and the last step that they hold.
    pub fn rewind(folder: &Path, last_step: u64) -> Result<([u64; 2], Option<u64>)> {
        let Self { lines, mut events } = Self::open(folder, [u64::MAX, 0])?;
        tensorboard::start(&mut events.pending);
        let unreadable = format!("read {}", lines.path.display());
        let mut reader = BufReader::new(File::open(&lines.path).cannot(&unreadable)?);
        let (mut kept, mut last_kept, mut line) = (0, None, Vec::new());
        while reader.read_until(b'\n', &mut line).cannot(&unreadable)? > 0 && line.ends_with(b"\n") {
            if let Some(metrics) = Metrics::from_json(&line) {
                if metrics.step > last_step {
                    break;
                }
                last_kept = Some(metrics.step);
                tensorboard::add(&metrics, &mut events.pending);
            }
            if events.pending.len() > 1 << 20 {
                events.write()?;
            }
            kept += line.len() as u64;
            line.clear();
        }
        Ok(([AppendFile::open(lines.path, kept)?.len, events.write()?], last_kept))
    }

    /// Cuts off an unfinished line or event, and returns the files' lengths.
    pub fn mend(folder: &Path) -> Result<[u64; 2]> {
        let Self { lines, events } = Self::open(folder, [u64::MAX; 2])?;
        let whole = |appended: AppendFile, measure: fn(BufReader<File>, u64) -> std::io::Result<u64>| {
            let len = File::open(&appended.path).and_then(|file| measure(BufReader::new(file), appended.len));
            let len = len.cannot(format_args!("read {}", appended.path.display()))?;
            AppendFile::open(appended.path, len)
        };
        let (lines, mut events) = (whole(lines, whole_lines)?, whole(events, tensorboard::whole_frames)?);
        if events.len == 0 {
            tensorboard::start(&mut events.pending);
        }
        Ok([lines.len, events.write()?])
    }

    pub fn show(&mut self, media: MediaRecord, earlier: &mut EarlierSteps) -> Result<()> {
        let (step, time, events) = (media.step, media.time, &mut self.events.pending);
        if !earlier.replace(&media.name, step) {
            return tensorboard::show(media, events);
        }
        let mut shown = Ok(());
        tensorboard::replacing(step, time, events, |events| shown = tensorboard::show(media, events));
        shown
    }

    pub fn add(&mut self, metrics: &Metrics, earlier: &mut EarlierSteps) {
        self.lines.pending.extend(metrics.to_json());
        self.lines.pending.push(b'\n');
        let replaced = metrics.values.iter().filter(|(name, _)| earlier.replace(name, metrics.step)).count();
        let (events, add) = (&mut self.events.pending, |events: &mut _| tensorboard::add(metrics, events));
        if replaced == 0 {
            add(events)
        } else {
            tensorboard::replacing(metrics.step, metrics.time, events, add)
        }
    }

    /// The bytes that have been added and not written.
    pub fn pending(&self) -> usize {
        self.lines.pending.len() + self.events.pending.len()
    }

    /// Writes what was added, and returns the files' lengths.
    pub fn write(&mut self) -> Result<[u64; 2]> {
        Ok([self.lines.write()?, self.events.write()?])
    }

    pub fn sync(&mut self) -> Result<()> {
        self.lines.sync()?;
        self.events.sync()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewinding_keeps_earlier_steps_and_foreign_lines_but_no_torn_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(METRICS_FILE);
        let line = |step| format!("{{\"step\":{step},\"time\":1.5,\"loss\":0.25}}\n");
        let head = format!("{}\n# a note\n{}", line(1), line(2));
        for (tail, last_step) in [(line(3), 2), (line(3).trim_end().to_owned(), 9)] {
            std::fs::write(&path, format!("{head}{tail}")).unwrap();
            let (lengths, last) = MetricsFiles::rewind(folder.path(), last_step).unwrap();
            assert_eq!(std::fs::read_to_string(&path).unwrap(), head);
            assert_eq!((lengths[0], last), (head.len() as u64, Some(2)));
        }
    }
}
