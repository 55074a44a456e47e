//! The ledger and the notices of this process, under one lock.

use super::effect::{ANYWHERE, Effect, Span, Stream};
use super::frameworks;
use super::ledger::{self, Added, Author, Ledger};
use super::notices::{Asker, Notices, Question, Threads};
use super::spoilt::Spoilt;
use super::trail;
use crate::driver::Outcome;
use crate::gate::threads::{self, Local};
use crate::locks::{Guard, Lock, Rank};
use relight::Code;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How often a thread has been told of lost work.
pub static TOLD: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Tracker {
    pub ledger: Ledger,
    pub notices: Notices,
    pub spoilt: Spoilt,
}

#[inline]
pub fn lock() -> Guard<Tracker> {
    static TRACKER: Lock<Tracker> = Lock::new(Rank::Ledger);
    TRACKER.lock()
}

/// This must be taken before the call is passed on.
#[inline]
pub fn author(local: &Local) -> Author {
    let markers_before = trail::markers_queued();
    Author { thread: local.shared.number, context: local.context(), markers_before }
}

fn asker(local: &Local) -> Asker {
    Asker { thread: local.shared.number, is_helper: frameworks::is_helper(&local.shared) }
}

/// Fails, once, if the answer to `question` would pass lost work off as done.
#[inline]
pub fn tell(local: &Local, question: Question<'_>) -> Outcome {
    let found = {
        let Tracker { ledger, notices, .. } = &*lock();
        notices.find(ledger, asker(local), question)
    };
    let is_about_event = matches!(question, Question::Event(_));
    match found.filter(|_| !(is_about_event && frameworks::is_bookkeeper(&local.shared))) {
        Some(loss) => {
            lock().notices.inform(local.shared.number, loss);
            TOLD.fetch_add(1, Relaxed);
            Err(loss.code.into())
        }
        None => Ok(()),
    }
}

impl Tracker {
    /// Notes that the work which nobody has seen finish is lost, as this thread knows.
    pub fn lose(&mut self, local: &Local, code: Code) {
        let helpers = threads::all().into_iter().filter(|it| frameworks::is_helper(it));
        helpers.for_each(|helper| self.notices.note_helper(helper.number));
        let (live, next_number) = (ledger::live_threads(), threads::next_number());
        let threads = Threads { recovering: local.shared.number, live, next_number };
        self.notices.lose(&mut self.ledger, code, &threads);
        self.spoilt.lose(&self.ledger);
        for thread in threads::all() {
            thread.has_spoilt.store(self.spoilt.has_any_of(thread.number), Relaxed);
        }
    }

    /// `Ledger::add` for a program with isolated calls, which also follows the work's memory.
    #[inline(never)]
    pub fn add_among_isolated(
        &mut self,
        local: &Local,
        effect: &Effect<'_>,
        author: Author,
        changes_variables: bool,
    ) -> Added {
        if local.is_isolated.get() {
            self.ledger.expect_isolated(effect.stream, author.context);
        }
        let added = self.ledger.add(effect, author, changes_variables);
        let Asker { thread, is_helper } = asker(local);
        if !local.is_isolated.get() && !is_helper {
            self.spoilt.add(&self.ledger, effect, added.ticket, thread);
        }
        if effect.launched != 0 {
            self.note_use(local, effect.writes);
        } else if effect.writes != ANYWHERE {
            effect.writes.iter().for_each(|range| self.spoilt.overwrite(range));
        }
        self.note_use(local, effect.reads);
        added
    }

    /// Notes that a kernel names this memory, or that a copy reads it.
    pub fn note_use(&mut self, local: &Local, ranges: &[Range<usize>]) {
        if self.spoilt.is_empty() || ranges == ANYWHERE {
            return;
        }
        for range in ranges {
            if self.spoilt.note_use(&self.notices, range, local.is_isolated.get()) {
                local.has_used_spoilt.set(true);
            }
        }
    }

    pub fn record_event(
        &mut self,
        local: &Local,
        event: usize,
        span: Span,
        ends_span: bool,
        is_timed: bool,
    ) {
        self.ledger.record_event(event, span, ends_span, is_timed);
        self.notices.record_event(&self.ledger, asker(local), event, span);
    }

    pub fn forget_event(&mut self, event: usize) {
        self.ledger.forget_event(event);
        self.notices.forget_event(event);
    }

    pub fn forget_stream(&mut self, stream: Stream) {
        self.spoilt.forget_stream(&self.ledger, stream);
        self.ledger.forget_stream(stream);
        self.notices.forget_stream(stream);
    }

    pub fn forget_context(&mut self, context: usize) {
        self.spoilt.forget_context(&self.ledger, context);
        self.ledger.forget_context(context);
        self.notices.forget_context(context);
    }
}
