//! What precise mode keeps of each launch.

use super::launcher::Origin;
use crate::carried::parameters::Passed;
use crate::driver::types::CUlaunchConfig;
use crate::gate::threads::Parameters;
use relight::dropin::Shape;
use relight_sys::types::{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_COOPERATIVE};

/// What a kernel is given.
#[derive(Clone, Default)]
pub struct Inputs {
    pub shape: Option<Shape>,
    /// The buffer of its arguments, and where each lies in that.
    arguments: Option<(Vec<u8>, Parameters)>,
}

impl Inputs {
    /// # Safety
    /// These must be valid arguments for a kernel of this layout.
    pub unsafe fn copy(shape: Option<Shape>, passed: Passed, layout: Option<Parameters>) -> Inputs {
        let arguments = layout.map(|layout| {
            let mut buffer = vec![0; layout.iter().map(|it| it.end).max().unwrap_or(0)];
            // SAFETY: passed on to the caller.
            for (value, place) in unsafe { passed.each(&layout) }.zip(layout.iter()) {
                buffer[place.start..][..value.len()].copy_from_slice(value);
            }
            (buffer, layout)
        });
        Inputs { shape, arguments }
    }

    pub fn are_same(&self, other: &Inputs) -> bool {
        let sizes = |inputs: &Inputs| inputs.shape.map(|it| (it.grid, it.block));
        self.arguments == other.arguments
            && sizes(self).zip(sizes(other)).is_none_or(|(a, b)| a == b)
    }

    /// Each argument's bytes, if they are known.
    pub fn arguments(&self) -> Option<Vec<&[u8]>> {
        let (buffer, layout) = self.arguments.as_ref()?;
        Some(layout.iter().map(|place| &buffer[place.clone()]).collect())
    }
}

pub struct KernelLaunch {
    pub origin: Origin,
    pub inputs: Inputs,
}

/// # Safety
/// The configuration must have the attributes that it counts.
pub unsafe fn shape_of(config: &CUlaunchConfig) -> Shape {
    let mut shape = Shape::new(config.gridDim, config.blockDim, config.sharedMemBytes);
    for at in (0..config.numAttrs as usize).filter(|_| !config.attrs.is_null()) {
        // SAFETY: passed on to the caller.
        let attribute = unsafe { config.attrs.add(at).read_unaligned() };
        let [x, y, z, ..] = attribute.value.0;
        match attribute.id {
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE => shape.cooperative = x != 0,
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION if x != 0 => shape.cluster = Some([x, y, z]),
            _ => {}
        }
    }
    shape
}
