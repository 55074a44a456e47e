//! What every call that queues work goes through, given its effect.

use super::call::Call;
use super::captures;
use crate::carried::progress;
use crate::carried::variables::copies;
use crate::driver::{Outcome, settings};
use crate::fault::culprit::markers;
use crate::work::effect::{ANYWHERE, Effect, Stream, Ticket};
use crate::work::ledger::Added;
use crate::work::notices::Question;
use crate::work::tracker;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// What the host learns when `stream` shows it this memory.
pub fn question_of(stream: Stream, reads: &[Range<usize>]) -> Question<'_> {
    // A kernel can write a variable that its arguments do not name.
    match reads == ANYWHERE || reads.iter().any(copies::are_in) {
        true => Question::Stream(stream),
        false => Question::Memory(stream, reads),
    }
}

/// Fails if `effect` would show the host lost work. Otherwise the variables are saved before it,
/// since the host may take what it sees to mean that the stream's work is done.
pub fn prepare_to_show(call: &Call, effect: &Effect<'_>) -> Outcome {
    tracker::tell(call.local, question_of(effect.stream, effect.reads))?;
    // SAFETY: the stream is the program's, and is not capturing.
    unsafe { progress::save(effect.stream) }.map(drop)
}

/// Passes on a call that has this effect. Returns its ticket, unless it goes into a graph.
#[inline(always)]
pub fn queue(call: &Call, effect: &Effect<'_>) -> Outcome<Option<Ticket>> {
    queue_by(call, effect, || call.forward())
}

/// The same, where `forward` has the driver queue the work.
#[inline(always)]
pub fn queue_by(
    call: &Call,
    effect: &Effect<'_>,
    forward: impl Fn() -> Outcome,
) -> Outcome<Option<Ticket>> {
    if captures::is_capturing(effect.stream) {
        return call.forward().map(|()| None);
    }
    // A thread that computes arguments for isolated calls may never wait, so it is told here.
    if call.local.shared.has_spoilt.load(Relaxed) {
        call.local.shared.has_spoilt.store(false, Relaxed);
        tracker::tell(call.local, Question::Own)?;
    }
    if !effect.reads.is_empty() {
        prepare_to_show(call, effect)?;
    }
    let is_launch = effect.launched != 0;
    let changes_variables = is_launch || effect.writes.iter().any(copies::are_in);
    let ticket = if settings::is_precise() {
        between_markers(call, effect, changes_variables, &forward)?
    } else {
        let Added { ticket, needs_marker } = pass_on(call, effect, changes_variables, forward)?;
        if needs_marker {
            mark(call, effect.stream, ticket);
        }
        ticket
    };
    // Programs take what they have copied to a variable to be there, without any wait.
    if changes_variables && !is_launch {
        // SAFETY: as above.
        unsafe { progress::save(effect.stream) }?;
    }
    Ok(Some(ticket))
}

/// Notes work that a driver with a fault was never given.
pub fn note_lost(call: &Call, effect: &Effect<'_>) -> Outcome {
    pass_on(call, effect, true, || Ok(())).map(drop)
}

#[inline(always)]
fn pass_on(
    call: &Call,
    effect: &Effect<'_>,
    changes_variables: bool,
    forward: impl Fn() -> Outcome,
) -> Outcome<Added> {
    let author = tracker::author(call.local);
    forward()?;
    let mut tracker = tracker::lock();
    Ok(match tracker.spoilt.is_wanted {
        false => tracker.ledger.add(effect, author, changes_variables),
        true => tracker.add_among_isolated(call.local, effect, author, changes_variables),
    })
}

#[inline(never)]
fn mark(call: &Call, stream: Stream, ticket: Ticket) {
    // SAFETY: the stream is the call's, and is not capturing.
    unsafe {
        markers::in_turn(stream, call.local.context(), |turn| turn.map(|it| it.mark(ticket)))
    };
}

/// Queues work so that markers show whether it has begun, and whether it has finished.
#[inline(never)]
fn between_markers(
    call: &Call,
    effect: &Effect<'_>,
    changes_variables: bool,
    forward: &dyn Fn() -> Outcome,
) -> Outcome<Ticket> {
    // SAFETY: the stream is the call's, and is not capturing.
    unsafe {
        markers::in_turn(effect.stream, call.local.context(), |mut turn| {
            turn.iter_mut().for_each(|turn| turn.mark_start());
            let ticket = pass_on(call, effect, changes_variables, forward)?.ticket;
            turn.iter_mut().for_each(|turn| turn.mark(ticket));
            Ok(ticket)
        })
    }
}
