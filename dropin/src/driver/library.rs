//! Loading the driver, at the first call.

use super::function::Function;
use super::printing;
use super::settings::{Precision, SETTINGS, say};
use relight::dropin::{Report, internal};
use relight::{Code, CopyError, Error};
use relight_sys::restart::Restartable;
use relight_sys::{Api, Library, Source};
use std::ffi::CString;
use std::sync::OnceLock;

/// What stands behind the drop-in.
pub enum Behind {
    Restartable(&'static Restartable),
    /// A driver that cannot be restarted. Calls go straight to it.
    Plain(Box<Report>),
    /// No driver. Every call returns this code.
    Nothing(Code, Box<Report>),
}

static BEHIND: OnceLock<Behind> = OnceLock::new();

/// Loads the driver, if this is the first call. `protect` is called then, if it can be restarted.
pub fn load_once(protect: impl FnOnce()) -> &'static Behind {
    BEHIND.get_or_init(|| {
        let behind = load();
        match &behind {
            Behind::Restartable(copy) => {
                printing::listen(copy);
                std::mem::forget(SETTINGS.precise.then(Precision::ask));
                protect();
            }
            Behind::Plain(report) | Behind::Nothing(_, report) => {
                say(format_args!("{}; {}", report.verdict.reason, report.verdict.remedy));
            }
        }
        behind
    })
}

fn load() -> Behind {
    // SAFETY: the driver's files and the environment are trusted as the system's loader trusts them.
    let library = match unsafe { Library::behind_drop_in() } {
        Ok(library) => library,
        Err(error) => {
            let error = Error::from(error);
            let code = error.code().unwrap_or(Code::NO_DEVICE);
            return Behind::Nothing(code, Box::new(internal::unloadable(&error)));
        }
    };
    // SAFETY: as above.
    match unsafe { Restartable::load(library.path()) } {
        Ok(copy) => {
            resolve(copy.api());
            Behind::Restartable(copy)
        }
        Err(error) => {
            resolve(library.api());
            let why = match error {
                CopyError::Unsupported(why) | CopyError::Failed(why) => why,
                other => other.to_string(),
            };
            let reason = format!("the driver cannot be restarted, because {why}");
            let remedy = "the program runs as it would without relight, with no recovery and no \
                          deadline, so restart it after a fault";
            Behind::Plain(Box::new(internal::unavailable(reason, remedy)))
        }
    }
}

fn resolve(api: &Api) {
    for &function in Function::ALL {
        let found = CString::new(function.name()).ok().and_then(|name| api.symbol(&name));
        super::api::set_address(
            function as usize,
            found.map_or(0, |address| address.as_ptr() as usize),
        );
    }
}

/// What stands behind the drop-in, once a call has loaded it.
pub fn loaded() -> Option<&'static Behind> {
    BEHIND.get()
}

/// The restartable copy, once it is loaded.
pub fn copy() -> Option<&'static Restartable> {
    match loaded()? {
        Behind::Restartable(copy) => Some(copy),
        _ => None,
    }
}

pub fn is_simulated() -> bool {
    copy().is_some_and(|copy| copy.api().symbol(c"relightSimulated").is_some())
}
