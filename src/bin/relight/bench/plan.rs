//! The driver that a run of the benchmark measures, and how much of each thing it does.

use relight::Driver;

/// What every group needs.
pub struct Bench {
    pub driver: Driver,
    /// Whether children must be told to simulate.
    pub sim: bool,
    pub rounds: usize,
}

impl Bench {
    /// The simulator only shows that the benchmark runs, so it gets the small size.
    pub fn size(&self, real: usize, simulated: usize) -> usize {
        if self.driver.is_simulated() { simulated } else { real }
    }
}
