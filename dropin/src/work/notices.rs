//! Who is told of lost work. A restarted driver calls all old work complete, so whoever depends on
//! it gets the fault's code instead, once. `docs/drop-in.md` has the rules.

use super::effect::{ANYWHERE, Span, Stream, Ticket, overlap};
use super::ledger::Ledger;
use relight::Code;
use relight_sys::hash::{WordMap, WordSet};
use std::ops::Range;

const WRITES_KEPT: usize = 16384;

/// A thread, as it asks about work.
#[derive(Clone, Copy)]
pub struct Asker {
    pub thread: usize,
    /// Whether all that it does is for other threads, which hear of their losses themselves.
    pub is_helper: bool,
}

/// A way to learn that work is done.
#[derive(Clone, Copy)]
pub enum Question<'a> {
    /// Only about the work that the thread itself has queued.
    Own,
    Stream(Stream),
    Context(usize),
    Event(usize),
    /// A copy of this device memory to the host, on this stream.
    Memory(Stream, &'a [Range<usize>]),
}

/// One fault's toll.
#[derive(Clone, Copy)]
pub struct Loss {
    /// It is later than all the lost work, and earlier than all work since.
    ticket: Ticket,
    pub code: Code,
}

/// What a stream has lost, in all faults so far.
struct Lost {
    latest: Loss,
    context: usize,
    authors: WordSet<usize>,
    writes: Vec<(Ticket, Range<usize>)>,
    /// Threads from this number on have made their first call since.
    first_newcomer: usize,
    /// Whether any thread has got an error for it.
    is_reported: bool,
}

#[derive(Default)]
struct Listener {
    /// The loss of work of its own, which it has yet to hear of.
    owed: Option<Loss>,
    /// It has heard of every loss up to this ticket.
    informed_at: Ticket,
    /// Whether one of its calls has returned the present fault's code.
    knows_of_fault: bool,
    is_helper: bool,
}

#[derive(Default)]
pub struct Notices {
    listeners: WordMap<usize, Listener>,
    streams: WordMap<Stream, Lost>,
    /// The events behind lost work, with their contexts.
    events: WordMap<usize, (Loss, usize)>,
    /// The ticket of the latest loss.
    latest: Ticket,
}

/// The threads as a loss happens.
pub struct Threads {
    pub recovering: usize,
    pub live: WordSet<usize>,
    pub next_number: usize,
}

impl Notices {
    /// Notes that a call of the thread has returned the present fault's code.
    pub fn note_fault_seen(&mut self, thread: usize) {
        self.listeners.entry(thread).or_default().knows_of_fault = true;
    }

    pub fn note_helper(&mut self, thread: usize) {
        self.listeners.entry(thread).or_default().is_helper = true;
    }

    /// Notes that the work which nobody has seen finish is lost, with `code`.
    pub fn lose(&mut self, ledger: &mut Ledger, code: Code, threads: &Threads) {
        ledger.finish_idle_waits();
        ledger.latest += 1;
        let loss = Loss { ticket: ledger.latest, code };
        self.latest = loss.ticket;
        self.listeners.retain(|thread, _| threads.live.contains(thread));
        self.streams.retain(|stream, _| threads.live.contains(&stream.thread));
        for (&stream, queue) in ledger.queues.iter().filter(|it| it.1.work > it.1.finished) {
            let mut owed = Vec::new();
            for &(thread, _) in queue.authors.iter().filter(|author| author.1 > queue.finished) {
                let listener = self.listeners.entry(thread).or_default();
                if !listener.is_helper {
                    listener.owed = Some(loss);
                    owed.push(thread);
                }
            }
            // An isolated call gives out no result of an attempt that was lost.
            if queue.has_only_isolated_work() {
                continue;
            }
            let (mut authors, mut writes) =
                self.streams.remove(&stream).map(|it| (it.authors, it.writes)).unwrap_or_default();
            authors.retain(|&thread| self.owed_to(thread).is_some());
            authors.extend(owed);
            if writes.len() > WRITES_KEPT {
                writes = vec![(writes[writes.len() - 1].0, ANYWHERE[0].clone())];
            }
            writes.extend(queue.unfinished_writes().into_iter().map(|it| (loss.ticket, it)));
            let (context, first_newcomer) = (queue.context, threads.next_number);
            let lost =
                Lost { latest: loss, context, authors, writes, first_newcomer, is_reported: false };
            self.streams.insert(stream, lost);
        }
        let events = ledger.events.iter().filter(|(_, event)| ledger.is_behind_work(event));
        self.events.extend(events.map(|(&handle, event)| (handle, (loss, event.context))));
        self.note_fault_seen(threads.recovering);
        for listener in self.listeners.values_mut().filter(|listener| listener.knows_of_fault) {
            (listener.owed, listener.informed_at) = (None, loss.ticket);
        }
    }

    /// Notes that the fault is over.
    pub fn end_fault(&mut self) {
        self.listeners.values_mut().for_each(|listener| listener.knows_of_fault = false);
    }

    /// The loss of the thread's own work, if it has yet to hear of one.
    pub(super) fn owed_to(&self, thread: usize) -> Option<Loss> {
        self.listeners.get(&thread)?.owed
    }

    /// The loss that `asker` must hear of in place of an answer, if there is one.
    #[inline]
    pub fn find(&self, ledger: &Ledger, asker: Asker, question: Question<'_>) -> Option<Loss> {
        if self.latest == 0 {
            return None;
        }
        let informed_at = self.listeners.get(&asker.thread).map_or(0, |it| it.informed_at);
        let others = || self.find_among_others(ledger, asker, informed_at, question);
        (informed_at < self.latest).then(|| self.owed_to(asker.thread).or_else(others))?
    }

    fn find_among_others(
        &self,
        ledger: &Ledger,
        asker: Asker,
        informed_at: Ticket,
        question: Question<'_>,
    ) -> Option<Loss> {
        // A thread that has queued work on the stream since asks about that.
        let has_gone_on = |stream: Stream, loss: Loss| {
            let mut authors = ledger.queues.get(&stream).into_iter().flat_map(|it| &it.authors);
            authors.any(|&(thread, ticket)| thread == asker.thread && ticket > loss.ticket)
        };
        let concerns = |lost: &Lost, asked_on: Stream, is_about_it: bool| {
            // A thread that had no part in the program then is given its tasks by one that knows.
            let is_bystander = asker.is_helper || asker.thread >= lost.first_newcomer;
            let is_unheard = lost.authors.iter().any(|&author| self.owed_to(author).is_some());
            let is_still_asked = !is_bystander || ledger.work < lost.latest.ticket;
            lost.latest.ticket > informed_at
                && (is_unheard && !(is_bystander && lost.is_reported)
                    || is_about_it && is_still_asked && !has_gone_on(asked_on, lost.latest))
        };
        let mut streams = self.streams.iter();
        let found = match question {
            Question::Own => None,
            Question::Event(event) => {
                let (loss, _) = *self.events.get(&event)?;
                let is_still_asked = !asker.is_helper || ledger.work < loss.ticket;
                return (loss.ticket > informed_at && is_still_asked).then_some(loss);
            }
            Question::Stream(stream) => {
                self.streams.get_key_value(&stream).filter(|it| concerns(it.1, stream, true))
            }
            Question::Context(context) => streams
                .find(|(stream, lost)| lost.context == context && concerns(lost, **stream, true)),
            Question::Memory(on, reads) => streams.find(|(stream, lost)| {
                let is_written = || {
                    let mut writes = lost.writes.iter().filter(|write| write.0 > informed_at);
                    writes.any(|write| reads.iter().any(|read| overlap(read, &write.1)))
                };
                **stream == on && concerns(lost, on, false)
                    || concerns(lost, on, true) && is_written()
            }),
        };
        found.map(|(_, lost)| lost.latest)
    }

    /// Notes that the thread is getting an error for `loss`, and so hears of every loss so far.
    pub fn inform(&mut self, thread: usize, loss: Loss) {
        let listener = self.listeners.entry(thread).or_default();
        (listener.owed, listener.informed_at) = (None, self.latest);
        let same = self.streams.values_mut().filter(|lost| lost.latest.ticket == loss.ticket);
        same.for_each(|lost| lost.is_reported = true);
    }

    /// Notes that the thread depends on nothing that has been lost so far.
    pub fn excuse(&mut self, thread: usize) {
        if self.latest > 0 {
            let listener = self.listeners.entry(thread).or_default();
            (listener.owed, listener.informed_at) = (None, self.latest);
        }
    }

    /// Notes that `asker` has recorded `event` behind `span`. If a wait for that would have failed,
    /// so does one for the event.
    pub fn record_event(&mut self, ledger: &Ledger, asker: Asker, event: usize, span: Span) {
        let question = match span {
            Span::Stream(stream, _) => Question::Stream(stream),
            Span::Context(context, _) => Question::Context(context),
        };
        self.forget_event(event);
        if let Some((loss, known)) = self.find(ledger, asker, question).zip(ledger.event(event)) {
            self.events.insert(event, (loss, known.context));
        }
    }

    pub fn forget_event(&mut self, event: usize) {
        self.events.remove(&event);
    }

    /// What a destroyed stream has lost is still lost to its context.
    pub fn forget_stream(&mut self, stream: Stream) {
        let Some(mut lost) = self.streams.remove(&stream) else { return };
        let heir = Stream::destroyed(lost.context);
        if let Some(mut other) = self.streams.remove(&heir) {
            if other.latest.ticket > lost.latest.ticket {
                std::mem::swap(&mut lost, &mut other);
            }
            lost.authors.extend(other.authors.iter().filter(|&&it| self.owed_to(it).is_some()));
            lost.writes.splice(..0, other.writes);
        }
        if lost.writes.len() > WRITES_KEPT {
            lost.writes = vec![(lost.latest.ticket, ANYWHERE[0].clone())];
        }
        self.streams.insert(heir, lost);
    }

    pub fn forget_context(&mut self, context: usize) {
        self.streams.retain(|_, lost| lost.context != context);
        self.events.retain(|_, (_, known)| *known != context);
    }
}
