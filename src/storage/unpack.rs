//! Compressed files, which are unpacked into the cache so that they can be read in any order.

use std::io::{self, BufReader, Read, Write};

use super::cache::EntryWriter;
use super::wait::keep_waiting;
use crate::error::ReadError;

const BUFFER: usize = 1 << 20;

/// A way in which a whole file is compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// The compression of a file that starts with `magic`.
    pub fn of(magic: &[u8]) -> Option<Self> {
        match magic {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // A frame that is to be skipped may come first, as in the files of pzstd.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..0x60, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn decoder<'a>(self, packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        let packed = BufReader::with_capacity(BUFFER / 8, packed);
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
        })
    }
}

/// Writes the contents of the compressed file `packed` to `entry`.
pub(super) fn unpack(mut packed: impl Read, entry: &mut EntryWriter<'_>) -> Result<(), ReadError> {
    let mut magic = [0; 4];
    packed.read_exact(&mut magic)?;
    let compression = Compression::of(&magic).ok_or("it is no longer compressed")?;
    let (mut decoder, mut buffer) = (compression.decoder(magic.chain(packed))?, Vec::with_capacity(BUFFER));
    loop {
        keep_waiting()?;
        buffer.clear();
        if let Err(cause) = decoder.by_ref().take(BUFFER as u64).read_to_end(&mut buffer) {
            let problem = ReadError::from(cause).damage()?;
            return Err(format!("it is damaged or cut short ({problem})").into());
        }
        if buffer.is_empty() {
            return Ok(());
        }
        entry.write_all(&buffer)?;
    }
}
