//! One stream's unfinished work with the markers among it, which tell how far the stream has got.
//!
//! A marker is a number that the stream writes to host memory, where a fault does not take it. Work
//! before a marker that has passed is done, and work behind one that has not passed never began.
//! That serves only to name suspects. What counts as lost is for waits alone to say.

use super::board::Words;
use super::effect::{Detail, Ticket};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// A marker follows each run of launches with this many different kernels at most.
pub const MOST_SUSPECTS: u32 = 16;

/// A launch blocks once its stream has about this many unfinished, so older ones have run.
const STEPS_KEPT: usize = 1024;

/// How many markers have been queued, on all streams.
static MARKERS: AtomicU64 = AtomicU64::new(0);

/// Read before a call is passed on. Its ticket comes after that, and so does not say on which side
/// of another thread's marker it lies.
#[inline]
pub fn markers_queued() -> u64 {
    MARKERS.load(SeqCst)
}

/// Where one stream's markers land.
pub struct Slot {
    pub word: Words,
    /// The value of the latest marker. Whoever queues one holds this, so that they come in order.
    pub turn: Mutex<u32>,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub ticket: Ticket,
    /// Its kernel or graph, or zero for a copy or a fill.
    pub launched: usize,
    pub markers_before: u64,
}

struct Marker {
    value: u32,
    /// All of the stream's work up to this ticket comes before it.
    after: Ticket,
    /// Its place among all markers, counted from one.
    number: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct Trail {
    launches: VecDeque<Step>,
    /// The latest launch's kernel, and how often that has changed since the latest marker or wait.
    latest: usize,
    changes: u32,
    /// The latest launch that was dropped to make room.
    dropped: Ticket,
    copies: VecDeque<Step>,
    markers: VecDeque<Marker>,
    details: VecDeque<(Ticket, Detail)>,
    pub slot: Option<Arc<Slot>>,
}

/// Where a stream stood when its markers were read.
#[derive(Default)]
pub struct Position {
    /// The launches and the copies that may have been running.
    pub running: Vec<(Step, Option<Detail>)>,
    pub never_ran: Vec<Step>,
    /// Whether something that is no longer listed may have been running.
    pub has_gap: bool,
}

impl Position {
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.never_ran.is_empty()
    }
}

#[inline(always)]
fn push_within<T>(list: &mut VecDeque<T>, most: usize, item: T) -> Option<T> {
    let dropped = if list.len() == most { list.pop_front() } else { None };
    list.push_back(item);
    dropped
}

impl Trail {
    /// Returns whether a marker is due. Repeating a kernel adds no suspect, and so needs none.
    #[inline(always)]
    pub fn add_launch(&mut self, step: Step) -> bool {
        if let Some(dropped) = push_within(&mut self.launches, STEPS_KEPT, step) {
            self.dropped = dropped.ticket;
        }
        self.changes += u32::from(step.launched != self.latest);
        self.latest = step.launched;
        let is_due = self.changes == MOST_SUSPECTS;
        if is_due {
            (self.changes, self.latest) = (0, 0);
        }
        is_due
    }

    pub fn add_copy(&mut self, step: Step) {
        push_within(&mut self.copies, STEPS_KEPT, step);
    }

    #[cold]
    pub fn add_detail(&mut self, ticket: Ticket, detail: &Detail) {
        push_within(&mut self.details, STEPS_KEPT, (ticket, detail.clone()));
    }

    /// Notes a marker that has just been queued, behind the work up to `after`.
    pub fn add_marker(&mut self, value: u32, after: Ticket) {
        let number = MARKERS.fetch_add(1, SeqCst) + 1;
        push_within(&mut self.markers, 2 * STEPS_KEPT, Marker { value, after, number });
        if self.launches.back().is_none_or(|last| last.ticket <= after) {
            (self.changes, self.latest) = (0, 0);
        }
    }

    /// The work that the latest marker follows.
    pub fn marked(&self) -> Option<Ticket> {
        self.markers.back().map(|marker| marker.after)
    }

    /// Notes that a wait has seen the work up to `ticket` finish.
    pub fn finish(&mut self, ticket: Ticket) {
        for steps in [&mut self.launches, &mut self.copies] {
            steps.drain(..steps.partition_point(|it| it.ticket <= ticket));
        }
        self.details.drain(..self.details.partition_point(|it| it.0 <= ticket));
        // One right after that work may stand behind a wait for another stream, and so is kept.
        let passed = self.markers.iter().take_while(|it| it.after < ticket).count();
        self.markers.drain(..passed);
        if self.dropped <= ticket {
            self.dropped = 0;
        }
        if self.launches.is_empty() {
            (self.changes, self.latest) = (0, 0);
        }
    }

    /// Takes over the launches of a stream whose markers can no longer be kept.
    pub fn absorb(&mut self, other: Trail, ticket: Ticket) {
        for step in other.launches {
            self.add_launch(Step { ticket, ..step });
        }
        self.dropped = ticket;
    }

    /// Reads the markers, unless they are not to be trusted.
    pub fn position(&self, trusts_markers: bool) -> Position {
        let reached = self.slot.as_ref().filter(|_| trusts_markers).map(|slot| slot.word.read(0));
        let has_passed =
            |marker: &Marker| reached.is_some_and(|it| it.wrapping_sub(marker.value) as i32 >= 0);
        let passed = self.markers.partition_point(has_passed);
        let done = self.markers.range(..passed).map(|it| it.after).max().unwrap_or(0);
        let barrier = reached.and(self.markers.get(passed)).map_or(u64::MAX, |it| it.number);
        let mut position = Position { has_gap: self.dropped > done, ..Position::default() };
        for &step in self.launches.iter().chain(&self.copies).filter(|it| it.ticket > done) {
            if step.markers_before < barrier {
                let at = self.details.binary_search_by_key(&step.ticket, |it| it.0);
                position.running.push((step, at.ok().map(|at| self.details[at].1.clone())));
            } else if step.launched != 0 {
                position.never_ran.push(step);
            }
        }
        position
    }
}

#[cfg(test)]
mod tests {
    use super::super::board::Board;
    use super::*;

    fn trail() -> Trail {
        let word = Arc::new(Board::new().unwrap()).take(1).unwrap();
        Trail { slot: Some(Arc::new(Slot { word, turn: 0.into() })), ..Trail::default() }
    }

    fn launch(trail: &mut Trail, ticket: Ticket, launched: usize) -> bool {
        trail.add_launch(Step { ticket, launched, markers_before: markers_queued() })
    }

    fn running(trail: &Trail) -> Vec<Ticket> {
        trail.position(true).running.iter().map(|it| it.0.ticket).collect()
    }

    #[test]
    fn a_launch_that_raced_with_a_marker_stays_a_suspect() {
        let mut trail = trail();
        launch(&mut trail, 1, 10);
        let racing = Step { ticket: 2, launched: 20, markers_before: markers_queued() };
        trail.add_marker(1, 1);
        trail.add_launch(racing);
        launch(&mut trail, 3, 30);
        assert_eq!(running(&trail), [1, 2]);
        assert_eq!(trail.position(true).never_ran.len(), 1);
        assert_eq!(trail.position(false).running.len(), 3);
    }

    #[test]
    fn only_a_change_of_kernel_brings_a_marker_nearer() {
        let mut trail = trail();
        assert!((1..2000).all(|ticket| !launch(&mut trail, ticket, 10)));
        assert!(trail.position(true).has_gap);
        trail.finish(2000);
        let due = (1..40).filter(|&turn| launch(&mut trail, 2000 + turn, turn as usize));
        assert_eq!(due.collect::<Vec<_>>(), [16, 32]);
    }
}
