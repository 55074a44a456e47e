//! Making and destroying texture objects.

use super::call::Call;
use super::{losses, objects};
use crate::carried::arrays;
use crate::carried::record::{self, Key, Life};
use crate::carried::textures::{self, Texture};
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};

pub fn create(
    call: &Call,
    made: Out<usize>,
    resource: In<CUDA_RESOURCE_DESC>,
    sampling: In<CUDA_TEXTURE_DESC>,
    view: In<CUDA_RESOURCE_VIEW_DESC>,
) -> Outcome {
    let context = call.context();
    let texture =
        Texture { resource: resource.read()?, sampling: sampling.read()?, view: view.read().ok() };
    let is_carried = texture.array().map_or(texture.memory().is_some(), arrays::is_carried);
    if !is_carried || contexts::device_of(context).is_none() {
        let what = "a texture over something that is not carried";
        return losses::make(call, what, made, losses::texture, Life::Context);
    }
    call.forward()?;
    // A texture that a recovery has lost may have had this number.
    record::lock().strike_key(Key::Texture(made.read()?, context));
    textures::lock().insert((context, made.read()?), texture);
    Ok(())
}

pub fn destroy(call: &Call, number: usize) -> Outcome {
    let context = call.local.context();
    textures::lock().remove(&(context, number));
    objects::release(call, Key::Texture(number, context))
}
