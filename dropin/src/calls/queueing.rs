//! What every call that queues work goes through, given its effect.

use super::call::Call;
use super::captures;
use crate::carried::progress;
use crate::carried::variables::copies;
use crate::driver::Outcome;
use crate::work::effect::{ANYWHERE, Effect, Stream, Ticket};
use crate::work::notices::Question;
use crate::work::tracker;
use std::ops::Range;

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
    if captures::is_capturing(effect.stream) {
        return call.forward().map(|()| None);
    }
    if !effect.reads.is_empty() {
        prepare_to_show(call, effect)?;
    }
    call.forward()?;
    let is_launch = effect.launched != 0;
    let changes_variables = is_launch || effect.writes.iter().any(copies::are_in);
    let ticket = tracker::lock().ledger.add(effect, tracker::author(call.local), changes_variables);
    // Programs take what they have copied to a variable to be there, without any wait.
    if changes_variables && !is_launch {
        // SAFETY: as above.
        unsafe { progress::save(effect.stream) }?;
    }
    Ok(Some(ticket))
}
