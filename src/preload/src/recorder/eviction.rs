//! Gets the ring's next entries ready to be overwritten, a batch at a time.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cublame_recording::BATCH_EVENTS;

use super::{Recorder, storage};
use crate::guard::contain;
use crate::hooks::hot;

/// The events of the newest batch that are known to overwrite nothing that is still needed.
#[derive(Default)]
pub struct Harmless {
    end: AtomicU64,
}

impl Harmless {
    /// A thread that was held up after taking its number may be in an older batch, of which this
    /// says nothing.
    #[inline(always)]
    pub fn includes(&self, seq: u64) -> bool {
        let last = self.end.load(Relaxed).wrapping_sub(1);
        (seq <= last) & (seq ^ last < BATCH_EVENTS)
    }
}

impl Recorder {
    /// Keeps what an event is about to overwrite. At the start of a batch it looks at all of that
    /// batch, which usually spares the rest of its events the look.
    #[cold]
    #[inline(never)]
    #[unsafe(link_section = hot::section!())]
    pub(super) fn make_room(&self, seq: u64) {
        let starts_batch = seq.is_multiple_of(BATCH_EVENTS);
        let mut end = seq + if starts_batch { BATCH_EVENTS } else { 1 };
        if !self.ring.has_room_for(seq..end) {
            end = contain(|| Some(self.keep_overwritten(seq..end))).unwrap_or(seq);
        }
        if starts_batch {
            self.harmless.end.fetch_max(end, Relaxed);
        }
    }

    /// Does so for the first of these events, and gives the next for which it is yet to be done.
    #[inline(never)]
    fn keep_overwritten(&self, Range { start, end }: Range<u64>) -> u64 {
        let overwritten = self.ring.overwritten_by(start);
        if let Some(old) = overwritten.filter(|old| self.still_needed(old)) {
            self.lock()
                .keeper
                .keep(&old, |kept| self.still_needed(kept));
        }
        // A process that makes few calls should not pay for pages that it never uses.
        if let (Some(words), 1..) = (self.ring.stretch_starting_at(start), start) {
            storage::make_writable(words);
        }
        let is_needed = |&later: &u64| {
            (self.ring.glance_at_overwritten_by(later)).is_some_and(|old| self.still_needed(&old))
        };
        (start + 1..end).find(is_needed).unwrap_or(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checked_part_of_one_batch_is_harmless() {
        let batch = BATCH_EVENTS;
        for (start, end) in [
            (0, 0),
            (0, batch),
            (batch, batch + 3),
            (2 * batch, 3 * batch),
        ] {
            let harmless = Harmless { end: end.into() };
            let included = (0..4 * batch).filter(|&seq| harmless.includes(seq));
            assert!(included.eq(start..end));
        }
    }
}
