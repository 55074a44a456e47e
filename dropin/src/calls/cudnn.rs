//! A launch whose failure cuDNN would remember past a recovery.
//!
//! cuDNN has its own copies of the CUDA runtime, each of which keeps a thread's last error until it
//! is read. cuDNN does not read it after `cuLaunchKernelEx`, and nobody else can, so the error would
//! fail its next operation. That call therefore succeeds after a fault, and a later one reports it.

use super::call::Call;
use super::{captures, queueing};
use crate::driver::Outcome;
use crate::driver::settings::SETTINGS;
use crate::driver::types::{CUlaunchConfig, In};
use crate::work::effect::{ANYWHERE, Effect};
use crate::work::frameworks;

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
