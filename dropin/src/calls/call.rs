//! One call of the program's, as its handler sees it.

use crate::carried::record::{Life, Recipe, Remake};
use crate::driver::state::{self, BROKEN, CUT, TAINTED};
use crate::driver::types::{CUcontext, CUstream};
use crate::driver::{Function, Outcome, api, contexts};
use crate::fault::health;
use crate::gate::threads::Local;
use crate::work::effect::Stream;
use relight::Code;
use relight_sys::restart::heap::{NO_TAG, Tag};

/// What must be done once the call has left the gate.
#[derive(Clone, Copy, PartialEq)]
pub enum FollowUp {
    Nothing,
    /// The work that the call asked about is past the deadline.
    Kill,
    /// The call ended a context that had faulted.
    Restart,
    /// The call needs a restart that is still to be done, and must then be made again.
    RestartAndRepeat,
}

/// A call inside the gate.
pub struct Call<'a> {
    pub function: Function,
    pub local: &'a Local,
    pub follow_up: FollowUp,
    is_per_thread: bool,
    pass_on: &'a dyn Fn() -> Code,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(
        function: Function,
        is_per_thread: bool,
        local: &'a Local,
        pass_on: &'a dyn Fn() -> Code,
    ) -> Call<'a> {
        Call { function, local, follow_up: FollowUp::Nothing, is_per_thread, pass_on }
    }

    pub fn name(&self) -> &'static str {
        self.function.name()
    }

    /// The stream that `handle` means in this call.
    #[inline]
    pub fn stream(&self, handle: CUstream) -> Stream {
        Stream::new(handle, self.is_per_thread, self.local)
    }

    /// The thread's current context, which a library may have set without passing the gate.
    pub fn context(&self) -> CUcontext {
        contexts::primary_of(self.bound())
    }

    /// The handle of that context, which may be a green one's.
    pub fn bound(&self) -> CUcontext {
        Some(contexts::bound()).filter(|_| !state::has(CUT)).unwrap_or_else(|| self.local.bound())
    }

    pub fn context_or_bound(&self, context: CUcontext) -> CUcontext {
        if context == 0 { self.local.bound() } else { context }
    }

    /// The context that what this call makes belongs to, or zero.
    pub fn owner(&self, life: Life) -> CUcontext {
        if life == Life::Context { self.context() } else { 0 }
    }

    /// The name of this call's blocks in the driver's heap.
    pub fn tag(&self) -> Tag {
        self.local.shared.mark.call().unwrap_or(NO_TAG)
    }

    pub fn recipe(&self, parent: usize, remake: impl Remake) -> Recipe {
        Recipe::new(self.function, parent, remake)
    }

    /// Fails if the driver has a fault, or the thread's context still owes one.
    #[inline]
    pub fn check_device(&self) -> Outcome {
        api::check_device(self.function)?;
        let owed = state::has(TAINTED).then(|| state::taint_of(|it| it == self.local.context()));
        owed.flatten().map_or(Ok(()), |fault| self.function.check(fault.code))
    }

    /// Passes the call on to a driver that has no fault.
    #[inline]
    pub fn forward(&self) -> Outcome {
        api::check_device(self.function)?;
        api::judge(self.function, (self.pass_on)())
    }

    /// Passes the call on even after a fault, but not to a driver that has been cut off.
    pub fn forward_despite_fault(&self) -> Outcome {
        let code = if state::has(CUT) { state::failing_code() } else { (self.pass_on)() };
        api::judge(self.function, code)
    }

    /// Passes on a call that the driver can answer without the device.
    #[inline]
    pub fn forward_to_host(&self) -> Outcome {
        if state::has(BROKEN) {
            self.function.check(state::failing_code())
        } else {
            self.forward_always()
        }
    }

    /// Passes on a call that needs no state of the driver's.
    #[inline]
    pub fn forward_always(&self) -> Outcome {
        self.function.check((self.pass_on)())
    }

    /// Passes on a call that is only bookkeeping. If the driver has a fault, `answer` does its job:
    /// frameworks make such calls in destructors and on background threads, which die of an error.
    #[inline]
    pub fn forward_or(&self, answer: impl FnOnce() -> Outcome) -> Outcome {
        self.forward().or_else(|failure| match self.is_fault(failure.code) {
            true => answer(),
            false => Err(failure),
        })
    }

    /// Whether an error is a fault's, as opposed to this call's own. No lock may be held.
    pub fn is_fault(&self, code: Code) -> bool {
        health::is_fault(code, self.name())
    }

    /// The outcome of a call that is only bookkeeping, which a fault does not fail.
    pub fn excusing_fault(&self, outcome: Outcome) -> Outcome {
        outcome.or_else(|failure| if self.is_fault(failure.code) { Ok(()) } else { Err(failure) })
    }

    /// Passes on a call that releases something, which a fault has done already.
    pub fn forward_release(&self) -> Outcome {
        self.forward_or(|| Ok(()))
    }
}
