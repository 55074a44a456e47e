//! A kernel's own account of which chunks it has finished.

#[cfg(doc)]
use crate::Error;
use crate::{Context, DeviceBuffer, DurableHost, Result};

/// One durable marker for each chunk of a kernel's output. The kernel sets a marker after a fence
/// that follows the chunk's stores, so a marked chunk is whole even if the kernel is then killed.
///
/// `ptx/relight.cuh` and `ptx/cooperate.ptx` have the kernel's side.
#[derive(Clone, Debug)]
pub struct Commits(DurableHost<u32>);

impl Commits {
    /// Markers for `chunks` chunks, none of them set.
    ///
    /// # Errors
    /// As [`DurableHost::new`].
    pub fn new(chunks: usize) -> Result<Commits> {
        DurableHost::new(chunks).map(Commits)
    }

    /// The kernel's argument.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn attach(&self, context: &Context) -> Result<DeviceBuffer<u32>> {
        self.0.attach(context)
    }

    /// The chunks that are complete, in ascending order.
    pub fn completed(&self) -> Vec<usize> {
        (0..).zip(self.0.to_vec()).filter(|(_, marker)| *marker == 1).map(|(at, _)| at).collect()
    }

    /// Takes every marker back.
    pub fn clear(&self) {
        let _ = self.0.write(0, &vec![0; self.0.len()]);
    }

    /// The markers' memory, as for sharing it with a worker process.
    pub fn markers(&self) -> &DurableHost<u32> {
        &self.0
    }
}
