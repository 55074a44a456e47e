//! Launches of kernels, graphs and host callbacks.

use super::call::Call;
use super::{captures, events, losses, queueing};
use crate::carried::graphs::known;
use crate::carried::memory::store::ADDRESSES;
use crate::carried::parameters::{self, Passed};
use crate::carried::record::{self, Key};
use crate::carried::variables::copies;
use crate::carried::{code, heap, progress};
use crate::driver::settings::SETTINGS;
use crate::driver::types::*;
use crate::driver::{Outcome, state};
use crate::gate::threads::{self, Launched};
use crate::work::callbacks::{self, Callback};
use crate::work::effect::{ANYWHERE, Effect, Span, Stream};
use crate::work::notices::Question;
use crate::work::tracker;
use relight::Code;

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
    launch()?;
    if is_first {
        code::note_launched(context, launched);
        heap::note_first_launch(context);
    }
    Ok(())
}

/// Returns whether the work will now run.
#[inline(always)]
fn launch(call: &Call, effect: &Effect<'_>) -> Outcome<bool> {
    match SETTINGS.launches_block {
        false => queueing::queue(call, effect).map(|ticket| ticket.is_some()),
        true => launch_and_wait(call, effect),
    }
}

/// A launch that blocks is a wait too, and fails with its own kernel's fault.
#[cold]
fn launch_and_wait(call: &Call, effect: &Effect<'_>) -> Outcome<bool> {
    tracker::tell(call.local, Question::Own)?;
    let was_healthy = !state::is_down();
    match call.local.shared.waiting(|| queueing::queue(call, effect)) {
        Ok(Some(ticket)) => {
            // SAFETY: the stream is the program's, and is not capturing. The save blocks too.
            unsafe { progress::save(effect.stream) }?;
            progress::finish(Span::Stream(effect.stream, ticket));
            Ok(true)
        }
        Err(failure) if was_healthy && call.is_fault(failure.code) => {
            tracker::lock().ledger.add(effect, tracker::author(call.local), true);
            Err(failure)
        }
        outcome => outcome.map(|_| false),
    }
}

/// # Safety
/// These must be the call's kernel and arguments.
#[inline]
pub unsafe fn kernel(call: &Call, stream: CUstream, kernel: CUfunction, passed: Passed) -> Outcome {
    let effect = Effect { writes: ANYWHERE, launched: kernel, ..Effect::on(call.stream(stream)) };
    let (key, known) = ((kernel, call.local.context()), &mut *call.local.launched.borrow_mut());
    // Which memory a kernel names matters only to other threads.
    let is_alone = threads::is_alone();
    let version = code::version();
    if known.version != version {
        *known = Launched { version, ..Launched::default() };
    }
    let Launched { layouts, addresses, .. } = known;
    match layouts.get(&key) {
        Some(Some(layout)) if !is_alone => {
            addresses.clear();
            // SAFETY: passed on to the caller.
            for value in unsafe { passed.each(layout) } {
                addresses_in(value).for_each(|address| addresses.push(address));
            }
            launch(call, &Effect { writes: addresses, ..effect }).map(drop)
        }
        Some(_) => launch(call, &effect).map(drop),
        // SAFETY: passed on to the caller.
        None => unsafe { new_kernel(call, effect, passed) }.map(|it| _ = layouts.insert(key, it)),
    }
}

/// The words of an argument that point to device memory.
#[inline]
fn addresses_in(value: &[u8]) -> impl Iterator<Item = std::ops::Range<usize>> {
    let bytes = value.as_chunks().0.iter().map(|&word| span(usize::from_ne_bytes(word), 1));
    bytes.filter(|byte| ADDRESSES.contains(&byte.start) || copies::may_be_in(byte))
}

/// Launches a kernel that is new to this thread, and returns its layout if that can be known.
#[cold]
unsafe fn new_kernel(
    call: &Call,
    effect: Effect<'_>,
    passed: Passed,
) -> Outcome<Option<std::sync::Arc<parameters::Layout>>> {
    let (kernel, mut layout) = (effect.launched, None);
    first_launch(call, effect.stream, kernel, &[kernel], || {
        let are_unseen = passed.list.is_null() && passed.extra.is_null();
        // SAFETY: passed on to the caller.
        let addresses = unsafe {
            let found = (kernel != 0).then(|| parameters::layout_of(kernel).ok()).flatten();
            layout = found.filter(|it| it.is_empty() || !are_unseen);
            let of_use = layout.as_ref().filter(|_| !threads::is_alone());
            of_use.map(|it| passed.each(it).flat_map(addresses_in).collect::<Vec<_>>())
        };
        launch(call, &Effect { writes: addresses.as_deref().unwrap_or(ANYWHERE), ..effect })
            .map(drop)
    })?;
    Ok(layout.map(Into::into))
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
    call.forward()?;
    for effect in launches.iter().map(effect) {
        tracker::lock().ledger.add(&effect, tracker::author(call.local), true);
    }
    Ok(())
}

pub fn graph(call: &Call, stream: CUstream, graph: CUgraphExec) -> Outcome {
    let known =
        known::lock().executables.get_mut(&graph).map(|it| (it.object.is_gone(), it.summary()));
    let (false, summary) = known.unwrap_or_default() else {
        return Err(Code::INVALID_HANDLE.into());
    };
    summary
        .awaited
        .iter()
        .try_for_each(|&event| tracker::tell(call.local, Question::Event(event)))?;
    let (stream, mut will_run) = (call.stream(stream), false);
    let reads = if summary.reaches_host { ANYWHERE } else { &[] };
    let effect = Effect { stream, reads, writes: ANYWHERE, launched: graph };
    first_launch(call, stream, graph, &summary.kernels, || {
        launch(call, &effect).map(|it| will_run = it)
    })?;
    for &event in summary.recorded.iter().filter(|_| will_run) {
        let ticket = tracker::lock().ledger.mark(stream, call.local.context());
        events::note_recorded(call, event, Span::Stream(stream, ticket), false);
    }
    // What a graph allocates outlives the graph.
    for &address in &summary.allocated {
        losses::note(call, "memory that a graph has allocated", Key::Allocation(address), 0);
    }
    summary.freed.iter().for_each(|&address| record::lock().strike_key(Key::Allocation(address)));
    Ok(())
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
    let ticket = tracker.ledger.add(&effect, tracker::author(call.local), false);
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
