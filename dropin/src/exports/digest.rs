//! Digests of device memory, taken on the GPU so that checking a model takes milliseconds.

use crate::driver::types::{Argument, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, In, Pointer};
use crate::driver::{Outcome, contexts};
use crate::work::captures;
use relight::Code;
use relight::dropin::internal;
use relight_sys::restart::heap;
use std::collections::BTreeMap;
use std::ffi::CString;

const WORD: usize = size_of::<u64>();
const THREADS: usize = 256;
const WORDS_PER_THREAD: usize = 16;
const MOST_BLOCKS: usize = 1024;

#[repr(C)]
pub struct Range {
    address: usize,
    bytes: usize,
    digest: u64,
}

/// Stores the digest of each range that is not empty. The thread must be inside the gate.
pub fn fill_in(ranges: &mut [Range]) -> Outcome {
    if captures::count() > 0 {
        return Err(Code::STREAM_CAPTURE_UNSUPPORTED.into());
    }
    heap::set_tag(heap::NO_TAG);
    let _alive = contexts::LIVES.read();
    let mut by_context = BTreeMap::<_, Vec<_>>::new();
    for range in ranges.iter_mut().filter(|range| range.bytes > 0) {
        by_context.entry(context_for(range)?).or_default().push(range);
    }
    // SAFETY: no context can be destroyed meanwhile.
    by_context.into_iter().try_for_each(|(context, mut ranges)| unsafe {
        contexts::within(context, || with_kernel(&mut ranges))
    })
}

/// A context on the device that holds the range. A range whose ends the driver does not know is
/// refused, since reading it would be a fault.
fn context_for(range: &Range) -> Outcome<usize> {
    let last = range.address.checked_add(range.bytes - 1).ok_or(Code::INVALID_VALUE)?;
    let mut device = 0i32;
    for address in [last, range.address] {
        // SAFETY: this attribute is an integer.
        unsafe {
            cu!(cuPointerGetAttribute(&mut device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
        }?;
    }
    let found = contexts::all().into_iter().find(|&it| contexts::device_of(it) == Some(device));
    found.ok_or(Code::INVALID_CONTEXT.into())
}

/// The module and its memory last only for this call, so a recovery need not know of them.
fn with_kernel(ranges: &mut [&mut Range]) -> Outcome {
    let ptx = CString::new(internal::DIGEST).unwrap_or_default();
    let (mut module, mut kernel, mut totals) = (0usize, 0usize, 0usize);
    // SAFETY: the pointers are to live values, and the totals have room for each range.
    unsafe {
        cu!(cuModuleLoadData(&mut module, ptx.as_c_str()))?;
        let outcome = cu!(cuModuleGetFunction(&mut kernel, module, c"relight_digest"))
            .and_then(|()| cu!(cuMemAlloc_v2(&mut totals, ranges.len() * WORD)))
            .and_then(|()| run(kernel, totals, ranges).and(cu!(cuMemFree_v2(totals))));
        outcome.and(cu!(cuModuleUnload(module)))
    }
}

/// # Safety
/// `kernel` must be the digest's, and `totals` have a word of device memory for each range.
unsafe fn run(kernel: usize, totals: usize, ranges: &mut [&mut Range]) -> Outcome {
    let mut digests = vec![0u64; ranges.len()];
    // SAFETY: passed on to the caller. The kernel has five words as parameters.
    unsafe {
        cu!(cuMemsetD8Async(totals, 0, digests.len() * WORD, 0))?;
        for (at, range) in ranges.iter().enumerate() {
            let [start, count, head, tail] = as_words(range);
            let arguments = [totals + at * WORD, start, count, head, tail];
            let list: [Pointer; 5] = arguments.each_ref().map(Argument::pass);
            let blocks = count.div_ceil(THREADS * WORDS_PER_THREAD).min(MOST_BLOCKS);
            cu!(cuLaunchKernel(
                kernel,
                blocks as u32,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                0,
                &list[..],
                In::NULL
            ))?;
        }
        cu!(cuMemcpyDtoH_v2(&mut digests[..], totals, ranges.len() * WORD))?;
    }
    ranges.iter_mut().zip(digests).for_each(|(range, digest)| range.digest = digest);
    Ok(())
}

/// The aligned words that cover the range: their address, their count, and masks for the bytes of
/// the first and of the last that belong to it.
fn as_words(range: &Range) -> [usize; 4] {
    let (before, end) = (range.address % WORD, range.address + range.bytes);
    let after = end.next_multiple_of(WORD) - end;
    let count = (before + range.bytes + after) / WORD;
    [range.address - before, count, usize::MAX << (8 * before), usize::MAX >> (8 * after)]
}
