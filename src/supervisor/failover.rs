//! Taking a lost unit out of use, and swapping a spare in.

use super::chores::QUIET;
use super::engine::{Engine, Mode, Outage, Pending, State};
use super::unit::Unit;
use crate::report::Journal;
use crate::{Deadline, OnTimeout, Result, Verdict};
use std::time::{Duration, Instant};

/// How long a spare's canary may take. Other processes may be sharing the GPU.
const PROOF_LIMIT: Duration = Duration::from_secs(30);

/// Runs a spare's canary. The caller's own deadline may have passed, which is no fault of the spare's.
pub(super) fn prove(spare: &dyn Unit) -> Result<()> {
    Deadline::after(PROOF_LIMIT).on_timeout(OnTimeout::Leave).alone(|| spare.prove())
}

impl Engine {
    /// If the active unit is lost, swaps a standby in, or leaves the rest to the keeper.
    pub(super) fn notice_loss(&self) {
        let mut state = self.lock();
        let is_rerun = state.roster.is_exclusive() && state.is_latest_a_rerun;
        let Some(lost) = state.roster.unseat(|unit| !unit.is_healthy()) else { return };
        let (fault, now) = (lost.fault(), Instant::now());
        state.counters.faults += u64::from(fault.is_some());
        // Callers who give up are no sign of a sick GPU.
        let was_evicted = fault.is_none() && lost.is_held_by_cancelled_job();
        state.pending = Some(Pending { lost, journal: Journal::default(), start: now });
        if !is_rerun && !was_evicted {
            let opened = state.breaker.count(fault);
            self.open_breaker(&mut state, opened);
        }
        state.chores.quiet_until = Some(now + QUIET).filter(|_| !state.roster.spares.is_empty());
        self.announce(&mut state);
        drop(state);
        while self.promote() {}
        self.wake_keeper();
    }

    /// Begins a cool-down, if the breaker has given a verdict.
    pub(super) fn open_breaker(&self, state: &mut State, verdict: Option<Verdict>) {
        let Some(verdict) = verdict else { return };
        let until = Instant::now().checked_add(self.policy.cool_down);
        state.outage = Some(Outage { verdict, until });
        state.counters.breaker_trips += 1;
        self.note_change(state);
    }

    /// Proves a spare and makes it active, if one is needed. Returns whether there was one to try.
    pub(super) fn promote(&self) -> bool {
        let mut state = self.lock();
        let may_return =
            state.mode == Mode::Serving && state.outage.as_ref().is_none_or(Outage::is_over);
        let Some(spare) = may_return.then(|| state.roster.claim_spare()).flatten() else {
            return false;
        };
        let journal =
            state.pending.as_ref().map(|pending| pending.journal.clone()).unwrap_or_default();
        drop(state);
        let proved = journal.step("swap", || prove(&*spare));
        let mut state = self.lock();
        let is_good = proved.is_ok() && state.mode == Mode::Serving;
        state.roster.end_promotion(spare, is_good);
        if is_good {
            state.outage.take_if(|outage| outage.is_over());
            state.counters.cold_starts += u64::from(state.chores.end_vacancy());
            if let Some(pending) = state.pending.take() {
                state.counters.recoveries += u64::from(pending.lost.fault().is_some());
                state.last_recovery = Some(pending.report(Verdict::healthy()));
            }
        }
        self.note_change(&mut state);
        true
    }
}
