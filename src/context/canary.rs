//! relight's own stream in each context, and the known-answer kernel that runs on it.

use super::gate::{buffer_id, is_ready};
use super::generation::{Generation, Raw};
use super::object::Object;
use super::pages;
use crate::{Cause, Deadline, Error, Fault, Result};
use memmap2::MmapRaw;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

const PTX: &str = concat!(include_str!("../../ptx/canary.ptx"), "\0");
const THREADS: u32 = 256;

/// Enough blocks that an idle GPU's scheduler puts some on every multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// Made in advance, so that a probe allocates and loads nothing. The ledger owns all of it.
pub(crate) struct Service {
    /// Non-blocking, and of the highest priority.
    stream: Raw<CUstream_st>,
    canary: Raw<CUfunc_st>,
    trap: Raw<CUfunc_st>,
    blocks: u32,
    answers: u64,
    /// Weak, so that a stale handle does not keep the pages mapped.
    readback: Mutex<std::sync::Weak<MmapRaw>>,
}

fn mix(mut x: u32) -> u32 {
    x = x.wrapping_mul(0x9E37_79B1);
    x ^= x >> 15;
    x = x.wrapping_mul(0x85EB_CA77);
    x ^ x >> 13
}

impl Generation {
    pub(super) fn open_service(&self) -> Result<()> {
        let blocks = self.device.multiprocessors.clamp(1, 1 << 16) * BLOCKS_PER_MULTIPROCESSOR;
        let bytes = blocks as usize * size_of::<[u32; 2]>();
        let pages = Arc::new(pages::anonymous(bytes)?);
        let (mut stream, mut module, mut answers) = (null_mut(), null_mut(), 0);
        let (mut canary, mut trap, mut least, mut greatest) = (null_mut(), null_mut(), 0, 0);
        // SAFETY: each pointer is to a live value, the PTX ends in NUL, and the ledger keeps
        // the pages mapped while they are registered.
        self.call(|api| unsafe {
            api.cuMemAlloc_v2(&mut answers, bytes)?;
            self.ledger.insert(Object::Memory { address: answers, bytes });
            if self.is_held_by_others() {
                let _ = self.sentinel.set((answers, buffer_id(api, answers)?));
            }
            api.cuCtxGetStreamPriorityRange(&mut least, &mut greatest)?;
            api.cuStreamCreateWithPriority(&mut stream, CU_STREAM_NON_BLOCKING, greatest)?;
            self.ledger.insert(Object::Stream(Raw(stream)));
            api.cuMemHostRegister_v2(pages.as_mut_ptr().cast(), bytes, 0)?;
            self.ledger.insert(Object::Pinned { pages: pages.clone(), _keepsake: None });
            api.cuModuleLoadDataEx(&mut module, PTX.as_ptr().cast(), 0, null_mut(), null_mut())?;
            self.ledger.insert(Object::Module(Raw(module)));
            api.cuModuleGetFunction(&mut canary, module, c"relight_canary".as_ptr())?;
            api.cuModuleGetFunction(&mut trap, module, c"relight_trap".as_ptr())
        })?;
        let (stream, canary, trap) = (Raw(stream), Raw(canary), Raw(trap));
        let readback = Mutex::new(Arc::downgrade(&pages));
        let _ = self.service.set(Service { stream, canary, trap, blocks, answers, readback });
        Ok(())
    }

    fn service(&self) -> Result<&Service> {
        self.check()?;
        self.service.get().ok_or(Error::Stale { fault: None })
    }

    /// Asks the driver whether the context has faulted.
    #[track_caller]
    pub fn query_service(&self) -> Result<()> {
        let service = self.service()?;
        self.call(|api| service.is_idle(api)).map(drop)
    }

    /// Runs the canary, and returns how many multiprocessors took part. A wrong answer loses
    /// the context. A missed deadline stops nothing.
    #[track_caller]
    pub fn canary(&self) -> Result<u32> {
        let service = self.service()?;
        let readback = Deadline::current().lock(&service.readback)?;
        let pages = readback.upgrade().ok_or_else(|| Error::Stale { fault: self.fault() })?;
        let Service { stream, canary, blocks, answers, .. } = *service;
        let nonce = RandomState::new().hash_one(self.number) as u32;
        // SAFETY: the arguments match the kernel, which writes two words for each block. Both
        // buffers have room for that, and the lock keeps other readers from the pages.
        self.call(|api| unsafe {
            let (mut out, mut nonce) = (answers, nonce);
            let mut list = [(&raw mut out).cast(), (&raw mut nonce).cast()];
            let list = list.as_mut_ptr();
            api.cuLaunchKernel(
                canary.0,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream.0,
                list,
                null_mut(),
            )?;
            api.cuMemcpyDtoHAsync_v2(pages.as_mut_ptr().cast(), answers, pages.len(), stream.0)
        })?;
        self.poll(|api| service.is_idle(api))?;
        // SAFETY: the stream is idle, and the pages are aligned and hold this many pairs.
        let results: &[[u32; 2]] =
            unsafe { std::slice::from_raw_parts(pages.as_ptr().cast(), blocks as usize) };
        let sum = (0..THREADS).map(|at| mix(nonce.wrapping_add(at))).fold(0, u32::wrapping_add);
        let expected = (0..blocks).map(|block| mix(sum.wrapping_add(block)));
        if expected.eq(results.iter().map(|[value, _]| *value)) {
            return Ok(results.iter().map(|[_, sm]| sm).collect::<BTreeSet<_>>().len() as u32);
        }
        drop(readback);
        let wrong = Fault::new(Cause::WrongAnswer, None, "the canary", Location::caller());
        let (fault, is_first) = self.latch(wrong);
        if is_first {
            self.announce(&fault);
        }
        Err(Error::Lost(fault))
    }

    #[track_caller]
    pub(super) fn launch_trap(&self) -> Result<()> {
        let service = self.service()?;
        let (trap, stream) = (service.trap, service.stream);
        // SAFETY: the kernel takes no arguments and touches no memory.
        self.call(|api| unsafe {
            api.cuLaunchKernel(trap.0, 1, 1, 1, 1, 1, 1, 0, stream.0, null_mut(), null_mut())
        })?;
        self.poll(|api| service.is_idle(api))
    }
}

impl Service {
    pub(super) fn is_idle(&self, api: &Api) -> Result<bool, CallError> {
        // SAFETY: an `Api` is only to be had inside the gate, where the stream is alive.
        is_ready(unsafe { api.cuStreamQuery(self.stream.0) })
    }
}
