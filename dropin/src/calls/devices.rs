//! A device's name, which a driver that has been cut off can no longer give.

use super::call::Call;
use crate::driver::types::*;
use crate::driver::{Outcome, state};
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
