//! Two calls whose failure cuDNN would remember past a recovery.
//!
//! cuDNN has its own copies of the CUDA runtime, each of which keeps a thread's last error until it
//! is read. cuDNN does not read it after these calls, and nobody else can, so the error would fail
//! its next operation. They therefore succeed after a fault, and a later call reports that.

use super::call::Call;
use super::{captures, code, queueing};
use crate::carried::record::{self, Entry, Kind};
use crate::driver::Outcome;
use crate::driver::settings::SETTINGS;
use crate::driver::types::{CUfunction, CUkernel, CUlaunchConfig, In, Out};
use crate::work::effect::{ANYWHERE, Effect};
use crate::work::frameworks;

/// After a fault, a kernel's function is known if it has been found before.
pub fn find_function(
    call: &Call,
    found: Out<CUfunction>,
    kernel: CUkernel,
    find: impl record::Remake,
) -> Outcome {
    let from_driver = || code::find_from(call, found, kernel, Kind::Function, find);
    call.check_device().and_then(|()| from_driver()).or_else(|failure| {
        let context = call.is_fault(failure.code).then(|| call.context()).ok_or(failure)?;
        let is_wanted = |entry: &&Entry| {
            let is_from_kernel = entry.recipe().is_some_and(|recipe| recipe.parent == kernel);
            is_from_kernel && entry.kind == Kind::Function && entry.context == context
        };
        let known = record::lock().entries.values().find(is_wanted).map(|entry| entry.handles[0]);
        found.write(known.ok_or(failure)?)
    })
}

/// Runs `launch`. If that meets a fault within cuDNN, its work counts as queued, and is lost.
#[inline]
pub fn launch(
    call: &Call,
    config: In<CUlaunchConfig>,
    launch: impl FnOnce() -> Outcome,
) -> Outcome {
    call.check_device().and_then(|()| launch()).or_else(|failure| {
        let stream = call.stream(config.read().or(Err(failure))?.hStream as usize);
        // A launch that blocks has finished if it succeeds, and one that is captured is in a graph.
        let may_be_lost = !SETTINGS.launches_block && !captures::is_capturing(stream);
        if !(may_be_lost && call.is_fault(failure.code) && frameworks::is_within_cudnn()) {
            return Err(failure);
        }
        queueing::note_lost(call, &Effect { writes: ANYWHERE, ..Effect::on(stream) })
    })
}
