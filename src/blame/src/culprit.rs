//! Describes a suspect: its kernel, its line, and the other lines that led to it.

use cublame_recording::{Event, Frame, Kind, Place, Recording, Ref};

use crate::kernel_name::{self, Names};
use crate::site::{self, Owner, Sites};
use crate::verdict::{Culprit, GeneratedKernel, Related, Role};

const ENGINE_ENTRY: &str = "torch/autograd/graph.py";
const CUSTOM_FUNCTION: &str = "torch/autograd/function.py";

/// The stack that holds the line to look at: for a backward kernel, the forward pass's.
pub fn blamed_stack<'p>(place: &'p Place, sites: Sites<'_>) -> &'p [Frame] {
    if place.forward.is_empty() || runs_own_code(place, sites) {
        &place.stack
    } else {
        &place.forward
    }
}

/// Whether the engine has called back into code with lines of its own: a checkpoint's forward
/// pass, or a hook. A custom function's `backward` is not such code, but its node's own work.
fn runs_own_code(place: &Place, sites: Sites<'_>) -> bool {
    let callback = beneath_engine(&place.stack);
    let passes = |file| callback.iter().any(|frame| site::is_in(frame, file));
    let has_lines = [Owner::User, Owner::Library]
        .into_iter()
        .any(|owner| sites.innermost(callback, owner).is_some());
    has_lines && (passes("torch/utils/checkpoint.py") || !passes(CUSTOM_FUNCTION))
}

/// The frames that the autograd engine called, as opposed to those that called it.
fn beneath_engine(stack: &[Frame]) -> &[Frame] {
    let entry = stack.iter().rposition(is_engine_call);
    &stack[entry.map_or(0, |index| index + 1)..]
}

pub fn is_engine_call(frame: &Frame) -> bool {
    site::is_in(frame, ENGINE_ENTRY) || site::is_in(frame, "torch/autograd/__init__.py")
}

pub fn describe(recording: &Recording<'_>, event: &Event, place_id: Ref) -> Culprit {
    let sites = Sites::of(&recording.process);
    let place = recording.tables.place(place_id);
    // No forward line makes the node that adds to a leaf's `.grad`, so `backward()` launched it.
    let accumulation = (place.node.as_ref())
        .filter(|node| node.ends_with("AccumulateGrad") && is_engines_own(&place, sites))
        .and_then(|_| backward_call(recording, event, &place));
    let stack = accumulation
        .as_deref()
        .unwrap_or_else(|| blamed_stack(&place, sites));
    let count = Some(event.occurrence).filter(|&count| count != 0);
    let caller = || caller_of(recording, event, stack).and_then(|related| related.site);
    Culprit {
        kernel: if place.kind == Some(Kind::Launch) {
            place.symbol.as_deref().map(kernel_name::short)
        } else {
            place.api.clone()
        },
        device: event.device.map(u32::from),
        site: sites.site(stack, place.symbol.as_deref()).or_else(caller),
        library_site: sites.library_site(stack),
        stack: stack.to_vec(),
        occurrence: count,
        seq: Some(event.seq),
        stream: Some(event.stream).filter(|&stream| stream != 0),
        replay: count.filter(|_| event.kind == Kind::GraphLaunch),
        autograd_node: place
            .node
            .clone()
            .filter(|_| accumulation.is_none() && !runs_own_code(&place, sites)),
        symbol: place.symbol.clone(),
        generated: compiled_backward(&place),
        ..Culprit::default()
    }
}

/// Only the launch's own stack passes through the file of a compiled backward pass.
fn compiled_backward(place: &Place) -> Option<GeneratedKernel> {
    let is_generated = Names::of(place.symbol.as_deref()?).is_inductors();
    let file =
        site::inductor_file(&place.stack).filter(|_| is_generated && !place.forward.is_empty())?;
    Some(GeneratedKernel {
        file: file.to_owned(),
        ..GeneratedKernel::default()
    })
}

/// Whether the call was made by one of the engine's threads, with no line of its own to show.
pub fn is_engines_own(place: &Place, sites: Sites<'_>) -> bool {
    place.node.is_some() && !runs_own_code(place, sites) && sites.user_site(&place.stack).is_none()
}

/// The stack of the `backward()` that another thread is waiting in.
pub fn backward_call(
    recording: &Recording<'_>,
    event: &Event,
    place: &Place,
) -> Option<Vec<Frame>> {
    // A reentrant checkpoint calls `backward()` again, from a node on the engine's own thread.
    let outermost = place.stack.first();
    let is_in_node = outermost.is_some_and(|frame| site::is_in(frame, CUSTOM_FUNCTION));
    if event.kind == Kind::GraphLaunch || (!is_in_node && place.stack.iter().any(is_engine_call)) {
        return None;
    }
    last_before(recording, event, |earlier| earlier.node.is_none())
        .filter(|stack| stack.iter().any(is_engine_call))
}

pub fn related_place(recording: &Recording<'_>, role: Role, stack: Vec<Frame>) -> Related {
    Related {
        role,
        site: Sites::of(&recording.process).site(&stack, None),
        device: None,
        stack,
    }
}

/// The other lines that a reader of this culprit needs.
pub fn related(recording: &Recording<'_>, event: &Event, place_id: Ref) -> Vec<Related> {
    let sites = Sites::of(&recording.process);
    let place = recording.tables.place(place_id);
    let mut related = Vec::new();
    if event.kind == Kind::GraphLaunch {
        related.push(related_place(
            recording,
            Role::Replay,
            recording.tables.place(event.place).stack,
        ));
    }
    if place.node.is_some() {
        // The custom function's own line, or `backward()` itself where it ran on this thread.
        if !runs_own_code(&place, sites) && sites.user_site(&place.stack).is_some() {
            related.push(related_place(
                recording,
                Role::Backward,
                place.stack.clone(),
            ));
        }
        let call = backward_call(recording, event, &place);
        related.extend(call.map(|stack| related_place(recording, Role::Backward, stack)));
    }
    related.extend(caller_of(recording, event, blamed_stack(&place, sites)));
    related
}

/// `nn.DataParallel` runs each replica on a thread of its own, just after copying to it.
fn caller_of(recording: &Recording<'_>, event: &Event, stack: &[Frame]) -> Option<Related> {
    let passes = |stack: &[Frame], file| stack.iter().any(|frame| site::is_in(frame, file));
    passes(stack, "torch/nn/parallel/parallel_apply.py").then_some(())?;
    let caller = last_before(recording, event, |earlier| {
        passes(&earlier.stack, "torch/nn/parallel/data_parallel.py")
    })?;
    Some(related_place(recording, Role::Caller, caller))
}

/// The stack of the latest fitting operation that another thread queued before `event`.
fn last_before(
    recording: &Recording<'_>,
    event: &Event,
    fits: impl Fn(&Place) -> bool,
) -> Option<Vec<Frame>> {
    const MAX_PLACES: usize = 4096;
    let mut seen = std::collections::HashSet::new();
    let earlier = recording.events.iter().rev().filter(|other| {
        other.seq < event.seq && other.thread != event.thread && other.is_operation()
    });
    let places = earlier
        .filter(|other| seen.insert(other.place))
        .take(MAX_PLACES);
    places
        .map(|other| recording.tables.place(other.place))
        .find(fits)
        .map(|place| place.stack)
}
