//! Calls that programs repeat endlessly: polls, probes and device switches. They are recorded
//! once they have returned, when it is known whether they say anything new.

use std::sync::atomic::Ordering::Relaxed;

use cublame_recording::{Event, Flags, Kind};

use super::Recorder;
use super::action::is_first;
use super::places::Known;
use super::thread::Thread;
use crate::abi::{LEGACY_STREAM, NOT_READY, SUCCESS, Status};
use crate::hooks::call::{Action, Subject};

impl Recorder {
    /// False if the call says nothing new, and has no event.
    #[inline(never)]
    pub(super) fn publish_late(
        &self,
        thread: &Thread,
        event: &mut Event,
        action: &Action,
        known: Known,
    ) -> bool {
        const MAX_POLLED: usize = 16;
        let status = Status::from(event.outcome.status);
        let polls = &mut *thread.polls.borrow_mut();
        if !thread.is_polling.replace(true) {
            polls.clear();
        }
        match event.kind {
            Kind::Init
                if status == thread.last_failure.get()
                    && self.ring.count() > 0
                    && (status != SUCCESS || self.landmarks.started.load(Relaxed)) =>
            {
                return false;
            }
            Kind::SetDevice => {
                let current = self
                    .stream(thread, LEGACY_STREAM)
                    .map(|(stream, _)| stream.context);
                event.context = current.map_or(0, |context| context.id);
                event.device = match action.subject {
                    Subject::Device(device) => u8::try_from(device).ok(),
                    _ => current.map(|context| context.device),
                };
                let selected = status == SUCCESS
                    && known.selects_device()
                    && is_first(&self.landmarks.selected_devices, event.device);
                event.flags = event.flags.with(Flags::LANDMARK, selected);
            }
            _ => {}
        }
        if !event.kind.is_poll() {
            polls.clear();
            self.publish(event);
            return true;
        }
        // A repeated success is new evidence if other threads have queued work since.
        let count = self.ring.count();
        let same_question = |poll: &Event| {
            (poll.place, poll.stream, poll.handle()) == (event.place, event.stream, event.handle())
        };
        let is_repeat = |poll: &&mut Event| {
            same_question(poll)
                && poll.outcome == event.outcome
                && (status == NOT_READY
                    || count - poll.seq <= MAX_POLLED as u64 && self.only_polls_since(poll.seq))
        };
        if let Some(poll) = polls.iter_mut().find(is_repeat) {
            poll.late += 1;
            if self.ring.update(poll.seq, poll.outcome, poll.late) {
                *event = *poll;
                return true;
            }
        }
        polls.retain(|poll| !same_question(poll));
        self.publish(event);
        if polls.len() == MAX_POLLED {
            polls.remove(0);
        }
        polls.push(*event);
        true
    }

    fn only_polls_since(&self, seq: u64) -> bool {
        (seq + 1..self.ring.count()).all(|later| {
            self.ring
                .get(later)
                .is_some_and(|event| event.kind.is_poll())
        })
    }
}
