//! Reads where a call came from, without taking the GIL: the caller may hold a lock that the
//! GIL's holder is waiting for.

pub mod autograd;
mod forward_places;
pub mod frame_chain;
mod layouts;
mod line_table;
pub mod native;
pub mod python;
pub mod thread_state;
mod thread_variable;
pub mod uncaught;

/// # Safety
/// `address + offset` must hold a readable, aligned `T`.
#[inline(always)]
unsafe fn field<T: Copy>(address: usize, offset: usize) -> T {
    // SAFETY: the caller vouches for the address.
    unsafe { ((address + offset) as *const T).read() }
}
