//! The calling thread's `PyThreadState`, which needs no GIL to find.
//!
//! CPython keeps it under a pthread key, three calls away, and each of them is on a page that
//! PyTorch has pushed out of the processor's reach since the last launch. glibc stores the first
//! keys' values in the thread's control block, so the value is looked for there once, and then
//! read from the same place on every thread.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::layouts::Finalizing;
use super::{field, uncaught};
use crate::hooks::hot;
use crate::loader::Scope;
use crate::loader::stubs::thread_pointer;

/// How far into the control block those values can lie. The block is 1,792 bytes or more.
const SEARCHED_BYTES: usize = 1344;

/// From the thread pointer to the value; 0 where CPython is to be asked.
#[unsafe(link_section = hot::data_section!())]
static OFFSET: AtomicUsize = AtomicUsize::new(0);

/// For when the key may be deleted or made anew: as Python exits, and in a forked child.
pub fn ask_from_now_on() {
    OFFSET.store(0, Relaxed);
}

#[derive(Clone, Copy)]
pub struct ThreadStates {
    /// Not null once the interpreter is finalizing.
    finalizing: &'static AtomicUsize,
    ask: unsafe extern "C" fn() -> usize,
}

impl ThreadStates {
    pub fn find(finalizing: Finalizing) -> Option<Self> {
        let runtime = Scope::GLOBAL.find(c"_PyRuntime")?;
        // SAFETY: the runtime is static, and its version's layout leads to an atomic word of it.
        // The signature is CPython's in every supported version.
        let states = unsafe {
            let offset = match finalizing {
                Finalizing::At(offset) => offset,
                Finalizing::AtOffsetIn(entry) => field(runtime, entry),
            };
            Self {
                finalizing: AtomicUsize::from_ptr((runtime + offset) as *mut usize),
                ask: Scope::GLOBAL.function(c"PyGILState_GetThisThreadState")?,
            }
        };
        OFFSET.store(offset_of(states.asked()).unwrap_or(0), Relaxed);
        Some(states)
    }

    /// To be called at some point of each finalization. A program may start Python again, which
    /// hides that there was one.
    pub fn note_any_finalization(&self) {
        if self.finalizing.load(Relaxed) != 0 {
            ask_from_now_on();
            uncaught::forget_exit();
        }
    }

    /// 0 if the thread has none, or if finalization, which frees them, is near.
    #[inline(always)]
    pub fn own(&self) -> usize {
        let offset = OFFSET.load(Relaxed);
        // SAFETY: every thread's control block has one layout, and it starts with a word.
        let state = unsafe { field::<usize>(thread_pointer().wrapping_add(offset), 0) };
        if offset == 0 || state == 0 || self.finalizing.load(Relaxed) != 0 {
            return self.asked();
        }
        state
    }

    #[cold]
    #[inline(never)]
    pub fn asked(&self) -> usize {
        if uncaught::is_exiting_elsewhere() || self.finalizing.load(Relaxed) != 0 {
            return 0;
        }
        // SAFETY: it may be called from any thread.
        unsafe { (self.ask)() }
    }
}

/// pybind11 keeps the state under a key too, but a later one, as CPython makes its own first.
fn offset_of(state: usize) -> Option<usize> {
    // SAFETY: pthread_self has no preconditions, and in glibc gives the control block.
    let block = unsafe { libc::pthread_self() } as usize;
    let mut words = (block..block + SEARCHED_BYTES).step_by(size_of::<usize>());
    // SAFETY: the word lies within the block.
    let found = words.find(|&word| state != 0 && unsafe { field::<usize>(word, 0) } == state)?;
    Some(found.wrapping_sub(thread_pointer()))
}
