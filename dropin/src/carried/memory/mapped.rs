//! Virtual memory that the program manages itself. Its reservations come from our addresses, and
//! its handles of physical memory are numbers of ours, since an import changes the driver's.

use super::multicast::Team;
use super::store::{self, ADDRESSES, Physical, Store};
use crate::driver::Outcome;
use relight::Code;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// No address, and so no handle of the driver's, is this large.
const FIRST_HANDLE: usize = 0x7E11 << 48;

pub struct Made {
    pub physical: Physical,
    /// The driver's handle, or zero until a restarted driver has imported it.
    pub handle: usize,
    /// Nothing, for memory that the program has imported, which counts for no bytes either.
    pub properties: Option<CUmemAllocationProp>,
    bytes: usize,
    /// The program's references and its mappings.
    references: usize,
    /// Only a multicast object has one.
    team: Option<Team>,
}

struct Mapping {
    bytes: usize,
    offset: usize,
    /// Our handle. Nothing, for memory that has no descriptor.
    memory: Option<usize>,
    access: Vec<CUmemAccessDesc>,
}

#[derive(Default)]
pub struct Mapped {
    /// The length of each, by its start.
    reservations: BTreeMap<usize, usize>,
    made: BTreeMap<usize, Made>,
    handles_made: usize,
    mappings: BTreeMap<usize, Mapping>,
    /// Mappings of foreign memory that a restart has taken, until that loss is accepted.
    pub lost: usize,
    pub has_lost_any: bool,
    /// Whether the driver has refused to unmap something, as one with a fault does.
    has_stuck_mappings: bool,
}

impl Mapped {
    pub fn reserve(
        &mut self,
        store: &mut Store,
        bytes: usize,
        alignment: usize,
        hint: usize,
    ) -> Outcome<usize> {
        /// Every device's page divides this.
        const PAGE: usize = 2 << 20;
        let is_elsewhere = hint != 0 && !ADDRESSES.contains(&hint);
        // Addresses that the driver grants when asked for them, it will grant again.
        let start =
            if is_elsewhere && store::reserve_at(&(hint..hint.saturating_add(bytes))).is_ok() {
                hint
            } else {
                store.take_addresses(bytes, alignment.max(PAGE), hint)?
            };
        self.reservations.insert(start, bytes);
        Ok(start)
    }

    pub fn is_reserved(&self, address: usize) -> bool {
        self.reservations
            .range(..=address)
            .next_back()
            .is_some_and(|(start, bytes)| address - start < *bytes)
    }

    pub fn unreserve(&mut self, store: &mut Store, range: Range<usize>) -> Outcome {
        if self.reservations.get(&range.start) != Some(&range.len())
            || self.mappings.range(range.clone()).count() > 0
        {
            return Err(Code::INVALID_VALUE.into());
        }
        self.reservations.remove(&range.start);
        if ADDRESSES.contains(&range.start) {
            store.give_back_addresses(range, !self.has_stuck_mappings);
        } else {
            // SAFETY: the driver reserved just this range.
            let _ = unsafe { cu!(cuMemAddressFree(range.start, range.len())) };
        }
        Ok(())
    }

    pub fn create(
        &mut self,
        store: &mut Store,
        bytes: usize,
        properties: CUmemAllocationProp,
    ) -> Outcome<usize> {
        let (physical, handle) = store.create(bytes, properties)?;
        Ok(self.add(physical, handle, Some(properties), bytes))
    }

    /// Takes in memory that this or another process has exported.
    pub fn import(&mut self, store: &mut Store, descriptor: BorrowedFd<'_>) -> Outcome<usize> {
        let (physical, handle) = store.adopt(descriptor)?;
        Ok(self.add(physical, handle, None, 0))
    }

    /// Takes in a multicast object that the driver has just made.
    pub fn take_over(&mut self, store: &mut Store, handle: usize) -> Outcome<usize> {
        Ok(self.add(store.export(handle)?, handle, None, 0))
    }

    /// For a handle that the driver has accepted as a multicast object's.
    pub fn team_of(&mut self, handle: usize) -> Option<&mut Team> {
        Some(self.made.get_mut(&handle)?.team.get_or_insert_default())
    }

    fn add(
        &mut self,
        physical: Physical,
        handle: usize,
        properties: Option<CUmemAllocationProp>,
        bytes: usize,
    ) -> usize {
        let made = Made { physical, handle, properties, bytes, references: 1, team: None };
        self.handles_made += 1;
        self.made.insert(FIRST_HANDLE + self.handles_made, made);
        FIRST_HANDLE + self.handles_made
    }

    /// Nothing for a handle of the driver's, and an error for one of ours that is gone.
    pub fn get(&self, handle: usize) -> Outcome<Option<&Made>> {
        match self.made.get(&handle) {
            None if handle >= FIRST_HANDLE => Err(Code::INVALID_VALUE.into()),
            found => Ok(found),
        }
    }

    pub fn release(&mut self, store: &mut Store, handle: usize) {
        self.made.entry(handle).and_modify(|made| made.references -= 1);
        if self.made.get(&handle).is_some_and(|made| made.references == 0)
            && let Some(made) = self.made.remove(&handle)
        {
            // SAFETY: the handle is the present driver's.
            let _ = (made.handle != 0).then(|| unsafe { cu!(cuMemRelease(made.handle)) });
            store.destroy(made.physical);
            made.team.unwrap_or_default().unbind(store, |_| true);
        }
    }

    /// Another reference to the memory of ours that is mapped at `address`.
    pub fn retain_at(&mut self, address: usize) -> Option<usize> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        let handle = mapping.memory.filter(|_| address - start < mapping.bytes)?;
        self.made.get_mut(&handle)?.references += 1;
        Some(handle)
    }

    /// Notes a mapping that the driver has made.
    pub fn note_mapping(&mut self, range: Range<usize>, offset: usize, handle: usize) {
        let memory = self.made.get_mut(&handle).map(|made| made.references += 1).map(|()| handle);
        self.mappings.insert(
            range.start,
            Mapping { bytes: range.len(), offset, memory, access: Vec::new() },
        );
    }

    pub fn has_mapping_at(&self, address: usize) -> bool {
        let before = self.mappings.range(..=address).next_back();
        before.is_some_and(|(start, mapping)| address - start < mapping.bytes)
    }

    pub fn has_mapping_in(&self, range: Range<usize>) -> bool {
        self.mappings.range(range).next().is_some()
    }

    pub fn note_unmapping(&mut self, store: &mut Store, range: Range<usize>, is_stuck: bool) {
        self.has_stuck_mappings |= is_stuck;
        while let Some((&start, _)) = self.mappings.range(range.clone()).next() {
            let memory = self.mappings.remove(&start).and_then(|mapping| mapping.memory);
            memory.inspect(|&handle| self.release(store, handle));
        }
    }

    pub fn note_access(&mut self, range: Range<usize>, changes: &[CUmemAccessDesc]) {
        self.mappings
            .range_mut(range)
            .for_each(|(_, it)| store::update_access(&mut it.access, changes));
    }

    /// How many mappings cannot be carried.
    pub fn foreign(&self) -> usize {
        self.lost + self.mappings.values().filter(|mapping| mapping.memory.is_none()).count()
    }

    pub fn bytes(&self) -> usize {
        self.made.values().map(|made| made.bytes).sum()
    }

    pub fn note_restart(&mut self) {
        (self.lost, self.has_stuck_mappings) = (self.foreign(), false);
        self.has_lost_any |= self.lost > 0;
        self.mappings.retain(|_, mapping| mapping.memory.is_some());
        self.made.values_mut().for_each(|made| made.handle = 0);
    }

    pub fn restore(&mut self, store: &mut Store) -> Outcome {
        for (&start, bytes) in self.reservations.iter().filter(|it| !ADDRESSES.contains(it.0)) {
            store::reserve_at(&(start..start + bytes))?;
        }
        let handles = store.import_each(self.made.values().map(|made| &made.physical));
        let handles = handles.collect::<Outcome<Vec<_>>>()?;
        self.made.values_mut().zip(handles).for_each(|(made, handle)| made.handle = handle);
        self.map_again(|made| made.team.is_none())?;
        for made in self.made.values() {
            // SAFETY: the object has been imported, and the other memory mapped.
            made.team.iter().try_for_each(|team| unsafe { team.restore(store, made.handle) })?;
        }
        self.map_again(|made| made.team.is_some())
    }

    fn map_again(&self, is_due: fn(&Made) -> bool) -> Outcome {
        for (&start, Mapping { bytes, offset, memory, access }) in &self.mappings {
            let made = memory.and_then(|handle| self.made.get(&handle));
            let Some(made) = made.filter(|made| is_due(made)) else { continue };
            // SAFETY: the addresses are reserved again, and the handle has just been imported.
            unsafe {
                cu!(cuMemMap(start, *bytes, *offset, made.handle, 0))?;
                store::set_access(&(start..start + bytes), access)?;
            }
        }
        Ok(())
    }
}
