//! What makes a block safe to use although nobody has waited for it to reach the disk.
//!
//! That wait would hold up every download. A block can only lose bytes if its machine stops, so each ends with the
//! boot during which it was written and with a checksum. The checksum is compared once, on first use in another boot.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64;

/// The boot and the checksum.
type Seal = [u64; 2];
pub(super) const SEAL_BYTES: u64 = size_of::<Seal>() as u64;
/// What takes the boot's place once a block is known to be whole on the disk.
const EVERY_BOOT: u64 = 0x6b73_6964_2d6e_6f21;

static BOOT: LazyLock<u64> = LazyLock::new(|| {
    let id = std::fs::read("/proc/sys/kernel/random/boot_id");
    id.map_or_else(|_| RandomState::new().hash_one(0), |id| xxh3_64(&id))
});

/// Finds out which boot this is, while no other thread can be about to fork.
pub(super) fn prepare() {
    LazyLock::force(&BOOT);
}

/// What follows contents with this checksum.
pub(super) fn seal(checksum: u64) -> [u8; SEAL_BYTES as usize] {
    bytemuck::cast([*BOOT, checksum])
}

/// The length of the contents of the block at `path`, unless it is damaged. It is open as `file`, and has `len` bytes.
pub(super) fn sound_len(path: &Path, file: &File, len: u64) -> io::Result<Option<u64>> {
    let (Some(len), mut seal) = (len.checked_sub(SEAL_BYTES), Seal::default()) else { return Ok(None) };
    file.read_exact_at(bytemuck::bytes_of_mut(&mut seal), len)?;
    let [boot, checksum] = seal;
    if boot == *BOOT || boot == EVERY_BOOT {
        return Ok(Some(len));
    }
    let mut contents = vec![0; len as usize];
    file.read_exact_at(&mut contents, 0)?;
    if xxh3_64(&contents) != checksum {
        return Ok(None);
    }
    // If this fails, the block is just compared again.
    let _ = File::options().write(true).open(path).and_then(|same| {
        same.sync_data()?;
        same.write_all_at(&EVERY_BOOT.to_ne_bytes(), len)
    });
    Ok(Some(len))
}
