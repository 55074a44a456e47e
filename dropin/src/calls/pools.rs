//! Memory pools and stream-ordered allocation.

use super::call::Call;
use super::{captures, losses, memory as allocations, objects};
use crate::carried::memory::chunks::{Owner, PoolId};
use crate::carried::memory::{self, store};
use crate::carried::record::{self, Key, Kind, Life};
use crate::driver::types::*;
use crate::driver::{Function, Outcome};
use crate::work::effect::Stream;
use crate::work::tracker;
use relight::Code;
use relight_sys::types::{
    CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
};

/// Where a pool's memory is, and of which kind.
#[derive(Clone, Copy)]
pub struct Place {
    pub location: CUmemLocation,
    pub kind: u32,
}

impl Place {
    /// A device's ordinary memory.
    pub fn of(device: CUdevice) -> Place {
        Place { location: store::read_write(device).location, kind: CU_MEM_ALLOCATION_TYPE_PINNED }
    }

    /// The device, if this is its ordinary memory.
    fn device(self) -> Option<CUdevice> {
        let is_ordinary = (self.location.type_, self.kind)
            == (CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_ALLOCATION_TYPE_PINNED);
        is_ordinary.then_some(self.location.id)
    }
}

fn id_of(pool: CUmemoryPool) -> Option<PoolId> {
    memory::lock().pools.by_handle.get(&pool).copied()
}

pub fn create(call: &Call, made: Out<CUmemoryPool>, properties: CUmemPoolProps) -> Outcome {
    // Its only pointer is for Windows.
    let CUmemPoolProps { allocType, handleTypes, location, reserved, .. } = properties;
    objects::make(call, made, Kind::Pool, move |made| {
        let properties =
            CUmemPoolProps { allocType, handleTypes, location, reserved, ..Default::default() };
        // SAFETY: the pointers are to live values.
        unsafe { cu!(cuMemPoolCreate(made, &properties)) }
    })?;
    // A pool that other processes can reach, or that has a special use, is left to the driver.
    let [limit, usage, ..] = reserved;
    let is_plain = handleTypes == 0 && usage as u16 == 0;
    if let Some(device) = (Place { location, kind: allocType }).device().filter(|_| is_plain) {
        memory::lock().pools.add(made.read()?, device, limit as usize);
    }
    Ok(())
}

pub fn destroy(call: &Call, pool: CUmemoryPool) -> Outcome {
    let id = id_of(pool);
    if matches!(id, Some(PoolId::Default(_))) {
        return Err(Code::INVALID_VALUE.into());
    }
    objects::destroy(call, pool)?;
    let memory = &mut *memory::lock();
    // Another thread may have been given the same handle since.
    if memory.pools.by_handle.get(&pool).copied() == id {
        memory.pools.destroy(&mut memory.store, &mut memory.chunks, pool);
    }
    Ok(())
}

/// A call that gives a default pool or a current one. One that the record does not know is a
/// default pool.
pub fn find(
    call: &Call,
    found: Out<CUmemoryPool>,
    place: Place,
    find: impl Fn(Out<CUmemoryPool>, In<CUmemLocation>) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward()?;
    let recipe = || call.recipe(0, move |found, _| find(found, (&place.location).pass()));
    let pool = found.read()?;
    let is_new = objects::note_found(call, pool, Kind::Pool, Life::Process, recipe).is_some();
    memory::lock()
        .pools
        .by_handle
        .extend(place.device().filter(|_| is_new).map(|it| (pool, PoolId::Default(it))));
    Ok(())
}

pub fn make_current(
    call: &Call,
    pool: CUmemoryPool,
    place: Place,
    set: impl Fn(In<CUmemLocation>, CUmemoryPool) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward()?;
    let Place { location, kind } = place;
    let key =
        Key::Setting(Function::cuMemSetMemPool, location.id as usize, 0, [location.type_, kind]);
    objects::note_keyed(call, key, Kind::Detail, Life::Process, pool, move |_, pool| {
        set((&location).pass(), pool)
    });
    memory::lock().pools.current.extend(place.device().zip(Some(pool)));
    Ok(())
}

/// # Safety
/// `value` must be the call's.
pub unsafe fn set_attribute(
    call: &Call,
    handle: CUmemoryPool,
    which: u32,
    value: Pointer,
) -> Outcome {
    call.forward()?;
    // SAFETY: the attributes before the threshold are 32 bits wide, and the others 64.
    let value = unsafe {
        match which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD {
            true => value.to::<u32>().read()? as usize,
            false => value.to().read()?,
        }
    };
    // SAFETY: the pool is back, and a narrow value is the low half of the word.
    let set = move |_, pool| unsafe { cu!(cuMemPoolSetAttribute(pool, which, &value)) };
    objects::note_setting(call, call.recipe(handle, set), Life::Process, [which, 0]);
    let (id, mut memory) = (id_of(handle), memory::lock());
    match (which, id.and_then(|id| memory.pools.get(id))) {
        (CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, Some(pool)) => pool.release_threshold = value,
        (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, Some(pool)) => {
            pool.reserved.highest = pool.reserved.now
        }
        (CU_MEMPOOL_ATTR_USED_MEM_HIGH, Some(pool)) => pool.used.highest = pool.used.now,
        _ => {}
    }
    Ok(())
}

/// # Safety
/// `value` must be the call's.
pub unsafe fn get_attribute(
    call: &Call,
    handle: CUmemoryPool,
    which: u32,
    value: Pointer,
) -> Outcome {
    call.forward()?;
    let (id, mut memory) = (id_of(handle), memory::lock());
    // A pool that has never been asked for kept memory speaks for itself.
    let pool = id.and_then(|id| memory.pools.get(id)).filter(|_| memory::pools::are_used());
    let ours = match (which, pool) {
        (CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, Some(pool)) => pool.reserved.now,
        (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, Some(pool)) => pool.reserved.highest,
        (CU_MEMPOOL_ATTR_USED_MEM_CURRENT, Some(pool)) => pool.used.now,
        (CU_MEMPOOL_ATTR_USED_MEM_HIGH, Some(pool)) => pool.used.highest,
        _ => return Ok(()),
    };
    // SAFETY: these attributes are 64 bits wide.
    unsafe { value.to() }.write(ours)
}

pub fn set_access(call: &Call, handle: CUmemoryPool, changes: &[CUmemAccessDesc]) -> Outcome {
    call.forward()?;
    for &change in changes {
        // SAFETY: the pool is back, and the pointer is to one live value.
        let set = move |_, pool| unsafe { cu!(cuMemPoolSetAccess(pool, &change, 1)) };
        let which = [change.location.type_, change.location.id as u32];
        objects::note_setting(call, call.recipe(handle, set), Life::Process, which);
    }
    let Some(id) = id_of(handle) else { return Ok(()) };
    let mut memory = memory::lock();
    if let Some(pool) = memory.pools.get(id) {
        store::update_access(&mut pool.access, changes);
    }
    memory.chunks.set_access(Owner::Pool(id), changes)
}

pub fn trim(call: &Call, pool: CUmemoryPool, kept: usize) -> Outcome {
    call.forward_release()?;
    if let Some(id) = id_of(pool) {
        let memory = &mut *memory::lock();
        memory.pools.trim(&mut memory.store, &mut memory.chunks, Some(id), kept);
    }
    Ok(())
}

fn context_of(call: &Call, stream: Stream) -> CUcontext {
    let made_in = || record::lock().get(Key::Handle(stream.handle)).map_or(0, |it| it.context);
    if stream.is_default() { call.context() } else { made_in() }
}

/// Without a `pool`, the memory comes from the device's current one.
pub fn allocate(
    call: &Call,
    made: Out<CUdeviceptr>,
    bytes: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
) -> Outcome {
    let stream = call.stream(stream);
    // In a capture the memory is the graph's.
    if bytes == 0 || made.is_null() || captures::is_capturing(stream) {
        return call.forward();
    }
    let context = context_of(call, stream);
    let id = allocations::kept_in(context).and_then(|device| {
        pool.map_or_else(|| memory::lock().pools.current_of(device.properties.location.id), id_of)
    });
    let Some(id) = id else {
        return losses::make(call, losses::DRIVERS_MEMORY, made, Key::Allocation, Life::Process);
    };
    made.write(allocations::making_room(call, context, |it| {
        it.pools.allocate(&mut it.store, &mut it.chunks, id, stream, bytes)
    })?)
}

pub fn free(call: &Call, address: CUdeviceptr, stream: CUstream) -> Outcome {
    let stream = call.stream(stream);
    if captures::is_capturing(stream) {
        return call.forward();
    }
    match allocations::take_allocation(address, false)? {
        None => return objects::release(call, Key::Allocation(address)),
        Some(allocation) if allocation.owner.context().is_some() => {
            allocations::free_taken(call, allocation)
        }
        Some(allocation) => {
            let context = context_of(call, stream);
            let ticket = tracker::lock().ledger.mark(stream, context);
            let memory = &mut *memory::lock();
            memory.pools.free(&mut memory.chunks, allocation, Some((stream, context, ticket)));
        }
    }
    Ok(())
}
