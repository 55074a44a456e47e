//! Properties of devices and contexts that never change, but that a driver which is down no longer
//! gives. NVIDIA's libraries draw lasting conclusions if they are not told.

use super::call::Call;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts, state};
use crate::locks::{Lock, Rank};
use relight_sys::hash::WordMap;

/// After a kill, this gives the name that the program was told before. `cudaGetDeviceProperties`
/// asks for it, and a plan of cuDNN's in which that has failed never runs again.
///
/// # Safety
/// `name` and `room` must be the call's.
pub unsafe fn get_name(call: &Call, name: Out<u8>, room: i32, device: CUdevice) -> Outcome {
    static NAMES: Lock<WordMap<CUdevice, Vec<u8>>> = Lock::new(Rank::Leaf);
    let room = usize::try_from(room).unwrap_or(0);
    let Err(failure) = call.forward_to_host() else {
        // SAFETY: passed on to the caller.
        let given = unsafe { name.list(room) };
        // A name that fills its room may have been cut short.
        if let Some(end) = given.iter().position(|&it| it == 0).filter(|end| end + 1 < room) {
            NAMES.lock().insert(device, given[..=end].into());
        }
        return Ok(());
    };
    let known = NAMES.lock().get(&device).cloned();
    let known = known.filter(|it| state::has(state::CUT) && it.len() <= room).ok_or(failure)?;
    // SAFETY: passed on to the caller, and the name fits.
    unsafe { name.write_list(&known) }
}

/// Each context's `CU_LIMIT_CIG_ENABLED`, which says whether it shares the GPU with graphics.
static CIG_ENABLED: Lock<WordMap<CUcontext, usize>> = Lock::new(Rank::Leaf);

/// Must follow the making of a context.
pub fn learn_limit(context: CUcontext) {
    let (alive, mut value) = (contexts::all(), 0usize);
    // SAFETY: the context is new, and the pointer is to a live word.
    let asked = unsafe {
        contexts::within(context, || cu!(cuCtxGetLimit(&mut value, CU_LIMIT_CIG_ENABLED)))
    };
    let mut known = CIG_ENABLED.lock();
    known.retain(|it, _| alive.contains(it));
    known.extend(asked.ok().map(|()| (context, value)));
}

/// cuBLAS asks for `CU_LIMIT_CIG_ENABLED` as it chooses a kernel. If that fails it chooses another,
/// which rounds differently, and keeps to it.
pub fn get_limit(call: &Call, value: Out<usize>, limit: u32) -> Outcome {
    call.check_device().and_then(|()| call.forward()).or_else(|failure| {
        let is_wanted = limit == CU_LIMIT_CIG_ENABLED && call.is_fault(failure.code);
        let context = is_wanted.then(|| call.context()).ok_or(failure)?;
        value.write(CIG_ENABLED.lock().get(&context).copied().ok_or(failure)?)
    })
}
