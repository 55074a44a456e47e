//! Which context is active, which are spare, and who is running on the active one.
//!
//! It is plain state behind its owner's lock, so that the schedule tests can drive it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub(crate) struct Roster<U> {
    active: Option<Seat<U>>,
    pub spares: VecDeque<U>,
    pub retiring: VecDeque<U>,
    /// A spare has been claimed, and is being proved.
    is_promoting: bool,
    /// Jobs that wait to run alone. They go first, or a crowd would keep them waiting for ever.
    pub waiting_alone: usize,
}

struct Seat<U> {
    unit: U,
    starts: Arc<AtomicU64>,
    running: usize,
    is_exclusive: bool,
}

/// A job's admission to one unit.
pub(crate) struct Ticket<U> {
    pub unit: U,
    /// Also the identity of the seat.
    starts: Arc<AtomicU64>,
    /// The count of starts, this one included, if nobody else was running then.
    began_alone: Option<u64>,
}

impl<U> Ticket<U> {
    /// Whether no other job has overlapped with this one on its unit.
    pub fn is_alone(&self) -> bool {
        self.began_alone == Some(self.starts.load(SeqCst))
    }
}

impl<U: Clone> Roster<U> {
    pub fn new(first: U) -> Self {
        let (spares, retiring) = Default::default();
        let mut roster =
            Roster { active: None, spares, retiring, is_promoting: false, waiting_alone: 0 };
        roster.seat(first);
        roster
    }

    pub fn active(&self) -> Option<&U> {
        self.active.as_ref().map(|seat| &seat.unit)
    }

    pub fn admit(&mut self, alone: bool) -> Option<Ticket<U>> {
        let seat = self.active.as_mut()?;
        let must_wait =
            if alone { seat.running > 0 } else { seat.is_exclusive || self.waiting_alone > 0 };
        if must_wait {
            return None;
        }
        let starts = seat.starts.fetch_add(1, SeqCst) + 1;
        let began_alone = (seat.running == 0).then_some(starts);
        (seat.running, seat.is_exclusive) = (seat.running + 1, alone);
        Some(Ticket { unit: seat.unit.clone(), starts: seat.starts.clone(), began_alone })
    }

    /// A job that is still inside a lost unit holds up nobody on the next.
    pub fn finish(&mut self, ticket: &Ticket<U>) {
        if let Some(seat) =
            self.active.as_mut().filter(|seat| Arc::ptr_eq(&seat.starts, &ticket.starts))
        {
            (seat.running, seat.is_exclusive) = (seat.running - 1, false);
        }
    }

    /// Takes the active unit out of use if `is_lost`. Of all who notice, one gets it.
    pub fn unseat(&mut self, is_lost: impl FnOnce(&U) -> bool) -> Option<U> {
        let lost = self.active.take_if(|seat| is_lost(&seat.unit))?.unit;
        self.retiring.push_back(lost.clone());
        Some(lost)
    }

    /// Whether nothing is active, and nobody is seeing to it.
    pub fn is_vacant(&self) -> bool {
        self.active.is_none() && !self.is_promoting
    }

    /// The caller must prove the spare, and then call `end_promotion`.
    pub fn claim_spare(&mut self) -> Option<U> {
        let spare = if self.is_vacant() { self.spares.pop_front()? } else { return None };
        self.is_promoting = true;
        Some(spare)
    }

    pub fn end_promotion(&mut self, spare: U, is_good: bool) {
        self.is_promoting = false;
        if is_good { self.seat(spare) } else { self.retiring.push_back(spare) }
    }

    /// Whether every unit has been handed out for retirement.
    pub fn is_empty(&self) -> bool {
        self.is_vacant() && self.spares.is_empty() && self.retiring.is_empty()
    }

    fn seat(&mut self, unit: U) {
        self.active = Some(Seat { unit, starts: Arc::default(), running: 0, is_exclusive: false });
    }
}
