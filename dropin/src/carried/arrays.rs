//! The bytes of arrays. An array's memory cannot be kept, so each copy into one is followed by a
//! second, of the same part, to a *mirror* in kept memory. The record makes the array again, and this
//! fills it from its mirror. An array that is written in any other way is given up. Each level of a
//! mipmap is such an array.

use super::kind::{Carried, Keep};
use super::memory::chunks::{Allocation, Owner};
use super::memory::{self, Memory};
use super::record::{self, Key, Loss};
use super::replay::{Replay, Stage};
use super::tools;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts, state};
use crate::locks::{Lock, Rank};
use relight::{Class, Code, Inventory};
use relight_sys::hash::{WordMap, WordSet};
use relight_sys::types::CU_MEMORYTYPE_DEVICE;

/// A part of an array: where it begins, and its extent. Widths are in bytes.
#[derive(Clone, Copy)]
pub struct Part {
    pub start: [usize; 3],
    pub extent: [usize; 3],
}

#[derive(Clone, Copy)]
struct Array {
    context: CUcontext,
    extent: [usize; 3],
    /// Zero until the first copy into the array.
    mirror: usize,
}

static ARRAYS: Lock<WordMap<CUarray, Array>> = Lock::new(Rank::Arrays);

struct Mipmap {
    context: CUcontext,
    description: CUDA_ARRAY3D_DESCRIPTOR,
    /// Those that the program has asked for.
    levels: WordSet<CUarray>,
}

static MIPMAPS: Lock<WordMap<usize, Mipmap>> = Lock::new(Rank::Leaf);

/// The extent of one level of an array whose bytes can be copied as plain rows.
pub fn extent_of(description: &CUDA_ARRAY3D_DESCRIPTOR, level: u32) -> Option<[usize; 3]> {
    const PLAIN: u32 = CUDA_ARRAY3D_LAYERED
        | CUDA_ARRAY3D_SURFACE_LDST
        | CUDA_ARRAY3D_CUBEMAP
        | CUDA_ARRAY3D_TEXTURE_GATHER;
    let channel = match description.Format {
        CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 => 1,
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 2,
        CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => 4,
        _ => return None,
    };
    let shrunk = |length: usize| length.unbounded_shr(level).max(1);
    let row = shrunk(description.Width).checked_mul(channel * description.NumChannels as usize)?;
    // Every level has all the layers, or all the faces of a cube.
    let has_layers = description.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) != 0;
    let depth = if has_layers { description.Depth } else { shrunk(description.Depth) };
    (description.Flags & !PLAIN == 0).then_some([row, shrunk(description.Height), depth])
}

pub fn add(handle: CUarray, context: CUcontext, description: &CUDA_ARRAY3D_DESCRIPTOR) {
    let array = extent_of(description, 0).map(|extent| Array { context, extent, mirror: 0 });
    ARRAYS.lock().extend(array.map(|array| (handle, array)));
}

pub fn add_mipmap(handle: usize, context: CUcontext, description: CUDA_ARRAY3D_DESCRIPTOR) {
    MIPMAPS.lock().insert(handle, Mipmap { context, description, levels: WordSet::default() });
}

/// Returns false if the mipmap is not carried.
pub fn add_level(handle: CUarray, mipmap: usize, level: u32) -> bool {
    let array = MIPMAPS.lock().get_mut(&mipmap).and_then(|mipmap| {
        mipmap.levels.insert(handle);
        let extent = extent_of(&mipmap.description, level)?;
        Some(Array { context: mipmap.context, extent, mirror: 0 })
    });
    array.map(|array| _ = ARRAYS.lock().entry(handle).or_insert(array)).is_some()
}

/// Forgets `handle` if it is a mipmap, and returns its levels, which are still to be removed.
pub fn remove_levels(handle: usize) -> WordSet<CUarray> {
    MIPMAPS.lock().remove(&handle).map(|mipmap| mipmap.levels).unwrap_or_default()
}

/// Forgets an array, and returns its mirror, which the caller must free.
pub fn remove(handle: CUarray) -> Option<Allocation> {
    let array = ARRAYS.lock().remove(&handle)?;
    memory::lock().chunks.remove(array.mirror)
}

pub fn is_carried(handle: CUarray) -> bool {
    let record = record::lock();
    record.find(Key::Handle(handle)).is_some_and(|id| record.is_carried(id))
}

/// Notes that `call` lets the array be written without its mirror.
pub fn give_up(handle: CUarray, what: &'static str, call: &'static str) {
    record::lock().give_up(Key::Handle(handle), Loss { what, call });
}

impl Array {
    /// The two sides of a copy between the array and its mirror that begins at `start`.
    fn sides(&self, array: CUarray, [x, y, z]: [usize; 3]) -> [Side3D; 2] {
        let (at, [pitch, height, _]) =
            (Side3D { position: [x, y, z, 0], ..Side3D::default() }, self.extent);
        [
            Side3D { memoryType: CU_MEMORYTYPE_ARRAY, array, ..at },
            Side3D { memoryType: CU_MEMORYTYPE_DEVICE, device: self.mirror, pitch, height, ..at },
        ]
    }

    fn make_mirror(&mut self) -> Outcome {
        let Memory { store, chunks, .. } = &mut *memory::lock();
        let device = contexts::device_of(self.context).and_then(|it| store.device(it));
        let (owner, bytes) = (Owner::Copies(self.context), self.extent.iter().product());
        self.mirror = chunks.allocate(store, owner, device.ok_or(Code::NOT_SUPPORTED)?, bytes)?;
        Ok(())
    }
}

fn is_no_fault(code: Code) -> bool {
    matches!(code.class(), Class::CallerMistake | Class::Retryable)
        || [Code::NOT_SUPPORTED, Code::OPERATING_SYSTEM].contains(&code)
}

/// Queues the copy of a `part` that `call` has just written, and fails only for a fault.
///
/// # Safety
/// The stream must be the call's, and must not be capturing.
pub unsafe fn mirror(handle: CUarray, part: Part, stream: CUstream, call: &'static str) -> Outcome {
    let mut arrays = ARRAYS.lock();
    let Some(array) = arrays.get_mut(&handle).filter(|_| is_carried(handle)) else { return Ok(()) };
    let made = if array.mirror == 0 { array.make_mirror() } else { Ok(()) };
    let fits = (0..3).all(|axis| part.start[axis] + part.extent[axis] <= array.extent[axis]);
    // A copy of plain bytes may run over the end of a row.
    let Part { start, extent } =
        if fits { part } else { Part { start: [0; 3], extent: array.extent } };
    let [src, dst] = array.sides(handle, start);
    drop(arrays);
    // SAFETY: passed on to the caller, and the part lies within both sides.
    let copy = |()| unsafe { cu!(cuMemcpy3DAsync_v2(&CUDA_MEMCPY3D { src, dst, extent }, stream)) };
    match made.and_then(copy) {
        Err(failure) if !state::is_down() && is_no_fault(failure.code) => {
            give_up(handle, "an array of which no copy could be kept", call);
            Ok(())
        }
        outcome => outcome,
    }
}

pub struct ArrayBytes;

impl Carried for ArrayBytes {
    fn step(&self) -> Option<&'static str> {
        let has_arrays = !ARRAYS.lock().is_empty();
        (has_arrays || !MIPMAPS.lock().is_empty()).then_some("arrays")
    }

    // The record answers for the arrays themselves.

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {}

    fn accept_losses(&self) {}

    fn count(&self, _: &mut Inventory) {}

    fn bring_back(&self, replay: &Replay) -> Outcome {
        replay.stage(Stage::Arrays)?;
        let written: Vec<_> = ARRAYS.lock().iter().map(|(&handle, &it)| (handle, it)).collect();
        for (handle, array) in written.into_iter().filter(|it| it.1.mirror != 0) {
            if !replay.has_brought_back(handle) {
                continue;
            }
            let ([dst, src], extent) = (array.sides(handle, [0; 3]), array.extent);
            // SAFETY: the context, the array and its mirror are back, and the stream is ours.
            let filled = unsafe {
                contexts::within(array.context, || {
                    let stream = tools::stream(array.context)?;
                    cu!(cuMemcpy3DAsync_v2(&CUDA_MEMCPY3D { src, dst, extent }, stream))?;
                    cu!(cuStreamSynchronize(stream))
                })
            };
            match filled {
                Err(failure) if replay.may_lose && failure.code.class() == Class::CallerMistake => {
                    give_up(handle, "an array that the driver would not fill", "cuMemcpy3DAsync_v2")
                }
                filled => filled?,
            }
        }
        Ok(())
    }

    fn forget_context(&self, context: CUcontext) {
        ARRAYS.lock().retain(|_, array| array.context != context);
        MIPMAPS.lock().retain(|_, mipmap| mipmap.context != context);
    }
}
