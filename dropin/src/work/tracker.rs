//! The ledger and the notices of this process, under one lock.

use super::effect::{Span, Stream};
use super::frameworks;
use super::ledger::{self, Author, Ledger};
use super::notices::{Asker, Notices, Question, Threads};
use super::trail;
use crate::driver::Outcome;
use crate::gate::threads::{self, Local};
use crate::locks::{Guard, Lock, Rank};
use relight::Code;

#[derive(Default)]
pub struct Tracker {
    pub ledger: Ledger,
    pub notices: Notices,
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
        let Tracker { ledger, notices } = &*lock();
        notices.find(ledger, asker(local), question)
    };
    let is_about_event = matches!(question, Question::Event(_));
    match found.filter(|_| !(is_about_event && frameworks::is_bookkeeper(&local.shared))) {
        Some(loss) => {
            lock().notices.inform(local.shared.number, loss);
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
        self.ledger.forget_stream(stream);
        self.notices.forget_stream(stream);
    }

    pub fn forget_context(&mut self, context: usize) {
        self.ledger.forget_context(context);
        self.notices.forget_context(context);
    }
}
