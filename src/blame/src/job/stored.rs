//! Reads and tidies what other processes have stored in a run's folder.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use cublame_recording::folder::{self, Files};
use cublame_recording::{Ending, RingFile, RingHead, is_live};

use super::{Member, is_child_of};
use crate::knowledge::errors::NOT_INITIALIZED;
use crate::timeline::{LIBRARY_EVENTS, Timeline};
use crate::verdict::{Diagnosis, FORMAT};
use crate::{hang, sources};

/// A quote inside a JSON string is escaped, so these bytes can only be the key itself.
const EVENTS_KEY: &[u8] = b",\"events\":[";
const MAX_HEAD_BYTES: u64 = 256 << 20;

/// A timeline as cublame writes it, up to its events, which are most of the file.
pub fn read_head(path: &Path) -> Option<Timeline> {
    path.is_file().then_some(())?;
    let mut input = BufReader::new(File::open(path).ok()?.take(MAX_HEAD_BYTES));
    let mut text = Vec::new();
    while !text.ends_with(EVENTS_KEY) {
        (input.read_until(b'[', &mut text).ok()? > 0).then_some(())?;
    }
    text.extend(b"]}");
    let head: Timeline = serde_json::from_slice(&text).ok()?;
    (head.format <= FORMAT).then_some(head)
}

/// A process as its small files describe it. No ring is read.
pub fn read_member(files: &Files) -> Option<Member> {
    let timeline = match (read_head(&files.timeline()), read_head(&files.hang())) {
        (Some(mut timeline), Some(hang)) => {
            hang::apply(hang.verdict, &mut timeline);
            timeline
        }
        (timeline, hang) => timeline.or(hang).or_else(|| read_head(&files.snapshot()))?,
    };
    Some(Member::of(timeline, files.report().exists()))
}

pub fn save(timeline: &Timeline, path: &Path) -> io::Result<()> {
    folder::replace(path, |output| timeline.write(output))
}

/// A `DataLoader` raises its worker's error again in the parent, where it has lost its origin.
pub fn adopt_childs_verdict(parent: &mut Timeline, folder: &Path) {
    if (parent.verdict.error.as_ref()).is_none_or(|error| error.code != NOT_INITIALIZED) {
        return;
    }
    let found = Files::list(folder).unwrap_or_default();
    let mut others = (found.iter()).filter_map(|files| read_head(&files.timeline()));
    if let Some(child) = others.find(|other| {
        is_child_of(&other.process, &parent.process)
            && other.verdict.diagnosis == Diagnosis::CudaAfterFork
    }) {
        parent.verdict = child.verdict;
    }
}

/// Replaces the ring of a process that left by `_exit(0)` with its timeline, which is far
/// smaller. The process could not do so itself: `_exit` may run in a signal handler.
pub fn compact(files: &Files) -> Option<()> {
    let ring = files.ring();
    let head = RingHead::load(&ring).filter(|_| !files.timeline().exists())?;
    let is_quiet = head.process.ending == Some(Ending::Status(0)) && !head.has_fault;
    (is_quiet && !is_live(&ring)).then_some(())?;
    let file = RingFile::load(&ring).ok()?;
    let mut timeline = Timeline::of(&file.recording().ok()?, Some(LIBRARY_EVENTS));
    sources::consult(&mut timeline);
    save(&timeline, &files.timeline()).ok()?;
    if timeline.dropped == 0 {
        files.remove_ring();
    }
    Some(())
}
