//! Events, and the order between streams.

use super::call::Call;
use super::{captures, ipc, objects};
use crate::carried::record::Kind;
use crate::carried::variables::copies;
use crate::carried::{progress, sharing, times};
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::work::captures::STREAMS;
use crate::work::effect::{Span, Stream};
use crate::work::notices::Question;
use crate::work::tracker;
use relight_sys::types::CU_EVENT_DISABLE_TIMING;

pub fn create(call: &Call, made: Out<CUevent>, flags: u32) -> Outcome {
    let kind = Kind::Event { is_timed: flags & CU_EVENT_DISABLE_TIMING == 0 };
    // SAFETY: the pointer is to room for a handle.
    let make = move |made| unsafe { cu!(cuEventCreate(made, flags)) };
    ipc::create_event(call, flags, || objects::make_or_promise(call, made, kind, 0, make))
}

fn forget(event: CUevent) {
    tracker::lock().forget_event(event);
    times::forget(event);
}

pub fn destroy(call: &Call, event: CUevent) -> Outcome {
    forget(event);
    sharing::events::forget(event);
    objects::destroy(call, event)
}

/// Notes that `event` has been recorded behind `span`, or if not `ends_span` somewhere within it.
pub fn note_recorded(call: &Call, event: CUevent, span: Span, ends_span: bool) {
    let is_timed = times::note_recorded(event);
    tracker::lock().record_event(call.local, event, span, ends_span, is_timed);
}

/// After a fault this works too, and the event counts as being behind lost work.
pub fn record(call: &Call, event: CUevent, stream: CUstream) -> Outcome {
    let stream = call.stream(stream);
    if captures::is_capturing(stream) {
        forget(event);
        return call.forward_release();
    }
    // Taken first, so that it covers no work which another thread queues behind the event.
    let ticket = tracker::lock().ledger.mark(stream, call.local.context());
    // SAFETY: the stream is the program's.
    call.excusing_fault(unsafe { progress::save(stream) }.map(drop))?;
    call.forward_release()?;
    note_recorded(call, event, Span::Stream(stream, ticket), true);
    ipc::publish_record(call, event, stream)
}

/// A call that records all the work of a context in an event. A green context's counts as being
/// somewhere within its primary context's.
pub fn record_context(call: &Call, context: CUcontext, event: CUevent) -> Outcome {
    let context = contexts::primary_of(call.context_or_bound(context));
    let (ticket, unsaved) = {
        let ledger = &tracker::lock().ledger;
        (ledger.latest, ledger.unsaved_in(context))
    };
    let streams = STREAMS.lock();
    let can_be_saved = |stream: &Stream| {
        copies::exist() && stream.can_be_named() && !captures::is_capturing(*stream)
    };
    let is_alive = |stream: &Stream| tracker::lock().ledger.context_of(*stream).is_some();
    for stream in unsaved.into_iter().filter(is_alive).filter(can_be_saved) {
        // SAFETY: the stream can be neither destroyed nor captured meanwhile.
        unsafe { progress::save(stream) }?;
    }
    drop(streams);
    call.forward()?;
    note_recorded(call, event, Span::Context(context, ticket), false);
    if sharing::events::page_of(event).is_none() {
        return Ok(());
    }
    let stream = call.stream(0);
    // SAFETY: the event is the program's.
    unsafe { cu!(cuStreamWaitEvent(stream.handle, event, 0)) }?;
    ipc::publish_record(call, event, stream)
}

/// Comes before work is made to wait for `event`.
pub fn prepare_wait(call: &Call, event: CUevent) -> Outcome {
    tracker::tell(call.local, Question::Event(event))?;
    ipc::await_others(call, event)
}

pub fn await_on(call: &Call, stream: CUstream, event: CUevent) -> Outcome {
    prepare_wait(call, event)?;
    call.forward()?;
    let stream = call.stream(stream);
    if !captures::is_capturing(stream) {
        tracker::lock().ledger.await_event(stream, tracker::author(call.local), event);
    }
    Ok(())
}

/// A call that makes all later work of a context wait for an event.
pub fn await_on_context(call: &Call, event: CUevent) -> Outcome {
    prepare_wait(call, event)?;
    call.forward()
}

/// That there is a time between two events says that both have finished.
pub fn get_elapsed_time(
    call: &Call,
    milliseconds: Out<f32>,
    start: CUevent,
    end: CUevent,
) -> Outcome {
    let events = [start, end];
    events.iter().try_for_each(|&event| tracker::tell(call.local, Question::Event(event)))?;
    let seen = events.map(|event| tracker::lock().ledger.event(event));
    match times::elapsed(start, end) {
        Some(elapsed) => milliseconds.write(elapsed?)?,
        None => call.forward()?,
    }
    for (event, seen) in events.into_iter().zip(seen) {
        seen.inspect(|seen| progress::finish_event(event, seen));
    }
    Ok(())
}
