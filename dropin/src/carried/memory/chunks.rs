//! Allocations, cut from chunks of kept memory. Small ones share a chunk, as the driver's share a
//! page, and a chunk goes back as soon as it is empty.

use super::store::{self, Device, Physical, Store};
use crate::driver::types::Pointer;
use crate::driver::{Outcome, contexts, state};
use relight::{Code, Inventory};
use relight_sys::drop_in_types::CU_MEMHOSTALLOC_PORTABLE;
use relight_sys::hash::WordMap;
use relight_sys::ranges::Ranges;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// What the driver aligns its own allocations to.
pub const ALIGNMENT: usize = 512;

const PINNED_CHUNK: usize = 2 << 20;

/// Unused addresses after each chunk. An overrun faults there, and free ranges of two chunks
/// never merge.
const GAP: usize = 2 << 20;

/// Whose memory it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Owner {
    /// Device memory of this context.
    Context(usize),
    /// Pinned memory of this context, allocated with these flags.
    Pinned(usize, u32),
    /// The drop-in's copies of this context's variables and arrays.
    Copies(usize),
    /// Memory of another process, which this context has opened.
    Opened(usize),
    Pool(PoolId),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PoolId {
    /// The default pool of this device.
    Default(i32),
    /// One that the program made, by its number. It can outlive its handle.
    Made(u64),
}

impl Owner {
    pub fn context(self) -> Option<usize> {
        match self {
            Owner::Context(context)
            | Owner::Pinned(context, _)
            | Owner::Copies(context)
            | Owner::Opened(context) => Some(context),
            Owner::Pool(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub start: usize,
    /// What was asked for, and what that was rounded to.
    pub bytes: usize,
    span: usize,
    pub owner: Owner,
    pub serial: u64,
}

impl Allocation {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.span
    }
}

struct Chunk {
    bytes: usize,
    owner: Owner,
    /// Nothing, for pinned memory.
    physical: Option<Physical>,
    access: Vec<CUmemAccessDesc>,
}

#[derive(Default)]
pub struct Chunks {
    chunks: BTreeMap<usize, Chunk>,
    free: WordMap<Owner, Ranges>,
    allocations: BTreeMap<usize, Allocation>,
    allocations_made: u64,
    /// The device of each context that may reach another's memory, by those two contexts.
    peers: BTreeMap<(usize, usize), i32>,
    /// Allocations that were freed during a stream capture, when nobody may wait for the GPU.
    pub deferred: Vec<Allocation>,
}

pub fn round_up(bytes: usize, unit: usize) -> Outcome<usize> {
    let rounded = bytes.checked_next_multiple_of(unit).filter(|&it| it < store::ADDRESSES.len());
    rounded.ok_or(Code::OUT_OF_MEMORY.into())
}

/// # Safety
/// The range must be pages of ours.
unsafe fn pin(range: &Range<usize>) -> Outcome {
    // With unified addressing, the driver's own pinned memory is always both of these.
    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    // SAFETY: passed on to the caller.
    unsafe { cu!(cuMemHostRegister_v2(Pointer(range.start), range.len(), flags)) }
}

/// Maps the memory that `handle` stands for, and releases the handle whatever happens.
///
/// # Safety
/// The range must be reserved and unused.
unsafe fn map(range: &Range<usize>, handle: usize, access: &[CUmemAccessDesc]) -> Outcome {
    // SAFETY: passed on to the caller.
    unsafe {
        let mapped = cu!(cuMemMap(range.start, range.len(), 0, handle, 0));
        mapped
            .and(cu!(cuMemRelease(handle)))
            .and_then(|()| store::set_access(range, access))
            .inspect_err(|_| {
                let _ = mapped.and_then(|()| cu!(cuMemUnmap(range.start, range.len())));
            })
    }
}

impl Chunks {
    /// The allocation that `address` lies in.
    pub fn find(&self, address: usize) -> Option<Allocation> {
        let (_, before) = self.allocations.range(..=address).next_back()?;
        Some(*before).filter(|it| address - it.start < it.bytes)
    }

    pub fn has_chunk_at(&self, address: usize) -> bool {
        let before = self.chunks.range(..=address).next_back();
        before.is_some_and(|(start, chunk)| address - start < chunk.bytes)
    }

    /// The chunk of device memory that `address` lies in.
    pub fn physical_at(&self, address: usize) -> Option<(Range<usize>, &Physical)> {
        let (&start, chunk) = self.chunks.range(..=address).next_back()?;
        Some((start..start + chunk.bytes, chunk.physical.as_ref()?))
    }

    /// Who may reach new memory of `owner`, which is on `device`.
    fn access_to(&self, owner: Owner, device: Device) -> Vec<CUmemAccessDesc> {
        let is_its = |context| [Owner::Context(context), Owner::Opened(context)].contains(&owner);
        let peers = self.peers.iter().filter(|(pair, _)| is_its(pair.1)).map(|(_, &it)| it);
        let mut access = Vec::new();
        for reader in peers.chain([device.properties.location.id]) {
            store::update_access(&mut access, &[store::read_write(reader)]);
        }
        access
    }

    /// The contexts that have allocated these two addresses, unless one may reach the other's memory.
    pub fn owners_apart(&self, one: usize, other: usize) -> Option<[usize; 2]> {
        let owner = |address| match self.find(address)?.owner {
            Owner::Context(context) => Some(context),
            _ => None,
        };
        let (one, other) = (owner(one)?, owner(other)?);
        let are_peers = [(one, other), (other, one)].iter().any(|it| self.peers.contains_key(it));
        (!are_peers).then_some([one, other])
    }

    /// Maps a chunk of another process's, of `bytes` in all, and makes a `part` of it an allocation.
    pub fn open(
        &mut self,
        store: &mut Store,
        context: usize,
        device: Device,
        descriptor: BorrowedFd<'_>,
        bytes: usize,
        part: Range<usize>,
    ) -> Outcome<Allocation> {
        let (owner, adopt) = (Owner::Opened(context), |store: &mut Store| store.adopt(descriptor));
        let access = self.access_to(owner, device);
        let start = self.map_chunk(store, owner, device, bytes, access, adopt)? + part.start;
        self.free.entry(owner).or_default().take_exactly(start..start + part.len());
        self.note_allocation(owner, start, part.len(), part.len());
        self.find(start).ok_or(Code::INVALID_VALUE.into())
    }

    /// Allocates device memory for a context.
    pub fn allocate(
        &mut self,
        store: &mut Store,
        owner: Owner,
        device: Device,
        bytes: usize,
    ) -> Outcome<usize> {
        self.allocate_in(owner, bytes, device.page, |chunks, size| {
            chunks.grow(store, owner, device, size, chunks.access_to(owner, device))
        })
    }

    /// Allocates pinned memory for the current context. After a fault it is ordinary memory, until
    /// the recovery pins it with the rest.
    pub fn allocate_pinned(&mut self, owner: Owner, bytes: usize) -> Outcome<usize> {
        self.allocate_in(owner, bytes, PINNED_CHUNK, |chunks, bytes| {
            // Shared, so that a fork does not part the program's pages from those that the GPU has.
            let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: a new mapping at an address that the kernel picks.
            let start = unsafe {
                let start = libc::mmap(std::ptr::null_mut(), bytes + GAP, protection, flags, -1, 0);
                if start == libc::MAP_FAILED {
                    return Err(Code::OUT_OF_MEMORY.into());
                }
                pin(&(start as usize..start as usize + bytes))
                    .or_else(|failure| if state::is_down() { Ok(()) } else { Err(failure) })
                    .inspect_err(|_| _ = libc::munmap(start, bytes + GAP))?;
                start as usize
            };
            chunks.add(start, Chunk { bytes, owner, physical: None, access: Vec::new() });
            Ok(())
        })
    }

    fn allocate_in(
        &mut self,
        owner: Owner,
        bytes: usize,
        page: usize,
        grow: impl FnOnce(&mut Chunks, usize) -> Outcome,
    ) -> Outcome<usize> {
        let span = round_up(bytes, if bytes > page / 2 { page } else { ALIGNMENT })?;
        let start = match self.take(owner, span) {
            Some(start) => start,
            None => {
                grow(self, round_up(span, page)?)?;
                self.take(owner, span).ok_or(Code::OUT_OF_MEMORY)?
            }
        };
        self.note_allocation(owner, start, bytes, span);
        Ok(start)
    }

    pub fn take(&mut self, owner: Owner, span: usize) -> Option<usize> {
        self.free.get_mut(&owner)?.take(span, ALIGNMENT)
    }

    pub fn note_allocation(&mut self, owner: Owner, start: usize, bytes: usize, span: usize) {
        self.allocations_made += 1;
        let serial = self.allocations_made;
        self.allocations.insert(start, Allocation { start, bytes, span, owner, serial });
    }

    fn add(&mut self, start: usize, chunk: Chunk) {
        self.give_back(chunk.owner, start..start + chunk.bytes);
        self.chunks.insert(start, chunk);
    }

    /// Adds a chunk of device memory.
    pub fn grow(
        &mut self,
        store: &mut Store,
        owner: Owner,
        device: Device,
        bytes: usize,
        access: Vec<CUmemAccessDesc>,
    ) -> Outcome {
        let create = |store: &mut Store| store.create(bytes, device.properties);
        self.map_chunk(store, owner, device, bytes, access, create).map(drop)
    }

    /// Adds a chunk for the memory that `make` gives, and returns its start.
    fn map_chunk(
        &mut self,
        store: &mut Store,
        owner: Owner,
        device: Device,
        bytes: usize,
        access: Vec<CUmemAccessDesc>,
        make: impl FnOnce(&mut Store) -> Outcome<(Physical, usize)>,
    ) -> Outcome<usize> {
        let start = store.take_addresses(bytes + GAP, device.page, 0)?;
        let made = make(store).and_then(|(physical, handle)| {
            // SAFETY: the addresses have just been taken.
            match unsafe { map(&(start..start + bytes), handle, &access) } {
                Ok(()) => Ok(physical),
                Err(failure) => {
                    store.destroy(physical);
                    Err(failure)
                }
            }
        });
        let physical =
            made.inspect_err(|_| store.give_back_addresses(start..start + bytes + GAP, true))?;
        self.add(start, Chunk { bytes, owner, physical: Some(physical), access });
        Ok(start)
    }

    /// Ends the allocation that begins at `start`. Its range is then nobody's until it is given
    /// back, which the caller does once the GPU has finished with it.
    pub fn remove(&mut self, start: usize) -> Option<Allocation> {
        self.allocations.remove(&start)
    }

    /// Lets other allocations have the range, and returns the free range around it.
    pub fn give_back(&mut self, owner: Owner, range: Range<usize>) -> Range<usize> {
        self.free.entry(owner).or_default().add(range)
    }

    /// Gives back a removed allocation of a context, and its chunk if that is now empty.
    pub fn free(&mut self, store: &mut Store, allocation: Allocation) {
        // Its context may have been destroyed while the caller waited for the GPU.
        let chunk = self.chunks.range(..=allocation.start).next_back();
        if chunk.is_some_and(|(start, it)| {
            it.owner == allocation.owner && allocation.start < start + it.bytes
        }) {
            let around = self.give_back(allocation.owner, allocation.range());
            self.release_if_empty(store, allocation.owner, around);
        }
    }

    /// Returns the bytes released.
    fn release_if_empty(&mut self, store: &mut Store, owner: Owner, free: Range<usize>) -> usize {
        let is_whole = self.chunks.get(&free.start).is_some_and(|chunk| chunk.bytes == free.len());
        if !is_whole || !self.free.entry(owner).or_default().take_exactly(free.clone()) {
            return 0;
        }
        self.release(store, free.start, true);
        free.len()
    }

    /// Releases empty chunks of `owner` for as long as that leaves `at_least` of its `bytes`.
    pub fn trim(&mut self, store: &mut Store, owner: Owner, bytes: &mut usize, at_least: usize) {
        let free: Vec<_> = self.free.get(&owner).iter().flat_map(|ranges| ranges.iter()).collect();
        for range in free {
            if bytes.saturating_sub(range.len()) >= at_least {
                *bytes -= self.release_if_empty(store, owner, range);
            }
        }
        if *bytes == 0 {
            self.free.remove(&owner);
        }
    }

    fn release(&mut self, store: &mut Store, start: usize, has_context: bool) {
        let Some(Chunk { bytes, owner, physical, .. }) = self.chunks.remove(&start) else { return };
        // SAFETY: the chunk is ours and no longer in use, and its context is alive if it is said
        // to be. Pages that stay registered belong to a driver that is about to be restarted.
        unsafe {
            match physical {
                Some(physical) => {
                    let is_unmapped = cu!(cuMemUnmap(start, bytes)).is_ok();
                    store.give_back_addresses(start..start + bytes + GAP, is_unmapped);
                    store.destroy(physical);
                }
                None => {
                    if let Some(context) = owner.context().filter(|_| has_context) {
                        let _ =
                            contexts::within(context, || cu!(cuMemHostUnregister(Pointer(start))));
                    }
                    libc::munmap(start as _, bytes + GAP);
                }
            }
        }
    }

    /// Releases the memory of a context that has been destroyed.
    pub fn forget_context(&mut self, store: &mut Store, context: usize) {
        let is_its = |owner: &Owner| owner.context() == Some(context);
        self.allocations.retain(|_, allocation| !is_its(&allocation.owner));
        self.deferred.retain(|allocation| !is_its(&allocation.owner));
        self.free.retain(|owner, _| !is_its(owner));
        self.peers.retain(|pair, _| pair.0 != context && pair.1 != context);
        let its: Vec<_> =
            self.chunks.iter().filter(|it| is_its(&it.1.owner)).map(|it| *it.0).collect();
        its.into_iter().for_each(|start| self.release(store, start, false));
    }

    /// Changes who may reach the memory of `owner`.
    pub fn set_access(&mut self, owner: Owner, changes: &[CUmemAccessDesc]) -> Outcome {
        for (&start, chunk) in self.chunks.iter_mut().filter(|(_, chunk)| chunk.owner == owner) {
            // SAFETY: the chunk is mapped.
            unsafe { store::set_access(&(start..start + chunk.bytes), changes) }?;
            store::update_access(&mut chunk.access, changes);
        }
        Ok(())
    }

    /// Lets the context `reader`, on `device`, reach the memory of the context `owner`.
    pub fn add_peer(&mut self, reader: usize, device: i32, owner: usize) -> Outcome {
        for owner in [Owner::Context(owner), Owner::Opened(owner)] {
            self.set_access(owner, &[store::read_write(device)])?;
        }
        self.peers.insert((reader, owner), device);
        Ok(())
    }

    /// Memory that exists stays within reach, since the device may have other contexts.
    pub fn remove_peer(&mut self, reader: usize, owner: usize) {
        self.peers.remove(&(reader, owner));
    }

    pub fn restore(&mut self, store: &mut Store) -> Outcome {
        let (on_device, pinned): (Vec<_>, Vec<_>) =
            self.chunks.iter().partition(|(_, chunk)| chunk.physical.is_some());
        let handles = store.import_each(on_device.iter().filter_map(|it| it.1.physical.as_ref()));
        for (&(&start, chunk), handle) in on_device.iter().zip(handles) {
            // SAFETY: the addresses are reserved again.
            unsafe { map(&(start..start + chunk.bytes), handle?, &chunk.access) }?;
        }
        for (&start, chunk) in pinned {
            let (range, context) = (start..start + chunk.bytes, chunk.owner.context().unwrap_or(0));
            // SAFETY: the pages are ours, and the context is back.
            unsafe { contexts::within(context, || pin(&range)) }?;
        }
        Ok(())
    }

    pub fn count_in(&self, inventory: &mut Inventory) {
        let is_programs = |owner| !matches!(owner, Owner::Copies(_));
        for chunk in self.chunks.values().filter(|chunk| is_programs(chunk.owner)) {
            match chunk.physical {
                Some(_) => inventory.device_bytes += chunk.bytes as u64,
                None => inventory.host_bytes += chunk.bytes as u64,
            }
        }
        let count = self.allocations.values().filter(|it| is_programs(it.owner)).count();
        inventory.objects.extend((count > 0).then(|| ("allocation".into(), count)));
    }
}
