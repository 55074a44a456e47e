//! Releasing objects that were dropped under work, and keeping their amount within bounds.

use super::generation::Generation;
use super::object::Object;
use crate::{Code, Error, Result};
use std::time::Duration;

/// Each time that this much more has been dropped and not released, an allocation looks at the work
/// that holds it, and waits for a moment. It must not wait for good, since that work may never end.
const DROPPED_STEP: usize = 256 << 20;
const MOMENT: Duration = Duration::from_millis(50);

/// With this much pinned memory dropped it does wait, since the system would not refuse more.
const MOST_DROPPED_PINNED: usize = 4 << 30;

impl Generation {
    /// Whether anything has been dropped and not yet released.
    #[inline(always)]
    pub fn has_dropped_objects(&self) -> bool {
        self.ledger.dropped_weight() > 0
    }

    /// Releases the dropped objects whose work has finished, as far as that waits for nothing.
    #[inline]
    #[track_caller]
    pub fn release_unused(&self) -> Result<()> {
        if self.has_dropped_objects() { self.release_where(false) } else { Ok(()) }
    }

    /// Waits for all work, and releases what has been dropped.
    #[track_caller]
    pub fn reclaim(&self) -> Result<()> {
        self.timeline.reach_all()?;
        self.release_where(true)
    }

    /// Must come before each allocation.
    #[inline(always)]
    #[track_caller]
    pub fn make_room(&self) -> Result<()> {
        if self.ledger.has_grown_by(DROPPED_STEP) { self.catch_up() } else { Ok(()) }
    }

    #[cold]
    #[track_caller]
    fn catch_up(&self) -> Result<()> {
        self.timeline.refresh()?;
        self.release_where(false)?;
        self.timeline.reach_briefly(&self.ledger.awaited(), MOMENT);
        self.release_where(false)?;
        self.ledger.restart_growth();
        if self.ledger.sum_dropped(Object::host_bytes) > MOST_DROPPED_PINNED {
            self.reclaim()?;
        }
        Ok(())
    }

    /// Whether `error` is a lack of memory that dropped objects could cure.
    pub fn could_reclaim_for(&self, error: &Error) -> bool {
        matches!(error, Error::Driver { code: Code::OUT_OF_MEMORY, .. })
            && self.has_dropped_objects()
    }

    /// Unless it `may_block`, it leaves what the driver would release only after other work.
    #[inline(never)]
    #[track_caller]
    fn release_where(&self, may_block: bool) -> Result<()> {
        let released = self.domain.call_blocking(|_| {
            self.ledger.collect();
            let mut first_failure = Ok(());
            while let Some(object) = self.ledger.take_unused(may_block || !self.timeline.is_busy())
            {
                // SAFETY: it was in the ledger, and the work that could use it has finished.
                first_failure =
                    first_failure.and(unsafe { self.ledger.release(&self.domain, object) });
            }
            first_failure
        });
        match released {
            // A refusal is for teardown to report. It is no failure of the caller's own call.
            Err(Error::Driver { .. } | Error::Missing { .. }) => Ok(()),
            other => other,
        }
    }
}
