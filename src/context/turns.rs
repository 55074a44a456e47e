//! Gaps between the copies that are too large to be staged.
//!
//! Such copies share a lock of the driver's, which other calls need to themselves and get only when
//! no copy has it. So once copies have overlapped for a while, new ones let the others end first.

use relight_sys::lock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How long copies may follow each other without a gap.
const LONGEST_RUN: Duration = Duration::from_millis(1);

/// How long a copy waits for a gap. Another may be stuck behind a kernel, and must not hold it up.
const PATIENCE: Duration = Duration::from_millis(20);

/// How much is copied in one turn. Each piece has its cost, so a copy that is alone takes large ones.
const PIECE_ALONE: usize = 16 << 20;
const PIECE_IN_COMPANY: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Turns {
    /// The copies that have begun and not ended.
    copies: AtomicUsize,
    run: Mutex<Option<Run>>,
    gap: Condvar,
}

/// Copies that have overlapped.
struct Run {
    since: Instant,
    in_flight: usize,
}

/// One copy, from its first piece to its last.
pub(crate) struct Copier<'a>(&'a Turns);

/// Counts a piece as in flight, until it is dropped.
pub(crate) struct Turn<'a>(&'a Turns);

impl Copier<'_> {
    /// Waits for a gap if one is due. Returns the turn, and the most bytes to copy in it.
    pub fn next_turn(&self) -> (Turn<'_>, usize) {
        let turn = self.0.take();
        (turn, if self.0.copies.load(Relaxed) == 1 { PIECE_ALONE } else { PIECE_IN_COMPANY })
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        self.0.copies.fetch_sub(1, Relaxed);
    }
}

impl Turns {
    pub fn begin_copy(&self) -> Copier<'_> {
        self.copies.fetch_add(1, Relaxed);
        Copier(self)
    }

    fn take(&self) -> Turn<'_> {
        let is_long =
            |run: &mut Option<Run>| run.as_ref().is_some_and(|it| it.since.elapsed() > LONGEST_RUN);
        let woken = self.gap.wait_timeout_while(lock(&self.run), PATIENCE, is_long);
        let mut run = woken.unwrap_or_else(PoisonError::into_inner).0;
        run.get_or_insert_with(|| Run { since: Instant::now(), in_flight: 0 }).in_flight += 1;
        Turn(self)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let is_last = |run: &mut Run| {
            run.in_flight -= 1;
            run.in_flight == 0
        };
        if lock(&self.0.run).take_if(is_last).is_some() {
            self.0.gap.notify_all();
        }
    }
}
