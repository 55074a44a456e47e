//! Contexts, owned and primary, and each thread's stack of them.

use super::{BLOCKED, Call, Out, Outcome};
use crate::handles::Id;
use crate::profile::Profile;
use crate::world::{Context, Stream};
use relight_sys::Code;
use relight_sys::types::*;
use std::ffi::{c_int, c_uint};

const CONTEXT_BYTES: usize = 64 << 20;

impl Call<'_> {
    fn open(&mut self, id: Id, device: CUdevice) -> Outcome {
        self.check_device(device)?;
        self.copy.poison.map_or(Ok(()), Err)?;
        self.machine.mps.admit(device)?;
        if let Profile::Watchdog { code, .. } = self.machine.profile
            && self.machine.unavailable_for > 0
        {
            self.machine.unavailable_for -= 1;
            return Err(code);
        }
        match self.machine.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) as u32 {
            CU_COMPUTEMODE_PROHIBITED => return Err(Code::UNKNOWN),
            CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                if !self.machine.has_mps()
                    && self.machine.owners.iter().any(|it| it.0 == device) =>
            {
                return Err(Code::DEVICE_UNAVAILABLE);
            }
            _ => {}
        }
        self.charge(device, CONTEXT_BYTES)?;
        self.machine.owners.push((device, self.id, id));
        self.copy.contexts.insert(id, Context { device, ..Context::default() });
        // The default stream has its context's number.
        self.copy.streams.insert(id, Stream { context: id, ..Stream::default() });
        Ok(())
    }

    fn close(&mut self, id: Id) -> Outcome {
        self.await_idle(id)?;
        let Some(context) = self.copy.contexts.remove(&id) else { return Ok(()) };
        let regions =
            self.copy.memory.regions.iter().filter(|(_, region)| region.context == Some(id));
        let left: Vec<Id> = regions.map(|(&address, _)| address).collect();
        let is_old = self.machine.profile == Profile::OldDriver;
        if is_old
            && context.poison.is_some()
            && left.iter().any(|&at| self.is_allocation(at) && !self.is_global(at))
        {
            self.copy.poison = Some(Code::UNKNOWN);
        }
        left.into_iter().for_each(|address| self.release_region(address));
        self.copy.streams.retain(|_, stream| stream.context != id);
        self.copy.things.retain(|_, (owner, _)| *owner != Some(id));
        self.machine.owners.retain(|it| *it != (context.device, self.id, id));
        self.refund(context.device, CONTEXT_BYTES);
        self.sweep_handles();
        Ok(())
    }

    /// A primary context can be made current even while it is reset.
    pub(super) fn check_context(&mut self, id: Id) -> Outcome {
        let is_green = self.green_of(id).is_some();
        if self.copy.contexts.contains_key(&id) || self.is_primary(id) || is_green {
            return Ok(());
        }
        self.misuse("the context is stale");
        Err(Code::INVALID_CONTEXT)
    }

    fn is_primary(&self, id: Id) -> bool {
        self.copy.primaries.values().any(|primary| primary.0 == id)
    }

    /// The handle of a device's primary context, and its count of references.
    pub(super) fn primary(&mut self, device: CUdevice) -> (Id, u32) {
        self.copy.primaries.get(&device).copied().unwrap_or_else(|| {
            let primary = (self.new_handle(), 0);
            self.copy.primaries.insert(device, primary);
            primary
        })
    }

    pub(super) fn current(&mut self) -> Outcome<&mut Context> {
        let id = self.context()?;
        self.copy.contexts.get_mut(&id).ok_or(Code::INVALID_CONTEXT)
    }

    pub fn cuCtxEnablePeerAccess(&mut self, peer: Id, _: c_uint) -> Outcome {
        self.check_context(peer)?;
        let peers = &mut self.current()?.peers;
        (!peers.contains(&peer)).then(|| peers.push(peer)).ok_or(Code::PEER_ACCESS_ALREADY_ENABLED)
    }

    pub unsafe fn cuCtxCreate_v2(
        &mut self,
        context: *mut CUcontext,
        _: c_uint,
        device: CUdevice,
    ) -> Outcome {
        let id = self.new_handle();
        self.open(id, device)?;
        self.thread().stack.push(id);
        unsafe { context.put(id as _) }
    }

    pub fn cuCtxDestroy_v2(&mut self, context: CUcontext) -> Outcome {
        let id = context as Id;
        self.check_context(id)?;
        if self.is_primary(id) {
            return Err(self.misuse("a primary context cannot be destroyed"));
        }
        self.close(id)?;
        self.thread().stack.pop_if(|top| *top == id);
        Ok(())
    }

    pub unsafe fn cuDevicePrimaryCtxRetain(
        &mut self,
        context: *mut CUcontext,
        device: CUdevice,
    ) -> Outcome {
        self.copy.poison.map_or(Ok(()), Err)?;
        let (id, count) = self.primary(device);
        if !self.copy.contexts.contains_key(&id) {
            self.open(id, device)?;
        }
        self.copy.primaries.insert(device, (id, count + 1));
        unsafe { context.put(id as _) }
    }

    pub fn cuDevicePrimaryCtxRelease_v2(&mut self, device: CUdevice) -> Outcome {
        let Some(&(id, count @ 1..)) = self.copy.primaries.get(&device) else {
            self.misuse("the primary context was not retained");
            return Err(Code::INVALID_CONTEXT);
        };
        if count == 1 {
            self.close(id)?;
        }
        self.copy.primaries.insert(device, (id, count - 1));
        Ok(())
    }

    pub fn cuDevicePrimaryCtxReset_v2(&mut self, device: CUdevice) -> Outcome {
        self.check_device(device)?;
        self.copy.primaries.get(&device).copied().map_or(Ok(()), |(id, _)| self.close(id))
    }

    pub unsafe fn cuCtxGetCurrent(&mut self, context: *mut CUcontext) -> Outcome {
        unsafe { context.put(self.thread().stack.last().copied().unwrap_or(0) as _) }
    }

    pub fn cuCtxSetCurrent(&mut self, context: CUcontext) -> Outcome {
        if !context.is_null() {
            self.check_context(context as Id)?;
        }
        let stack = &mut self.thread().stack;
        stack.pop();
        stack.extend(Some(context as Id).filter(|&id| id != 0));
        Ok(())
    }

    pub fn cuCtxPushCurrent_v2(&mut self, context: CUcontext) -> Outcome {
        self.check_context(context as Id)?;
        self.thread().stack.push(context as Id);
        Ok(())
    }

    pub unsafe fn cuCtxPopCurrent_v2(&mut self, context: *mut CUcontext) -> Outcome {
        let id = self.thread().stack.pop().ok_or(Code::INVALID_CONTEXT)?;
        unsafe { context.put(id as _) }.or(Ok(()))
    }

    pub unsafe fn cuCtxGetDevice(&mut self, device: *mut CUdevice) -> Outcome {
        let id = self.bound()?;
        unsafe { device.put(self.copy.contexts[&id].device) }
    }

    pub fn cuCtxSynchronize(&mut self) -> Outcome {
        let id = self.context()?;
        let streams = self.copy.streams.values_mut().filter(|stream| stream.context == id);
        if streams.filter_map(|it| it.capture.as_mut()).map(|it| it.is_spoilt = true).count() > 0 {
            return Err(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        match self.current_green() {
            0 => self.idle_context().map(drop),
            green => {
                self.advance();
                self.context()?;
                let mut its = self.copy.streams.values().filter(|stream| stream.green == green);
                its.all(|stream| stream.queue.is_empty()).then_some(()).ok_or(BLOCKED)
            }
        }
    }

    pub unsafe fn cuCtxGetStreamPriorityRange(
        &mut self,
        least: *mut c_int,
        greatest: *mut c_int,
    ) -> Outcome {
        self.context()?;
        unsafe { least.put(0).and(greatest.put(-5)) }
    }

    pub unsafe fn cuThreadExchangeStreamCaptureMode(&mut self, mode: *mut c_uint) -> Outcome {
        std::mem::swap(unsafe { &mut *mode }, &mut self.thread().capture_mode);
        Ok(())
    }
}
