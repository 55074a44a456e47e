//! Kept memory: device memory that outlives the driver, because it is virtual memory at our own
//! addresses whose descriptors we hold, and pinned memory that is our own pages.
//!
//! - `messages` pass descriptors on.
//! - `holder` keeps descriptors outside the process's table.
//! - `store` has the addresses and the physical memory.
//! - `chunks` serves allocations, and `pools` puts stream order on top of that.
//! - `multicast` is what is bound to a multicast object.
//! - `mapped` is the virtual memory that the program manages itself.
//! - `stand_ins` maps something where memory has been freed.

#[allow(unsafe_code)]
pub mod chunks;
#[allow(unsafe_code)]
mod holder;
#[allow(unsafe_code)]
pub mod mapped;
pub mod messages;
#[allow(unsafe_code)]
pub mod multicast;
#[allow(unsafe_code)]
pub mod pools;
#[allow(unsafe_code)]
mod stand_ins;
#[allow(unsafe_code)]
pub mod store;

use super::kind::{Carried, Keep};
use super::record::Loss;
use super::replay::Replay;
use crate::driver::Outcome;
use crate::driver::types::CUcontext;
use crate::locks::{Guard, Lock, Rank};
use relight::Inventory;
use stand_ins::StandIns;
use std::ops::Range;

#[derive(Default)]
pub struct Memory {
    pub store: store::Store,
    pub chunks: chunks::Chunks,
    pub pools: pools::Pools,
    pub mapped: mapped::Mapped,
}

/// Nothing that waits for the GPU may be called while this is held.
pub fn lock() -> Guard<Memory> {
    static MEMORY: Lock<Memory> = Lock::new(Rank::Memory);
    MEMORY.lock()
}

/// Maps something wherever `ranges` name memory of `context` that has been freed.
pub fn stand_in_for(context: CUcontext, ranges: &[Range<usize>]) -> Outcome<StandIns> {
    let Memory { store, chunks, mapped, .. } = &mut *lock();
    StandIns::new(store, chunks, mapped, context, ranges)
}

pub struct KeptMemory;

impl Carried for KeptMemory {
    fn step(&self) -> Option<&'static str> {
        Some("memory")
    }

    fn not_carried(&self) -> Vec<Loss> {
        let loss = Loss { what: "a mapping of memory that is not carried", call: "cuMemMap" };
        vec![loss; lock().mapped.foreign()]
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {
        let Memory { store, chunks, pools, mapped } = &mut *lock();
        store.note_restart();
        pools.note_restart(chunks);
        mapped.note_restart();
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        let Memory { store, chunks, mapped, .. } = &mut *lock();
        if replay.is_right() {
            store.restore()?;
            chunks.restore(store)?;
            mapped.restore(store)?;
        }
        Ok(())
    }

    fn accept_losses(&self) {
        lock().mapped.lost = 0;
    }

    fn forget_context(&self, context: CUcontext) {
        let Memory { store, chunks, .. } = &mut *lock();
        chunks.forget_context(store, context);
    }

    fn count(&self, inventory: &mut Inventory) {
        let Memory { chunks, mapped, .. } = &*lock();
        chunks.count_in(inventory);
        inventory.device_bytes += mapped.bytes() as u64;
    }
}
