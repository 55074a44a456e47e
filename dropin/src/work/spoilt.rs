//! The memory that lost work outside isolated calls would have written.
//!
//! An isolated call is run again after a fault, so it is told of no loss. But nothing runs other
//! threads' outside work again, and they may have handed its results to the call. Nothing is noted
//! here until the program has an isolated function.

use super::effect::{ANYWHERE, Effect, Stream, Ticket};
use super::ledger::Ledger;
use super::notices::Notices;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

const WRITES_KEPT: usize = 8192;

struct Write {
    stream: Stream,
    ticket: Ticket,
    author: usize,
    range: Range<usize>,
}

#[derive(Default)]
pub struct Spoilt {
    pub is_wanted: bool,
    /// What outside work may write, the oldest first. Some of that work has finished.
    queued: VecDeque<Write>,
    /// Each spoilt range by its start and its author, with its end.
    lost: BTreeMap<(usize, usize), usize>,
    /// No range in `lost` is longer.
    longest: usize,
}

impl Write {
    fn is_unfinished(&self, ledger: &Ledger) -> bool {
        ledger.queues.get(&self.stream).is_none_or(|queue| queue.finished < self.ticket)
    }
}

impl Spoilt {
    pub fn is_empty(&self) -> bool {
        self.lost.is_empty()
    }

    pub fn has_any_of(&self, author: usize) -> bool {
        self.lost.keys().any(|key| key.1 == author)
    }

    /// Notes work that `author` has queued outside an isolated call.
    pub fn add(&mut self, ledger: &Ledger, effect: &Effect<'_>, ticket: Ticket, author: usize) {
        let stream = effect.stream;
        let write = |range: &Range<usize>| Write { stream, ticket, author, range: range.clone() };
        self.queued.extend(effect.writes.iter().map(write));
        if self.queued.len() > 2 * WRITES_KEPT {
            self.queued.retain(|write| write.is_unfinished(ledger));
            self.forget_oldest();
        }
    }

    /// Makes room, by letting each author's latest old write on a stream stand for any address.
    fn forget_oldest(&mut self) {
        let count = self.queued.len().saturating_sub(WRITES_KEPT);
        let mut merged: Vec<Write> = Vec::new();
        for write in self.queued.drain(..count).rev() {
            if !merged.iter().any(|it| (it.stream, it.author) == (write.stream, write.author)) {
                merged.push(Write { range: ANYWHERE[0].clone(), ..write });
            }
        }
        merged.into_iter().for_each(|write| self.queued.push_front(write));
    }

    /// Notes that the work which nobody has seen finish is lost.
    pub fn lose(&mut self, ledger: &Ledger) {
        if self.lost.is_empty() {
            self.longest = 0;
        }
        for Write { author, range, .. } in
            self.queued.drain(..).filter(|it| it.is_unfinished(ledger))
        {
            let end = self.lost.entry((range.start, author)).or_default();
            *end = range.end.max(*end);
            self.longest = self.longest.max(range.len());
        }
    }

    /// The key and the end of each spoilt range that overlaps `range`.
    fn overlapping(&self, range: &Range<usize>) -> Vec<((usize, usize), usize)> {
        let near = (range.start.saturating_sub(self.longest), 0)..(range.end.max(range.start), 0);
        self.lost.range(near).filter(|it| *it.1 > range.start).map(|it| (*it.0, *it.1)).collect()
    }

    /// Removes each spoilt range that overlaps `range`, unless `stays` holds of its author. Returns
    /// the authors of all that overlap.
    fn take(&mut self, range: &Range<usize>, stays: impl Fn(usize) -> bool) -> Vec<usize> {
        let keys: Vec<_> = self.overlapping(range).into_iter().map(|it| it.0).collect();
        keys.iter().filter(|key| !stays(key.1)).for_each(|key| _ = self.lost.remove(key));
        keys.into_iter().map(|key| key.1).collect()
    }

    /// Whether an argument of `thread`'s isolated call is spoilt. A kernel's inputs cannot be told
    /// from its outputs, so once the author has been told, this is said only one more time.
    pub fn is_in(&mut self, notices: &Notices, thread: usize, argument: &Range<usize>) -> bool {
        let authors = self.take(argument, |author| notices.owed_to(author).is_some());
        authors.into_iter().any(|author| author != thread)
    }

    /// Notes that a copy or a fill replaces these bytes.
    pub fn overwrite(&mut self, range: &Range<usize>) {
        for (key, end) in self.overlapping(range) {
            if range.start <= key.0 && end <= range.end {
                self.lost.remove(&key);
            }
        }
    }

    /// Notes that new work uses this memory, and may write it again. Returns whether isolated work
    /// has thereby met a loss that its author has yet to hear of.
    pub fn note_use(&mut self, notices: &Notices, range: &Range<usize>, is_isolated: bool) -> bool {
        let is_unheard = |author| notices.owed_to(author).is_some();
        let authors = self.take(range, |author| !is_isolated && is_unheard(author));
        is_isolated && authors.into_iter().any(is_unheard)
    }

    pub fn forget_stream(&mut self, ledger: &Ledger, stream: Stream) {
        let Some(context) = ledger.context_of(stream) else { return };
        self.queued.retain(|write| write.stream != stream || write.is_unfinished(ledger));
        // The ledger gives the stream's unfinished work its next ticket, in its heir.
        for write in self.queued.iter_mut().filter(|write| write.stream == stream) {
            (write.stream, write.ticket) = (Stream::destroyed(context), ledger.latest + 1);
        }
    }

    pub fn forget_context(&mut self, ledger: &Ledger, context: usize) {
        self.queued.retain(|write| ledger.context_of(write.stream) != Some(context));
    }
}
