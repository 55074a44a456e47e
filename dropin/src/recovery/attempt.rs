//! One attempt to start the driver afresh and bring back what is recorded. Whichever step fails,
//! the record and the memory stay as they are, so that another attempt can be made.

use crate::carried::KINDS;
use crate::carried::kind::Keep;
use crate::carried::record::{self, Loss};
use crate::carried::replay::{Findings, Replay};
use crate::driver::api::tagged;
use crate::driver::library::{self, Behind};
use crate::driver::settings::{RECOVERY_LIMIT_VARIABLE, SETTINGS};
use crate::driver::state::{self, BROKEN, CUT, FAULTED, FORKED, Fault};
use crate::driver::{self, Function, contexts};
use crate::fault::{kill, machine, suspects};
use crate::gate::control::Control;
use crate::gate::passage;
use crate::gate::strays::Barred;
use crate::gate::threads::{self, Local};
use crate::work::{callbacks, captures, tracker};
use relight::dropin::internal::{self, Journal};
use relight::dropin::{NotCarried, Outcome, Report};
use relight::{Action, Context, Deadline, Driver, Error, Isolation, Verdict};
use relight_sys::Source;
use relight_sys::restart::{Restartable, addresses, heap};
use std::sync::{Arc, Once, OnceLock, mpsc};
use std::time::{Duration, Instant};

/// How long calls get to end by themselves, and then how long once the driver is cut off.
const BEFORE_CUT: Duration = Duration::from_millis(100);
const AFTER_CUT: Duration = Duration::from_secs(10);

/// A replay that gives a handle another address teaches the heap better, for the next one.
const MOST_REPLAYS: usize = 4;

const STILL_INSIDE: &str = "a thread may still be in the driver";
const RETRY: &str = "the memory is still held, so recover again, or else restart the program";

/// Why an attempt ended early.
pub enum Halt {
    Refused,
    Failed(Verdict),
}

pub struct Attempt<'a> {
    copy: &'static Restartable,
    local: &'a Local,
    /// Whether what is not carried may be lost.
    may_lose: bool,
    control: Control<'a>,
    started: Instant,
    journal: Journal,
    report: Report,
    /// Ends the thread that enforces the time limit when it is dropped.
    limit: Option<(mpsc::Sender<()>, std::thread::JoinHandle<bool>)>,
    promised: Option<Box<dyn FnOnce()>>,
}

/// The copy, or the report that says why this thread can neither kill nor recover.
pub fn available(local: &Local) -> Result<&'static Restartable, Box<Report>> {
    if state::has(FORKED) {
        let reason = "this process was forked after CUDA had started".into();
        return Err(internal::unavailable(reason, "start the child with exec").into());
    }
    if local.is_in_callback.get() || local.shared.is_inside() {
        let reason = "the call came from within a callback of the driver's".into();
        let mut report = internal::report(Outcome::Refused);
        report.verdict = internal::verdict(Action::Wait, None, reason, "make it on another thread");
        return Err(report.into());
    }
    if let Some(obstacle) = machine::obstacle_to_restart() {
        return Err(internal::unavailable(obstacle.reason.into(), obstacle.remedy).into());
    }
    match passage::driver() {
        Behind::Restartable(copy) => Ok(copy),
        Behind::Plain(report) | Behind::Nothing(_, report) => Err(report.clone()),
    }
}

fn failed(reason: String) -> Halt {
    Halt::Failed(internal::verdict(Action::Wait, None, reason, RETRY))
}

fn forced() -> Fault {
    Fault { is_forced: true, ..Fault::kill("a forced restart") }
}

/// What cannot be brought back, with the losses that a replay has `found`.
fn not_carried(mut found: Vec<Loss>) -> Vec<NotCarried> {
    found.extend(KINDS.iter().flat_map(|kind| kind.not_carried()));
    found.sort_unstable();
    let count =
        |same: &[Loss]| internal::not_carried(same[0].what.into(), same[0].call.into(), same.len());
    found.chunk_by(PartialEq::eq).map(count).collect()
}

fn describe(fault: Fault) -> Arc<relight::Fault> {
    let mut described = internal::fault(fault.cause, fault.code, &fault.call, fault.thread);
    described.suspects = suspects::name();
    Arc::new(described)
}

/// The copy as the crate sees it, for the canary and for verdicts.
pub fn as_driver(copy: &'static Restartable) -> &'static Driver {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    DRIVER.get_or_init(|| internal::driver(Box::new(copy)))
}

/// Runs the canary in `context`, or with none in a context of its own.
///
/// # Safety
/// The context must be alive until this returns.
pub unsafe fn canary(copy: &'static Restartable, context: Option<usize>) -> relight::Result<()> {
    heap::set_tag(heap::NO_TAG);
    let builder = Context::builder(as_driver(copy)).isolation(Isolation::Shared);
    // SAFETY: passed on to the caller.
    let builder =
        context.into_iter().fold(builder, |it, context| unsafe { it.borrowed(context as _) });
    let proved = builder.build()?;
    // Nothing may be left to the background, where a restart would not wait for it.
    Deadline::never().scope(|| proved.close()).map(drop)
}

/// Starts another copy of the driver, which has no context and stays for good. While any copy has
/// the GPU open, the system keeps what it has set up for the process, and `cuInit` is quicker.
fn start_anchor(copy: &'static Restartable) {
    static ANCHOR: Once = Once::new();
    ANCHOR.call_once(|| {
        let (started, wait) = mpsc::channel::<()>();
        let _ = threads::spawn("relight-anchor", move || {
            let _started = started;
            // SAFETY: the flags are zero, and no other thread has seen the copy.
            copy.private_copy()
                .map(|anchor| unsafe { anchor.api().cuInit(0).map_err(|_| anchor.retire()) })
        });
        let _ = wait.recv_timeout(Duration::from_millis(500));
    });
}

impl<'a> Attempt<'a> {
    /// Waits for any other kill or recovery to end. The thread must not be inside the gate.
    pub fn new(copy: &'static Restartable, local: &'a Local, may_lose: bool) -> Attempt<'a> {
        let (control, report) = (Control::take(local), internal::report(Outcome::Failed));
        let (started, (journal, limit, promised)) = (Instant::now(), Default::default());
        Attempt { copy, local, may_lose, control, started, journal, report, limit, promised }
    }

    /// Refuses if something would be lost that may not be. `found` are a replay's losses.
    pub fn refuse_losses(&mut self, found: Vec<Loss>) -> Result<(), Halt> {
        self.report.not_carried = not_carried(found);
        if self.may_lose || self.report.not_carried.is_empty() {
            Ok(())
        } else {
            Err(Halt::Refused)
        }
    }

    fn halt(&self, step: &str, error: &Error, is_about_device: bool) -> Halt {
        Halt::Failed(match is_about_device || matches!(error, Error::Lost(_)) {
            true => as_driver(self.copy).diagnose(error, Isolation::Private),
            false => {
                let reason = format!("{} in the step \"{step}\"", error.reason());
                internal::verdict(Action::Wait, error.code(), reason, RETRY)
            }
        })
    }

    fn step<T>(&self, name: &str, work: impl FnOnce() -> relight::Result<T>) -> Result<T, Halt> {
        self.journal.step(name, work).map_err(|error| self.halt(name, &error, false))
    }

    /// A step that is made of the drop-in's own calls of the driver.
    fn replay_step(&self, name: &str, work: impl FnOnce() -> driver::Outcome) -> Result<(), Halt> {
        let mut failed = None;
        let work = || Ok(work().inspect_err(|failure| failed = failure.function)?);
        let outcome = self.journal.step(name, work);
        outcome.map_err(|error| self.halt(name, &error, failed.is_some_and(Function::opens_device)))
    }

    /// Cuts the driver off when the attempt has taken too long, which ends any call that hangs.
    fn start_limit(&mut self) {
        let (running, ended) = mpsc::channel();
        let enforce = move || {
            let is_running =
                |wait| ended.recv_timeout(wait) == Err(mpsc::RecvTimeoutError::Timeout);
            let is_overdue = is_running(SETTINGS.recovery_limit);
            let mut must_cut = is_overdue;
            while must_cut {
                kill::take_device();
                must_cut = is_running(Duration::from_millis(10));
            }
            is_overdue
        };
        self.limit = threads::spawn("relight-limit", enforce).ok().map(|thread| (running, thread));
    }

    /// Fails if the limit had passed.
    fn end_limit(&mut self) -> Result<(), Halt> {
        let thread = self.limit.take().map(|(_running, thread)| thread);
        if !thread.is_some_and(|thread| thread.join().unwrap_or(true)) {
            return Ok(());
        }
        let limit = SETTINGS.recovery_limit.as_millis();
        Err(failed(format!("it took over {limit} ms, which is {RECOVERY_LIMIT_VARIABLE}")))
    }

    /// Gets every thread out of the driver, and ends its kernels. If there is no fault, what other
    /// threads queued until the gate closed is given to `await_work` first.
    pub fn stop(&mut self, await_work: impl FnOnce()) -> Result<(), Halt> {
        self.start_limit();
        self.step("anchor", || {
            // Under MPS it would be one more client that the server may wait for after a fault.
            if !machine::is_under_mps() {
                start_anchor(self.copy);
            }
            Ok(())
        })?;
        self.step("cut-off", || {
            self.control.close();
            self.control.await_empty(BEFORE_CUT);
            if state::any_fault().is_none() {
                await_work();
            }
            // A fault that is only owed still names the cause better than this kill does.
            state::any_fault().into_iter().for_each(state::latch);
            let problem = match kill::cut_off(&self.control, forced()) {
                false => "the GPU is not known to have stopped",
                true if !self.control.await_empty(AFTER_CUT) => STILL_INSIDE,
                true => return Ok(()),
            };
            Err(Error::Invalid(problem.into()))
        })?;
        self.promised = Some(Box::new(callbacks::take_promised(state::failing_code())));
        Ok(())
    }

    /// Restarts a driver that has been stopped, and brings back all that is carried.
    pub fn bring_back(&mut self, with_canary: bool) -> Result<(), Halt> {
        state::raise(BROKEN);
        let replayed = self.replay_until_right().and_then(|findings| {
            self.refuse_losses(findings.lost)?;
            self.report.variables_reset = findings.variables_reset;
            if with_canary { self.step("canary", || self.prove()) } else { Ok(()) }
        });
        self.end_limit()
            .and(replayed)
            .inspect_err(|_| _ = kill::cut_off(&self.control, forced()))?;

        let was_clean = tracker::lock().ledger.unfinished().next().is_none();
        self.report.fault = state::fault().filter(|it| !(it.is_forced && was_clean)).map(describe);
        self.report.callbacks_not_run = callbacks::names();
        self.report.captures_ended = captures::count();
        KINDS.iter().for_each(|kind| kind.count(&mut self.report.kept));

        let mut tracker = tracker::lock();
        tracker.lose(self.local, state::failing_code());
        tracker.ledger.clear();
        tracker.notices.end_fault();
        drop(tracker);
        captures::end_in(|_| true);
        callbacks::clear();
        suspects::clear();
        heap::finish_replay();
        addresses::finish_replay();
        state::clear_fault();
        state::outdate_threads();
        state::lower(BROKEN);
        Ok(())
    }

    fn replay_until_right(&mut self) -> Result<Findings, Halt> {
        let (barred, mut findings) = (Barred::new(self.copy), Findings::default());
        for replays in 0..MOST_REPLAYS {
            let retirement = self.step("restart", || self.restart(&barred))?;
            self.report.leaked.extend(retirement.leaked);
            findings = self.replay(replays == 0)?;
            if findings.moved.is_empty() {
                return Ok(findings);
            }
            if !findings.moved.iter().all(|it| heap::correct(it.wanted, it.made)) {
                break;
            }
        }
        let (count, first) =
            (findings.moved.len(), findings.moved.first().map_or("", |it| it.call));
        Err(failed(format!(
            "{count} handles did not come back at their addresses, the first from {first}"
        )))
    }

    fn restart(&self, barred: &Barred) -> relight::Result<relight::Retirement> {
        let mut keep = Keep::default();
        KINDS.iter().for_each(|kind| kind.keep(&mut keep));
        if !(kill::take_device() && barred.close(AFTER_CUT)) {
            return Err(Error::Invalid(STILL_INSIDE.into()));
        }
        // SAFETY: the gate is closed and empty, and strays are held back.
        let retirement = unsafe { self.copy.restart(keep.heap, &keep.addresses) }?;
        KINDS.iter().for_each(|kind| kind.note_restart());
        state::lower(CUT | FAULTED);
        Ok(retirement)
    }

    fn replay(&self, may_overlap: bool) -> Result<Findings, Halt> {
        let (replay, init) = (Replay::new(self.may_lose, may_overlap), record::lock().init);
        self.replay_step("init", || {
            // SAFETY: the flags are zero, as they must be.
            tagged(init.unwrap_or(heap::NO_TAG), || unsafe { cu!(cuInit(0)) })
        })?;
        for (name, kind) in KINDS.iter().filter_map(|kind| Some((kind.step()?, kind))) {
            self.replay_step(name, || kind.bring_back(&replay))?;
        }
        Ok(replay.finish())
    }

    fn prove(&self) -> relight::Result<()> {
        let contexts = contexts::all();
        // SAFETY: the gate is closed, so no context can go.
        unsafe {
            match contexts.is_empty() {
                true => canary(self.copy, None),
                false => contexts.into_iter().try_for_each(|it| canary(self.copy, Some(it))),
            }
        }
    }

    /// Opens the gate, and gives the report.
    pub fn finish(self, outcome: Result<Outcome, Halt>) -> Report {
        let (report, run_callbacks) = self.finish_later(outcome);
        run_callbacks();
        report
    }

    /// The same, but the caller must run the callbacks that CUDA promises after an error.
    pub fn finish_later(
        mut self,
        outcome: Result<Outcome, Halt>,
    ) -> (Report, impl FnOnce() + use<>) {
        let outcome = self.end_limit().and(outcome);
        let Attempt { control, mut report, journal, promised, .. } = self;
        if outcome.is_err() {
            report.fault = state::any_fault().filter(|it| !it.is_forced).map(describe);
        }
        (report.outcome, report.verdict) = match outcome {
            Ok(outcome) => (outcome, internal::report(outcome).verdict),
            Err(Halt::Failed(verdict)) => {
                report.not_carried.clear();
                (Outcome::Failed, verdict)
            }
            Err(Halt::Refused) => {
                let losses: Vec<_> = report.not_carried.iter().map(ToString::to_string).collect();
                let reason = format!("it would lose {}", losses.join(", and "));
                let remedy = "destroy that first, or accept the loss with RELIGHT_ACCEPT_LOSS";
                (Outcome::Refused, internal::verdict(Action::NewProcess, None, reason, remedy))
            }
        };
        (report.steps, report.time) = (journal.steps(), self.started.elapsed());
        report.simulated = library::is_simulated();
        drop(control);
        (report, || promised.into_iter().for_each(|run| run()))
    }
}
