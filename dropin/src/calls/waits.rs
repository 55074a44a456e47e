//! Waits and queries: where work is seen to finish, and where the deadline counts.

use super::call::{Call, FollowUp};
use super::{captures, green};
use crate::carried::progress;
use crate::driver::types::{CUcontext, CUevent, CUstream};
use crate::driver::{Outcome, contexts};
use crate::fault::{deadline, guards, health};
use crate::work::captures::STREAMS;
use crate::work::effect::{Span, Stream};
use crate::work::notices::Question;
use crate::work::{frameworks, tracker};
use relight::Code;
use std::time::{Duration, Instant};

/// How long a query waits for the save of the variables that it has queued on an idle stream.
const SAVE_PATIENCE: Duration = Duration::from_millis(1);

/// Passes on a call that waits for the GPU, and that the watchdog may end.
#[inline]
pub fn wait(call: &Call) -> Outcome {
    call.local.shared.waiting(|| call.forward())?;
    health::confirm(call.name())
}

/// Passes on a call that returns when all that is queued on `stream` has finished.
pub fn finishing(call: &Call, stream: Stream) -> Outcome {
    if captures::is_capturing(stream) {
        return call.forward();
    }
    // SAFETY: the stream is the program's.
    let ticket = call.local.shared.waiting(|| unsafe { progress::save(stream) })?;
    wait(call)?;
    progress::finish(Span::Stream(stream, ticket));
    Ok(())
}

pub fn for_stream(call: &Call, stream: CUstream) -> Outcome {
    let stream = call.stream(stream);
    tracker::tell(call.local, Question::Stream(stream))?;
    finishing(call, stream)
}

pub fn for_context(call: &Call, context: CUcontext) -> Outcome {
    let context = call.context_or_bound(context);
    tracker::tell(call.local, Question::Context(contexts::primary_of(context)))?;
    if contexts::is_green(context) {
        return for_green_context(call, context);
    }
    let wait = || call.forward().and_then(|()| health::confirm(call.name()));
    // SAFETY: the context is the program's.
    call.local.shared.waiting(|| unsafe { progress::await_context(context, wait) })
}

/// This wait sees only the green context's own streams finish.
#[cold]
fn for_green_context(call: &Call, context: CUcontext) -> Outcome {
    let (held, mut streams) = (STREAMS.lock(), green::streams_of(context));
    if call.local.bound() == context {
        streams
            .extend([false, true].map(|is_per_thread| Stream::new(0, is_per_thread, call.local)));
    }
    // SAFETY: the streams can be neither destroyed nor captured meanwhile.
    let save = |stream| unsafe { progress::save(stream) }.map(|it| Span::Stream(stream, it));
    let spans = streams.into_iter().filter(|&it| !captures::is_capturing(it)).map(save);
    let spans = call.local.shared.waiting(|| spans.collect::<Outcome<Vec<_>>>())?;
    drop(held);
    wait(call)?;
    spans.into_iter().for_each(progress::finish);
    Ok(())
}

/// A wait of the drop-in's own, on the way to doing what the call asks.
///
/// # Safety
/// The context must be alive.
pub unsafe fn until_idle(call: &Call, context: CUcontext) -> Outcome {
    // SAFETY: passed on to the caller.
    call.local.shared.waiting(|| unsafe { health::synchronize(context, call.name()) })
}

/// Asks about an event. After a fault, a framework's bookkeeping gets `unharmed` as its answer.
fn ask_about(
    call: &mut Call,
    event: CUevent,
    unharmed: Code,
    ask: impl FnOnce(&mut Call, Option<Span>) -> Outcome,
) -> Outcome {
    let outcome = call.check_device().and_then(|()| {
        tracker::tell(call.local, Question::Event(event))?;
        let seen = tracker::lock().ledger.event(event);
        ask(call, seen.map(|seen| seen.span))?;
        seen.inspect(|seen| progress::finish_event(event, seen));
        Ok(())
    });
    match outcome {
        Err(failure)
            if call.is_fault(failure.code) && frameworks::is_bookkeeper(&call.local.shared) =>
        {
            call.function.check(unharmed)
        }
        outcome => outcome,
    }
}

pub fn for_event(call: &mut Call, event: CUevent) -> Outcome {
    ask_about(call, event, Code::SUCCESS, |call, _| wait(call))
}

pub fn query_event(call: &mut Call, event: CUevent) -> Outcome {
    ask_about(call, event, Code::NOT_READY, query)
}

pub fn query_stream(call: &mut Call, stream: CUstream) -> Outcome {
    let stream = call.stream(stream);
    tracker::tell(call.local, Question::Stream(stream))?;
    let span = Span::Stream(stream, tracker::lock().ledger.latest);
    query(call, Some(span))?;
    if !progress::is_saved(stream) {
        // SAFETY: the stream is the program's, and the query would have failed in a capture.
        unsafe { progress::save(stream) }?;
        let start = Instant::now();
        while call.forward().is_err_and(|it| it.code == Code::NOT_READY)
            && start.elapsed() < SAVE_PATIENCE
        {}
        query(call, Some(span))?;
    }
    progress::finish(span);
    Ok(())
}

/// Passes on a call that asks whether `span` has finished. A program that keeps asking is waiting.
fn query(call: &mut Call, span: Option<Span>) -> Outcome {
    let outcome = call.forward().and_then(|()| health::confirm(call.name()));
    let deadline = deadline::get();
    if outcome.is_err_and(|failure| failure.code == Code::NOT_READY)
        && let Some(span) = span.filter(|_| deadline.is_some() || guards::are_open())
    {
        let polled = tracker::lock().ledger.poll_in_vain(span);
        guards::note_poll(polled);
        if deadline.is_some_and(|limit| polled > limit) && deadline::may_kill() {
            call.follow_up = FollowUp::Kill;
        }
    }
    outcome
}
