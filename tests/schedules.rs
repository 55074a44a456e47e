//! The gate, the latch, teardown and the standby swap, under shuttle's thread schedules. The two
//! modules are the library's own source, compiled against shuttle's atomics.

#[allow(dead_code)]
#[path = "../src/supervisor/roster.rs"]
mod roster;
#[path = "../src/context/turnstile.rs"]
mod turnstile;

use roster::Roster;
use shuttle::sync::Mutex;
use shuttle::sync::atomic::AtomicBool;
use shuttle::thread;
use std::sync::Arc;
use sync::{AtomicU64, SeqCst};
use turnstile::Turnstile;

mod sync {
    pub use shuttle::sync::atomic::{AtomicU64, Ordering::SeqCst};

    /// The standard one, with a chance to switch threads before each use.
    pub struct OnceLock<T>(std::sync::OnceLock<T>, AtomicU64);

    impl<T> OnceLock<T> {
        pub fn new() -> Self {
            OnceLock(std::sync::OnceLock::new(), AtomicU64::new(0))
        }

        pub fn get(&self) -> Option<&T> {
            self.1.load(SeqCst);
            self.0.get()
        }

        pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
            self.1.load(SeqCst);
            self.0.get_or_init(make)
        }
    }
}

/// Runs `threads` on a fresh state under 5,000 seeded schedules, and then `check`.
fn explore<S: Send + Sync + 'static>(state: fn() -> S, threads: &'static [fn(&S)], check: fn(&S)) {
    let schedules = shuttle::scheduler::RandomScheduler::new_from_seed(1, 5000);
    shuttle::Runner::new(schedules, Default::default()).run(move || {
        let state = Arc::new(state());
        let spawn = |&body: &fn(&S)| {
            let state = state.clone();
            thread::spawn(move || body(&state))
        };
        let running: Vec<_> = threads.iter().map(spawn).collect();
        running.into_iter().for_each(|thread| thread.join().unwrap());
        check(&state);
    });
}

struct Gate {
    turnstile: Turnstile<u32>,
    is_unloaded: AtomicBool,
    is_device_gone: AtomicBool,
    /// Counts what must happen exactly once.
    winners: AtomicU64,
}

impl Gate {
    fn new() -> Gate {
        let (is_unloaded, is_device_gone, winners) = Default::default();
        Gate { turnstile: Turnstile::new(), is_unloaded, is_device_gone, winners }
    }

    fn call(&self) {
        let state = match self.turnstile.enter() {
            Ok(pass) => {
                let was_cut = self.is_device_gone.load(SeqCst);
                assert!(!self.is_unloaded.load(SeqCst), "a call is inside unloaded code");
                let state = pass.leave();
                assert!(!was_cut || state.is_lost() && state.is_cut(), "killed work succeeded");
                state
            }
            Err(state) => state,
        };
        assert!(!state.is_lost() || self.turnstile.fault().is_some(), "a loss has no cause");
    }

    fn tear_down(&self) {
        if self.turnstile.close() {
            self.winners.fetch_add(1, SeqCst);
            while !self.turnstile.state().is_empty() {
                thread::yield_now();
            }
            self.is_unloaded.store(true, SeqCst);
        }
        assert!(self.turnstile.state().is_closed());
    }

    fn fault<const CODE: u32>(&self) {
        let (&first, is_first) = self.turnstile.trip(CODE);
        self.winners.fetch_add(is_first.into(), SeqCst);
        assert_eq!((self.turnstile.fault(), is_first), (Some(&first), first == CODE));
        assert!(self.turnstile.enter().is_err());
    }

    fn kill(&self) {
        self.fault::<0>();
        self.turnstile.mark_cut();
        self.is_device_gone.store(true, SeqCst);
    }

    fn assert_one_winner(&self) {
        assert!(self.winners.load(SeqCst) == 1 && self.turnstile.state().is_empty());
    }
}

#[test]
fn teardown_happens_once_and_never_under_a_call() {
    let threads: &[fn(&Gate)] = &[Gate::call, Gate::call, Gate::tear_down, Gate::tear_down];
    explore(Gate::new, threads, Gate::assert_one_winner);
}

#[test]
fn of_racing_faults_one_is_first_for_everybody() {
    let threads: &[fn(&Gate)] = &[Gate::fault::<700>, Gate::fault::<719>, Gate::kill, Gate::call];
    explore(Gate::new, threads, Gate::assert_one_winner);
}

#[test]
fn a_call_in_flight_at_a_kill_never_succeeds() {
    explore(Gate::new, &[Gate::call, Gate::call, Gate::kill], Gate::assert_one_winner);
}

/// Units are numbers. The engine's use of the roster, with one bad job among good ones.
struct Swap {
    roster: Mutex<Roster<usize>>,
    lost: [AtomicBool; 4],
    blamed: AtomicU64,
}

impl Swap {
    fn new() -> Swap {
        let mut roster = Roster::new(0);
        roster.spares.extend(1..4);
        Swap { roster: Mutex::new(roster), lost: Default::default(), blamed: AtomicU64::new(0) }
    }

    fn job<const IS_BAD: bool>(&self) {
        let roster = || self.roster.lock().unwrap();
        for alone in [false, true] {
            roster().waiting_alone += usize::from(alone);
            let ticket = loop {
                let admitted = roster().admit(alone);
                match admitted {
                    Some(ticket) if !self.lost[ticket.unit].load(SeqCst) => break ticket,
                    Some(ticket) => self.finish(&ticket),
                    None => thread::yield_now(),
                }
            };
            roster().waiting_alone -= usize::from(alone);
            let is_lost = self.lost[ticket.unit].fetch_or(IS_BAD, SeqCst) || IS_BAD;
            let was_alone = ticket.is_alone();
            self.finish(&ticket);
            if is_lost && was_alone {
                assert!(IS_BAD, "a good job was blamed");
                self.blamed.fetch_add(1, SeqCst);
            }
            if !is_lost || was_alone {
                return;
            }
        }
        panic!("a job that asked to run alone had company");
    }

    fn finish(&self, ticket: &roster::Ticket<usize>) {
        let roster = || self.roster.lock().unwrap();
        roster().finish(ticket);
        let is_lost = self.lost[ticket.unit].load(SeqCst);
        roster().unseat(|&unit| unit == ticket.unit && is_lost);
        let spare = roster().claim_spare();
        spare.into_iter().for_each(|spare| roster().end_promotion(spare, true));
    }

    fn assert_settled(&self) {
        let roster = self.roster.lock().unwrap();
        let units = roster.retiring.iter().chain(roster.active()).chain(&roster.spares);
        assert!(units.copied().eq(0..4), "a unit was dropped or used twice");
        assert!(roster.retiring.iter().all(|&unit| self.lost[unit].load(SeqCst)));
        assert!(!self.lost[*roster.active().unwrap()].load(SeqCst));
        assert_eq!(self.blamed.load(SeqCst), 1);
    }
}

#[test]
fn each_loss_swaps_one_standby_in_and_only_the_bad_job_is_blamed() {
    let threads: &[fn(&Swap)] = &[Swap::job::<true>, Swap::job::<false>, Swap::job::<false>];
    explore(Swap::new, threads, Swap::assert_settled);
}
