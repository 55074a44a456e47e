//! What goes with every way of seeing work finish: the variables are saved before, and afterwards
//! the ledger, the pools and the times of events are brought up to date.

use super::memory::{self, pools};
use super::variables::copies;
use super::{heap, times, tools};
use crate::driver::types::{CUcontext, CUevent};
use crate::driver::{Outcome, contexts};
use crate::work::effect::{Span, Stream, Ticket};
use crate::work::ledger::Event;
use crate::work::{captures, tracker};

/// Queues a save of the variables on `stream`, if its work may have changed them. Returns the ticket
/// up to which a wait for the stream may then count work as finished.
///
/// # Safety
/// The stream must be alive, this thread must be able to name it, and it must not be capturing.
#[inline]
pub unsafe fn save(stream: Stream) -> Outcome<Ticket> {
    let (ticket, context) = {
        let ledger = &tracker::lock().ledger;
        let is_due = copies::exist() && ledger.needs_saving(stream);
        (ledger.latest, is_due.then(|| ledger.context_of(stream)).flatten())
    };
    if let Some(context) = context {
        // SAFETY: passed on to the caller.
        unsafe { copies::save(context, stream) }?;
        tracker::lock().ledger.note_saved(stream, ticket);
    }
    Ok(ticket)
}

/// Whether `stream` can count as finished without a save.
pub fn is_saved(stream: Stream) -> bool {
    !(copies::exist() && tracker::lock().ledger.needs_saving(stream))
}

/// Notes that `event`, which had been recorded as `seen`, has been seen to finish.
pub fn finish_event(event: CUevent, seen: &Event) {
    if seen.ends_span {
        return finish(seen.span);
    }
    tracker::lock().ledger.finish_event(event, seen);
    times::take();
}

/// Notes that `span` has been seen to finish.
pub fn finish(span: Span) {
    let has_events_to_time = {
        let ledger = &mut tracker::lock().ledger;
        ledger.finish(span);
        !ledger.to_time.is_empty()
    };
    if has_events_to_time {
        times::take();
    }
    heap::examine(|| match span {
        Span::Stream(stream, _) => tracker::lock().ledger.context_of(stream).unwrap_or(0),
        Span::Context(context, _) => context,
    });
    if pools::are_used() {
        let memory = &mut *memory::lock();
        memory.pools.finish(&mut memory.store, &mut memory.chunks, span);
    }
}

/// Runs `wait`, which waits for all the work of `context`, and notes that work as finished.
///
/// # Safety
/// The context must be alive.
pub unsafe fn await_context(context: CUcontext, wait: impl FnOnce() -> Outcome) -> Outcome {
    let may_save = copies::exist() && captures::count() == 0;
    let streams = may_save.then(|| captures::STREAMS.lock());
    let (ticket, mut unsaved) = {
        let ledger = &tracker::lock().ledger;
        (ledger.latest, if may_save { ledger.unsaved_in(context) } else { Vec::new() })
    };
    // One save behind the only such stream costs less than a second wait.
    if let [only] = unsaved[..]
        && only.can_be_named()
        && captures::count() == 0
    {
        unsaved.clear();
        // SAFETY: the stream can be neither destroyed nor captured meanwhile.
        unsafe { save(only) }?;
    }
    drop(streams);
    wait()?;
    if !unsaved.is_empty() {
        // SAFETY: passed on to the caller, and the stream is ours.
        unsafe {
            contexts::within(context, || {
                let stream = tools::stream(context)?;
                copies::save(context, Stream::made(stream))?;
                contexts::beside_captures(|| cu!(cuStreamSynchronize(stream)))
            })
        }?;
        let ledger = &mut tracker::lock().ledger;
        unsaved.into_iter().for_each(|stream| ledger.note_saved(stream, ticket));
    }
    finish(Span::Context(context, ticket));
    Ok(())
}
