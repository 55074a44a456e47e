//! Making, writing and destroying arrays.

use super::call::Call;
use super::objects::{self, Make};
use super::{captures, losses, memory, queueing};
use crate::carried::arrays::{self, Part};
use crate::carried::record::{Kind, Life, Remake};
use crate::carried::textures;
use crate::driver::Outcome;
use crate::driver::types::*;
use crate::work::effect::Effect;

/// Records the array that a call makes, and returns its handle unless it is not carried.
fn note_made(
    call: &Call,
    made: Out<Pointer>,
    description: &CUDA_ARRAY3D_DESCRIPTOR,
    make: impl Make,
) -> Outcome<Option<usize>> {
    let obstacle = match arrays::extent_of(description, 0) {
        None => Some("a sparse array, or one of a special format"),
        Some(_) => {
            memory::kept_in(call.context()).is_none().then_some("an array, for want of kept memory")
        }
    };
    if let Some(what) = obstacle {
        return losses::make_handle(call, what, made.cast()).map(|()| None);
    }
    call.forward()?;
    let (handle, recipe) = (made.read()?.0, call.recipe(0, move |made, _| make(made)));
    objects::note_made(call, recipe, handle, Kind::Array, Life::Context);
    Ok(Some(handle))
}

pub fn create(
    call: &Call,
    made: Out<Pointer>,
    description: CUDA_ARRAY3D_DESCRIPTOR,
    make: impl Make,
) -> Outcome {
    let handle = note_made(call, made, &description, make)?;
    handle.inspect(|&handle| arrays::add(handle, call.context(), &description));
    Ok(())
}

pub fn create_mipmap(
    call: &Call,
    made: Out<Pointer>,
    description: CUDA_ARRAY3D_DESCRIPTOR,
    make: impl Make,
) -> Outcome {
    let handle = note_made(call, made, &description, make)?;
    handle.inspect(|&handle| arrays::add_mipmap(handle, call.context(), description));
    Ok(())
}

/// A call that gives one level of a mipmap, which is an array that can be written.
pub fn find_level(
    call: &Call,
    found: Out<Pointer>,
    mipmap: usize,
    level: u32,
    find: impl Remake,
) -> Outcome {
    call.forward()?;
    let handle = found.read()?.0;
    if arrays::add_level(handle, mipmap, level) {
        objects::note_found(call, handle, Kind::Detail, Life::Context, || {
            call.recipe(mipmap, find)
        });
    }
    Ok(())
}

pub fn create_in_2d(
    call: &Call,
    made: Out<Pointer>,
    CUDA_ARRAY_DESCRIPTOR { Width, Height, Format, NumChannels }: CUDA_ARRAY_DESCRIPTOR,
    make: impl Make,
) -> Outcome {
    let in_3d = CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth: 0, Format, NumChannels, Flags: 0 };
    create(call, made, in_3d, make)
}

/// Destroys an array or a mipmap.
pub fn destroy(call: &Call, array: CUarray) -> Outcome {
    // They are forgotten first, since another thread may be given the handle at once.
    let parts = arrays::remove_levels(array).into_iter().chain([array]);
    let mirrors: Vec<_> =
        parts.inspect(|&it| textures::forget_array(it)).filter_map(arrays::remove).collect();
    let outcome = objects::destroy(call, array);
    mirrors.into_iter().for_each(|mirror| memory::free_taken(call, mirror));
    outcome
}

/// A call through which an array can be written without its mirror.
pub fn expose(call: &Call, array: CUarray, what: &'static str) -> Outcome {
    call.forward().map(|()| arrays::give_up(array, what, call.name()))
}

pub const WRITTEN_BY_KERNELS: &str = "an array that kernels may have written through a surface";

pub fn create_surface(call: &Call, made: Out<usize>, resource: CUDA_RESOURCE_DESC) -> Outcome {
    losses::make(call, "a surface", made, losses::surface, Life::Context)?;
    arrays::give_up(resource.res[0], WRITTEN_BY_KERNELS, call.name());
    Ok(())
}

/// A copy into `part` of an array.
pub fn write(call: &Call, stream: CUstream, array: CUarray, part: Part) -> Outcome {
    let stream = call.stream(stream);
    if captures::is_capturing(stream) {
        return expose(call, array, "an array that a graph writes");
    }
    let both = || {
        call.forward()?;
        // SAFETY: the stream is the call's, and is not capturing.
        unsafe { arrays::mirror(array, part, stream.handle, call.name()) }
    };
    // An array has no addresses, so its handle stands for it.
    let effect = Effect { writes: &[span(array, 1)], ..Effect::on(stream) };
    queueing::queue_by(call, &effect, both).map(drop)
}

/// A copy of plain bytes into an array.
pub fn write_bytes(
    call: &Call,
    stream: CUstream,
    array: Pointer,
    offset: usize,
    bytes: usize,
) -> Outcome {
    write(call, stream, array.0, Part { start: [offset, 0, 0], extent: [bytes, 1, 1] })
}
