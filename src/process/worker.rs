//! A worker process, as its parent sees it.

use super::channel::Frame;
use super::message::{Reply, Request};
use super::{Child, Trouble};
use crate::report::Journal;
use crate::resource::durable::Store;
use crate::supervisor::{Attempt, Description, Unit};
use crate::{Cause, Deadline, Device, Error, Fault, Inventory, OnTimeout};
use crate::{Overdue, Result, Teardown, Version};
use relight_sys::lock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// Beyond a deadline and its grace, the time that a worker's own report of it may take.
const REPORTING: Duration = Duration::from_millis(10);

const PROOF_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Worker {
    line: Mutex<Line>,
    pub device: Device,
    version: Version,
    most_output_bytes: usize,
    writable: Vec<Arc<Store>>,
    end: OnceLock<(Arc<Fault>, Inventory)>,
    /// Ends the wait of a job that is running when the worker is retired.
    retiring: crate::Cancel,
    is_retired: AtomicBool,
    /// The latest request did not end well, and may have left work running.
    may_have_work: AtomicBool,
    /// That work is a cancelled job's, and the worker may be killed under it.
    has_unwanted_work: AtomicBool,
}

struct Line {
    child: Child,
    /// The wait for a reply was given up, and that reply is still to come.
    is_owed: bool,
}

pub(super) fn worker_error(message: impl Into<String>) -> Error {
    Error::Worker { message: message.into(), code: None }
}

pub(super) fn reply_from(
    child: &mut Child,
    deadline: &Deadline,
) -> Result<(Reply, Frame), Trouble> {
    let mut frame = child.receive(deadline)?;
    let reply =
        frame.next().map_err(|why| Trouble::Broken(format!("it sent a broken message: {why}")))?;
    Ok((reply, frame))
}

impl Worker {
    pub fn new(
        child: Child,
        device: Device,
        version: Version,
        most_output_bytes: usize,
        writable: Vec<Arc<Store>>,
    ) -> Worker {
        Worker {
            line: Mutex::new(Line { child, is_owed: false }),
            device,
            version,
            most_output_bytes,
            writable,
            end: OnceLock::new(),
            retiring: crate::Cancel::new(),
            is_retired: AtomicBool::new(false),
            may_have_work: AtomicBool::new(false),
            has_unwanted_work: AtomicBool::new(false),
        }
    }

    pub fn run<R: DeserializeOwned>(
        &self,
        job: &str,
        arguments: &(impl Serialize + ?Sized),
    ) -> Attempt<R> {
        let own = Deadline::current();
        let request =
            Request::Run { job: job.to_owned(), limit: own.remaining(), grace: own.grace };
        // The worker keeps the deadline itself at first, so that a stop flag can save it.
        let mut last_call = own.clone();
        last_call.at = own.at.and_then(|at| at.checked_add(own.grace.saturating_add(REPORTING)));
        match self.ask(&request, arguments, &last_call) {
            Ok(Ok(mut frame)) => Attempt::Returned(frame.next().or_else(|why| {
                Error::invalid(format!(
                    "the result of {job:?} is of another type ({why}); ask for that"
                ))
            })),
            Ok(Err(panic)) => Attempt::Panicked(panic),
            Err(error) => Attempt::Returned(Err(error)),
        }
    }

    /// Returns the rest of the reply's frame, or the message of a panic.
    fn ask(
        &self,
        request: &Request,
        body: &(impl Serialize + ?Sized),
        deadline: &Deadline,
    ) -> Result<Result<Frame, String>> {
        let deadline = &deadline.clone().or_cancel(&self.retiring);
        let line = &mut *lock(&self.line);
        if !self.is_healthy() {
            return Err(self.fault().map_or(Error::Stale { fault: None }, Error::Lost));
        }
        line.child.output_allowance = self.most_output_bytes;
        if line.is_owed {
            self.hear(line, deadline).map(drop).or_else(|error| match error {
                Error::Worker { .. } => Ok(()),
                _ if self.is_healthy() && !line.is_owed => Ok(()),
                error => Err(error),
            })?;
        }
        if let Err(why) = line.child.channel.stage(request, body) {
            return Error::invalid(format!(
                "the job's input {why}; pass large data in durable memory"
            ));
        }
        line.is_owed = true;
        self.hear(line, deadline)
    }

    fn hear(&self, line: &mut Line, deadline: &Deadline) -> Result<Result<Frame, String>> {
        let heard = line.child.flush(deadline).and_then(|()| reply_from(&mut line.child, deadline));
        line.is_owed = heard.is_err();
        let may_have_work = matches!(heard, Err(_) | Ok((Reply::Overdue(_), _)));
        self.may_have_work.store(may_have_work, SeqCst);
        self.has_unwanted_work.fetch_and(may_have_work, SeqCst);
        let trouble = match heard {
            Ok((Reply::Done, frame)) => return Ok(Ok(frame)),
            Ok((Reply::Panicked(message), _)) => return Ok(Err(message)),
            Ok((Reply::Failed { message, code }, _)) => {
                return Err(Error::Worker { message, code });
            }
            Ok((Reply::Closed, _)) => {
                self.is_retired.store(true, SeqCst);
                return Err(worker_error(
                    "the job closed its worker's context; leave that to the parent",
                ));
            }
            Ok((Reply::Lost { fault, ledger }, _)) => {
                return Err(Error::Lost(self.lose(fault, ledger)));
            }
            Ok((Reply::Overdue(Overdue::Stopped), _)) => {
                return Err(Error::overdue(Overdue::Stopped));
            }
            Ok((Reply::Overdue(_), _)) | Err(Trouble::Late(Error::Timeout { .. })) => {
                return Err(self.overdue(&mut line.child, deadline));
            }
            Err(Trouble::Late(_)) if self.retiring.is_cancelled() => {
                return Err(Error::Stale { fault: None });
            }
            Err(Trouble::Late(cancelled)) => {
                self.has_unwanted_work.store(line.child.may_kill, SeqCst);
                return Err(cancelled);
            }
            Ok(_) => Trouble::Broken("it sent a message out of turn".into()),
            Err(trouble) => trouble,
        };
        let fault = Fault::new(
            Cause::WorkerDied,
            None,
            &line.child.describe_end(&trouble),
            Location::caller(),
        );
        Err(Error::Lost(self.lose(Arc::new(fault), Inventory::default())))
    }

    fn overdue(&self, child: &mut Child, deadline: &Deadline) -> Error {
        if !child.may_kill || deadline.on_timeout == OnTimeout::Leave {
            return Error::overdue(Overdue::StillRunning);
        }
        let fault = Fault::new(Cause::Killed, None, "a deadline", Location::caller());
        let fault = Some(self.lose(Arc::new(fault), Inventory::default()));
        Error::Timeout {
            work: child.kill().map_or(Overdue::StillRunning, |_| Overdue::Killed),
            fault,
        }
    }

    fn lose(&self, fault: Arc<Fault>, ledger: Inventory) -> Arc<Fault> {
        self.writable.iter().for_each(|store| store.set_suspect(true));
        self.end.get_or_init(|| (fault, ledger)).0.clone()
    }
}

impl Unit for Worker {
    fn is_healthy(&self) -> bool {
        self.end.get().is_none() && !self.is_retired.load(SeqCst)
    }

    /// A worker that died while idle must not be held against the next job.
    fn check_alive(&self) {
        let Ok(mut line) = self.line.try_lock() else { return };
        if self.is_healthy() && line.child.has_exited() {
            let what = line.child.describe_end(&Trouble::Closed);
            self.lose(
                Arc::new(Fault::new(Cause::WorkerDied, None, &what, Location::caller())),
                Inventory::default(),
            );
        }
    }

    fn fault(&self) -> Option<Arc<Fault>> {
        self.end.get().map(|end| end.0.clone())
    }

    fn prove(&self) -> Result<()> {
        self.ask(&Request::Prove, &(), &Deadline::after(PROOF_LIMIT)).map(drop)
    }

    fn has_work(&self) -> bool {
        self.may_have_work.load(SeqCst)
    }

    fn finish_work(&self) -> Result<()> {
        self.ask(&Request::Settle, &(), &Deadline::current()).map(drop)
    }

    fn is_held_by_cancelled_job(&self) -> bool {
        self.has_unwanted_work.load(SeqCst)
    }

    fn retire(&self) -> Teardown {
        self.is_retired.store(true, SeqCst);
        self.retiring.cancel();
        let (journal, mut line) = (Journal::default(), lock(&self.line));
        if line.is_owed && self.end.get().is_none() {
            self.writable.iter().for_each(|store| store.set_suspect(true));
        }
        let ended =
            journal.step("kill", || line.child.kill().ok_or(Error::overdue(Overdue::StillRunning)));
        Teardown {
            finished: ended.is_ok(),
            inventory: self.describe().2,
            steps: journal.steps(),
            leaked: Vec::from_iter(ended.err().map(|_| "a worker that has not ended yet".into())),
            ..Teardown::default()
        }
    }

    fn shares_faults(&self) -> bool {
        self.device.mps
    }

    fn describe(&self) -> Description {
        (
            self.device.clone(),
            self.version,
            self.end.get().map(|end| end.1.clone()).unwrap_or_default(),
        )
    }

    fn standby_obstacle(&self) -> Option<&'static str> {
        self.device.obstacle_to_overlap()
    }
}
