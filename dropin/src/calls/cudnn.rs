//! Work whose failure cuDNN would remember past a recovery.
//!
//! cuDNN has its own copies of the CUDA runtime, each of which keeps a thread's last error until it
//! is read. cuDNN does not always read it after a launch or a fill, and nobody else can, so the error
//! would fail its next operation. These therefore succeed after a fault, and a later call reports it.

use super::call::Call;
use super::{captures, queueing};
use crate::driver::Outcome;
use crate::driver::settings::SETTINGS;
use crate::driver::types::CUstream;
use crate::work::effect::{ANYWHERE, Effect};
use crate::work::frameworks;

/// Runs `queue`. If that meets a fault within cuDNN, its work counts as queued, and is lost.
#[inline(always)]
pub fn queue(call: &Call, stream: CUstream, queue: impl FnOnce() -> Outcome) -> Outcome {
    call.check_device().and_then(|()| queue()).or_else(|failure| {
        let stream = call.stream(stream);
        // A launch that blocks has finished if it succeeds, and one that is captured is in a graph.
        let may_be_lost = !SETTINGS.launches_block && !captures::is_capturing(stream);
        if !(may_be_lost && call.is_fault(failure.code) && frameworks::is_within_cudnn()) {
            return Err(failure);
        }
        queueing::note_lost(call, &Effect { writes: ANYWHERE, ..Effect::on(stream) })
    })
}
