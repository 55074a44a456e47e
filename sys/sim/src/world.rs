//! All the simulator's state. One lock covers it.

use crate::handles::{Handles, Id};
use crate::inject::Injection;
use crate::kernel::{Kernel, Launch, Progress, Twin};
use crate::memory::{Charge, Memory};
use crate::profile::Profile;
use relight_sys::Code;
use relight_sys::drop_in_types::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
use relight_sys::types::*;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

pub(crate) struct World {
    pub machine: Machine,
    pub copies: BTreeMap<Id, DriverCopy>,
    pub copies_made: Id,
    pub injections: Vec<Injection>,
    /// Whether each has caught a thread.
    pub holds: BTreeMap<String, bool>,
    pub missing: Vec<String>,
    pub calls: BTreeMap<&'static str, u64>,
    pub allows_copies: bool,
    pub fails_cut_offs: bool,
    pub is_cut: fn() -> bool,
    pub linger: fn(std::time::Duration),
}

/// What all copies of the driver share.
pub(crate) struct Machine {
    pub profile: Profile,
    pub devices: CUdevice,
    pub memory: usize,
    pub attributes: BTreeMap<u32, i32>,
    /// The attributes that the driver does not know.
    pub unknown_attributes: Vec<u32>,
    /// Bytes in use, by device and copy.
    pub used: BTreeMap<(CUdevice, Id), usize>,
    /// The device, copy and handle of every context.
    pub owners: Vec<(CUdevice, Id, Id)>,
    pub mps: crate::mps::Server,
    pub twins: BTreeMap<String, Arc<Twin>>,
    pub violations: Vec<String>,
    pub unavailable_for: u32,
    pub stores_garbage: bool,
    /// Whether handles and the addresses of variables come from the process, as libcuda's do.
    pub borrows_addresses: bool,
}

/// One loaded copy of the driver. Each numbers its addresses from the same start, so one that was
/// kept from an earlier copy names something else in the next.
#[derive(Default)]
pub(crate) struct DriverCopy {
    pub is_private: bool,
    pub is_started: bool,
    pub is_cut: bool,
    /// Threads in a call that blocks.
    pub waiting: usize,
    pub poison: Option<Code>,
    pub handles: Handles,
    pub contexts: BTreeMap<Id, Context>,
    /// The handle and the count of references, by device.
    pub primaries: BTreeMap<CUdevice, (Id, u32)>,
    pub threads: BTreeMap<u64, Thread>,
    pub memory: Memory,
    pub streams: BTreeMap<Id, Stream>,
    /// Everything else that has a handle, with the context that it dies with.
    pub things: BTreeMap<Id, (Option<Id>, Thing)>,
    pub reserved: BTreeMap<Id, usize>,
    /// The user objects that each graph or executable graph has, once for each reference.
    pub held_objects: BTreeMap<Id, Vec<Id>>,
    /// The default values of each graph's variables for conditions, which are numbered from 1.
    pub conditions: BTreeMap<Id, Vec<u32>>,
    /// Each multicast object that has been given a device, with the memory that is bound to it.
    pub teams: BTreeMap<Id, Option<Arc<File>>>,
    pub records_made: u64,
    pub log: String,
}

#[derive(Default)]
pub(crate) struct Thread {
    pub stack: Vec<Id>,
    pub capture_mode: u32,
}

#[derive(Default)]
pub(crate) struct Context {
    pub device: CUdevice,
    pub poison: Option<Code>,
    pub limits: BTreeMap<u32, usize>,
    pub cache_config: u32,
    pub peers: Vec<Id>,
    pub textures: BTreeMap<Id, relight_sys::drop_in_types::CUDA_RESOURCE_DESC>,
}

pub(crate) enum Thing {
    Event {
        /// The number of its latest record, until that has run.
        pending: Option<u64>,
        reached: Option<Instant>,
    },
    Module {
        image: Vec<u8>,
        globals: BTreeMap<String, (Id, usize)>,
        functions: BTreeMap<String, Id>,
    },
    Function {
        twin: Arc<Twin>,
        most_shared: u32,
        module: Id,
    },
    Library {
        image: Vec<u8>,
        kernels: BTreeMap<String, Id>,
        /// Its module in each context that has used it.
        modules: BTreeMap<Id, Id>,
    },
    Kernel {
        library: Id,
        name: String,
        most_shared: Option<i32>,
    },
    /// The handles of its nodes.
    Graph(Vec<Id>),
    Node(Node),
    /// What it runs, in order, each with the node that it came from.
    Executable(Vec<(Id, Operation)>),
    UserObject {
        data: usize,
        destructor: usize,
        references: u32,
    },
    Pool,
    /// Its address, and its extent with the width in bytes.
    Array(Id, [usize; 3]),
    /// The arrays that are its levels.
    Mipmap(Vec<Id>),
    /// A resource, a description or a green context, with its count of multiprocessors.
    Share(u32),
    /// The ordinary handle of this green context.
    Converted(Id),
    Allocation(Arc<File>, Arc<Charge>),
}

pub(crate) struct Node {
    pub operation: Operation,
    pub after: Vec<Id>,
    /// The addresses of a kernel's arguments, for a query to point to.
    pub pointers: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Stream {
    pub context: Id,
    /// Its green context, or zero.
    pub green: Id,
    pub queue: VecDeque<Operation>,
    pub capture: Option<Capture>,
    /// It runs on until it is empty.
    pub is_destroyed: bool,
}

/// A stream's part in a capture.
#[derive(Default)]
pub(crate) struct Capture {
    /// The stream that began it.
    pub origin: Id,
    /// What all of its streams have recorded, each with the indices of those that it follows. Only
    /// the origin has any.
    pub operations: Vec<(Operation, Vec<usize>)>,
    /// The operations that this stream's next one will follow.
    pub tail: Vec<usize>,
    /// The events that this stream has recorded, each with the tail at that time.
    pub events: BTreeMap<Id, Vec<usize>>,
    pub is_global: bool,
    pub is_spoilt: bool,
}

#[derive(Clone)]
pub(crate) enum Operation {
    Kernel(Launch),
    Copy {
        to: Id,
        from: Id,
        bytes: usize,
    },
    CopyRows {
        /// The first row's address, and the pitch.
        to: (Id, usize),
        from: (Id, usize),
        width: usize,
        height: usize,
    },
    Fill {
        to: Id,
        pattern: Vec<u8>,
        stride: usize,
        count: usize,
    },
    /// An event, and a number that no other record has, though the handle may be used again.
    Record(Id, u64),
    /// The record that was pending when the wait was queued.
    Await(Option<u64>),
    Free(Id),
    /// A graph's node that allocates this memory, or with no length frees it. It is there all along.
    GraphMemory(Id, Option<usize>),
    /// A graph's node that runs the body which this variable chooses.
    Conditional {
        variable: u64,
        is_switch: bool,
        bodies: Vec<Id>,
    },
    /// One that has a stream is told it, and a code.
    Callback {
        function: usize,
        data: usize,
        stream: Option<usize>,
    },
}

impl World {
    pub fn new(profile: Profile) -> World {
        let has_watchdog = matches!(profile, Profile::Watchdog { .. });
        let attributes = BTreeMap::from([
            (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
            (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024),
            (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024),
            (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64),
            (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, i32::MAX),
            (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535),
            (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535),
            (CU_DEVICE_ATTRIBUTE_MAX_PITCH, i32::MAX),
            (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 8),
            (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048),
            (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9),
            (CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1),
            (CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
            (CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, has_watchdog.into()),
        ]);
        World {
            machine: Machine {
                profile,
                devices: 1,
                memory: 16 << 30,
                attributes,
                unknown_attributes: Vec::new(),
                used: BTreeMap::new(),
                owners: Vec::new(),
                mps: Default::default(),
                twins: BTreeMap::new(),
                violations: Vec::new(),
                unavailable_for: 0,
                stores_garbage: false,
                borrows_addresses: false,
            },
            copies: BTreeMap::new(),
            copies_made: 0,
            injections: Vec::new(),
            holds: BTreeMap::new(),
            missing: profile.missing_functions().iter().map(|name| name.to_string()).collect(),
            calls: BTreeMap::new(),
            allows_copies: true,
            fails_cut_offs: false,
            is_cut: || false,
            linger: std::thread::sleep,
        }
    }

    /// Under MPS, passes each new fault on to every client of its GPU.
    pub fn spread_faults(&mut self) {
        for (device, code) in std::mem::take(&mut self.machine.mps.faults) {
            for &(_, id, _) in self.machine.owners.iter().filter(|owner| owner.0 == device) {
                self.machine.mps.struck.push((device, id));
                self.copies.entry(id).and_modify(|copy| {
                    copy.poison.get_or_insert(code);
                    copy.streams.values_mut().for_each(|stream| stream.queue.clear());
                });
            }
        }
    }

    /// Under MPS, a client that leaves while its kernel runs takes the others with it.
    fn disconnect(&mut self, id: Id) {
        if let Some(copy) = self.copies.get(&id).filter(|_| self.machine.has_mps()) {
            let running = copy.streams.values().filter(
                |it| matches!(it.queue.front(), Some(Operation::Kernel(it)) if it.started.is_some()),
            );
            let devices = running.filter_map(|stream| copy.contexts.get(&stream.context));
            self.machine.mps.faults.extend(devices.map(|it| (it.device, Code::LAUNCH_FAILED)));
            self.spread_faults();
        }
        self.machine.mps.struck.retain(|client| client.1 != id);
    }

    /// Ends the copy's work and takes back its share of the machine.
    pub fn cut_off(&mut self, id: Id) {
        self.disconnect(id);
        if let Some(copy) = self.copies.get_mut(&id) {
            let DriverCopy { is_private, is_started, waiting, handles, mut things, .. } =
                std::mem::take(copy);
            things.retain(|_, it| matches!(it.1, Thing::Library { .. } | Thing::Kernel { .. }));
            let rest = DriverCopy { is_cut: true, ..DriverCopy::default() };
            *copy = DriverCopy { is_private, is_started, waiting, handles, things, ..rest };
        }
        self.machine.used.retain(|&(_, copy), _| copy != id);
        self.machine.owners.retain(|&(_, copy, _)| copy != id);
    }
}

impl Machine {
    pub fn has_mps(&self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0
    }

    pub fn twin(
        &mut self,
        name: &str,
        parameters: &[usize],
        run: impl Fn(&mut Kernel<'_>) -> Result<Progress, Code> + Send + Sync + 'static,
    ) {
        let twin = Twin { parameters: parameters.into(), run: Box::new(run) };
        self.twins.insert(name.into(), Arc::new(twin));
    }

    pub fn attribute(&self, which: u32) -> i32 {
        self.attributes.get(&which).copied().unwrap_or(0)
    }

    pub fn free_on(&self, device: CUdevice) -> usize {
        let used: usize =
            self.used.range((device, 0)..=(device, Id::MAX)).map(|(_, bytes)| bytes).sum();
        self.memory.saturating_sub(used)
    }

    pub fn violation(&mut self, text: String) {
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "simulated driver: {text}");
        self.violations.push(text);
    }
}
