//! Host memory that relight owns. The driver's own pinned memory is unmapped with its context,
//! so a slice into that could dangle.

use super::generation::Generation;
use super::ledger::Handle;
use super::object::{Keepsake, Object};
use crate::{Error, Result};
use memmap2::MmapRaw;
use relight_sys::types::CU_MEMHOSTREGISTER_DEVICEMAP;
use std::sync::Arc;

/// Zeroed, page-aligned memory.
pub(crate) fn anonymous(bytes: usize) -> Result<MmapRaw> {
    let map = memmap2::MmapMut::map_anon(bytes);
    Ok(map.map_err(Error::system(format!("map {bytes} bytes of host memory")))?.into())
}

/// Pages that are registered with a context. The ledger holds them too, until the device is
/// certainly done with them.
pub(crate) struct Pinned {
    pub handle: Handle,
    pub pages: Arc<MmapRaw>,
    pub address: u64,
}

impl Generation {
    #[track_caller]
    pub fn pin(self: &Arc<Self>, pages: MmapRaw, keepsake: Keepsake) -> Result<Pinned> {
        let pages = Arc::new(pages);
        let (host, bytes) = (pages.as_mut_ptr().cast(), pages.len());
        let (handle, ()) = self.create_blocking(|api| {
            // SAFETY: the ledger keeps the pages mapped for as long as they are registered.
            unsafe { api.cuMemHostRegister_v2(host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) }?;
            Ok((Object::Pinned { pages: pages.clone(), _keepsake: keepsake }, ()))
        })?;
        let mut address = 0;
        // SAFETY: the pages are registered.
        self.call(|api| unsafe { api.cuMemHostGetDevicePointer_v2(&mut address, host, 0) })?;
        Ok(Pinned { handle, pages, address })
    }
}
