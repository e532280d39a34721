//! Follows the calling thread's Python frames, and reads no more of them than tells stacks apart.

use cublame_recording::hash;

use super::field;
use super::layouts::Layout;
use super::thread_state::ThreadStates;
use crate::guard::rarely;

/// Deeper stacks lose their outermost frames.
pub(super) const MAX_FRAMES: usize = 512;

/// The offsets that this needs of a `Layout`, small enough for each thread to keep a copy.
#[derive(Clone, Copy)]
pub struct FrameChain {
    pub(super) thread_states: ThreadStates,
    top: u8,
    top_within: Option<u8>,
    previous: u8,
    code: u8,
    position: u8,
}

impl FrameChain {
    pub(super) fn find(layout: &Layout) -> Option<Self> {
        let small = |offset| u8::try_from(offset).ok();
        Some(Self {
            thread_states: ThreadStates::find(layout.finalizing)?,
            top: small(layout.top_frame.0)?,
            top_within: layout.top_frame.1.map(u8::try_from).transpose().ok()?,
            previous: small(layout.frame_previous)?,
            code: small(layout.frame_code)?,
            position: small(layout.frame_position)?,
        })
    }

    #[inline(always)]
    pub(super) fn top_frame(&self, state: usize) -> usize {
        if state == 0 {
            rarely();
            return 0;
        }
        // SAFETY: this thread's live state, read by its version's layout.
        unsafe {
            match (field(state, self.top.into()), self.top_within) {
                (holder @ 1.., Some(offset)) => field(holder, offset.into()),
                (frame, _) => frame,
            }
        }
    }

    /// Folds each frame's code object and position into 0. Shim frames are taken too, so that
    /// the loop has one branch.
    #[inline(always)]
    pub(super) fn fold(&self, add: impl Fn(u64, usize, u32) -> u64) -> u64 {
        let mut frame = self.top_frame(self.thread_states.own());
        let (mut state, mut room) = (0, 2 * MAX_FRAMES);
        while frame != 0 {
            // SAFETY: a live frame of this thread, read by its version's layout. Of a position
            // that is a pointer, the low half is enough to tell it within its code.
            let (code, position, caller) = unsafe {
                (
                    field(frame, self.code.into()),
                    field(frame, self.position.into()),
                    field(frame, self.previous.into()),
                )
            };
            state = add(state, code, position);
            room -= 1;
            frame = std::hint::select_unpredictable(room == 0, 0, caller);
        }
        state
    }

    /// Tells stacks apart for as long as no code object is freed.
    #[inline(always)]
    pub fn hash(&self) -> u64 {
        self.fold(|state, code, position| hash::mix_pair(state, code as u64, position.into()))
    }
}
