//! Some bytes of one version of a file, read in order through as many requests as that takes.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::retry::{Attempts, Failure, Retry};
use super::{Answer, Object};
use crate::error::ReadError;
use crate::storage::indexed::stale;

pub struct Download {
    object: Arc<Object>,
    /// The bytes that are still to be read.
    pub(super) left: Range<u64>,
    answer: Option<Answer>,
    /// What has arrived and has not been read. It ends at the answer's `start`, which moves along.
    arrived: Bytes,
    /// The attempts since the last progress, once there have been any.
    attempts: Option<Attempts>,
}

impl Download {
    /// `waited` says since when the caller has been waiting for these bytes, if that was someone else's attempts.
    pub(super) fn new(object: Arc<Object>, bytes: Range<u64>, waited: Option<Attempts>) -> Self {
        Self { object, left: bytes, answer: None, arrived: Bytes::new(), attempts: waited }
    }

    /// Runs `step` until it succeeds, with a new request after each failure.
    fn retried<T>(&mut self, step: impl Fn(&mut Self) -> Result<T, Failure>) -> Result<T, ReadError> {
        let mut attempts = self.attempts.unwrap_or_else(Attempts::new);
        loop {
            let failure = match step(self) {
                Ok(done) => return Ok(done),
                Err(Failure::Missing) if !self.object.is_sample => stale("has been removed").into(),
                Err(Failure::Final(failure)) => failure.never_skipped().into(),
                Err(failure) => failure,
            };
            let subject = self.object.path().display().to_string();
            let mut retry = Retry::resumed(&self.object.remote.settings, &subject, attempts);
            (self.answer, self.attempts) = (None, None);
            retry.pause_after(failure)?;
            attempts = retry.attempts();
            self.attempts = Some(attempts);
        }
    }

    fn answer(&mut self) -> Result<&mut Answer, Failure> {
        if let Some(answer) = self.answer.take() {
            return Ok(self.answer.insert(answer));
        }
        let Object { remote, key, version, .. } = &*self.object;
        let answer = remote.client.get(key, self.left.clone())?;
        let has_other_tag = answer.tag.zip(version.tag).is_some_and(|(now, then)| now != then);
        if has_other_tag || answer.len.is_some_and(|len| len != version.len) {
            return Err(stale("has changed").into());
        }
        if answer.is_whole && answer.len.is_none() && answer.tag.zip(version.tag).is_none() {
            // It may be a page about an error, which some servers send as if it were the file.
            return Err(Failure::Passing(
                "the answer has neither the file's length nor its tag".to_owned(),
                None,
            ));
        }
        if answer.start > self.left.start {
            return Err(Failure::refusal("the server sent other bytes than it was asked for", libc::EPROTO));
        }
        Ok(self.answer.insert(answer))
    }

    /// Makes the first request, and says whether the server has ignored its range.
    pub(super) fn is_sent_whole(&mut self) -> Result<bool, ReadError> {
        self.retried(|download| Ok(download.answer()?.is_whole))
    }

    /// Lets more bytes arrive. It passes over those that the server sends unasked.
    fn receive(&mut self) -> Result<(), Failure> {
        let Range { start, end } = self.left;
        let answer = self.answer()?;
        let mut bytes = loop {
            let cut = || Failure::Passing("the answer ended early".to_owned(), None);
            let bytes = (answer.body)()?.ok_or_else(cut)?;
            answer.start += bytes.len() as u64;
            if answer.start > start {
                break bytes.slice(bytes.len() - (answer.start - start) as usize..);
            }
            crate::storage::keep_waiting()?;
        };
        bytes.truncate((end - start).try_into().unwrap_or(usize::MAX));
        (self.arrived, self.attempts) = (bytes, None);
        Ok(())
    }

    /// The next bytes, up to `most`. There are none only at the end.
    pub(super) fn next(&mut self, most: usize) -> Result<Bytes, ReadError> {
        if self.arrived.is_empty() && !self.left.is_empty() {
            self.retried(Self::receive)?;
        }
        let bytes = self.arrived.copy_to_bytes(most.min(self.arrived.len()));
        self.left.start += bytes.len() as u64;
        Ok(bytes)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.next(buffer.len())?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
