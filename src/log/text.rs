//! The text log, rotated by size.

use std::io::Write;
use std::path::{Path, PathBuf};

use flexi_logger::writers::{ArcFileLogWriter, FileLogWriter, FileLogWriterHandle};
use flexi_logger::{Cleanup, Criterion, FileSpec, Naming};

use crate::error::{Attempt, Result};

/// The folder in a run that holds the logs.
pub const LOGS_FOLDER: &str = "logs";
const FILE_BYTES: u64 = 4 << 20;
/// The number of files, counting the one being written.
const FILES_KEPT: usize = 7;

pub(super) struct TextLog {
    current: PathBuf,
    file: ArcFileLogWriter,
    _open: FileLogWriterHandle,
    pending: String,
    is_synced: bool,
}

impl TextLog {
    pub fn open(run: &Path) -> Result<Self> {
        let folder = run.join(LOGS_FOLDER);
        let (file, open) =
            FileLogWriter::builder(FileSpec::default().directory(&folder).basename("ringfeed"))
                .rotate(Criterion::Size(FILE_BYTES), Naming::Numbers, Cleanup::KeepLogFiles(FILES_KEPT - 1))
                .cleanup_in_background_thread(false)
                .append()
                .try_build_with_handle()
                .writing(&folder)?;
        let current = folder.join("ringfeed_rCURRENT.log");
        Ok(Self { current, file, _open: open, pending: String::new(), is_synced: true })
    }

    /// Further lines of a message are indented, so that none can pass for a record of its own.
    pub fn add(&mut self, sender: &str, message: &str) {
        self.pending += &format!("{sender:<11} {}\n", message.replace('\n', "\n\t"));
    }

    pub fn write(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.is_synced = false;
        let before = self.current.metadata().map_or(0, |found| found.len());
        if let Err(cause) = self.file.write_all(self.pending.as_bytes()) {
            self.cut(before);
            return Err(cause).writing(&self.current);
        }
        self.pending.clear();
        Ok(())
    }

    /// Takes back the part of a failed write that followed the first `len` bytes, since it will be repeated.
    fn cut(&self, len: u64) {
        if let Ok(file) = std::fs::File::options().write(true).open(&self.current)
            && file.metadata().is_ok_and(|found| found.len() > len)
        {
            let _ = file.set_len(len);
        }
    }

    pub fn sync(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_synced, true) {
            return Ok(());
        }
        match std::fs::File::open(&self.current) {
            // Deleting the log is no reason to end a run.
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
            file => file.and_then(|file| file.sync_data()).writing(&self.current),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_files_are_kept_and_they_hold_the_newest_lines_in_order() {
        let run = tempfile::tempdir().unwrap();
        let padding = "x".repeat(1 << 20);
        for number in 0..40 {
            // Reopening is what a restarted logger does.
            let mut log = TextLog::open(run.path()).unwrap();
            log.add("learner-0", &format!("{number} {padding}"));
            log.write().unwrap();
            log.sync().unwrap();
        }
        let mut files: Vec<_> =
            run.path().join(LOGS_FOLDER).read_dir().unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        let text: String = files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
        let numbers: Vec<u32> =
            text.lines().map(|line| line.split_whitespace().nth(1).unwrap().parse().unwrap()).collect();
        assert_eq!((files.len(), numbers), (7, (12..40).collect()));
    }
}
