//! Finds a library's private thread-local variable by the value that its getter has just returned,
//! so that later reads need no call.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::guard::contain;
use crate::loader::Scope;
use crate::loader::module::Module;

const UNKNOWN: usize = usize::MAX;
const NOT_FOUND: usize = usize::MAX - 1;

pub struct ThreadVariable {
    library: Scope,
    /// The length of the library's block of thread-local variables.
    words: usize,
    index: AtomicUsize,
}

impl ThreadVariable {
    pub fn of(module: &Module, library: Scope) -> Self {
        Self {
            library,
            words: module.thread_local_bytes / size_of::<usize>(),
            index: AtomicUsize::new(UNKNOWN),
        }
    }

    /// This thread's copy, which holds `value` now. Only a value other than 0 can tell which it
    /// is, and only if no other word of the block holds it too.
    #[inline]
    pub fn locate(&self, value: usize) -> Option<NonNull<usize>> {
        match (self.index.load(Relaxed), value) {
            (NOT_FOUND, _) | (UNKNOWN, 0) => None,
            (index, _) => contain(|| self.search(index, value)),
        }
    }

    #[cold]
    fn search(&self, index: usize, value: usize) -> Option<NonNull<usize>> {
        let found = self.block().and_then(|block| {
            // SAFETY: the word lies in this thread's block, which no other thread writes.
            let holds = |&index: &usize| unsafe { block.add(index).read_volatile() } == value;
            let candidates = if index == UNKNOWN {
                0..self.words
            } else {
                index..index + 1
            };
            let mut holders = candidates.filter(holds);
            let index = holders.next().filter(|_| holders.next().is_none())?;
            // SAFETY: as above.
            Some((index, unsafe { block.add(index) }))
        });
        self.index
            .store(found.map_or(NOT_FOUND, |(index, _)| index), Relaxed);
        found.map(|(_, variable)| variable)
    }

    fn block(&self) -> Option<NonNull<usize>> {
        let mut block: *mut usize = std::ptr::null_mut();
        // SAFETY: the handle is an open library's, and this request writes one pointer.
        unsafe {
            libc::dlinfo(
                self.library.0 as _,
                libc::RTLD_DI_TLS_DATA,
                (&raw mut block).cast(),
            )
        };
        NonNull::new(block).filter(|block| block.is_aligned())
    }
}
