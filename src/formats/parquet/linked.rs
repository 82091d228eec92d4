//! Images of which a table stores only the path.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::ReadError;
use crate::formats::ImageFormat;
use crate::storage::{Access, ByteSource, Cell, Location};

/// The number of bytes that show whether a file is an image.
const START_BYTES: u64 = 512;

/// Fills `cell` with the image file at `path`. A relative path starts at the working directory, as for
/// Hugging Face's `datasets`, or else beside `table`, which is the only place for a remote table. A failure is worded to follow the column's name.
pub(super) fn read_image(path: &[u8], table: &Location, cell: &mut Cell) -> Result<(), ReadError> {
    let is_address = path.windows(3).any(|part| part == b"://");
    let path = Path::new(OsStr::from_bytes(path));
    let read = if is_address {
        Err("a table's URLs are not followed; store the images in the table, or give the URLs to `Images`"
            .into())
    } else if table.is_remote() {
        read_remote(path, table, cell)
    } else if path.try_exists().is_ok_and(|exists| !exists) {
        read_file(&table.path.with_file_name("").join(path), cell)
    } else {
        read_file(path, cell)
    };
    read.map_err(|failure| failure.reworded(|cause| format!("is stored as {}: {cause}", path.display())))
}

/// Fills `cell` with the file at `path`. Whoever wrote the table chose the path, so only an image in a regular
/// file is read.
fn read_file(path: &Path, cell: &mut Cell) -> Result<(), ReadError> {
    let regular = |found: io::Result<std::fs::Metadata>| match found? {
        found if found.is_file() => Ok(found.len()),
        _ => Err(ReadError::from("that is no regular file")),
    };
    // Opening a device can have effects, and a pipe that takes the file's place would wait for a writer.
    regular(path.metadata())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let len = regular(file.metadata())?;
    fill_with_image(&ByteSource::Local(file), len, cell)
}

fn read_remote(path: &Path, table: &Location, cell: &mut Cell) -> Result<(), ReadError> {
    let file = table.beside(path)?.ok_or_else(|| io::Error::from_raw_os_error(libc::ENOENT))?;
    let file = file.try_open(Access::Blocks)?;
    fill_with_image(&file, file.len()?, cell)
}

fn fill_with_image(file: &ByteSource, len: u64, cell: &mut Cell) -> Result<(), ReadError> {
    cell.fill(file, 0, len.min(START_BYTES))?;
    if ImageFormat::of(&cell.bytes).is_none() {
        return Err("that is no image of a format that can be read".into());
    }
    cell.fill(file, 0, len)
}
