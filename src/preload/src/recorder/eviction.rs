//! Gets the ring's next entries ready to be overwritten, a batch at a time, where
//! `Ring::has_room_for` cannot tell.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Recorder, storage};
use crate::guard::contain;

/// Few enough that they are still in the processor's cache when they are written.
const CHECKED_AT_ONCE: usize = 32;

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
        (seq <= last) & (seq ^ last < CHECKED_AT_ONCE as u64)
    }
}

impl Recorder {
    /// Keeps what an event is about to overwrite. At the start of a batch it looks at all of that
    /// batch, which usually spares the rest of its events the look.
    #[cold]
    #[inline(never)]
    pub(super) fn make_room(&self, seq: u64) {
        contain(|| {
            let overwritten = self.ring.overwritten_by(seq);
            if let Some(old) = overwritten.filter(|old| self.still_needed(old)) {
                self.lock()
                    .keeper
                    .keep(&old, |kept| self.still_needed(kept));
            }
            // A process that makes few calls should not pay for pages that it never uses.
            if let (Some((_, words)), 1..) = (self.ring.stretch_starting_at(seq), seq) {
                storage::make_writable(words);
            }
            let (batch, _) = self.ring.stretch_at(seq, CHECKED_AT_ONCE)?;
            let is_needed = |&later: &u64| {
                (self.ring.glance_at_overwritten_by(later))
                    .is_some_and(|old| self.still_needed(&old))
            };
            let first_needed = (seq + 1..batch.end).find(is_needed);
            self.harmless
                .end
                .fetch_max(first_needed.unwrap_or(batch.end), Relaxed);
            Some(())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checked_part_of_one_batch_is_harmless() {
        let batch = CHECKED_AT_ONCE as u64;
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
