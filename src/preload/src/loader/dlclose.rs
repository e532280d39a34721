//! Notices unloaded modules, as the next one may get the same addresses and link another runtime.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Scope, exports};
use crate::guard::contain;
use crate::recorder::names;

/// The `dlclose` that the program would call without this library.
///
/// # Safety
/// `handle` must be valid for `dlclose`.
pub(super) unsafe fn close(handle: *mut c_void) -> i32 {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    if REAL.load(Relaxed) == 0 {
        REAL.store(Scope::AFTER_US.find(c"dlclose").unwrap_or(0), Relaxed);
    }
    match REAL.load(Relaxed) {
        0 => -1,
        // SAFETY: this is the next definition of `dlclose`, and the caller vouches for the handle.
        real => unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_void) -> i32>(real)(handle)
        },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlclose(handle: *mut c_void) -> i32 {
    // SAFETY: the handle is the program's own.
    let status = unsafe { close(handle) };
    if status == 0 {
        contain(|| exports::forget_unloaded().then(names::code_changed));
    }
    status
}
