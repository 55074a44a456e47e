//! Texture objects. Each has the lowest number that was free in its context, and programs store
//! those anywhere. So they are made again in order, with stand-ins in the gaps.

use super::kind::{Carried, Keep};
use super::memory;
use super::record::{self, Key, Loss};
use super::replay::{Replay, Stage};
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::locks::{Guard, Lock, Rank};
use relight::Inventory;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub struct Texture {
    pub resource: CUDA_RESOURCE_DESC,
    pub sampling: CUDA_TEXTURE_DESC,
    pub view: Option<CUDA_RESOURCE_VIEW_DESC>,
}

/// By context and number.
pub fn lock() -> Guard<BTreeMap<(CUcontext, usize), Texture>> {
    static TEXTURES: Lock<BTreeMap<(CUcontext, usize), Texture>> = Lock::new(Rank::Leaf);
    TEXTURES.lock()
}

impl Texture {
    /// The memory that it reads, unless that is an array.
    pub fn memory(&self) -> Option<std::ops::Range<usize>> {
        let [start, _format, width, height, pitch, ..] = self.resource.res;
        match self.resource.resType {
            CU_RESOURCE_TYPE_LINEAR => Some(span(start, width)),
            CU_RESOURCE_TYPE_PITCH2D => Some(span(start, pitch.saturating_mul(height))),
            _ => None,
        }
    }

    /// The array or the mipmap that it reads.
    pub fn array(&self) -> Option<CUarray> {
        let kinds = [CU_RESOURCE_TYPE_ARRAY, CU_RESOURCE_TYPE_MIPMAPPED_ARRAY];
        kinds.contains(&self.resource.resType).then_some(self.resource.res[0])
    }

    /// Holds the number of a texture whose array is gone. The program may only destroy it.
    fn make_stand_in_as(number: usize, gaps: &mut Vec<usize>) -> Outcome<bool> {
        let (mut array, mut resource) = (Pointer(0), CUDA_RESOURCE_DESC::default());
        let description = CUDA_ARRAY3D_DESCRIPTOR {
            Width: 1,
            Format: CU_AD_FORMAT_FLOAT,
            NumChannels: 1,
            ..Default::default()
        };
        // SAFETY: the pointers are to live values, and the array is ours.
        unsafe {
            cu!(cuArray3DCreate_v2(&mut array, &description))?;
            (resource.resType, resource.res[0]) = (CU_RESOURCE_TYPE_ARRAY, array.0);
            let texture = Texture { resource, sampling: Default::default(), view: None };
            let made = texture.make_as(number, gaps);
            cu!(cuArrayDestroy(array)).and(made)
        }
    }

    /// Makes it until it has `number`, and adds the others to the `gaps`. Returns false if that
    /// number is taken.
    fn make_as(&self, number: usize, gaps: &mut Vec<usize>) -> Outcome<bool> {
        loop {
            let mut made = 0usize;
            let view: In<CUDA_RESOURCE_VIEW_DESC> =
                self.view.as_ref().map_or(In::NULL, Argument::pass);
            // SAFETY: the pointers are to live values.
            unsafe { cu!(cuTexObjectCreate(&mut made, &self.resource, &self.sampling, view)) }?;
            if made == number {
                return Ok(true);
            }
            gaps.push(made);
            if made > number {
                return Ok(false);
            }
        }
    }
}

/// Notes that an array is being destroyed, though textures may still be over it.
pub fn forget_array(array: CUarray) {
    lock()
        .values_mut()
        .filter(|it| it.array() == Some(array))
        .for_each(|it| it.resource.res[0] = 0);
}

/// Has the recovery refuse, unless the replay may lose things.
fn lose(context: CUcontext, number: usize, replay: &Replay) {
    let loss =
        Loss { what: "a texture that did not get its number back", call: "cuTexObjectCreate" };
    if replay.may_lose {
        lock().remove(&(context, number));
        record::lock().add_loss(loss, Key::Texture(number, context), context);
    } else {
        replay.note(|findings| findings.lost.push(loss));
    }
}

fn bring_back_in(context: CUcontext, replay: &Replay) -> Outcome {
    let its: Vec<_> =
        lock().range((context, 0)..(context + 1, 0)).map(|(key, it)| (key.1, *it)).collect();
    // A program may free memory before it destroys a texture over that.
    let named: Vec<_> = its.iter().filter_map(|it| it.1.memory()).collect();
    let (_stand_ins, mut gaps) = (memory::stand_in_for(context, &named)?, Vec::new());
    // SAFETY: the context is back, and the stand-ins are ours.
    unsafe {
        contexts::within(context, || {
            for &(number, texture) in &its {
                let is_back = match texture.array() {
                    Some(array) if !replay.has_brought_back(array) => {
                        Texture::make_stand_in_as(number, &mut gaps)
                    }
                    _ => texture.make_as(number, &mut gaps),
                };
                if !is_back? {
                    lose(context, number, replay);
                }
            }
            gaps.iter().try_for_each(|&gap| cu!(cuTexObjectDestroy(gap)))
        })
    }
}

pub struct Textures;

impl Carried for Textures {
    fn step(&self) -> Option<&'static str> {
        (!lock().is_empty()).then_some("textures")
    }

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {}

    fn bring_back(&self, replay: &Replay) -> Outcome {
        replay.stage(Stage::Arrays)?;
        contexts::all()
            .into_iter()
            .filter(|_| replay.is_right())
            .try_for_each(|it| bring_back_in(it, replay))
    }

    fn accept_losses(&self) {}

    fn forget_context(&self, context: CUcontext) {
        lock().retain(|key, _| key.0 != context);
    }

    fn count(&self, inventory: &mut Inventory) {
        let count = lock().len();
        inventory.objects.extend((count > 0).then(|| ("texture".into(), count)));
    }
}
