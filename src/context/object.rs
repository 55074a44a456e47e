//! The kinds of thing that a ledger holds, and how each is given back.

use crate::Inventory;
use crate::domain::{Raw, forget_binding};
use memmap2::MmapRaw;
use relight_sys::types::*;
use relight_sys::{Api, CallError, Code};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// A value that is dropped when its object is released.
pub(crate) type DropGuard = Option<Box<dyn Send>>;

pub(crate) type CleanUp = Box<dyn FnOnce(&Api) -> Result<(), CallError> + Send>;

/// Virtual memory, in as many of its three stages as were reached.
#[derive(Default)]
pub(crate) struct Mapping {
    pub allocation: Option<CUmemGenericAllocationHandle>,
    /// The start and the length of its addresses.
    pub reserved: Option<(u64, usize)>,
    pub is_mapped: bool,
    pub bytes: usize,
    pub _guard: DropGuard,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Device,
    Host,
}

pub(crate) enum Object {
    Foreign {
        sequence: u64,
        clean_up: Option<CleanUp>,
    },
    Graph(Raw<CUgraphExec_st>),
    Event(Raw<CUevent_st>),
    Memory {
        address: u64,
        bytes: usize,
    },
    PoolMemory {
        address: u64,
        bytes: usize,
        /// The driver can crash if one thread destroys a pool while another frees its memory.
        _pool: Arc<dyn Send + Sync>,
    },
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Mapping(Box<Mapping>),
    Pinned {
        pages: Arc<MmapRaw>,
        guard: DropGuard,
    },
    Pool(Raw<CUmemPoolHandle_st>),
    Module(Raw<CUmod_st>),
    Stream(Raw<CUstream_st>),
}

/// The kinds, in the order of teardown: each may depend on those after it.
pub(super) const KINDS: [&str; 10] = [
    "foreign",
    "graph",
    "event",
    "memory",
    "pool-memory",
    "mapping",
    "pinned",
    "pool",
    "module",
    "stream",
];

impl Object {
    pub fn rank(&self) -> usize {
        match self {
            Object::Foreign { .. } => 0,
            Object::Graph(_) => 1,
            Object::Event(_) => 2,
            Object::Memory { .. } => 3,
            Object::PoolMemory { .. } => 4,
            Object::Mapping(_) => 5,
            Object::Pinned { .. } => 6,
            Object::Pool(_) => 7,
            Object::Module(_) => 8,
            Object::Stream(_) => 9,
        }
    }

    pub fn device_bytes(&self) -> usize {
        match self {
            Object::Memory { bytes, .. } | Object::PoolMemory { bytes, .. } => *bytes,
            Object::Mapping(mapping) => mapping.bytes,
            _ => 0,
        }
    }

    pub fn host_bytes(&self) -> usize {
        if let Object::Pinned { pages, .. } = self { pages.len() } else { 0 }
    }

    /// Whether queued work may use it. The driver itself keeps an event or a stream for that.
    pub fn may_be_in_use(&self) -> bool {
        !matches!(self, Object::Event(_) | Object::Stream(_))
    }

    /// Whether releasing it may make the driver wait for every kernel of the context.
    pub fn needs_idle_context(&self) -> bool {
        self.may_be_in_use() && !matches!(self, Object::PoolMemory { .. })
    }

    /// Where it is and its size, if it is plain memory that another allocation could take over.
    pub fn as_reusable(&self) -> Option<(Space, usize)> {
        match self {
            Object::Memory { bytes, .. } => Some((Space::Device, *bytes)),
            Object::Pinned { pages, guard: None } => Some((Space::Host, pages.len())),
            _ => None,
        }
    }

    /// Destroying or resetting a context does not free these.
    pub fn outlives_context(&self) -> bool {
        matches!(self, Object::PoolMemory { .. } | Object::Mapping(_) | Object::Pool(_))
    }

    /// # Safety
    /// The object must be alive in the current context, idle, and never released before.
    #[inline(always)]
    pub unsafe fn release(&mut self, api: &Api) -> Result<(), CallError> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Object::Foreign { clean_up, .. } => clean_up.take().map_or(Ok(()), |clean_up| {
                    let panicked = CallError::check("a clean-up that panicked", Code::UNKNOWN);
                    let result = catch_unwind(AssertUnwindSafe(|| clean_up(api)));
                    forget_binding();
                    result.unwrap_or(panicked)
                }),
                Object::Graph(graph) => api.cuGraphExecDestroy(graph.0),
                Object::Event(event) => api.cuEventDestroy_v2(event.0),
                Object::Memory { address, .. } | Object::PoolMemory { address, .. } => {
                    api.cuMemFree_v2(*address)
                }
                Object::Mapping(mapping) => {
                    let bytes = mapping.bytes;
                    let mapped = mapping.reserved.filter(|_| mapping.is_mapped);
                    let unmapped = mapped.map_or(Ok(()), |(at, _)| api.cuMemUnmap(at, bytes));
                    let vacant = mapping.reserved.filter(|_| unmapped.is_ok());
                    let freed = vacant.map_or(Ok(()), |(at, span)| api.cuMemAddressFree(at, span));
                    let released = mapping.allocation.map_or(Ok(()), |it| api.cuMemRelease(it));
                    unmapped.and(freed).and(released)
                }
                Object::Pinned { pages, .. } => api.cuMemHostUnregister(pages.as_mut_ptr().cast()),
                Object::Pool(pool) => api.cuMemPoolDestroy(pool.0),
                Object::Module(module) => api.cuModuleUnload(module.0),
                Object::Stream(stream) => api.cuStreamDestroy_v2(stream.0),
            }
        }
    }
}

pub(super) fn take_stock<'a>(objects: impl Iterator<Item = &'a Object>) -> Inventory {
    let mut inventory = Inventory::default();
    let mut counts = [0; KINDS.len()];
    for object in objects {
        counts[object.rank()] += 1;
        inventory.device_bytes += object.device_bytes() as u64;
        inventory.host_bytes += object.host_bytes() as u64;
    }
    let present = KINDS.iter().zip(counts).filter(|(_, count)| *count > 0);
    inventory.objects = present.map(|(kind, count)| (kind.to_string(), count)).collect();
    inventory
}
