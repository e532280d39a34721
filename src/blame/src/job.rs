//! One verdict for the processes of a run.

use std::collections::{BTreeMap, HashSet};

use cublame_recording::{Ending, Frame, Process};

use crate::activity::is_collective;
use crate::hardware;
use crate::knowledge::errors::CONTAINED;
use crate::timeline::Timeline;
use crate::verdict::{Diagnosis, Verdict};

mod groups;
pub mod stored;

pub use groups::{Absent, Group, Job, Part};
pub use stored::adopt_childs_verdict;

/// What merging needs of one process.
#[derive(Clone, Debug)]
pub struct Member {
    pub process: Process,
    pub verdict: Verdict,
    /// It wrote a report, which a forked child does only as it dies.
    pub reported: bool,
}

impl Member {
    pub fn of(timeline: Timeline, reported: bool) -> Self {
        Self {
            process: timeline.process,
            verdict: timeline.verdict,
            reported,
        }
    }
}

/// What kind of failure a verdict is of. Each kind can cause the later ones in other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Failure {
    OwnKernel,
    OwnCall,
    OwnHang,
    InCollective,
    /// An exception with no failed call behind it, which may be another process's.
    PassedOn,
    WaitsForPeers,
}

impl Failure {
    pub(crate) fn of(verdict: &Verdict) -> Self {
        let collective = |index: usize| is_collective(verdict.culprits[index].symbol.as_deref());
        let has_culprit = !verdict.culprits.is_empty();
        let is_nccls = (verdict.exception.as_ref()).is_some_and(|text| text.contains("NCCL"));
        let is_passed_on = (verdict.exception.as_ref())
            .is_some_and(|text| text.contains("Traceback (most recent call last)"));
        let code = verdict.error.as_ref().map(|error| error.code);
        match verdict.diagnosis {
            Diagnosis::Hang if has_culprit && collective(0) => Self::WaitsForPeers,
            Diagnosis::Hang => Self::OwnHang,
            Diagnosis::Hardware => Self::OwnKernel,
            _ if code == Some(CONTAINED) => Self::InCollective,
            _ if has_culprit && (0..verdict.culprits.len()).all(collective) => Self::InCollective,
            _ if has_culprit => Self::OwnKernel,
            Diagnosis::LibraryError if is_nccls => Self::PassedOn,
            _ if is_passed_on => Self::PassedOn,
            _ => Self::OwnCall,
        }
    }

    pub(crate) fn is_own(self) -> bool {
        self <= Self::OwnHang
    }
}

/// The line to look at.
pub fn site_of(verdict: &Verdict) -> Option<&Frame> {
    match verdict.culprits.first() {
        Some(culprit) => culprit.site.as_ref(),
        None => verdict.surfaced.as_ref()?.site.as_ref(),
    }
}

/// Python lines are compared by file name, as nodes may keep the program in different folders.
fn line_of(site: Option<&Frame>) -> Option<(&str, Option<u32>)> {
    let site = site.filter(|site| site.native.is_none())?;
    Some((site.file.as_deref()?.rsplit('/').next()?, site.line))
}

pub(crate) fn is_same_fault(a: &Verdict, b: &Verdict) -> bool {
    let kernel = |verdict: &Verdict| verdict.culprits.first().map(|it| it.kernel.clone());
    a.diagnosis == b.diagnosis
        && kernel(a) == kernel(b)
        && line_of(site_of(a)) == line_of(site_of(b))
}

/// Process ids repeat across hosts and containers, so these go with them.
type Identity<'a> = (u32, Option<&'a str>, Option<u64>, Option<u32>);

fn identity(pid: u32, process: &Process) -> Identity<'_> {
    let host = process.host.as_deref();
    (pid, host, process.pid_namespace, process.rank)
}

fn is_child_of(child: &Process, parent: &Process) -> bool {
    child.forked
        && identity(child.parent_pid, child) == identity(parent.pid, parent)
        && child.started_ns >= parent.started_ns
}

/// The members whose verdict is of something fatal. A forked child can meet error 3 and go on.
pub(crate) fn failed(members: &[Member]) -> Vec<usize> {
    let succeeded: HashSet<Identity<'_>> = (members.iter().map(|member| &member.process))
        .filter(|process| process.ending == Some(Ending::Status(0)))
        .map(|process| identity(process.pid, process))
        .collect();
    let has_failed = |member: &Member| {
        let process = &member.process;
        match member.verdict.diagnosis {
            Diagnosis::None => false,
            Diagnosis::CudaAfterFork
                if process.forked && !member.reported && process.ending.is_none() =>
            {
                !succeeded.contains(&identity(process.parent_pid, process))
            }
            _ => true,
        }
    };
    (0..members.len())
        .filter(|&index| has_failed(&members[index]))
        .collect()
}

/// Of the failures that can have caused the rest, the earliest on each host.
fn first_on_each_host(members: &[Member]) -> Vec<usize> {
    let kind = |index: usize| {
        let member = &members[index];
        let is_sound = !hardware::is_at_fault(member);
        (is_sound, Failure::of(&member.verdict))
    };
    let failed = failed(members);
    let root = failed.iter().map(|&index| kind(index)).min();
    let time = |index: usize| {
        let surfaced = members[index].verdict.surfaced.as_ref();
        surfaced.and_then(|it| it.time_ns).unwrap_or(u64::MAX)
    };
    let mut firsts = BTreeMap::new();
    for index in failed.into_iter().filter(|&it| Some(kind(it)) == root) {
        let first = firsts.entry(&members[index].process.host).or_insert(index);
        if time(index) < time(*first) {
            *first = index;
        }
    }
    firsts.into_values().collect()
}

/// The member whose verdict is the job's: the first to fail of its own accord. Hosts' clocks are
/// never compared. Ranks that fail on one line are told apart by how often they had passed it.
pub fn first_to_fail(members: &[Member]) -> Option<usize> {
    let firsts = first_on_each_host(members);
    let example = &members[*firsts.first()?].verdict;
    let in_step = (firsts.iter()).all(|&index| is_same_fault(&members[index].verdict, example));
    firsts.into_iter().min_by_key(|&index| {
        let Member {
            process, verdict, ..
        } = &members[index];
        let step = verdict.culprits.first().and_then(|it| it.occurrence);
        (step.filter(|_| in_step).unwrap_or(u32::MAX), process.rank)
    })
}

/// The first to fail. In a healthy job, the first to leave work unfinished or else to use a GPU.
pub fn representative(members: &[Member]) -> Option<usize> {
    let healthy = (members.iter().enumerate())
        .filter(|(_, member)| member.verdict.diagnosis == Diagnosis::None);
    let first_healthy = healthy.min_by_key(|(_, member)| {
        let (process, activity) = (&member.process, member.verdict.activity.as_ref());
        let is_done = activity.is_none_or(|activity| activity.unfinished_count == 0);
        (
            process.gpus.is_empty(),
            is_done,
            process.rank,
            process.started_ns,
        )
    });
    first_to_fail(members).or(first_healthy.map(|(index, _)| index))
}

pub fn merge(members: &[Member]) -> Verdict {
    let Some(index) = representative(members) else {
        return Verdict::new(Diagnosis::None);
    };
    let mut verdict = members[index].verdict.clone();
    verdict.job = Job::of(members, index);
    let mut groups = verdict.job.iter().flat_map(|job| &job.groups);
    if let Some(first) = groups.find(|group| group.part == Part::EndedFirst) {
        // The kernel is NCCL's, so the advice on mending it leads nowhere.
        verdict.advice = vec![format!(
            "read rank {}'s own output: a collective fails when one of its ranks is gone",
            first.ranks[0]
        )];
    }
    let failed = failed(members).len();
    if verdict.job.is_none() && failed > 1 {
        let note = format!("{failed} processes failed; this one was first");
        verdict.notes.push(note);
    }
    let hosts = first_on_each_host(members).len();
    if hosts > 1 && Failure::of(&verdict).is_own() {
        verdict.notes.push(format!(
            "processes on {hosts} hosts failed on their own; their clocks are not compared, so \
             another may have been earlier"
        ));
    }
    hardware::weigh(&mut verdict, &members[index].process);
    verdict
}
