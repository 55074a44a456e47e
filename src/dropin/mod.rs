//! Recovery for a program that runs under `relight run` and uses CUDA through cudarc, candle or
//! any other library. Its handles and its device memory come back, so it needs no set-up again.
//!
//! ```no_run
//! use relight::dropin::DropIn;
//!
//! let drop_in = DropIn::find()?;
//! // ... a call fails ...
//! if drop_in.fault().is_some() {
//!     // SAFETY: the processor has protection keys, or no other thread uses CUDA.
//!     let report = unsafe { drop_in.recover() }?;
//!     eprintln!("{report}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/drop-in.md` says what survives.

mod blame;
mod bundle;
#[doc(hidden)]
pub mod internal;
mod names;
mod report;

pub use blame::{Argument, Assertion, Blame, Frame, Launch, Launcher, Pointee, Pointer, Shape};
pub use report::{NotCarried, Outcome, Report};

use crate::{Code, Error, Result};
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::time::Duration;

/// The drop-in driver that this process has loaded.
#[derive(Clone, Copy, Debug)]
pub struct DropIn {
    recover_with: unsafe extern "C" fn(c_uint) -> c_int,
    report: unsafe extern "C" fn(c_int, *mut c_char, usize) -> usize,
    health: extern "C" fn() -> c_int,
    kill: extern "C" fn() -> c_int,
    set_deadline: extern "C" fn(u64) -> c_int,
}

/// How to recover.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    flags: c_uint,
}

impl Options {
    /// Goes ahead though something is alive that cannot be carried. The report names it, and the
    /// program may then only destroy it.
    pub fn accept_loss(self) -> Options {
        Options { flags: self.flags | internal::ACCEPT_LOSS }
    }

    /// Restarts the driver even if nothing is wrong, once running work has finished.
    pub fn force(self) -> Options {
        Options { flags: self.flags | internal::FORCE }
    }
}

/// # Safety
/// `F` must be the type of the drop-in's function `name`.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    match relight_sys::drop_in_symbol(name) {
        // SAFETY: passed on to the caller.
        Some(address) => Ok(unsafe { std::mem::transmute_copy(&address) }),
        None => Error::invalid(
            "the drop-in driver is not loaded; start the program with `relight run -- PROGRAM`",
        ),
    }
}

impl DropIn {
    /// Finds the drop-in in this process. It loads nothing.
    ///
    /// # Errors
    /// If the program was not started with `relight run`.
    pub fn find() -> Result<DropIn> {
        // SAFETY: each field has the type that `relight_dropin.h` gives the function.
        unsafe {
            Ok(DropIn {
                recover_with: function(c"relight_recover_with")?,
                report: function(c"relight_report")?,
                health: function(c"relight_health")?,
                kill: function(c"relight_kill")?,
                set_deadline: function(c"relight_set_deadline_ms")?,
            })
        }
    }

    /// The code of the fault that needs a recovery, if there is one. It waits for no work.
    #[doc(alias = "relight_health")]
    pub fn fault(&self) -> Option<Code> {
        Some(Code((self.health)() as u32)).filter(|&code| code != Code::SUCCESS)
    }

    /// Ends every kernel of the program, even while threads are blocked in the driver. Those get
    /// code 702, as does every call until a recovery.
    ///
    /// # Errors
    /// If the GPU is not known to have stopped.
    #[doc(alias = "relight_kill")]
    pub fn kill(&self) -> Result<()> {
        self.check((self.kill)())
    }

    /// Sets how long a wait may last before the kernels are killed, for every thread.
    ///
    /// # Errors
    /// If kernels cannot be killed here.
    #[doc(alias = "relight_set_deadline_ms")]
    pub fn set_deadline(&self, limit: Option<Duration>) -> Result<()> {
        let milliseconds = |limit: Duration| limit.as_millis().clamp(1, u64::MAX.into()) as u64;
        self.check((self.set_deadline)(limit.map_or(0, milliseconds)))
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Error::invalid(self.report().to_string()) }
    }

    /// Waits for running work, and if there is a fault brings everything back.
    ///
    /// # Errors
    /// The report, if the recovery was refused or failed. The memory is then still held, and a
    /// later attempt can work.
    ///
    /// # Safety
    /// On a processor with protection keys, other threads may make any CUDA call. Without those, a
    /// call of the runtime API or of one of NVIDIA's libraries that another thread begins meanwhile
    /// is held back only in part. `docs/drop-in.md` says exactly what is left open.
    #[doc(alias = "relight_recover")]
    pub unsafe fn recover(&self) -> Result<Report, Box<Report>> {
        // SAFETY: passed on to the caller.
        unsafe { self.recover_with(Options::default()) }
    }

    /// As [`DropIn::recover`], with options.
    ///
    /// # Errors
    /// The same.
    ///
    /// # Safety
    /// The same. What is lost under [`Options::accept_loss`] may afterwards only be destroyed.
    #[doc(alias = "relight_recover_with")]
    pub unsafe fn recover_with(&self, options: Options) -> Result<Report, Box<Report>> {
        // SAFETY: passed on to the caller.
        match unsafe { (self.recover_with)(options.flags) } {
            0 => Ok(self.report()),
            _ => Err(Box::new(self.report())),
        }
    }

    /// The report of this thread's latest recovery or reset.
    #[doc(alias = "relight_report")]
    pub fn report(&self) -> Report {
        // SAFETY: the function writes no more than it is told, and only this thread changes its
        // report.
        let json = unsafe {
            let mut json = vec![0u8; (self.report)(internal::JSON, std::ptr::null_mut(), 0) + 1];
            (self.report)(internal::JSON, json.as_mut_ptr().cast(), json.len());
            json.pop();
            json
        };
        serde_json::from_slice(&json).unwrap_or_else(|error| {
            let reason = format!("the drop-in's report cannot be read ({error})");
            internal::unavailable(reason, "use the same release of relight for both")
        })
    }
}
