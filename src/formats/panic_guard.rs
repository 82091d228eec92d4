//! Decoders from other crates panic on some damaged files. Such a panic becomes the file's error.

use std::cell::Cell;
use std::sync::Once;

use crate::error::{ReadError, catch_panic};

thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });

/// Runs `decode`, and turns a panic into its message.
pub(super) fn catch_decoder_panic<T>(decode: impl FnOnce() -> T) -> Result<T, String> {
    let was_decoding = IS_DECODING.replace(true);
    let outcome = catch_panic(decode);
    IS_DECODING.set(was_decoding);
    outcome
}

/// Runs `decode`, and turns a panic into the failure of a damaged sample.
pub fn guard_decoder<T>(decode: impl FnOnce() -> Result<T, ReadError>) -> Result<T, ReadError> {
    catch_decoder_panic(decode).unwrap_or_else(|panic| Err(format!("it is damaged ({panic})").into()))
}

/// Keeps the panics that become errors from being printed as well. Any other reaches the earlier panic hook.
///
/// The hook belongs to the program, so only the command and the Python extension call this. The library does not.
pub fn silence_decoder_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() || cfg!(panic = "abort") {
                print(panic);
            }
        }));
    });
}
