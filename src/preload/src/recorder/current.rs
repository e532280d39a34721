//! The pointer to each thread's state. A library's thread-local costs a call into the loader, so
//! most threads have a copy of it in a small table too.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::thread::Thread;
use crate::hooks::hot;
use crate::loader::stubs::thread_pointer;

thread_local! {
    // One with a destructor would be dead in `atexit` handlers, which still call CUDA.
    static STATE: Cell<*mut Thread> = const { Cell::new(null_mut()) };
    /// A destructor that calls CUDA after ours has run may be the thread's very last code.
    static IS_ENDING: Cell<bool> = const { Cell::new(false) };
}

struct Seat {
    /// A thread pointer, or 0. Only that thread touches `state`.
    owner: AtomicUsize,
    state: AtomicPtr<Thread>,
}

#[unsafe(link_section = hot::data_section!())]
static SEATS: [Seat; 128] = [const {
    Seat {
        owner: AtomicUsize::new(0),
        state: AtomicPtr::new(null_mut()),
    }
}; 128];

#[inline(always)]
fn seat_for(thread: usize) -> &'static Seat {
    // Threads' stacks lie a power of two and a guard page apart.
    &SEATS[(thread >> 12) % SEATS.len()]
}

pub fn get() -> *mut Thread {
    STATE.get()
}

#[inline(always)]
pub fn get_quickly() -> *mut Thread {
    #[cold]
    #[inline(never)]
    fn original() -> *mut Thread {
        get()
    }
    let thread = thread_pointer();
    let seat = seat_for(thread);
    match seat.owner.load(Relaxed) == thread {
        true => seat.state.load(Relaxed),
        false => original(),
    }
}

pub fn set(state: *mut Thread) {
    // A thread that ended with no `clear` may have had this one's pointer.
    leave_seat();
    STATE.set(state);
}

/// `clear` must follow before the thread ends, as a later thread may get the same pointer.
pub fn take_seat() {
    let thread = thread_pointer();
    let seat = seat_for(thread);
    let is_free = seat.owner.load(Relaxed) == 0 && !IS_ENDING.get();
    if is_free && (seat.owner.compare_exchange(0, thread, Acquire, Relaxed)).is_ok() {
        seat.state.store(STATE.get(), Relaxed);
    }
}

/// As the thread ends.
pub fn clear() {
    IS_ENDING.set(true);
    set(null_mut());
}

fn leave_seat() {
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
