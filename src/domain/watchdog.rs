//! A thread that keeps the deadline of a call which is stuck in the driver, and so cannot poll.

use crate::{Deadline, OnTimeout};
use relight_sys::lock;
use slotmap::{DefaultKey, SlotMap};
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The source line of a caller.
pub(crate) type Site = &'static Location<'static>;

/// How long a call gets, however near its deadline it begins, if the driver is known to hold such
/// calls behind kernels; and if not. The second is long, so that a thread which has merely lost
/// its processor causes no kill.
const SHORT_ALLOWANCE: Duration = Duration::from_millis(10);
const LONG_ALLOWANCE: Duration = Duration::from_millis(200);

/// With no kernel running, an overdue call is most likely just slow, and a kill would not hurry it.
/// It counts as stuck once the watchdog has found it there this often, a short allowance apart.
/// Looks are counted and not time, so that a pause of the whole process causes no kill.
const LOOKS_WHILE_IDLE: u32 = 50;

/// How a call may come to be stuck.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallKind {
    /// Only behind another call that holds one of the driver's locks.
    Quick,
    /// The driver may hold it behind running kernels.
    Blocking,
    /// A launch, which waits for its own kernel under `CUDA_LAUNCH_BLOCKING`.
    Launch,
    /// The same, on a stream of relight's own. That names its context, so the launch either goes
    /// there or fails, whichever context is current.
    OwnLaunch,
    /// The release of a dropped object. It is quick, and itself makes sure of the context within a
    /// scope, which plain memory does not need.
    Release,
    /// A copy that is waited for at once, and so is never in the timeline.
    Copy,
    /// The caller's own code, which may wait for work that it has launched.
    Raw,
    /// A series of queries. It keeps the deadline itself and tries the stop flag, unless one of
    /// them is held.
    Polling,
}

impl CallKind {
    /// Whether it is made within a scope without asking which context is current.
    #[inline(always)]
    pub(super) fn trusts_scope(self) -> bool {
        matches!(self, CallKind::OwnLaunch | CallKind::Release)
    }

    #[inline(always)]
    pub(super) fn is_launch(self) -> bool {
        matches!(self, CallKind::Launch | CallKind::OwnLaunch)
    }

    /// How often it must be found overdue before a kill, if the timeline knows of no running work.
    fn looks_while_idle(self) -> u32 {
        match self {
            // These may be waiting for kernels that the timeline has not heard of.
            CallKind::Launch | CallKind::OwnLaunch | CallKind::Raw => 0,
            // This waits for the GPU too, which may be taking turns with another context.
            CallKind::Copy => LOOKS_WHILE_IDLE / 5,
            CallKind::Quick | CallKind::Release | CallKind::Blocking | CallKind::Polling => {
                LOOKS_WHILE_IDLE
            }
        }
    }

    /// When a call that begins now is overdue, if ever.
    fn due(self, deadline: &Deadline) -> Option<Instant> {
        let at = deadline.at.filter(|_| deadline.on_timeout != OnTimeout::Leave)?;
        let (at, allowance) = match self {
            CallKind::Quick | CallKind::Release | CallKind::Launch | CallKind::OwnLaunch => {
                (at, LONG_ALLOWANCE)
            }
            CallKind::Blocking | CallKind::Copy | CallKind::Raw => (at, SHORT_ALLOWANCE),
            CallKind::Polling => {
                (at.checked_add(deadline.grace.max(SHORT_ALLOWANCE))?, SHORT_ALLOWANCE)
            }
        };
        Some(at.max(Instant::now() + allowance))
    }
}

/// What a watchdog acts on.
pub(super) trait Target: Send + Sync + 'static {
    /// Whether the GPU has work of its own running.
    fn is_running(&self) -> bool;
    fn kill_for_deadline(&self, site: Site);
}

/// Its thread starts with the first call under a deadline, and ends at teardown.
#[derive(Default)]
pub(crate) struct Watchdog(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    calls: SlotMap<DefaultKey, Call>,
    next_wake: Option<Instant>,
    last_look: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    is_dismissed: bool,
    /// How many [`SlowWork`]s there are.
    slow_works: usize,
}

struct Call {
    due: Instant,
    site: Site,
    kind: CallKind,
    /// How often it has been found overdue with nothing to explain that.
    looks: u32,
    has_caused_kill: bool,
}

/// A call that is being timed, until this is dropped.
pub(super) struct TimedCall<'a>(&'a Shared, DefaultKey);

impl TimedCall<'_> {
    pub fn has_caused_kill(&self) -> bool {
        lock(&self.0.state).calls[self.1].has_caused_kill
    }
}

impl Drop for TimedCall<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).calls.remove(self.1);
    }
}

/// Work that keeps the driver busy for long on the processor, such as compiling. Until this is
/// dropped, other calls may be waiting behind it, and an idle context is not killed for them.
pub(crate) struct SlowWork<'a>(&'a Shared);

impl Drop for SlowWork<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).slow_works -= 1;
    }
}

impl Watchdog {
    pub fn expect_slow_work(&self) -> SlowWork<'_> {
        lock(&self.0.state).slow_works += 1;
        SlowWork(&self.0)
    }

    /// Times a call, unless `deadline` can never ask for a kill.
    pub(super) fn time<T: Target>(
        &self,
        target: &Arc<T>,
        deadline: &Deadline,
        kind: CallKind,
        site: Site,
    ) -> Option<TimedCall<'_>> {
        let due = kind.due(deadline)?;
        let mut state = lock(&self.0.state);
        if state.thread.is_none() && !state.is_dismissed {
            let (shared, target) = (self.0.clone(), target.clone());
            let builder = std::thread::Builder::new().name("relight-watchdog".into());
            state.thread = builder.spawn(move || shared.run(&*target)).ok();
        }
        if state.next_wake.is_none_or(|wake| due < wake) {
            state.next_wake = Some(due);
            self.0.changed.notify_one();
        }
        let key = state.calls.insert(Call { due, site, kind, looks: 0, has_caused_kill: false });
        Some(TimedCall(&self.0, key))
    }

    /// Returns the thread, which ends once it has announced any fault.
    pub fn dismiss(&self) -> Option<JoinHandle<()>> {
        let mut state = lock(&self.0.state);
        state.is_dismissed = true;
        self.0.changed.notify_one();
        state.thread.take()
    }
}

impl State {
    /// Looks at the calls that were overdue at `now`, and returns one that calls for a kill.
    fn find_stuck(&mut self, now: Instant, is_running: bool) -> Option<&mut Call> {
        // New calls wake the watchdog too, and those looks must not count.
        let is_time = self.last_look.is_none_or(|last| now >= last + SHORT_ALLOWANCE);
        let counts = is_time && self.slow_works == 0;
        if counts {
            self.last_look = Some(now);
        }
        self.calls.values_mut().filter(|call| call.due <= now).find_map(|call| {
            call.looks += u32::from(counts);
            (is_running || call.looks >= call.kind.looks_while_idle()).then_some(call)
        })
    }
}

impl Shared {
    fn run(&self, target: &impl Target) {
        let mut state = lock(&self.state);
        while !state.is_dismissed {
            let now = Instant::now();
            if state.calls.values().any(|call| call.due <= now) {
                drop(state);
                let is_running = target.is_running();
                state = lock(&self.state);
                if let Some(call) = state.find_stuck(now, is_running) {
                    call.has_caused_kill = true;
                    let site = call.site;
                    drop(state);
                    return target.kill_for_deadline(site);
                }
            }
            // A planned wake-up outlasts its call, so that a run of calls costs one notification.
            let planned = state.next_wake.filter(|&wake| wake > now);
            let next = |call: &Call| if call.due > now { call.due } else { now + SHORT_ALLOWANCE };
            state.next_wake = state.calls.values().map(next).chain(planned).min();
            let pause = state.next_wake.map_or(Duration::from_secs(3600), |wake| {
                wake.saturating_duration_since(Instant::now())
            });
            if !state.is_dismissed {
                let woken = self.changed.wait_timeout(state, pause);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}
