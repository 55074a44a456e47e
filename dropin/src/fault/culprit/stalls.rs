//! Which launches have been running for long. A time limit can also pass over many short kernels,
//! and the one that is running at the kill has then done nothing wrong.

use super::shadows::GraphLaunch;
use crate::driver::{settings, state};
use crate::fault::ages::Ages;
use crate::locks::{Lock, Rank};
use crate::work::effect::{Detail, Ticket};
use crate::work::tracker;
use std::time::Duration;

/// How long is long, for a kill that no limit has caused.
const WITHOUT_LIMIT: Duration = Duration::from_secs(1);

/// The launches that had been running for long at the latest sample, each with its progress.
static STALLED: Lock<Vec<(Ticket, u64)>> = Lock::new(Rank::Leaf);

/// How many nodes of a graph are done.
fn progress(detail: &Detail) -> u64 {
    let shadow = detail.downcast_ref::<GraphLaunch>().and_then(|it| it.shadow.as_ref());
    shadow.map_or(0, |it| (0..it.parts.len()).filter(|&part| it.is_done(part)).count() as u64)
}

pub fn has_stalled(ticket: Ticket, detail: &Detail) -> bool {
    STALLED.lock().contains(&(ticket, progress(detail)))
}

#[derive(Default)]
pub struct Sampler(Ages<Ticket>);

impl Sampler {
    /// A launch has stalled once it has taken half of the shortest `limit` by itself.
    pub fn sample(&mut self, limit: impl FnOnce() -> Option<Duration>) {
        if !settings::is_precise() || state::has(state::CLOSED | state::CUT) {
            return;
        }
        let positions = tracker::lock().ledger.positions(true);
        let running = positions.into_iter().flat_map(|it| it.1.running);
        let running = running.filter_map(|(step, detail)| Some((step.ticket, progress(&detail?))));
        let stalled = self.0.older_than(limit().map_or(WITHOUT_LIMIT, |it| it / 2), running);
        *STALLED.lock() = stalled.into_iter().map(|it| (it, self.0.latest(it))).collect();
    }
}
