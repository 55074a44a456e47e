//! What each kind of thing must be able to do. There are no defaults, so none can be forgotten.

use super::record::Loss;
use super::replay::Replay;
use crate::driver::Outcome;
use crate::driver::types::CUcontext;
use relight::Inventory;
use relight_sys::restart::heap;
use std::ops::Range;

/// What a restart must not give away.
#[derive(Default)]
pub struct Keep {
    pub heap: heap::Kept,
    /// Addresses that the driver chose, and must choose again.
    pub addresses: Vec<Range<usize>>,
}

pub trait Carried {
    /// What a report calls the step that brings these back, if they need one.
    fn step(&self) -> Option<&'static str>;

    /// Each one that is alive and cannot be brought back, unless its loss has been accepted.
    fn not_carried(&self) -> Vec<Loss>;

    fn keep(&self, keep: &mut Keep);

    /// Notes that the driver has been restarted, and knows none of them.
    fn note_restart(&self);

    /// The kinds before this one are back. After a failure it must be possible to try again.
    fn bring_back(&self, replay: &Replay) -> Outcome;

    /// Notes that the caller of a recovery has agreed to lose what was not carried.
    fn accept_losses(&self);

    /// Forgets those that went with a context.
    fn forget_context(&self, context: CUcontext);

    /// Adds them to a report's list of what was kept.
    fn count(&self, inventory: &mut Inventory);
}
