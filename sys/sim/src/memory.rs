//! The device memory of one copy of the driver, and the check of each access to it.

use crate::address_space::AddressSpace;
use crate::handles::Id;
use memmap2::MmapRaw;
use relight_sys::Code;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Memory {
    pub regions: BTreeMap<Id, Region>,
    pub freed: BTreeMap<usize, Vec<Id>>,
    pub spent: Id,
    pub borrowed: AddressSpace,
    /// Whether a kernel has called `malloc`.
    pub has_heap: bool,
    pub regions_made: u64,
}

pub(crate) struct Region {
    pub bytes: usize,
    pub backing: Backing,
    pub device: CUdevice,
    /// The context that it dies with.
    pub context: Option<Id>,
    pub access: u32,
    /// The devices that a mapping has been opened to.
    pub readers: Vec<CUdevice>,
    pub identity: u64,
}

pub(crate) enum Backing {
    Device(Vec<u8>),
    /// Registered at the region's own address.
    Host,
    Mapped(MmapRaw, Arc<Charge>),
}

/// Device memory that is in use until its last handle and mapping have gone.
pub(crate) struct Charge {
    pub device: CUdevice,
    pub bytes: usize,
}

impl Memory {
    /// The host's pointer to `bytes` at `address`, if they all lie in one region that allows it.
    pub fn locate(&mut self, address: Id, bytes: usize, access: u32) -> Result<*mut u8, Code> {
        let (&start, region) =
            self.regions.range_mut(..=address).next_back().ok_or(Code::ILLEGAL_ADDRESS)?;
        let offset = (address - start) as usize;
        if offset.saturating_add(bytes) > region.bytes || region.access & access != access {
            return Err(Code::ILLEGAL_ADDRESS);
        }
        let base = match &mut region.backing {
            Backing::Device(bytes) => bytes.as_mut_ptr(),
            Backing::Host => start as *mut u8,
            Backing::Mapped(map, _) => map.as_mut_ptr(),
        };
        Ok(base.wrapping_add(offset))
    }
}

pub(crate) const READ: u32 = CU_MEM_ACCESS_FLAGS_PROT_READ;
pub(crate) const WRITE: u32 = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
