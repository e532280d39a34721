//! Follows the calling thread's Python frames, and reads no more of them than tells stacks apart.

use cublame_recording::hash;

use super::field;
use super::layouts::{Bytecode, Layout};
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
    /// The position points into the code object, and so tells which that is.
    position_tells_code: bool,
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
            position_tells_code: matches!(layout.bytecode, Bytecode::Inline(_)),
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

    /// Folds the address of each live frame into `state`. Shim frames are taken too, so that the
    /// loop has one branch.
    #[inline(always)]
    fn fold_frames(&self, mut state: u64, add: impl Fn(u64, usize) -> u64) -> u64 {
        let mut frame = self.top_frame(self.thread_states.own());
        let mut room = 2 * MAX_FRAMES;
        while frame != 0 {
            state = add(state, frame);
            // SAFETY: a live frame of this thread, read by its version's layout.
            let caller = unsafe { field(frame, self.previous.into()) };
            room -= 1;
            frame = std::hint::select_unpredictable(room == 0, 0, caller);
        }
        state
    }

    /// Folds each frame's code object and position into `state`.
    #[inline(always)]
    pub(super) fn fold(&self, state: u64, add: impl Fn(u64, usize, u32) -> u64) -> u64 {
        let (code, position) = (self.code.into(), self.position.into());
        // SAFETY: a live frame of this thread, read by its version's layout. Of a position that
        // is a pointer, the low half is enough to tell it within its code.
        self.fold_frames(state, |state, frame| unsafe {
            add(state, field(frame, code), field(frame, position))
        })
    }

    /// Chains the stack to `state`. It tells stacks apart for as long as no code object is freed.
    #[inline(always)]
    pub fn hash(&self, state: u64) -> u64 {
        if !self.position_tells_code {
            return self.hash_with_code(state);
        }
        // SAFETY: as in `fold`, and this position is a whole pointer.
        let pointer_in = |frame| unsafe { field(frame, self.position.into()) };
        self.fold_frames(state, |state, frame| hash::chain(state, pointer_in(frame)))
    }

    #[cold]
    #[inline(never)]
    fn hash_with_code(&self, state: u64) -> u64 {
        self.fold(state, |state, code, position| {
            hash::chain(state, hash::mix_pair(0, code as u64, position.into()))
        })
    }
}
