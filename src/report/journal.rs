//! Taking the steps of a teardown or a recovery, and noting how each went.

use super::Step;
use crate::Result;
use relight_sys::{Code, lock};
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// Collects steps, from whichever threads take them.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Vec<Step>>>);

impl Journal {
    /// Runs `work`, and notes how it went.
    ///
    /// # Errors
    /// Those of `work`.
    pub fn step<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = work();
        let error = result.as_ref().err();
        let step = Step {
            name: name.to_owned(),
            code: error.and_then(crate::Error::code).unwrap_or(Code::SUCCESS),
            error: error.map(ToString::to_string),
            time: start.elapsed(),
        };
        tracing::debug!(%step);
        lock(&self.0).push(step);
        result
    }

    pub(crate) fn extend(&self, steps: &[Step]) {
        lock(&self.0).extend_from_slice(steps);
    }

    /// Bounds the journal of a wait that may last for days.
    pub(crate) fn keep_last(&self, count: usize) {
        let mut steps = lock(&self.0);
        let surplus = steps.len().saturating_sub(count);
        steps.drain(..surplus);
    }

    /// The steps so far.
    pub fn steps(&self) -> Vec<Step> {
        lock(&self.0).clone()
    }
}
