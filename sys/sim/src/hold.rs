//! Keeping the callers of a function inside the driver.

use crate::world::World;
use relight_sys::lock;
use std::sync::{Arc, Mutex};

/// Keeps callers of one function inside the driver until it is dropped.
#[must_use = "dropping it lets the callers go"]
pub struct Hold {
    world: Arc<Mutex<World>>,
    function: String,
}

impl Hold {
    pub(crate) fn new(world: &Arc<Mutex<World>>, function: &str) -> Hold {
        lock(world).holds.insert(function.into(), false);
        Hold { world: world.clone(), function: function.into() }
    }

    /// Whether a thread has been caught.
    pub fn has_caught(&self) -> bool {
        lock(&self.world).holds.get(&self.function) == Some(&true)
    }
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hold").field("function", &self.function).finish_non_exhaustive()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.world).holds.remove(&self.function);
    }
}
