//! Decoders from other crates panic on some damaged files, which is then an error like any other.

use std::cell::Cell;
use std::sync::Once;

use crate::error::catch_panic;

thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });

/// Like `catch_panic`, but the panic is not printed. Any other still reaches the program's own hook.
pub(crate) fn catch_damage<T>(decode: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() || cfg!(panic = "abort") {
                print(panic);
            }
        }));
    });
    let was_decoding = IS_DECODING.replace(true);
    let outcome = catch_panic(decode);
    IS_DECODING.set(was_decoding);
    outcome
}
