//! What each thread remembers between calls.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::ptr::null;

use cublame_recording::{Event, Kind};
use once_cell::race::OnceBox;

use super::clock::Clock;
use super::native_places::Trails;
use super::recent::Recent;
use super::routine::{Calm, Routine};
use super::streams::KnownStreams;
use super::{Recorder, current, lifecycle};
use crate::abi::{Handle, SUCCESS, Status};
use crate::guard::{contain, rarely};
use crate::stacks::autograd::ThreadView;
use crate::stacks::frame_chain::FrameChain;
use crate::stacks::python;

/// What each launch reads comes first, to share cache lines.
#[repr(C, align(64))]
pub struct Thread {
    pub recorder: &'static Recorder,
    pub(super) calm: Calm,
    /// The runtime's call, while `within` says so.
    pub outer: Cell<Outer>,
    /// The event that a driver wrapper recorded for the runtime hook above it, and its status.
    pub recorded: Cell<Option<(u64, Status)>>,
    /// The status of this thread's latest event.
    pub last_failure: Cell<Status>,
    pub within: Cell<Within>,
    /// Whether this thread's latest event was a poll.
    pub(super) is_polling: Cell<bool>,
    pub(super) frames: Option<FrameChain>,
    pub autograd: ThreadView,
    errno: *mut i32,
    pub(super) routine: RefCell<Option<Routine>>,
    pub(super) clock: Clock,
    pub(super) recent: Recent,
    pub id: u32,
    pub(super) is_released_at_exit: bool,
    pub(super) streams: RefCell<KnownStreams>,
    /// The polls since this thread last did anything else.
    pub(super) polls: RefCell<Vec<Event>>,
    pub(super) trails: RefCell<Box<Trails>>,
}

/// Which hook, if any, the thread is already inside.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Within {
    Nothing,
    Runtime,
    Recording,
}

#[derive(Clone, Copy)]
pub struct Outer {
    pub symbol: &'static CStr,
    pub kind: Kind,
    pub host_function: Handle,
}

/// This thread's state, or `None` if nothing is being recorded. Starts the recorder if need be.
/// The reference must not leave the thread.
#[inline(always)]
pub fn current() -> Option<&'static Thread> {
    // SAFETY: the pointer is cleared before the state is freed, on this same thread.
    match unsafe { current::get().as_ref() } {
        Some(thread) => thread.recorder.is_recording().then_some(thread),
        None => contain(create),
    }
}

/// This thread's state if it has any, whether or not it is still being recorded.
#[inline(always)]
pub fn existing() -> Option<&'static Thread> {
    // SAFETY: as in `current`.
    unsafe { current::get_quickly().as_ref() }
}

/// As `current`, but only while this thread's launches are routine.
#[inline(always)]
pub fn calm() -> Option<&'static Thread> {
    match existing() {
        Some(thread) if thread.calm.lasts() => Some(thread),
        _ => {
            rarely();
            None
        }
    }
}

#[cold]
fn create() -> Option<&'static Thread> {
    let recorder = lifecycle::recorder()?;
    let thread = Box::leak(Box::new(Thread {
        recorder,
        // SAFETY: gettid has no preconditions. glibc has a wrapper only from 2.30.
        id: unsafe { libc::syscall(libc::SYS_gettid) } as u32,
        within: Cell::new(Within::Nothing),
        outer: Cell::new(Outer {
            symbol: c"",
            kind: Kind::Other,
            host_function: 0,
        }),
        is_released_at_exit: false,
        calm: Calm::default(),
        is_polling: Cell::new(false),
        frames: python::interpreter().map(|python| python.chain),
        routine: RefCell::new(None),
        clock: Clock::new(recorder.epoch),
        autograd: ThreadView::default(),
        // SAFETY: has no preconditions.
        errno: unsafe { libc::__errno_location() },
        recorded: Cell::new(None),
        last_failure: Cell::new(SUCCESS),
        streams: RefCell::default(),
        recent: Recent::default(),
        trails: RefCell::default(),
        polls: RefCell::default(),
    }));
    thread.is_released_at_exit = release_at_exit(thread);
    current::set(thread);
    Some(thread)
}

/// False if the process has no key to spare.
fn release_at_exit(thread: *const Thread) -> bool {
    static KEY: OnceBox<Option<libc::pthread_key_t>> = OnceBox::new();
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: the key is a live local, and the destructor takes what is stored below.
        Box::new((unsafe { libc::pthread_key_create(&mut key, Some(release)) } == 0).then_some(key))
    });
    // SAFETY: the key was created above.
    key.is_some_and(|key| unsafe { libc::pthread_setspecific(key, thread.cast()) } == 0)
}

unsafe extern "C" fn release(thread: *mut c_void) {
    current::clear();
    // SAFETY: this is the box that `create` leaked, and its thread is ending.
    let thread = unsafe { Box::from_raw(thread.cast::<Thread>()) };
    contain(|| {
        thread
            .streams
            .borrow_mut()
            .retire(&mut thread.recorder.lock().lanes, |_| true);
        Some(())
    });
}

/// In a forked child, the state belongs to the parent's recorder.
pub(super) fn abandon() {
    if existing().is_some() {
        release_at_exit(null());
    }
    current::clear_all();
}

impl Thread {
    #[inline(always)]
    pub(super) fn forget_polls(&self) {
        self.is_polling.set(false);
    }

    #[inline(always)]
    pub fn keeping_errno<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: this thread's errno lives as long as the thread.
        let found = unsafe { self.errno.read() };
        let result = work();
        // SAFETY: as above.
        unsafe { self.errno.write(found) };
        result
    }

    /// Runs bookkeeping, during which hooks pass calls straight through.
    #[inline(always)]
    pub fn recording<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let before = self.within.replace(Within::Recording);
        let result = contain(|| Some(work()));
        self.within.set(before);
        result
    }
}
