//! The pointer to each thread's state. A library's thread-local costs a call into the loader, so
//! most threads have a copy of it in a small table too.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::thread::Thread;
use crate::loader::stubs::thread_pointer;

thread_local! {
    // One with a destructor would be dead in `atexit` handlers, which still call CUDA.
    static STATE: Cell<*mut Thread> = const { Cell::new(null_mut()) };
}

struct Seat {
    /// A thread pointer, or 0. Only that thread touches `state`.
    owner: AtomicUsize,
    state: AtomicPtr<Thread>,
}

static SEATS: [Seat; 256] = [const {
    Seat {
        owner: AtomicUsize::new(0),
        state: AtomicPtr::new(null_mut()),
    }
}; 256];

#[inline(always)]
fn seat_for(thread: usize) -> &'static Seat {
    // Threads' stacks lie a power of two and a guard page apart.
    &SEATS[(thread >> 12) % SEATS.len()]
}

#[inline(always)]
pub fn get() -> *mut Thread {
    #[cold]
    #[inline(never)]
    fn original() -> *mut Thread {
        STATE.get()
    }
    let thread = thread_pointer();
    let seat = seat_for(thread);
    match seat.owner.load(Relaxed) == thread {
        true => seat.state.load(Relaxed),
        false => original(),
    }
}

/// Once for each `clear`, which must come before the thread ends.
pub fn set(state: *mut Thread) {
    STATE.set(state);
    let thread = thread_pointer();
    let seat = seat_for(thread);
    if (seat.owner.compare_exchange(0, thread, Acquire, Relaxed)).is_ok() {
        seat.state.store(state, Relaxed);
    }
}

pub fn clear() {
    STATE.set(null_mut());
    let thread = thread_pointer();
    let seat = seat_for(thread);
    if seat.owner.load(Relaxed) == thread {
        seat.state.store(null_mut(), Relaxed);
        seat.owner.store(0, Release);
    }
}

/// In a forked child, whose new threads get the stacks and pointers of the parent's.
pub fn clear_all() {
    STATE.set(null_mut());
    for seat in SEATS.iter().filter(|seat| seat.owner.load(Relaxed) != 0) {
        seat.state.store(null_mut(), Relaxed);
        seat.owner.store(0, Relaxed);
    }
}
