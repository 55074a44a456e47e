//! Copies and fills: what each reads and writes.

use super::call::Call;
use super::{arrays, captures, queueing, waits};
use crate::carried::arrays::{Part, give_up};
use crate::carried::memory;
use crate::carried::memory::store::{self, ADDRESSES};
use crate::carried::variables::{copies, groups};
use crate::driver::types::*;
use crate::driver::{Outcome, api, contexts};
use crate::work::effect::{ANYWHERE, Effect, Stream};
use crate::work::tracker;
use relight::Code;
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
    reads.iter().for_each(note_read);
    queueing::queue(call, &Effect { reads, writes, ..Effect::on(call.stream(stream)) }).map(drop)
}

/// A variable may hold the address of code, which a recovery can move.
fn note_read(source: &Range<usize>) {
    if copies::are_in(source) {
        groups::lock().note_read(source);
    }
}

/// Notes memory that a copy uses, where the copy's effect does not name it.
fn note_source(call: &Call, source: Range<usize>) {
    note_read(&source);
    tracker::lock().note_use(call.local, &[source]);
}

/// Copies, each with its destination and its source.
fn queue_copies(
    call: &Call,
    stream: CUstream,
    copies: impl Iterator<Item = [Range<usize>; 2]>,
) -> Outcome {
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for [to, from] in copies.filter(|[to, _]| !to.is_empty()) {
        if is_on_device(to.start) {
            note_source(call, from);
            writes.push(to);
        } else {
            reads.push(from);
        }
    }
    queue(call, stream, &reads, &writes)
}

/// A copy to device memory, or a fill.
pub fn to_device(call: &Call, stream: CUstream, to: CUdeviceptr, bytes: usize) -> Outcome {
    queue(call, stream, &[], &[span(to, bytes)])
}

/// A copy to device memory that the driver can make as it stands.
pub fn within_devices(
    call: &Call,
    stream: CUstream,
    to: usize,
    from: usize,
    bytes: usize,
) -> Outcome {
    note_source(call, span(from, bytes));
    to_device(call, stream, to, bytes)
}

/// Without a stream, the call returns when the copy has finished.
pub fn to_host(call: &Call, stream: Option<CUstream>, from: CUdeviceptr, bytes: usize) -> Outcome {
    let reads = [span(from, bytes)];
    if stream.is_some() || bytes == 0 {
        return queue(call, stream.unwrap_or(0), &reads, &[]);
    }
    tracker::tell(call.local, queueing::question_of(call.stream(0), &reads))?;
    note_source(call, span(from, bytes));
    waits::finishing(call, call.stream(0))
}

/// The contexts of a copy's two addresses, if it is between GPUs without peer access. The driver's own
/// allocations allow that in any call, but mapped memory, which ours is, only in one that names both.
fn apart(stream: Stream, to: usize, from: usize) -> Option<[CUcontext; 2]> {
    let owners = store::spans_devices().then(|| memory::lock().chunks.owners_apart(to, from))?;
    owners.filter(|&[one, other]| {
        contexts::device_of(one) != contexts::device_of(other) && !captures::is_capturing(stream)
    })
}

/// Has `handle` deal with a call for which the driver gets `pass_on` instead.
fn instead(
    call: &Call,
    pass_on: &dyn Fn() -> Code,
    handle: impl FnOnce(&Call) -> Outcome,
) -> Outcome {
    handle(&Call::new(call.function, false, call.local, pass_on))
}

fn on_device(call: &Call, handle: CUstream, to: usize, from: usize, bytes: usize) -> Outcome {
    let stream = call.stream(handle);
    let Some([to_context, from_context]) = apart(stream, to, from) else {
        return within_devices(call, handle, to, from, bytes);
    };
    // SAFETY: this is the program's copy, and the contexts are alive while their memory is.
    let pass_on = || unsafe {
        api::cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream.handle)
    };
    instead(call, &pass_on, |call| within_devices(call, stream.handle, to, from, bytes))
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
        true => on_device(call, stream.unwrap_or(0), to, from, bytes),
        // Between two places on the host, the call need not wait for the stream.
        false => to_host(call, stream.or_else(|| (!is_on_device(from)).then_some(0)), from, bytes),
    }
}

pub fn in_2d(call: &Call, stream: CUstream, copy: CUDA_MEMCPY2D) -> Outcome {
    let [width, height] = copy.extent;
    let side = |Side2D { position: [x, y], memoryType, host, device, array, pitch }| Side3D {
        position: [x, y, 0, 0],
        memoryType,
        host,
        device,
        array,
        pitch,
        height: y.saturating_add(height),
        ..Side3D::default()
    };
    in_3d(
        call,
        stream,
        CUDA_MEMCPY3D { src: side(copy.src), dst: side(copy.dst), extent: [width, height, 1] },
    )
}

pub fn in_3d(call: &Call, handle: CUstream, mut copy: CUDA_MEMCPY3D) -> Outcome {
    if copy.dst.memoryType == CU_MEMORYTYPE_ARRAY {
        let [x, y, z, _] = copy.dst.position;
        let part = Part { start: [x, y, z], extent: copy.extent };
        return arrays::write(call, handle, copy.dst.array, part);
    }
    let [to, mut from] = [&copy.dst, &copy.src].map(|side| reach(side, copy.extent));
    if copy.src.memoryType == CU_MEMORYTYPE_ARRAY {
        from = span(copy.src.array, 1);
    }
    let stream = call.stream(handle);
    let Some(owners) = apart(stream, to.start, from.start) else {
        return queue_copies(call, handle, [[to, from]].into_iter());
    };
    for (side, context) in [&mut copy.dst, &mut copy.src].into_iter().zip(owners) {
        (side.memoryType, side.reserved) = (CU_MEMORYTYPE_DEVICE, context);
    }
    // SAFETY: this is the program's copy, and the contexts are alive while their memory is.
    let pass_on = || unsafe { api::cuMemcpy3DPeerAsync((&copy).pass(), stream.handle) };
    instead(call, &pass_on, |call| queue_copies(call, stream.handle, [[to, from]].into_iter()))
}

/// Makes the copies of a batch one at a time. Their sources may be used again once this returns, as
/// the strictest kind of batch promises.
fn singly(call: &Call, stream: Stream, copies: impl Iterator<Item = CUDA_MEMCPY3D>) -> Outcome {
    let mut reads_host = false;
    for copy in copies {
        reads_host |= !is_on_device(copy.src.device);
        // SAFETY: this is one of the program's copies.
        let pass_on = || unsafe { api::cuMemcpy3DAsync_v2((&copy).pass(), stream.handle) };
        instead(call, &pass_on, |call| in_3d(call, stream.handle, copy))?;
    }
    // SAFETY: the stream is the program's.
    let wait = || unsafe { api::cuStreamSynchronize(stream.handle) };
    if reads_host { instead(call, &wait, |call| waits::finishing(call, stream)) } else { Ok(()) }
}

/// A batch of copies between pointers.
fn together(
    call: &Call,
    handle: CUstream,
    copies: impl Iterator<Item = CUDA_MEMCPY3D> + Clone,
) -> Outcome {
    let stream = call.stream(handle);
    if copies.clone().any(|it| apart(stream, it.dst.device, it.src.device).is_some()) {
        return singly(call, stream, copies);
    }
    queue_copies(
        call,
        handle,
        copies.map(|it| [&it.dst, &it.src].map(|side| reach(side, it.extent))),
    )
}

fn side_at(device: usize, pitch: usize, height: usize) -> Side3D {
    Side3D { memoryType: CU_MEMORYTYPE_UNIFIED, device, pitch, height, ..Side3D::default() }
}

pub fn batch(
    call: &Call,
    stream: CUstream,
    to: &[usize],
    from: &[usize],
    bytes: &[usize],
) -> Outcome {
    let copy = |((&to, &from), &bytes)| CUDA_MEMCPY3D {
        src: side_at(from, bytes, 1),
        dst: side_at(to, bytes, 1),
        extent: [bytes, 1, 1],
    };
    together(call, stream, to.iter().zip(from).zip(bytes).map(copy))
}

pub fn batch_in_3d(call: &Call, stream: CUstream, copies: &[CUDA_MEMCPY3D_BATCH_OP]) -> Outcome {
    // With an array on one side, lengths count its elements, whose size the call does not say.
    if copies.iter().any(|it| [it.src.type_, it.dst.type_] != [CU_MEMCPY_OPERAND_TYPE_POINTER; 2]) {
        let written = copies.iter().filter(|it| it.dst.type_ != CU_MEMCPY_OPERAND_TYPE_POINTER);
        written
            .for_each(|it| give_up(it.dst.ptr, "an array that a batch has written", call.name()));
        return unseen(call, stream);
    }
    let side = |it: CUmemcpy3DOperand, [width, height, _]: [usize; 3]| {
        side_at(it.ptr, it.rowLength.max(width), it.layerHeight.max(height))
    };
    let copy = |it: &CUDA_MEMCPY3D_BATCH_OP| CUDA_MEMCPY3D {
        src: side(it.src, it.extent),
        dst: side(it.dst, it.extent),
        extent: it.extent,
    };
    together(call, stream, copies.iter().map(copy))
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
