//! MPS, where each copy of the driver is a client. A fault reaches every client of its GPU, and new
//! ones are refused until all of those have gone.

use crate::handles::Id;
use relight_sys::Code;
use relight_sys::types::CUdevice;

#[derive(Default)]
pub(crate) struct Server {
    /// Faults that have not reached the other clients yet.
    pub faults: Vec<(CUdevice, Code)>,
    /// The clients that one has reached, by device.
    pub struck: Vec<(CUdevice, Id)>,
}

impl Server {
    pub fn admit(&self, device: CUdevice) -> Result<(), Code> {
        let is_waiting = self.struck.iter().any(|client| client.0 == device);
        if is_waiting { Err(Code::MPS_SERVER_NOT_READY) } else { Ok(()) }
    }
}
