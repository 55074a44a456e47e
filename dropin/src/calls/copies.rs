//! Copies and fills: what each reads and writes.

use super::call::Call;
use super::{captures, queueing, waits};
use crate::carried::memory;
use crate::carried::memory::store::{self, ADDRESSES};
use crate::driver::types::*;
use crate::driver::{Outcome, api, contexts};
use crate::work::effect::{ANYWHERE, Effect};
use crate::work::tracker;
use relight_sys::types::{CU_MEMORYTYPE_DEVICE, Side2D};
use std::ops::Range;

fn is_on_device(address: usize) -> bool {
    let kind = || api::pointer_attributes([CU_POINTER_ATTRIBUTE_MEMORY_TYPE], address).ok();
    ADDRESSES.contains(&address) || kind() == Some([CU_MEMORYTYPE_DEVICE as usize])
}

fn queue(
    call: &Call,
    stream: CUstream,
    reads: &[Range<usize>],
    writes: &[Range<usize>],
) -> Outcome {
    queueing::queue(call, &Effect { reads, writes, ..Effect::on(call.stream(stream)) }).map(drop)
}

/// Copies, each with its destination and its source. A side that is an array has no addresses.
fn queue_copies(
    call: &Call,
    stream: CUstream,
    copies: impl Iterator<Item = [Range<usize>; 2]>,
) -> Outcome {
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for [to, from] in copies.filter(|[to, _]| !to.is_empty()) {
        if is_on_device(to.start) { writes.push(to) } else { reads.push(from) }
    }
    queue(call, stream, &reads, &writes)
}

/// A copy to device memory, or a fill.
pub fn to_device(call: &Call, stream: CUstream, to: CUdeviceptr, bytes: usize) -> Outcome {
    queue(call, stream, &[], &[span(to, bytes)])
}

/// Without a stream, the call returns when the copy has finished.
pub fn to_host(call: &Call, stream: Option<CUstream>, from: CUdeviceptr, bytes: usize) -> Outcome {
    let reads = [span(from, bytes)];
    if stream.is_some() || bytes == 0 {
        return queue(call, stream.unwrap_or(0), &reads, &[]);
    }
    tracker::tell(call.local, queueing::question_of(call.stream(0), &reads))?;
    waits::finishing(call, call.stream(0))
}

/// A copy that may be between two GPUs without peer access. The driver's own allocations allow that,
/// but mapped memory, which ours is, only in a call that names both contexts.
fn across(call: &Call, handle: CUstream, to: usize, from: usize, bytes: usize) -> Outcome {
    let owners = memory::lock().chunks.owners_apart(to, from);
    let stream = call.stream(handle);
    let is_needed = |[one, other]: &[CUcontext; 2]| {
        contexts::device_of(*one) != contexts::device_of(*other) && !captures::is_capturing(stream)
    };
    let Some([to_context, from_context]) = owners.filter(is_needed) else {
        return to_device(call, handle, to, bytes);
    };
    // SAFETY: this is the program's copy, and the contexts are alive while their memory is.
    let pass_on = || unsafe {
        api::cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream.handle)
    };
    to_device(&Call::new(call.function, false, call.local, &pass_on), stream.handle, to, bytes)
}

/// A copy whose addresses tell its direction.
pub fn linear(
    call: &Call,
    stream: Option<CUstream>,
    to: CUdeviceptr,
    from: CUdeviceptr,
    bytes: usize,
) -> Outcome {
    match is_on_device(to) {
        true if store::spans_devices() => across(call, stream.unwrap_or(0), to, from, bytes),
        true => to_device(call, stream.unwrap_or(0), to, bytes),
        // Between two places on the host, the call need not wait for the stream.
        false => to_host(call, stream.or_else(|| (!is_on_device(from)).then_some(0)), from, bytes),
    }
}

pub fn in_2d(call: &Call, stream: CUstream, copy: CUDA_MEMCPY2D) -> Outcome {
    let side = |Side2D { position: [x, y], memoryType, host, device, pitch, .. }| Side3D {
        position: [x, y, 0, 0],
        memoryType,
        host,
        device,
        pitch,
        ..Side3D::default()
    };
    let [width, height] = copy.extent;
    in_3d(
        call,
        stream,
        CUDA_MEMCPY3D { src: side(copy.src), dst: side(copy.dst), extent: [width, height, 1] },
    )
}

pub fn in_3d(call: &Call, stream: CUstream, copy: CUDA_MEMCPY3D) -> Outcome {
    queue_copies(
        call,
        stream,
        [[&copy.dst, &copy.src].map(|side| reach(side, copy.extent))].into_iter(),
    )
}

pub fn batch(
    call: &Call,
    stream: CUstream,
    to: &[usize],
    from: &[usize],
    bytes: &[usize],
) -> Outcome {
    let copies = to.iter().zip(from).zip(bytes);
    queue_copies(
        call,
        stream,
        copies.map(|((&to, &from), &bytes)| [span(to, bytes), span(from, bytes)]),
    )
}

pub fn batch_in_3d(call: &Call, stream: CUstream, copies: &[CUDA_MEMCPY3D_BATCH_OP]) -> Outcome {
    // With an array on one side, lengths count its elements, whose size the call does not say.
    if copies.iter().any(|it| [it.src.type_, it.dst.type_] != [CU_MEMCPY_OPERAND_TYPE_POINTER; 2]) {
        return unseen(call, stream);
    }
    let side = |it: CUmemcpy3DOperand, extent @ [width, height, _]: [usize; 3]| {
        let (pitch, height) = (it.rowLength.max(width), it.layerHeight.max(height));
        reach(&Side3D { device: it.ptr, pitch, height, ..Side3D::default() }, extent)
    };
    queue_copies(
        call,
        stream,
        copies.iter().map(|it| [side(it.dst, it.extent), side(it.src, it.extent)]),
    )
}

/// A fill of `height` rows, each of `width` values of `bytes` bytes.
pub fn fill_rows(
    call: &Call,
    stream: CUstream,
    to: CUdeviceptr,
    pitch: usize,
    [width, height]: [usize; 2],
    bytes: usize,
) -> Outcome {
    queue(call, stream, &[], &[rows(to, pitch, width.saturating_mul(bytes), height)])
}

/// A value that a stream writes, by which anybody can tell how far it has got.
pub fn signal(call: &Call, stream: CUstream, to: CUdeviceptr, bytes: usize) -> Outcome {
    queue(call, stream, ANYWHERE, &[span(to, bytes)])
}

/// Work that may read or write anything.
pub fn unseen(call: &Call, stream: CUstream) -> Outcome {
    queue(call, stream, ANYWHERE, ANYWHERE)
}
