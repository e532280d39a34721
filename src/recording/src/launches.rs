//! Writes the ring's entries for one thread's launches on one stream. What those have in common
//! is encoded once, which leaves little code for each launch.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use crate::event::{EVENT_WORDS, Entry, OUTCOME_WORD, QUEUED_ALONE, Template};
use crate::layout::{Geometry, Sections, header};
use crate::{BATCH_EVENTS, Event, Ref, Shape, prefetch};

const EVENTS: usize = Geometry::STANDARD.events;
/// Far enough that an entry has arrived when the recorder checks whether it may be overwritten.
const PREFETCH_DISTANCE: u64 = BATCH_EVENTS + BATCH_EVENTS / 2;

#[derive(Clone, Copy)]
pub struct LaunchWriter<'a> {
    count: &'a AtomicU64,
    entries: &'a [[AtomicU64; EVENT_WORDS]; EVENTS],
    template: Template,
}

/// The fields of an `Event` in which those launches differ.
#[derive(Clone, Copy)]
pub struct Particulars {
    pub seq: u64,
    pub time_ns: u64,
    pub place: Ref,
    pub occurrence: u32,
    /// 0 where the model has no marker.
    pub marker_number: u32,
    pub shape: Shape,
}

impl<'a> LaunchWriter<'a> {
    /// For launches like `model`. `None` if the ring is not of the standard size.
    pub fn new(sections: &Sections<'a>, model: &Event) -> Option<Self> {
        Some(Self {
            count: sections.header.get(header::NEXT_SEQ)?,
            entries: sections.events.as_chunks().0.try_into().ok()?,
            template: Template::of(model),
        })
    }

    #[inline(always)]
    fn entry(&self, seq: u64) -> Entry<'a> {
        Entry(&self.entries[seq as usize % EVENTS])
    }

    /// Asks for all that writing this entry will touch.
    #[inline(always)]
    pub fn prefetch(&self, seq: u64) {
        self.entry(seq).prefetch::<true>();
        prefetch::<true>(self.count);
    }

    /// As `Ring::claim`.
    #[inline(always)]
    pub fn claim(&self) -> u64 {
        self.count.fetch_add(1, SeqCst)
    }

    /// As `Ring::write`. It also asks for an entry that is to be checked with the next batch.
    #[inline(always)]
    pub fn write(&self, launch: &Particulars) {
        self.entry(launch.seq).publish(self.template.fill(launch));
        self.entry(launch.seq + PREFETCH_DISTANCE)
            .prefetch::<false>();
    }

    /// Stores that the launch was queued. False, with nothing stored, if another call has begun
    /// since this one did.
    #[inline(always)]
    #[must_use]
    pub fn succeed(&self, seq: u64, is_marked: bool) -> bool {
        let is_alone = self.count.load(SeqCst) == seq + 1;
        if is_alone {
            let [unmarked, marked] = QUEUED_ALONE;
            let word = std::hint::select_unpredictable(is_marked, marked, unmarked);
            self.entry(seq).0[OUTCOME_WORD].store(word, Release);
        }
        is_alone
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Detail, Flags, Kind, Marker, Progress, Ring, hash};

    #[test]
    fn a_launch_reads_back_as_the_event_that_the_ring_would_have_written() {
        let geometry = Geometry::STANDARD;
        let words: Vec<_> = (0..geometry.words()).map(|_| AtomicU64::new(0)).collect();
        let sections = Sections::format(&words, geometry);
        let ring = Ring::new(sections);
        let mut state = 0;
        let mut random = || {
            state = hash::mix(state, 1);
            state as u32
        };
        for round in 0..EVENTS + 100 {
            let is_marked = round % 2 == 0;
            let shape = Shape {
                grid: [random(), random(), random()],
                block: [random(), random(), random()],
                shared_bytes: random(),
            };
            let mut event = Event {
                time_ns: u64::from(random()) << 20,
                flags: Flags::LEGACY_STREAM,
                thread: random(),
                place: Ref(random()),
                stream: random(),
                context: random(),
                device: Some(round as u8 % 16),
                marker: is_marked.then(|| Marker {
                    lane: random() as u16 % 4096,
                    number: random(),
                }),
                occurrence: random(),
                detail: Detail::Shape(shape),
                ..Event::new(Kind::Launch)
            };
            let writer = LaunchWriter::new(&sections, &event).unwrap();
            event.seq = writer.claim();
            writer.write(&Particulars {
                seq: event.seq,
                time_ns: event.time_ns,
                place: event.place,
                occurrence: event.occurrence,
                marker_number: event.marker.map_or(0, |marker| marker.number),
                shape,
            });
            assert_eq!(ring.get(event.seq), Some(event));

            let is_alone = round % 3 != 0;
            if is_alone {
                event.outcome.progress = Progress::queued(is_marked);
            } else {
                ring.claim();
            }
            assert_eq!(writer.succeed(event.seq, is_marked), is_alone);
            assert_eq!(ring.get(event.seq), Some(event));
        }
    }
}
