//! What a supervisor does about faults.

use super::health::{Health, OnHealth};
use std::sync::Arc;
use std::time::Duration;

/// How jobs are supervised, in process or in workers. By default there is no deadline, no retry
/// and no standby, and the breaker opens after 30 faults in 10 s.
#[derive(Clone)]
#[must_use]
pub struct Policy {
    pub(super) deadline: Option<Duration>,
    pub(super) retries: u32,
    pub(super) standbys: usize,
    pub(super) staggers: bool,
    pub(super) breaker: Option<(usize, Duration)>,
    pub(super) cool_down: Duration,
    pub(super) set_up_limit: Option<Duration>,
    pub(super) threads: usize,
    pub(super) on_health: Option<OnHealth>,
    pub(super) announces_first_health: bool,
    #[cfg(feature = "serde")]
    pub(super) incidents: Option<super::Incidents>,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            deadline: None,
            retries: 0,
            standbys: 0,
            staggers: true,
            breaker: Some((30, Duration::from_secs(10))),
            cool_down: Duration::from_secs(5),
            set_up_limit: None,
            threads: 32,
            on_health: None,
            announces_first_health: false,
            #[cfg(feature = "serde")]
            incidents: None,
        }
    }
}

impl Policy {
    /// The default policy.
    pub fn new() -> Policy {
        Policy::default()
    }

    /// The time that each attempt at a job gets, unless the job has its own. Time spent waiting
    /// for a recovery does not count. A rerun that shares the GPU with a busy context gets three
    /// times as long, since the two take turns.
    pub fn deadline(self, limit: Duration) -> Policy {
        Policy { deadline: Some(limit), ..self }
    }

    /// How many more times a job is tried after it has been blamed.
    pub fn retries(self, retries: u32) -> Policy {
        Policy { retries, ..self }
    }

    /// How many spare contexts to keep, with set-up done. One is swapped in at a fault, and
    /// replaced in the background. Each costs a context's device memory, and what set-up takes.
    ///
    /// The job that most likely caused a fault is also run again in a spare, where a second fault
    /// harms no other job. To know which job that is, the supervisor keeps the brief kernels of
    /// different jobs from overlapping; see [`Policy::no_stagger`].
    pub fn standbys(self, standbys: usize) -> Policy {
        Policy { standbys, ..self }
    }

    /// Lets jobs launch without waiting for each other's brief kernels, even with standbys.
    ///
    /// That waiting takes up to 40 µs of the GPU's time for each job, which matters at tens of
    /// thousands of jobs a second. Without it a fault among busy jobs often costs two failovers.
    pub fn no_stagger(self) -> Policy {
        Policy { staggers: false, ..self }
    }

    /// Stops using the GPU for one cool-down when more than `recoveries` are needed within
    /// `window`. Meanwhile jobs fail at once, or fall back. A bad job counts once, however often it
    /// is run again.
    pub fn breaker(self, recoveries: usize, window: Duration) -> Policy {
        Policy { breaker: Some((recoveries, window)), ..self }
    }

    /// Recovers however often it is needed, as a tuner or a fuzzer wants.
    pub fn no_breaker(self) -> Policy {
        Policy { breaker: None, ..self }
    }

    /// How long after the breaker opens, or a recovery fails, the GPU is tried again. The
    /// default is 5 s.
    pub fn cool_down(self, cool_down: Duration) -> Policy {
        Policy { cool_down, ..self }
    }

    /// How long set-up may take. Past that its context is closed, and it counts as failed. By
    /// default the first has no limit, and later ones get a minute more than ten times what it took.
    /// Workers have their `start_limit` instead.
    pub fn set_up_limit(self, limit: Duration) -> Policy {
        Policy { set_up_limit: Some(limit), ..self }
    }

    /// How many [spawned](crate::Supervisor::spawn) jobs run at once: at least one, and 32 by
    /// default. Their threads are started as they are needed.
    pub fn threads(self, threads: usize) -> Policy {
        Policy { threads: threads.max(1), ..self }
    }

    /// Calls `callback` each time the health changes, in order, on a thread of its own. It may use
    /// the supervisor, and even close it.
    ///
    /// The start is no change, so each [`Health::Ready`] means that the GPU has come back, as an
    /// alert needs. To hear of the start too, use [`Policy::follow_health`].
    pub fn on_health(self, callback: impl Fn(&Health) + Send + Sync + 'static) -> Policy {
        Policy { on_health: Some(Arc::new(callback)), announces_first_health: false, ..self }
    }

    /// As [`Policy::on_health`], whose callback it replaces, but begins with the first
    /// [`Health::Ready`]. So it can feed a readiness flag by itself.
    pub fn follow_health(self, callback: impl Fn(&Health) + Send + Sync + 'static) -> Policy {
        Policy { announces_first_health: true, ..self.on_health(callback) }
    }

    /// Writes a bundle each time a job is blamed. The job then returns only when the recovery
    /// is over, so that its steps are in the bundle.
    #[cfg(feature = "serde")]
    pub fn incidents(self, incidents: super::Incidents) -> Policy {
        Policy { incidents: Some(incidents), ..self }
    }
}

crate::resource::debug_as!(Policy, deadline, retries, standbys, breaker, cool_down, set_up_limit);
