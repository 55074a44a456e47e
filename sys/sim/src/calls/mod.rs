//! The driver's functions.
//!
//! Every `unsafe` block in this module uses a pointer that the caller passed, and holds for one
//! reason: the caller must pass what the real function requires.
#![allow(non_snake_case, clippy::too_many_arguments, clippy::undocumented_unsafe_blocks)]

mod arrays;
mod capture;
mod conditions;
mod context;
mod device;
mod graph;
mod green;
mod library;
mod memory;
mod module;
mod multicast;
mod occupancy;
mod pointers;
mod settings;
mod stream;
mod textures;
mod unsimulated;
mod user_objects;
mod virtual_memory;

use crate::handles::Id;
use crate::world::{DriverCopy, Machine, Thing, Thread};
use relight_sys::Code;
use relight_sys::types::*;
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Not a real code: the call must wait, and will be made again.
pub(crate) const BLOCKED: Code = Code(u32::MAX);

/// The calls about libraries that the real driver answers after a fault, and after a cut-off.
pub(crate) const NEED_NO_DEVICE: [&str; 4] =
    ["cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetAttribute", "cuKernelSetAttribute"];

type Outcome<T = ()> = Result<T, Code>;

/// Where a function puts a result.
pub(crate) trait Out<T> {
    /// # Safety
    /// The pointer must be null or writable.
    unsafe fn put(self, value: T) -> Outcome;
}

impl<T> Out<T> for *mut T {
    unsafe fn put(self, value: T) -> Outcome {
        // SAFETY: passed on to the caller.
        (!self.is_null()).then(|| unsafe { self.write_unaligned(value) }).ok_or(Code::INVALID_VALUE)
    }
}

/// One call, in one copy.
pub(crate) struct Call<'a> {
    pub machine: &'a mut Machine,
    pub copy: &'a mut DriverCopy,
    id: Id,
    function: &'static str,
}

fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Relaxed));
    }
    NUMBER.get()
}

impl<'a> Call<'a> {
    pub fn new(
        machine: &'a mut Machine,
        copy: &'a mut DriverCopy,
        id: Id,
        function: &'static str,
    ) -> Self {
        Call { machine, copy, id, function }
    }

    pub fn run(&mut self, work: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let needs_no_start = ["cuInit", "cuDriverGetVersion", "cuLogsDumpToMemory"];
        if !self.copy.is_started && !needs_no_start.contains(&self.function) {
            return Err(Code::NOT_INITIALIZED);
        }
        work(self)
    }

    pub fn log(&mut self, line: &str) {
        if self.copy.log.len() < 20_000 {
            self.copy.log += &format!("[simulated] {line}\n");
        }
    }

    /// Records what a real driver would not have survived.
    pub fn misuse(&mut self, what: &str) -> Code {
        self.machine.violation(format!("{}: {what}", self.function));
        Code::INVALID_HANDLE
    }

    fn thread(&mut self) -> &mut Thread {
        self.copy.threads.entry(this_thread()).or_default()
    }

    /// The current context, poisoned or not.
    fn bound(&mut self) -> Outcome<Id> {
        let id = *self.thread().stack.last().ok_or(Code::INVALID_CONTEXT)?;
        let id = if self.green_of(id).is_some() { self.primary(0).0 } else { id };
        self.copy.contexts.contains_key(&id).then_some(id).ok_or(Code::CONTEXT_IS_DESTROYED)
    }

    /// The current context, if it works.
    fn context(&mut self) -> Outcome<Id> {
        let id = self.bound()?;
        self.copy.poison.or(self.copy.contexts[&id].poison).map_or(Ok(id), Err)
    }

    /// For a call that needs no context: the current one, if there is one, must work.
    fn any_context(&mut self) -> Outcome<Option<Id>> {
        match self.bound() {
            Ok(_) => self.context().map(Some),
            Err(_) => self.copy.poison.map_or(Ok(None), Err),
        }
    }

    fn device(&mut self) -> Outcome<CUdevice> {
        let id = self.context()?;
        Ok(self.copy.contexts[&id].device)
    }

    /// Blocks until nothing runs in `context`.
    fn await_idle(&mut self, context: Id) -> Outcome {
        self.advance();
        let mut streams = self.copy.streams.values().filter(|stream| stream.context == context);
        if streams.all(|stream| stream.queue.is_empty()) { Ok(()) } else { Err(BLOCKED) }
    }

    /// The current context, once it is idle and if it still works.
    fn idle_context(&mut self) -> Outcome<Id> {
        let context = self.context()?;
        self.await_idle(context)?;
        self.context()
    }

    /// A call like this one spoils any capture in global mode, unless the thread has opted out.
    fn disturb_captures(&mut self) -> Outcome {
        if self.thread().capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED {
            return Ok(());
        }
        let captures = self.copy.streams.values_mut().filter_map(|stream| stream.capture.as_mut());
        let spoilt = captures.filter(|it| it.is_global).map(|it| it.is_spoilt = true).count();
        if spoilt == 0 { Ok(()) } else { Err(Code::STREAM_CAPTURE_UNSUPPORTED) }
    }

    fn new_handle(&mut self) -> Id {
        let handles = &mut self.copy.handles;
        if self.machine.borrows_addresses { handles.next_block() } else { handles.next_number() }
    }

    /// Frees the handles of all that has gone with something else.
    fn sweep_handles(&mut self) {
        let DriverCopy { handles, things, streams, primaries, .. } = self.copy;
        let is_primary = |id: &Id| primaries.values().any(|primary| primary.0 == *id);
        handles.retain(|id| things.contains_key(id) || streams.contains_key(id) || is_primary(id));
    }

    fn add(&mut self, context: Option<Id>, thing: Thing) -> Id {
        let id = self.new_handle();
        self.copy.things.insert(id, (context, thing));
        id
    }

    /// Looks a handle up, in a context that works. `pick` says whether it is of the right kind.
    fn thing<'s, T>(
        &'s mut self,
        id: Id,
        pick: impl FnOnce(&'s mut Thing) -> Option<T>,
    ) -> Outcome<T> {
        let current = match self.copy.things.get(&id) {
            _ if NEED_NO_DEVICE.contains(&self.function) => None,
            Some((None, _)) => self.any_context()?,
            _ => Some(self.context()?),
        };
        let found = self.copy.things.get_mut(&id);
        let is_foreign = found.as_ref().is_some_and(|(it, _)| it.is_some() && *it != current);
        // The real driver checks the context of a launch, and may not survive any other mix-up.
        if is_foreign && self.function.contains("Launch") {
            return Err(Code::INVALID_HANDLE);
        }
        let found = found.filter(|_| !is_foreign);
        found.and_then(|(_, thing)| pick(thing)).ok_or_else(|| {
            self.machine
                .violation(format!("{}: handle {id:#x} is stale or foreign", self.function));
            Code::INVALID_HANDLE
        })
    }

    fn remove(&mut self, id: Id, is_kind: impl FnOnce(&Thing) -> bool) -> Outcome<Thing> {
        self.thing(id, |thing| is_kind(thing).then_some(()))?;
        self.copy.handles.free(id);
        self.copy.things.remove(&id).map(|(_, thing)| thing).ok_or(Code::INVALID_HANDLE)
    }

    fn charge(&mut self, device: CUdevice, bytes: usize) -> Outcome {
        if bytes > self.machine.free_on(device) {
            return Err(Code::OUT_OF_MEMORY);
        }
        *self.machine.used.entry((device, self.id)).or_default() += bytes;
        Ok(())
    }

    fn refund(&mut self, device: CUdevice, bytes: usize) {
        self.machine.used.entry((device, self.id)).and_modify(|used| *used -= bytes);
    }
}
