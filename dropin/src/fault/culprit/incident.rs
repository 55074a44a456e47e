//! Saving the culprit's launch, with the memory that its arguments lead to.
//!
//! A driver that has a fault reads no memory. So the bundle is written at once without that, for a
//! program that then aborts, and again when a recovery has made the memory readable.

use super::arguments;
use super::detail::Inputs;
use crate::carried::code;
use crate::driver::settings::{SETTINGS, say};
use crate::driver::state::Fault;
use crate::driver::{contexts, library};
use relight::dropin::internal::{Bundle, Region, SavedLaunch};
use relight::dropin::{Blame, Pointee, Pointer};
use relight::{Cause, Incidents};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

const MOST_BUNDLES: usize = 32;

/// Pointers in saved memory are followed until there are this many regions.
const MOST_REGIONS: usize = 1024;

/// Only this much of each saved part is searched for pointers, since tables of those are small.
const SEARCHED_BYTES: usize = 64 << 10;

pub struct Draft {
    bundle: Bundle,
    pointers: Vec<Pointer>,
    pub path: Option<PathBuf>,
}

impl Draft {
    /// Nothing, unless the launch is to be saved and can be. The kernel must still be loaded.
    pub fn new(
        fault: &Fault,
        blame: &Blame,
        kernel: usize,
        symbol: &str,
        inputs: &Inputs,
        age: Duration,
    ) -> Option<Draft> {
        let culprit = blame.culprit.clone().filter(|_| SETTINGS.incidents.is_some())?;
        let image = code::image_of(kernel).filter(|image| image.len() <= SETTINGS.incident_bytes);
        let (Some(image), Some(shape), Some(values)) = (image, inputs.shape, inputs.arguments())
        else {
            say(
                "the launch is not saved: its grid or its arguments are not known, or its image is \
                 not known or is over the limit in RELIGHT_INCIDENT_LIMIT_MIB",
            );
            return None;
        };
        let pointers: Vec<_> =
            culprit.arguments.iter().flat_map(|it| it.pointers.clone()).collect();
        let mut launch = SavedLaunch {
            relight_version: env!("CARGO_PKG_VERSION").into(),
            simulated: library::is_simulated(),
            code: fault.code,
            killed_after: (fault.cause == Cause::Killed).then_some(age),
            assertion: blame.assertion.clone(),
            culprit,
            symbol: symbol.into(),
            shape,
            arguments: values.into_iter().map(Into::into).collect(),
            regions: Vec::new(),
            saved: Vec::new(),
            is_whole: false,
        };
        pointers.iter().for_each(|&pointer| add_region(&mut launch.regions, pointer));
        launch.is_whole = pointers.iter().all(|it| it.pointee == Pointee::Wild);
        Some(Draft { bundle: Bundle { launch, image, input: Vec::new() }, pointers, path: None })
    }

    /// Reads the memory, the smallest regions first. One that is over its share of the limit is saved
    /// in parts, which begin at the pointers into it. The driver must work, and the gate be closed.
    pub fn read_memory(&mut self) {
        let Draft { bundle: Bundle { launch, image, input }, pointers, .. } = self;
        launch.is_whole = pointers.iter().all(|it| it.pointee != Pointee::Unknown);
        let (limit, mut next) = (SETTINGS.incident_bytes - image.len(), 0);
        while next < launch.regions.len() {
            launch.regions[next..].sort_by_key(|it| it.addresses.end - it.addresses.start);
            let share = ((limit - input.len()) / (launch.regions.len() - next)) as u64;
            let region = launch.regions[next].clone();
            for part in parts_of(&region.addresses, pointers, share) {
                let before = input.len();
                if read(&region, &part, input).is_none() {
                    input.truncate(before);
                    continue;
                }
                launch.saved.push(part);
                for pointer in
                    arguments::pointers_in(&input[before..input.len().min(before + SEARCHED_BYTES)])
                {
                    if launch.regions.len() < MOST_REGIONS {
                        add_region(&mut launch.regions, pointer);
                        pointers.push(pointer);
                    }
                }
            }
            launch.is_whole &= launch.saved.last() == Some(&region.addresses);
            next += 1;
        }
        launch.is_whole &= launch.regions.len() < MOST_REGIONS;
    }

    /// A failure costs only the bundle.
    pub fn write(&mut self) {
        let Some(folder) = &SETTINGS.incidents else { return };
        let incidents = Incidents::new(folder).most_bundles(MOST_BUNDLES);
        match self.bundle.write(&incidents, self.path.as_deref()) {
            Ok(path) => self.path = Some(path),
            Err(error) => say(format_args!(
                "the launch {} not saved in {}: {error}; make room there, or name another folder",
                if self.path.is_some() { "is saved, but its memory is" } else { "is" },
                folder.display()
            )),
        }
    }
}

fn region_of(pointer: Pointer) -> Option<Region> {
    match pointer.pointee {
        Pointee::Allocation { start, bytes, pinned } => {
            Some(Region { addresses: start..start + bytes, pinned })
        }
        Pointee::Mapping => {
            Some(Region { addresses: arguments::mapping_around(pointer.address), pinned: false })
        }
        _ => None,
    }
}

fn add_region(regions: &mut Vec<Region>, pointer: Pointer) {
    if !regions.iter().any(|region| region.addresses.contains(&pointer.address)) {
        regions.extend(region_of(pointer));
    }
}

fn parts_of(region: &Range<u64>, pointers: &[Pointer], share: u64) -> Vec<Range<u64>> {
    if region.end - region.start <= share {
        return vec![region.clone()];
    }
    let mut starts: Vec<_> =
        pointers.iter().map(|it| it.address).filter(|it| region.contains(it)).collect();
    starts.sort_unstable();
    starts.dedup();
    let (length, ends) =
        (share / starts.len().max(1) as u64, starts.iter().skip(1).chain([&region.end]));
    let parts = starts.iter().zip(ends).map(|(&start, &end)| start..end.min(start + length));
    parts.filter(|part| !part.is_empty()).collect()
}

/// Appends the bytes of `part`, unless its region has been freed since the fault.
fn read(region: &Region, part: &Range<u64>, input: &mut Vec<u8>) -> Option<()> {
    region_of(arguments::pointer(part.start as usize)).filter(|now| now == region)?;
    let (start, bytes, before) =
        (part.start as usize, (part.end - part.start) as usize, input.len());
    input.try_reserve(bytes).ok()?;
    input.resize(before + bytes, 0);
    let room = &mut input[before..];
    // SAFETY: the part is allocated, there is room for it, and no context can go.
    unsafe {
        if region.pinned {
            room.copy_from_slice(std::slice::from_raw_parts(start as *const u8, bytes));
            return Some(());
        }
        let mut copy =
            |context| contexts::within(context, || cu!(cuMemcpyDtoH_v2(&mut *room, start, bytes)));
        contexts::all().into_iter().find_map(|context| copy(context).ok())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_region_over_its_share_is_saved_from_each_pointer_on() {
        let pointers = [150, 110, 110, 900].map(super::arguments::pointer);
        assert_eq!(super::parts_of(&(100..300), &pointers, 120), [110..150, 150..210]);
        assert_eq!(super::parts_of(&(100..300), &pointers, 200), std::slice::from_ref(&(100..300)));
    }
}
