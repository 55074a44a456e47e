//! What every call goes through: the gate, the state of the driver, and then its handler.

use crate::calls::call::{Call, FollowUp};
use crate::driver::library::Behind;
use crate::driver::state::{self, EXITING, FORKED, UNPROTECTED};
use crate::driver::{Function, Outcome};
use crate::fault::{deadline, health};
use crate::gate::passage;
use crate::gate::threads::{self, Local};
use crate::recovery::reset;
use crate::work::tracker;
use relight::Code;
use std::sync::atomic::Ordering::Relaxed;

/// What a function needs in order to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// It works before `cuInit`, and in a forked child.
    Nothing,
    /// Its handler runs whatever has become of the driver, as bookkeeping must.
    Record,
    /// The same, for a query that frameworks make around every launch. It can be made twice, and
    /// while the driver is in its ordinary state its handler only passes it on.
    Query,
    /// A context that has no fault.
    Device,
}

pub struct Row {
    /// The number of the entry point, which for all but the spare ones is the function's.
    pub entry: usize,
    pub function: Function,
    pub is_per_thread: bool,
    pub needs: Needs,
}

impl Row {
    pub const fn new(function: Function, needs: Needs) -> Row {
        Row { entry: function as usize, function, is_per_thread: function.is_per_thread(), needs }
    }
}

type Handler<'a> = &'a dyn Fn(&mut Call) -> Outcome;

/// Returns whether the query has succeeded by a short way, which gives up on anything unusual.
#[inline(always)]
pub fn is_answered_quickly(row: &Row, pass_on: impl FnOnce() -> Code) -> bool {
    threads::with_local(|local| {
        passage::pass_if_ordinary(local, || {
            local.shared.entry.store(row.entry, Relaxed);
            pass_on() == Code::SUCCESS
        })
    })
}

/// `pass_on` makes the program's call in the driver.
#[inline(never)]
pub fn dispatch(row: &Row, pass_on: &dyn Fn() -> Code, handler: Handler<'_>) -> Code {
    threads::with_local(|local| {
        // A call from within another is inside the gate already.
        if local.shared.is_inside() {
            return pass_on();
        }
        match attempt(row, pass_on, handler, local) {
            (code, FollowUp::Nothing) => code,
            (code, next) => follow_up(next, code, row, local)
                .unwrap_or_else(|| attempt(row, pass_on, handler, local).0),
        }
    })
}

#[inline(always)]
fn attempt(
    row: &Row,
    pass_on: &dyn Fn() -> Code,
    handler: Handler<'_>,
    local: &Local,
) -> (Code, FollowUp) {
    let inside = passage::enter(local);
    local.shared.entry.store(row.entry, Relaxed);
    let mut call = Call::new(row.function, row.is_per_thread, local, pass_on);
    let answer = (inside.flags != 0).then(|| answer_in(inside.flags, row.needs, &call, pass_on));
    let code = answer
        .flatten()
        .unwrap_or_else(|| handler(&mut call).err().map_or(Code::SUCCESS, |it| it.code));
    if code != Code::SUCCESS
        && inside.flags & (EXITING | FORKED | UNPROTECTED) == 0
        && health::is_fault(code, row.function.name())
    {
        tracker::lock().notices.note_fault_seen(local.shared.number);
    }
    (code, call.follow_up)
}

/// The answer to a call whose handler cannot run in a state with these flags.
#[cold]
fn answer_in(flags: u64, needs: Needs, call: &Call, pass_on: &dyn Fn() -> Code) -> Option<Code> {
    match needs {
        _ if flags & UNPROTECTED != 0 => Some(match passage::driver() {
            Behind::Nothing(code, _) => *code,
            _ => pass_on(),
        }),
        Needs::Nothing => None,
        _ if flags & FORKED != 0 => Some(Code::NOT_INITIALIZED),
        _ if flags & EXITING != 0 => Some(Code::DEINITIALIZED),
        Needs::Device => call.check_device().err().map(|failure| failure.code),
        Needs::Record | Needs::Query => None,
    }
}

/// Does what a call has left for outside the gate. Gives no code if the call is to be made again.
#[cold]
fn follow_up(next: FollowUp, code: Code, row: &Row, local: &Local) -> Option<Code> {
    match next {
        FollowUp::Nothing => Some(code),
        FollowUp::Kill => {
            let seen = state::word();
            deadline::kill_overdue(row.function.name(), deadline::get()?, || state::word() == seen);
            None
        }
        FollowUp::Restart => Some(reset::restart(local).err().unwrap_or(code)),
        FollowUp::RestartAndRepeat => reset::restart(local).err(),
    }
}
