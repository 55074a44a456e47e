//! Launches of kernels, graphs and host callbacks.

use super::call::Call;
use super::{captures, events, ipc, losses, queueing};
use crate::carried::graphs::{known, summary::Summary};
use crate::carried::parameters::{self, Passed, addresses_in};
use crate::carried::record::{self, Key};
use crate::carried::variables::copies;
use crate::carried::{code, heap, progress};
use crate::driver::settings::{self, SETTINGS};
use crate::driver::types::*;
use crate::driver::{Outcome, state};
use crate::fault::culprit::detail::{Inputs, KernelLaunch};
use crate::fault::culprit::launcher::Origin;
use crate::fault::culprit::shadows::{self, GraphLaunch};
use crate::fault::culprit::{captured, markers};
use crate::fault::health;
use crate::gate::threads::{self, Launched, Parameters};
use crate::work::callbacks::{self, Callback};
use crate::work::effect::{ANYWHERE, Detail, Effect, Span, Stream};
use crate::work::notices::Question;
use crate::work::tracker;
use relight::Code;
use relight::dropin::Shape;
use std::sync::Arc;

pub use crate::fault::culprit::detail::shape_of;

fn context_of(call: &Call, stream: Stream) -> CUcontext {
    let made_in = tracker::lock().ledger.context_of(stream).filter(|_| !stream.is_default());
    made_in.unwrap_or_else(|| call.context())
}

/// Runs `launch`, once all is known that must be before `launched` first runs.
fn first_launch(
    call: &Call,
    stream: Stream,
    launched: usize,
    kernels: &[usize],
    launch: impl FnOnce() -> Outcome,
) -> Outcome {
    let context = context_of(call, stream);
    let is_first = code::prepare_launch(context, launched, kernels);
    // Made before any kernel runs, in case the driver would wait for one to register it.
    let _ = is_first.then(|| markers::board_of(context));
    launch()?;
    if is_first {
        code::note_launched(context, launched);
        heap::note_first_launch(context);
    }
    Ok(())
}

/// Returns whether the work will now run.
#[inline(always)]
fn launch(call: &Call, effect: &Effect<'_>, forward: impl Fn() -> Outcome) -> Outcome<bool> {
    match SETTINGS.launches_block {
        false => queueing::queue_by(call, effect, forward).map(|ticket| ticket.is_some()),
        true => launch_and_wait(call, effect, &forward),
    }
}

/// A launch that blocks is a wait too, and fails with its own kernel's fault.
#[cold]
fn launch_and_wait(
    call: &Call,
    effect: &Effect<'_>,
    forward: &dyn Fn() -> Outcome,
) -> Outcome<bool> {
    tracker::tell(call.local, Question::Own)?;
    let (was_healthy, author) = (!state::is_down(), tracker::author(call.local));
    match call.local.shared.waiting(|| queueing::queue_by(call, effect, forward)) {
        Ok(Some(ticket)) => {
            // SAFETY: the stream is the program's, and is not capturing. The save blocks too.
            unsafe { progress::save(effect.stream) }?;
            progress::finish(Span::Stream(effect.stream, ticket));
            Ok(true)
        }
        Err(failure) if was_healthy && health::may_be_sticky(failure.code) => {
            tracker::lock().ledger.add(effect, author, true);
            Err(failure)
        }
        outcome => outcome.map(|_| false),
    }
}

/// A launch whose grid is not known.
///
/// # Safety
/// These must be the call's kernel and arguments.
#[inline]
pub unsafe fn kernel(call: &Call, stream: CUstream, kernel: CUfunction, passed: Passed) -> Outcome {
    // SAFETY: passed on to the caller.
    unsafe { shaped(call, stream, kernel, passed, &|| None) }
}

/// Gives a launch's configuration, which only precise mode asks for.
type Shaper<'a> = &'a dyn Fn() -> Option<Shape>;

/// # Safety
/// These must be the call's kernel and arguments.
#[inline]
pub unsafe fn shaped(
    call: &Call,
    stream: CUstream,
    kernel: CUfunction,
    passed: Passed,
    shape: Shaper<'_>,
) -> Outcome {
    let effect = Effect { writes: ANYWHERE, launched: kernel, ..Effect::on(call.stream(stream)) };
    let (key, known) = ((kernel, call.local.context()), &mut *call.local.launched.borrow_mut());
    // Which memory a kernel names matters only to other threads.
    let is_alone = threads::is_alone();
    let version = code::version();
    if known.version != version {
        *known = Launched { version, ..Launched::default() };
    }
    let Launched { layouts, addresses, .. } = known;
    let Some(layout) = layouts.get(&key) else {
        // SAFETY: passed on to the caller.
        return unsafe { new_kernel(call, effect, passed, shape) }
            .map(|it| _ = layouts.insert(key, it));
    };
    let writes = match layout {
        Some(layout) if !is_alone => {
            addresses.clear();
            // SAFETY: passed on to the caller.
            for value in unsafe { passed.each(layout) } {
                addresses_in(value).for_each(|address| addresses.push(address));
            }
            addresses
        }
        _ => ANYWHERE,
    };
    // SAFETY: passed on to the caller.
    unsafe { launch_kernel(call, Effect { writes, ..effect }, passed, layout, shape) }
}

/// # Safety
/// These must be the call's arguments, and its kernel's layout.
#[inline(always)]
unsafe fn launch_kernel(
    call: &Call,
    effect: Effect<'_>,
    passed: Passed,
    layout: &Option<Parameters>,
    shape: Shaper<'_>,
) -> Outcome {
    if settings::is_precise() {
        // SAFETY: passed on to the caller.
        return launch_precisely(call, effect, unsafe {
            Inputs::copy(shape(), passed, layout.clone())
        });
    }
    launch(call, &effect, || call.forward()).map(drop)
}

#[inline(never)]
fn launch_precisely(call: &Call, effect: Effect<'_>, inputs: Inputs) -> Outcome {
    let origin = Origin::here(call.local, effect.launched);
    if captures::is_capturing(effect.stream) {
        return call.forward().map(|()| captured::note_launch(effect.launched, inputs, origin));
    }
    let detail: Detail = Arc::new(KernelLaunch { origin, inputs });
    launch(call, &Effect { detail: Some(&detail), ..effect }, || call.forward()).map(drop)
}

/// Launches a kernel that is new to this thread, and returns its layout if that can be known.
#[cold]
unsafe fn new_kernel(
    call: &Call,
    effect: Effect<'_>,
    passed: Passed,
    shape: Shaper<'_>,
) -> Outcome<Option<Parameters>> {
    let (kernel, mut layout) = (effect.launched, None);
    first_launch(call, effect.stream, kernel, &[kernel], || {
        let are_unseen = passed.list.is_null() && passed.extra.is_null();
        // SAFETY: passed on to the caller.
        unsafe {
            let found = (kernel != 0).then(|| parameters::layout_of(kernel).ok()).flatten();
            layout = found.filter(|it| it.is_empty() || !are_unseen).map(Parameters::from);
            let of_use = layout.as_ref().filter(|_| !threads::is_alone());
            let addresses =
                of_use.map(|it| passed.each(it).flat_map(addresses_in).collect::<Vec<_>>());
            let writes = addresses.as_deref().unwrap_or(ANYWHERE);
            launch_kernel(call, Effect { writes, ..effect }, passed, &layout, shape)
        }
    })?;
    Ok(layout)
}

/// One launch on each of several devices.
pub fn on_devices(call: &Call, launches: &[CUDA_LAUNCH_PARAMS]) -> Outcome {
    let effect = |it: &CUDA_LAUNCH_PARAMS| Effect {
        writes: ANYWHERE,
        launched: it.function,
        ..Effect::on(call.stream(it.hStream))
    };
    for Effect { stream, launched, .. } in launches.iter().map(effect) {
        first_launch(call, stream, launched, &[launched], || Ok(()))?;
    }
    let author = tracker::author(call.local);
    call.forward()?;
    for effect in launches.iter().map(effect) {
        tracker::lock().ledger.add(&effect, author, true);
    }
    Ok(())
}

pub fn graph(call: &Call, stream: CUstream, graph: CUgraphExec) -> Outcome {
    let known =
        known::lock().executables.get_mut(&graph).map(|it| (it.object.is_gone(), it.summary()));
    let (false, summary) = known.unwrap_or_default() else {
        return Err(Code::INVALID_HANDLE.into());
    };
    summary.awaited.iter().try_for_each(|&event| events::prepare_wait(call, event))?;
    let (stream, mut will_run) = (call.stream(stream), false);
    let reads = if summary.reaches_host { ANYWHERE } else { &[] };
    let effect = Effect { stream, reads, writes: ANYWHERE, launched: graph, detail: None };
    first_launch(call, stream, graph, &summary.kernels, || {
        let outcome = match settings::is_precise() && !captures::is_capturing(stream) {
            true => launch_shadow(call, effect, &summary),
            false => launch(call, &effect, || call.forward()),
        };
        outcome.map(|it| will_run = it)
    })?;
    if will_run {
        let mut tracker = tracker::lock();
        [&summary.named, &summary.pointed_to]
            .iter()
            .for_each(|it| tracker.note_use(call.local, it));
    }
    for &event in summary.recorded.iter().filter(|_| will_run) {
        let ticket = tracker::lock().ledger.mark(stream, call.local.context());
        events::note_recorded(call, event, Span::Stream(stream, ticket), false);
        ipc::publish_record(call, event, stream)?;
    }
    // What a graph allocates outlives the graph.
    for &address in &summary.allocated {
        losses::note(call, "memory that a graph has allocated", Key::Allocation(address), 0);
    }
    summary.freed.iter().for_each(|&address| record::lock().strike_key(Key::Allocation(address)));
    Ok(())
}

/// Launches the copy of a graph that shows how far it gets, if there can be one.
#[cold]
fn launch_shadow(call: &Call, effect: Effect<'_>, summary: &Arc<Summary>) -> Outcome<bool> {
    let (origin, shadow) =
        (Origin::here(call.local, effect.launched), shadows::of(effect.launched, summary));
    let copy = shadow.as_ref().map(|shadow| shadow.executable);
    let detail: Detail = Arc::new(GraphLaunch { origin, shadow });
    launch(call, &Effect { detail: Some(&detail), ..effect }, || match copy {
        // SAFETY: the copy lasts as long as the program's graph, and the stream is the call's.
        Some(copy) => unsafe { cu!(cuGraphLaunch(copy, effect.stream.handle)) },
        None => call.forward(),
    })
}

/// `takes_code` is for the kind of function that is told how the stream's work went. `queue` makes
/// the call with another function and other data.
pub fn callback(
    call: &Call,
    handle: CUstream,
    function: Pointer,
    data: Pointer,
    takes_code: bool,
    queue: impl FnOnce(Pointer, Pointer) -> Outcome,
) -> Outcome {
    let effect = Effect { reads: ANYWHERE, ..Effect::on(call.stream(handle)) };
    if function.0 == 0 || captures::is_capturing(effect.stream) {
        return call.forward();
    }
    // It is noted first, since it may run before the driver returns.
    let before = tracker::lock().ledger.latest;
    queueing::prepare_to_show(call, &effect)?;
    let mut tracker = tracker::lock();
    let is_saved = !(copies::exist() && tracker.ledger.needs_saving(effect.stream));
    let ticket = tracker.ledger.add(&effect, tracker::author(call.local), false).ticket;
    drop(tracker);
    // Work that another thread has queued meanwhile may have changed variables since their save.
    let after = Span::Stream(effect.stream, if is_saved { ticket } else { before });
    let stream = takes_code.then_some(handle);
    let (stand_in, number) =
        callbacks::add(Callback { function: function.0, data: data.0, stream, after });
    // A kill may have run the callback already, which then counts as queued.
    queue(Pointer(stand_in), Pointer(number))
        .or_else(|failure| callbacks::remove(number).map_or(Ok(()), |_| Err(failure)))
}
