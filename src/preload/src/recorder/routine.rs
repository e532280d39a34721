//! The launch that needs nothing special, which is nearly every one.
//!
//! This is `begin` and `end` with their other cases left out. Between two launches PyTorch evicts
//! our code from the processor's caches and predictors, so the cost is in bytes of code, branches
//! taken and calls to other libraries. Hence a thread finds out once that its launches on a stream
//! are routine, and whatever could end that calls `interrupt`.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use cublame_recording::{Detail, Event, Kind, LaunchWriter, Mode, Particulars, Progress, prefetch};

use super::action::{Begun, Origin};
use super::markers::{Lane, LaneState, Marking};
use super::places::{Known, Request};
use super::streams::{Stream, is_default};
use super::thread::Thread;
use super::{Recorder, current};
use crate::abi::{Handle, SUCCESS, Status};
use crate::driver::Capturing;
use crate::guard::{contain, rarely};
use crate::hooks::call::{Action, Launch};
use crate::hooks::hot;
use crate::loader::attach::late;

#[unsafe(link_section = hot::data_section!())]
static INTERRUPTIONS: AtomicU64 = AtomicU64::new(1);

/// Makes every thread find its routine anew. It follows any change to what `find_routine` reads.
pub fn interrupt() {
    INTERRUPTIONS.fetch_add(1, Release);
}

/// When a thread last found that it was being recorded with nothing special going on.
#[derive(Default)]
pub struct Calm(Cell<u64>);

impl Calm {
    #[inline(always)]
    pub fn lasts(&self) -> bool {
        self.0.get() == INTERRUPTIONS.load(Acquire)
    }
}

/// How a thread records its launches on one stream.
pub struct Routine {
    /// The stream's handle; or 0 if that does not say which stream it is, and must be looked up.
    handle: Handle,
    writer: LaunchWriter<'static>,
    lane: Option<Rc<Cell<Lane>>>,
    stream: Stream,
    /// Of the launch that is under way.
    seq: u64,
    marker_status: Option<Status>,
}

impl Recorder {
    /// `None`, with nothing recorded, if the launch is not routine. `origin` is asked for twice
    /// rather than kept, as registers are short.
    #[inline(always)]
    pub fn begin_routine(
        &self,
        thread: &Thread,
        origin: impl Fn() -> Origin + Copy,
        launch: &Launch,
        stream: Handle,
    ) -> Option<()> {
        let routine = &mut *thread.routine.borrow_mut();
        let handle = origin().stream(stream);
        if !thread.calm.lasts() || routine.as_ref().is_none_or(|it| it.handle != handle) {
            self.change_routine(thread, handle, routine);
        }
        let Some(routine) = routine else {
            rarely();
            return None;
        };
        routine.writer.prefetch(routine.seq + 1);
        let time_ns = thread.clock.elapsed_ns();
        prefetch::<true>(&*self.occurrences);
        let request = move || Request {
            origin: origin(),
            kind: Kind::Launch,
            handle: launch.function,
            graph_id: 0,
        };
        let known = self.place(thread, request);
        if !known.is_plain_kernel() {
            rarely();
            return None;
        }
        let occurrence = self.count_occurrence(known);
        let seq = routine.writer.claim();
        if !routine.writer.has_room_for(seq) {
            rarely();
            routine.writer.prefetch_far(seq);
            if !self.harmless.includes(seq) {
                self.make_room(seq);
            }
        }
        thread.forget_polls();
        let lane = (routine.lane.as_deref()).map(|lane| Lane::advance(lane, Marking::WhenDue));
        routine.writer.write(&Particulars {
            seq,
            time_ns,
            place: known.place(),
            occurrence,
            marker_number: lane.map_or(0, |(lane, _)| lane.last.number),
            shape: launch.shape,
        });
        if known.has_signature() {
            rarely();
            self.note_bound(seq, known, launch);
        }
        routine.seq = seq;
        routine.marker_status = match lane {
            Some((lane, true)) => Some(thread.keeping_errno(|| {
                self.queue_marker(&routine.stream, lane.address, lane.last.number)
            })),
            _ => None,
        };
        Some(())
    }

    #[cold]
    #[inline(never)]
    fn change_routine(&self, thread: &Thread, handle: Handle, routine: &mut Option<Routine>) {
        let interruptions = INTERRUPTIONS.load(Acquire);
        *routine = contain(|| self.find_routine(thread, handle));
        if routine.is_some() && thread.is_released_at_exit {
            current::take_seat();
        }
        (thread.calm.0).set(if routine.is_some() { interruptions } else { 0 });
    }

    fn find_routine(&self, thread: &Thread, handle: Handle) -> Option<Routine> {
        let is_marking = self.is_in(Mode::Trace);
        let is_calm = (self.is_in(Mode::Record)
            || is_marking && self.marker_accepted.load(Relaxed))
            && self.open_captures.load(Relaxed) == 0
            && !late::is_late()
            && self.is_recording();
        let (stream, index) = is_calm.then(|| self.stream(thread, handle))??;
        let lane = match &thread.streams.borrow().entries[index].1 {
            _ if !self.landmarks.has_used(stream.context.device) => return None,
            _ if !is_marking => None,
            LaneState::Assigned(lane) => Some(Rc::clone(lane)),
            _ => return None,
        };
        let model = Event {
            flags: stream.flags,
            thread: thread.id,
            stream: stream.id,
            context: stream.context.id,
            device: Some(stream.context.device),
            marker: lane.as_ref().map(|lane| lane.get().last),
            detail: Detail::Shape(Default::default()),
            ..Event::new(Kind::Launch)
        };
        // Which stream a default handle means depends on the current context.
        let is_telling = !is_default(handle) || self.sole_context.is(stream.context.handle);
        Some(Routine {
            handle: if is_telling { handle } else { 0 },
            writer: LaunchWriter::new(&self.sections, &model)?,
            lane,
            stream,
            seq: 0,
            marker_status: None,
        })
    }

    /// For a launch that `end_routine` could not end. `None` if other threads have pushed it out
    /// of the recording during this one call.
    pub fn end_unusual(
        &self,
        thread: &Thread,
        origin: Origin,
        action: &Action,
        status: Status,
    ) -> Option<Status> {
        let &Routine {
            stream,
            seq,
            marker_status,
            ..
        } = thread.routine.borrow().as_ref()?;
        if (status, marker_status.unwrap_or(SUCCESS)) == (SUCCESS, SUCCESS) {
            let progress = Progress::queued(marker_status.is_some());
            let outcome = self.outcome(seq, SUCCESS, progress);
            if self.ring.set_outcome(seq, outcome) {
                thread.note_success(seq);
                return Some(SUCCESS);
            }
        }
        // Whatever follows, the runtime's hook is not to record the launch a second time.
        thread.recorded.set(Some((seq, status)));
        let kept = || self.lock().keeper.get(seq);
        let begun = Begun {
            event: self.ring.get(seq).or_else(kept)?,
            origin,
            stream: Some(stream),
            context: Some(stream.context),
            capturing: Capturing::No,
            marker_status,
            known: Known(0),
        };
        Some(self.end(thread, &begun, action, status))
    }
}

impl Thread {
    /// For a launch that succeeded. False, with nothing recorded, if it needs `end_unusual`.
    #[inline(always)]
    pub fn end_routine(&self) -> bool {
        // SAFETY: the reference ends here, and nothing below can reach the cell to change it.
        let Ok(Some(routine)) = (unsafe { self.routine.try_borrow_unguarded() }) else {
            return false;
        };
        let has_ended = routine.marker_status.unwrap_or(SUCCESS) == SUCCESS
            && (routine.writer).succeed(routine.seq, routine.marker_status.is_some());
        match has_ended {
            true => self.note_success(routine.seq),
            false => rarely(),
        }
        has_ended
    }

    #[inline(always)]
    fn note_success(&self, seq: u64) {
        self.last_failure.set(SUCCESS);
        self.recorded.set(Some((seq, SUCCESS)));
    }
}
