//! Tells native stacks apart without unwinding, which is too slow for every launch.
//!
//! For a stack seen before, the cache remembers how far each return address lies from the last.
//! Rereading those slots tells whether this is the same stack.

use cublame_recording::Frame;
use cublame_recording::hash::mix;

use super::places::{Known, Request};
use super::thread::Thread;
use super::{Recorder, names};
use crate::guard::uncancelled;
use crate::stacks::autograd::Node;
use crate::stacks::native::{self, Modules};

/// The stacks that a thread followed last. Checking one needs no look-up between its slots.
#[derive(Default)]
pub struct Trails([Trail; 32]);

#[derive(Default)]
struct Trail {
    key: u64,
    /// Each slot, innermost first, with the return address that it held.
    returns: Vec<(usize, u64)>,
    found: Option<Known>,
}

/// # Safety
/// Every slot beneath this one must have matched a stack that began at the same address. The
/// frame that held this slot then is on the stack now.
#[inline(always)]
unsafe fn return_address_in(slot: usize) -> u64 {
    // SAFETY: the caller vouches for the slot.
    unsafe { (slot as *const u64).read_volatile() }
}

impl Recorder {
    #[inline(never)]
    pub(super) fn native_place(
        &self,
        thread: &Thread,
        key: u64,
        request: &Request,
        node: Option<Node>,
    ) -> Known {
        let here = 0usize;
        let anchor = std::hint::black_box(&raw const here) as usize;
        let first_key = mix(key, anchor as u64);
        let trails = &mut thread.trails.borrow_mut().0;
        let trail = &mut trails[first_key as usize % trails.len()];
        // A place is good only for its epoch.
        let trail_key = mix(first_key, self.tables.epoch());
        // SAFETY: the key holds the anchor, and `all` stops at the first slot that differs.
        let is_same =
            |&(slot, address): &(usize, u64)| unsafe { return_address_in(slot) } == address;
        if let Some(known) = trail
            .found
            .filter(|_| trail.key == trail_key && trail.returns.iter().all(is_same))
        {
            return known;
        }

        (trail.key, trail.found) = (trail_key, None);
        trail.returns.clear();
        let (mut key, mut slot) = (first_key, anchor);
        while let Some(known) = self.places.get(key).map(Known) {
            if known.is_place() {
                trail.found = Some(known);
                return known;
            }
            slot += known.0 as usize;
            // SAFETY: the key that led here holds the anchor and every address beneath.
            let address = unsafe { return_address_in(slot) };
            trail.returns.push((slot, address));
            key = mix(key, address);
        }

        let returns = uncancelled(native::unwind);
        let mut steps = Vec::new();
        (key, slot) = (first_key, anchor);
        for frame in returns.iter().filter(|frame| frame.slot > anchor) {
            // A signal handler's frames can be on another stack; the walk stays on this one.
            let Some(step @ 1..0x100_0000) = frame.slot.checked_sub(slot) else {
                break;
            };
            steps.push((key, step as u64));
            (key, slot) = (mix(key, frame.address as u64), frame.slot);
        }
        uncancelled(|| self.store_place(&steps, key, request, node, self.native_frames(&returns)))
    }

    pub(super) fn native_frames(&self, returns: &[native::Return]) -> Vec<Frame> {
        let generation = names::generation();
        // Taken out of the lock, because finding a module takes the loader's.
        let mut modules = {
            let places = &mut self.lock().places;
            let modules = std::mem::take(&mut places.modules);
            if places.modules_generation == generation {
                modules
            } else {
                Modules::default()
            }
        };
        let frames = modules.frames(returns);
        let places = &mut self.lock().places;
        (places.modules, places.modules_generation) = (modules, generation);
        frames
    }
}
