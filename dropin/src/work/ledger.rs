//! The work that has been queued and that nobody has seen finish. After a fault, that is what may
//! not have run.

use super::board::Board;
use super::effect::{ANYWHERE, Effect, Span, Stream, Ticket};
use super::trail::{Position, Step, Trail};
use crate::driver::contexts;
use crate::gate::threads;
use relight_sys::hash::{WordMap, WordSet};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

const WRITES_KEPT: usize = 8192;

/// This many destroyed streams of a context keep their own markers.
const TRAILS_KEPT: usize = 64;

/// With this many entries in a list, those of threads that have ended are dropped.
const CROWDED: usize = 256;

/// Who queues something: a thread's number, and its current context.
#[derive(Clone, Copy)]
pub struct Author {
    pub thread: usize,
    pub context: usize,
    /// How many markers had been queued when its call began.
    pub markers_before: u64,
}

/// Work that the ledger has just been told of.
#[derive(Clone, Copy)]
pub struct Added {
    pub ticket: Ticket,
    /// Whether a marker must follow it, to keep the suspects few.
    pub needs_marker: bool,
}

/// The fields that every launch uses come first, so that they share few cache lines.
#[derive(Default)]
#[repr(C)]
pub(super) struct Queue {
    /// Whether it is not ordered with its context's default stream.
    is_independent: bool,
    /// The latest ticket of any kind, and the latest with a result that could be lost.
    latest: Ticket,
    pub work: Ticket,
    /// The latest work that may change variables.
    changed: Ticket,
    /// The latest work that is more than a wait in `awaited`.
    substance: Ticket,
    /// Each thread that has used the stream, with the ticket of its latest work.
    pub authors: Vec<(usize, Ticket)>,
    /// Up to this ticket, it is not known what the work may write. `writes` has that of the rest.
    writes_anywhere: Ticket,
    trail: Trail,
    writes: VecDeque<(Ticket, Range<usize>)>,
    /// Those of destroyed streams, each with the ticket that stands for its work here.
    inherited: VecDeque<(Ticket, Trail)>,
    pub context: usize,
    pub finished: Ticket,
    /// The latest ticket that a save of the variables follows.
    saved: Ticket,
    /// Once this stream has finished a ticket, another has finished the work that it waited for.
    awaited: Vec<(Ticket, Stream, Ticket)>,
    /// The unfinished events that have a time.
    timed: BTreeMap<Ticket, usize>,
    /// Since when the work up to a ticket has been polled in vain.
    polled: Option<(Ticket, Instant)>,
    /// All of its work after the first of these tickets, up to the second, is that of isolated calls.
    isolated: (Ticket, Ticket),
}

/// Where an event was last recorded.
#[derive(Clone, Copy)]
pub struct Event {
    pub context: usize,
    pub span: Span,
    /// Whether all of the span has finished when the event has. A graph's event comes midway.
    pub ends_span: bool,
    /// The latest work before it.
    pub(super) work: Ticket,
}

#[derive(Default)]
pub struct Ledger {
    pub(super) queues: WordMap<Stream, Queue>,
    pub(super) events: WordMap<usize, Event>,
    /// The events with times that have finished, and whose times nobody has taken yet.
    pub to_time: WordSet<usize>,
    /// Where each context's markers land.
    pub boards: WordMap<usize, Arc<Board>>,
    /// A wait that begins now covers the work up to this ticket.
    pub latest: Ticket,
    /// The latest ticket with a result that could be lost.
    pub(super) work: Ticket,
    /// The latest work that may change variables and that a default stream is ordered with. With
    /// several contexts it can be another's, which costs a needless save.
    changed_in_order: Ticket,
}

pub(super) fn live_threads() -> WordSet<usize> {
    threads::all().iter().map(|thread| thread.number).chain([0]).collect()
}

impl Queue {
    #[inline]
    fn note_author(&mut self, thread: usize) {
        match self.authors.iter_mut().find(|known| known.0 == thread) {
            Some(known) => known.1 = self.work,
            None => self.add_author(thread),
        }
    }

    #[cold]
    fn add_author(&mut self, thread: usize) {
        if self.authors.len() >= CROWDED {
            let live = live_threads();
            self.authors.retain(|known| live.contains(&known.0));
        }
        self.authors.push((thread, self.work));
    }

    /// Returns whether a marker is due.
    #[inline(always)]
    fn push_step(&mut self, effect: &Effect<'_>, markers_before: u64) -> bool {
        let step = Step { ticket: self.work, launched: effect.launched, markers_before };
        if effect.launched != 0 {
            effect.detail.inspect(|detail| self.trail.add_detail(step.ticket, detail));
            return self.trail.add_launch(step);
        }
        // A wait for an event or a host callback touches no memory, and so cannot fault.
        if !(effect.writes.is_empty() && (effect.reads.is_empty() || effect.reads == ANYWHERE)) {
            self.trail.add_copy(step);
        }
        false
    }

    fn inherit(&mut self, trail: Trail) {
        self.inherited.push_back((self.work, trail));
        if self.inherited.len() > TRAILS_KEPT {
            self.inherited.retain(|it| !it.1.position(true).is_idle());
        }
        if self.inherited.len() > TRAILS_KEPT
            && let Some((_, oldest)) = self.inherited.pop_front()
        {
            self.trail.absorb(oldest, self.work);
        }
    }

    #[inline(always)]
    fn push_writes(&mut self, writes: &[Range<usize>]) {
        if writes == ANYWHERE {
            return self.writes_anywhere = self.work;
        }
        for range in writes {
            if self.writes.len() == WRITES_KEPT {
                let dropped = self.writes.pop_front().map_or(0, |write| write.0);
                self.writes_anywhere = self.writes_anywhere.max(dropped);
            }
            self.writes.push_back((self.work, range.clone()));
        }
    }

    pub fn has_only_isolated_work(&self) -> bool {
        self.isolated.0 <= self.finished && self.isolated.1 == self.work
    }

    /// What its unfinished work may write.
    pub fn unfinished_writes(&self) -> Vec<Range<usize>> {
        let unknown = if self.writes_anywhere > self.finished { ANYWHERE } else { &[] };
        self.writes.iter().map(|write| &write.1).chain(unknown).cloned().collect()
    }
}

impl Ledger {
    /// The queue of a stream that may be new. A context's default stream has one once any has.
    #[cold]
    fn add_queue(&mut self, stream: Stream, context: usize) -> &mut Queue {
        if stream.is_per_thread() && self.queues.len() >= CROWDED {
            let live = live_threads();
            let ended = self.queues.keys().filter(|stream| !live.contains(&stream.thread));
            ended.copied().collect::<Vec<_>>().into_iter().for_each(|it| self.forget_stream(it));
        }
        let new = || Queue { context, ..Queue::default() };
        self.queues.entry(Stream::legacy(context)).or_insert_with(new);
        self.queues.entry(stream).or_insert_with(new)
    }

    fn queue(&mut self, stream: Stream, context: usize) -> &mut Queue {
        match self.queues.contains_key(&stream) {
            true => self.queues.entry(stream).or_default(),
            false => self.add_queue(stream, context),
        }
    }

    pub fn add_stream(&mut self, stream: Stream, context: usize, is_independent: bool) {
        self.add_queue(Stream::legacy(context), context);
        self.queues.insert(stream, Queue { context, is_independent, ..Queue::default() });
    }

    pub fn context_of(&self, stream: Stream) -> Option<usize> {
        self.queues.get(&stream).map(|queue| queue.context)
    }

    /// Notes work that the driver has accepted.
    #[inline(always)]
    pub fn add(&mut self, effect: &Effect<'_>, author: Author, changes_variables: bool) -> Added {
        self.latest += 1;
        self.work = self.latest;
        let ticket = self.latest;
        let queue = match self.queues.get_mut(&effect.stream) {
            Some(queue) => queue,
            None => self.add_queue(effect.stream, author.context),
        };
        (queue.latest, queue.work, queue.substance) = (ticket, ticket, ticket);
        queue.note_author(author.thread);
        queue.push_writes(effect.writes);
        let needs_marker = queue.push_step(effect, author.markers_before);
        if changes_variables {
            queue.changed = ticket;
            if !queue.is_independent {
                self.changed_in_order = ticket;
            }
        }
        Added { ticket, needs_marker }
    }

    /// Must come just before `add`, for work of an isolated call.
    pub fn expect_isolated(&mut self, stream: Stream, context: usize) {
        let ticket = self.latest + 1;
        let Queue { isolated, work, .. } = self.queue(stream, context);
        *isolated = (if isolated.1 == *work { isolated.0 } else { *work }, ticket);
    }

    /// The trail of a stream that may be new, with the stream's context.
    pub fn trail(&mut self, stream: Stream, context: usize) -> (&mut Trail, usize) {
        let queue = self.queue(stream, context);
        (&mut queue.trail, queue.context)
    }

    /// The latest work of `stream`, if anything has been queued anywhere since its latest marker.
    /// Its next work may have to wait for that.
    pub fn unmarked(&self, stream: Stream) -> Option<Ticket> {
        let queue = self.queues.get(&stream)?;
        (queue.trail.marked() != Some(self.work)).then_some(queue.work)
    }

    /// A ticket for something that has a place in the stream's order, and no result to lose.
    pub fn mark(&mut self, stream: Stream, context: usize) -> Ticket {
        self.latest += 1;
        self.queue(stream, context).latest = self.latest;
        self.latest
    }

    /// Whether a wait for `stream` would see work finish whose changes to variables are not saved.
    pub fn needs_saving(&self, stream: Stream) -> bool {
        let Some(own) = self.queues.get(&stream) else { return false };
        let default = self.queues.get(&Stream::legacy(own.context));
        let default = default.filter(|it| !own.is_independent && it.changed > it.saved);
        // A green context has a default stream too, which any stream here may be or may follow.
        let follows_others =
            stream == Stream::legacy(own.context) || contexts::has_green() && !own.is_independent;
        let beside = if follows_others { self.changed_in_order } else { 0 };
        own.changed.max(beside).max(default.map_or(0, |it| it.changed)) > own.saved
    }

    /// The streams of a context whose own work has such changes.
    pub fn unsaved_in(&self, context: usize) -> Vec<Stream> {
        let is_unsaved = |queue: &Queue| queue.context == context && queue.changed > queue.saved;
        self.queues.iter().filter(|it| is_unsaved(it.1)).map(|it| *it.0).collect()
    }

    /// Notes that a save of the variables follows the work of `stream` up to `ticket`.
    pub fn note_saved(&mut self, stream: Stream, ticket: Ticket) {
        self.queues.entry(stream).and_modify(|queue| queue.saved = queue.saved.max(ticket));
    }

    /// Notes that `event` follows `span`.
    pub fn record_event(&mut self, event: usize, span: Span, ends_span: bool, is_timed: bool) {
        self.forget_event(event);
        let (context, work) = match span {
            Span::Stream(stream, ticket) => {
                let Some(queue) = self.queues.get_mut(&stream) else { return };
                queue.timed.extend(is_timed.then_some((ticket, event)));
                (queue.context, queue.work)
            }
            Span::Context(context, _) => (context, self.work),
        };
        self.events.insert(event, Event { context, span, ends_span, work });
    }

    pub fn event(&self, event: usize) -> Option<Event> {
        self.events.get(&event).copied()
    }

    /// Notes that `event` has been seen to finish, whatever that says of its span.
    pub fn finish_event(&mut self, event: usize, seen: &Event) {
        if let Some(known) =
            self.events.get_mut(&event).filter(|it| !it.ends_span && it.work == seen.work)
        {
            known.work = 0;
            self.to_time.insert(event);
        }
    }

    /// Whether some of the work before `event` has not been seen to finish.
    pub(super) fn is_behind_work(&self, event: &Event) -> bool {
        let is_unfinished = |queue: &Queue| queue.finished < event.work.min(queue.work);
        match event.span {
            Span::Stream(stream, _) => self.queues.get(&stream).is_some_and(is_unfinished),
            Span::Context(context, _) => {
                self.queues.values().any(|queue| queue.context == context && is_unfinished(queue))
            }
        }
    }

    /// Notes that `stream` waits for `event`, and so depends on the work before that.
    pub fn await_event(&mut self, stream: Stream, author: Author, event: usize) {
        let Some(event) = self.event(event) else { return };
        let substance = self.queue(stream, author.context).substance;
        let own = match self.is_behind_work(&event) {
            true => self.add(&Effect::on(stream), author, false).ticket,
            false => self.mark(stream, author.context),
        };
        if let (Span::Stream(other, theirs), true) = (event.span, event.ends_span) {
            let queue = self.queue(stream, author.context);
            queue.awaited.retain(|known| known.1 != other || known.2 > theirs);
            queue.substance = if queue.awaited.len() > CROWDED { own } else { substance };
            queue.awaited.truncate(CROWDED);
            queue.awaited.push((own, other, theirs));
        }
    }

    /// Finishes each stream that has nothing left but waits for work that has finished. A fault takes
    /// nothing from such a stream.
    pub(super) fn finish_idle_waits(&mut self) {
        loop {
            let is_over = |&(_, other, theirs): &(Ticket, Stream, Ticket)| {
                self.queues.get(&other).is_none_or(|it| it.finished >= theirs.min(it.work))
            };
            let idle = self.queues.iter().find(|(_, it)| {
                (it.substance..it.work).contains(&it.finished) && it.awaited.iter().all(is_over)
            });
            let Some((&stream, queue)) = idle else { return };
            self.finish(Span::Stream(stream, queue.work));
        }
    }

    /// Notes that a wait has seen `span` finish.
    pub fn finish(&mut self, span: Span) {
        match span {
            Span::Stream(stream, ticket) => {
                let Some(queue) = self.queues.get_mut(&stream) else { return };
                queue.finished = queue.finished.max(ticket);
                queue.polled.take_if(|polled| polled.0 <= ticket);
                queue.trail.finish(ticket);
                queue.inherited.retain(|it| it.0 > ticket);
                queue.writes.drain(..queue.writes.partition_point(|it| it.0 <= ticket));
                while let Some(first) = queue.timed.first_entry().filter(|it| *it.key() <= ticket) {
                    self.to_time.insert(first.remove());
                }
                let implied: Vec<_> = queue.awaited.extract_if(.., |it| it.0 <= ticket).collect();
                for (_, other, theirs) in implied {
                    self.finish(Span::Stream(other, theirs));
                }
            }
            Span::Context(context, ticket) => {
                let unfinished: Vec<_> = self.unfinished().filter(|it| it.1 == context).collect();
                unfinished.into_iter().for_each(|it| self.finish(Span::Stream(it.0, ticket)));
            }
        }
    }

    /// Notes that a query found `span` unfinished, and returns for how long some of it has been.
    pub fn poll_in_vain(&mut self, span: Span) -> Duration {
        let Span::Stream(stream, ticket) = span else { return Duration::ZERO };
        let Some(queue) = self.queues.get_mut(&stream) else { return Duration::ZERO };
        let ticket = ticket.min(queue.latest);
        // With newer work in the span, the work that was polled before may have finished.
        queue.polled.take_if(|polled| polled.0 < ticket);
        queue.polled.get_or_insert_with(|| (ticket, Instant::now())).1.elapsed()
    }

    /// Each stream that may have work left, with its context and its latest ticket.
    pub fn unfinished(&self) -> impl Iterator<Item = (Stream, usize, Ticket)> {
        let queues = self.queues.iter().filter(|(_, queue)| queue.latest > queue.finished);
        queues.map(|(&stream, queue)| (stream, queue.context, queue.latest))
    }

    /// Whether a thread has its turn on a stream. The driver may have its launch, and we not yet.
    pub fn has_launch_under_way(&self) -> bool {
        let mut slots = self.queues.values().filter_map(|queue| queue.trail.slot.as_ref());
        slots.any(|slot| slot.turn.try_lock().is_err())
    }

    /// Where each stream with unfinished work stands.
    pub fn positions(&self, trusts_markers: bool) -> Vec<(Stream, Position)> {
        let unfinished = self.queues.iter().filter(|(_, queue)| queue.work > queue.finished);
        let of_queues = unfinished.flat_map(|(&stream, queue)| {
            let trails = queue.inherited.iter().map(|it| &it.1).chain([&queue.trail]);
            trails.map(move |trail| (stream, trail.position(trusts_markers)))
        });
        of_queues.filter(|it| !it.1.is_idle()).collect()
    }

    /// The ticket of the thread's latest work that nobody has seen finish.
    pub fn latest_unfinished_of(&self, thread: usize) -> Option<Ticket> {
        let latest = self.queues.values().filter_map(|queue| {
            let &(_, ticket) = queue.authors.iter().find(|author| author.0 == thread)?;
            (ticket > queue.finished).then_some(ticket)
        });
        latest.max()
    }

    pub fn forget_event(&mut self, event: usize) {
        self.to_time.remove(&event);
        if let Some(Event { span: Span::Stream(stream, ticket), .. }) = self.events.remove(&event) {
            self.queues.entry(stream).and_modify(|queue| _ = queue.timed.remove(&ticket));
        }
    }

    /// A destroyed stream's work goes on, and only a wait for its context sees it finish.
    pub fn forget_stream(&mut self, stream: Stream) {
        let Some(old) = self.queues.remove(&stream) else { return };
        self.latest += 1;
        let (heir, ticket) = (Stream::destroyed(old.context), self.latest);
        // The next stream may get the same handle.
        for event in self.events.values_mut() {
            if let Span::Stream(on, _) = &mut event.span
                && *on == stream
            {
                (*on, event.ends_span) = (heir, false);
                event.work = if event.work > old.finished { ticket } else { 0 };
            }
        }
        let writes = old.unfinished_writes();
        let queue = self.queue(heir, old.context);
        queue.timed.extend(old.timed);
        queue.latest = if old.latest > old.finished { ticket } else { queue.latest };
        if old.work > old.finished {
            (queue.work, queue.substance) = (ticket, ticket);
            queue.changed = if old.changed > old.saved { ticket } else { queue.changed };
            queue.push_writes(&writes);
            queue.inherit(old.trail);
            let authors = old.authors.into_iter().filter(|author| author.1 > old.finished);
            authors.for_each(|(thread, _)| queue.note_author(thread));
            let awaits_it = |queue: &&mut Queue| queue.awaited.iter().any(|it| it.1 == stream);
            self.queues.values_mut().filter(awaits_it).for_each(|it| it.substance = it.work);
        }
    }

    pub fn forget_context(&mut self, context: usize) {
        self.queues.retain(|_, queue| queue.context != context);
        self.boards.remove(&context);
        self.events.retain(|_, event| event.context != context);
        self.to_time.retain(|event| self.events.contains_key(event));
    }

    /// After a restart nothing is queued, and no event has been recorded.
    pub fn clear(&mut self) {
        self.boards.clear();
        self.events.clear();
        self.to_time.clear();
        self.changed_in_order = 0;
        for queue in self.queues.values_mut() {
            let Queue { context, is_independent, .. } = *queue;
            *queue = Queue { context, is_independent, ..Queue::default() };
        }
    }
}
