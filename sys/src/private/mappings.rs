//! The address ranges that a copy has mapped.

use super::descriptors::is_device;
use super::{errno, keeping_errno, page_size, pages, set_errno};
use crate::{DURABLE_ADDRESSES, Retirement, lock};
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Plain,
    /// Holds one of the device's files open.
    Device,
    /// A reservation among the durable addresses, which was granted but never mapped.
    Promised,
}

/// Disjoint ranges, by their start.
#[derive(Default)]
struct Spans(BTreeMap<usize, (usize, Kind)>);

impl Spans {
    /// Takes out whatever lies within `range`, and returns it in ascending order.
    fn remove(&mut self, range: &Range<usize>) -> Vec<(Range<usize>, Kind)> {
        let mut removed = Vec::new();
        while let Some((&start, &(end, kind))) = self.0.range(..range.end).next_back() {
            if end <= range.start || range.is_empty() {
                break;
            }
            self.0.remove(&start);
            self.insert(start..range.start, kind);
            self.insert(range.end..end, kind);
            removed.push((start.max(range.start)..end.min(range.end), kind));
        }
        removed.reverse();
        removed
    }

    fn insert(&mut self, range: Range<usize>, kind: Kind) {
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, kind));
        }
    }

    /// The parts of `range` that no span covers.
    fn gaps(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut gaps = Vec::new();
        let mut next = range.end;
        for (&start, &(end, _)) in self.0.range(..range.end).rev() {
            if end <= range.start {
                break;
            }
            gaps.push(end..next);
            next = start;
        }
        gaps.push(range.start..next);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

#[derive(Default)]
struct Table {
    spans: Spans,
    /// The length of each System V segment, by its start.
    segments: BTreeMap<usize, usize>,
    cut: bool,
    /// Bytes that the copy mapped over memory which was not its own.
    uncertain: usize,
}

/// The lock is held across each system call, so that the table and the kernel agree on the
/// order in which an address was released and reused.
#[derive(Default)]
pub(super) struct Mappings(Mutex<Table>);

fn is_durable(range: &Range<usize>) -> bool {
    DURABLE_ADDRESSES.contains(&(range.start as u64)) && range.end as u64 <= DURABLE_ADDRESSES.end
}

/// Whether nothing at all is mapped in `range`.
fn is_vacant(range: &Range<usize>) -> bool {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: without MAP_FIXED nothing is replaced, and the trial mapping is removed at once.
    keeping_errno(|| unsafe {
        let trial = libc::mmap(range.start as _, range.len(), libc::PROT_NONE, flags, -1, 0);
        if trial != MAP_FAILED {
            libc::munmap(trial, range.len());
        }
        trial as usize == range.start
    })
}

impl Table {
    /// The parts of `range` that hold something which the copy did not map.
    fn foreign(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut gaps = self.spans.gaps(range);
        gaps.retain(|gap| !is_vacant(gap));
        gaps
    }

    fn record(&mut self, range: Range<usize>, kind: Kind, foreign: &[Range<usize>]) {
        if kind == Kind::Device {
            // SAFETY: only advice. A forked child must not keep the device open.
            keeping_errno(|| unsafe {
                libc::madvise(range.start as _, range.len(), libc::MADV_DONTFORK)
            });
        }
        self.spans.remove(&range);
        self.spans.insert(range, kind);
        for part in foreign {
            self.spans.remove(part);
            self.uncertain += part.len();
        }
    }
}

impl Mappings {
    /// # Safety
    /// As `mmap`.
    pub unsafe fn map(
        &self,
        hint: *mut c_void,
        length: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: libc::off_t,
    ) -> *mut c_void {
        let mut table = lock(&self.0);
        let wanted = pages(hint as usize, length);
        let anonymous = flags & MAP_ANONYMOUS != 0;
        // The driver reserves a device address by reserving the same host address. A standby
        // needs the address that the active copy holds, so here nobody really reserves it.
        if anonymous && protection == libc::PROT_NONE && is_durable(&wanted) && is_vacant(&wanted) {
            table.record(wanted, Kind::Promised, &[]);
            return hint;
        }
        let kind = if !anonymous && is_device(fd) { Kind::Device } else { Kind::Plain };
        if kind == Kind::Device && table.cut {
            set_errno(libc::ENODEV);
            return MAP_FAILED;
        }
        let foreign = if flags & MAP_FIXED != 0 { table.foreign(&wanted) } else { Vec::new() };
        // SAFETY: passed on to the caller.
        let start = unsafe { libc::mmap(hint, length, protection, flags, fd, offset) };
        if start != MAP_FAILED {
            table.record(pages(start as usize, length), kind, &foreign);
        }
        keeping_errno(|| drop(table));
        start
    }

    /// # Safety
    /// As `munmap`.
    pub unsafe fn unmap(&self, start: *mut c_void, length: usize) -> c_int {
        let mut table = lock(&self.0);
        let range = pages(start as usize, length);
        if is_durable(&range) && (start as usize).is_multiple_of(page_size()) {
            for (part, _) in table.spans.remove(&range).iter().filter(|s| s.1 != Kind::Promised) {
                // SAFETY: the copy mapped this part, and asks to unmap it.
                unsafe { libc::munmap(part.start as _, part.len()) };
            }
            return 0;
        }
        // SAFETY: passed on to the caller.
        let result = unsafe { libc::munmap(start, length) };
        if result == 0 {
            table.spans.remove(&range);
        }
        keeping_errno(|| drop(table));
        result
    }

    /// # Safety
    /// As `mremap`.
    pub unsafe fn remap(
        &self,
        from: *mut c_void,
        old_length: usize,
        length: usize,
        flags: c_int,
        to: *mut c_void,
    ) -> *mut c_void {
        let mut table = lock(&self.0);
        let fixed = flags & libc::MREMAP_FIXED != 0;
        let foreign = if fixed { table.foreign(&pages(to as usize, length)) } else { Vec::new() };
        // SAFETY: passed on to the caller.
        let start = unsafe { libc::mremap(from, old_length, length, flags, to) };
        let error = errno();
        if start != MAP_FAILED {
            let old = pages(from as usize, old_length.max(1));
            let was = table.spans.remove(&old);
            if old_length == 0 || flags & libc::MREMAP_DONTUNMAP != 0 {
                was.iter().for_each(|(part, kind)| table.spans.insert(part.clone(), *kind));
            }
            let new = pages(start as usize, length);
            match was.first() {
                Some(&(_, kind)) => table.record(new, kind, &foreign),
                None => table.record(new.clone(), Kind::Plain, &[new]),
            }
        }
        drop(table);
        set_errno(error);
        start
    }

    /// Older drivers use System V shared memory, which `munmap` gives back like any other.
    ///
    /// # Safety
    /// As `shmat`.
    pub unsafe fn attach(&self, segment: c_int, hint: *mut c_void, flags: c_int) -> *mut c_void {
        let mut table = lock(&self.0);
        // SAFETY: zeros are a valid record, and the rest is passed on to the caller. Without
        // SHM_REMAP nothing is replaced.
        let (start, length) = unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            match libc::shmctl(segment, libc::IPC_STAT, &mut status) {
                0 => (libc::shmat(segment, hint, flags & !libc::SHM_REMAP), status.shm_segsz),
                _ => (MAP_FAILED, 0),
            }
        };
        if start != MAP_FAILED {
            table.segments.insert(start as usize, length);
            table.record(pages(start as usize, length), Kind::Plain, &[]);
        }
        keeping_errno(|| drop(table));
        start
    }

    /// # Safety
    /// As `shmdt`.
    pub unsafe fn detach(&self, start: *mut c_void) -> c_int {
        let mut table = lock(&self.0);
        // SAFETY: passed on to the caller.
        let result = unsafe { libc::shmdt(start) };
        if let Some(length) = table.segments.remove(&(start as usize)).filter(|_| result == 0) {
            table.spans.remove(&pages(start as usize, length));
        }
        keeping_errno(|| drop(table));
        result
    }

    /// Puts zero pages in place of the device's, so that a thread inside the copy can go on
    /// reading and writing them.
    pub fn blank_device_mappings(&self) -> bool {
        let mut table = lock(&self.0);
        table.cut = true;
        let mut complete = table.uncertain == 0;
        for (&start, (end, kind)) in table.spans.0.iter_mut().filter(|s| s.1.1 == Kind::Device) {
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
            // SAFETY: the range is the copy's own, and stays mapped.
            match unsafe { libc::mmap(start as _, *end - start, protection, flags, -1, 0) } {
                MAP_FAILED => complete = false,
                _ => *kind = Kind::Plain,
            }
        }
        complete
    }

    pub fn is_certain(&self) -> bool {
        lock(&self.0).uncertain == 0
    }

    pub fn release(&self, report: &mut Retirement) {
        let mut table = lock(&self.0);
        for (start, (end, kind)) in std::mem::take(&mut table.spans.0) {
            // SAFETY: the copy mapped the range and never unmapped it.
            if kind != Kind::Promised && unsafe { libc::munmap(start as _, end - start) } == 0 {
                report.mapped_bytes += end - start;
            }
        }
        if table.uncertain > 0 {
            report.leaked.push(format!(
                "{} bytes that the copy mapped over memory not its own, and its heap",
                table.uncertain
            ));
        }
    }
}

#[cfg(feature = "restart")]
impl Mappings {
    /// If all of `range` is the copy's, takes it away and returns true. It stays reserved.
    pub fn withhold(&self, range: &Range<usize>) -> bool {
        let mut table = lock(&self.0);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        // SAFETY: the copy mapped all of the range, and has no more use for it.
        let reserve =
            || unsafe { libc::mmap(range.start as _, range.len(), libc::PROT_NONE, flags, -1, 0) };
        table.spans.gaps(range).is_empty()
            && reserve() != MAP_FAILED
            && !table.spans.remove(range).is_empty()
    }

    /// Makes a range that was withheld the copy's.
    pub fn adopt(&self, range: Range<usize>) {
        lock(&self.0).record(range, Kind::Plain, &[]);
    }

    /// What the copy has reserved or mapped, apart from the device's files.
    pub fn plain(&self) -> Vec<Range<usize>> {
        let table = lock(&self.0);
        let plain = table.spans.0.iter().filter(|(_, span)| span.1 == Kind::Plain);
        plain.map(|(&start, &(end, _))| start..end).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_v_segment_is_given_back_once() {
        let (mappings, mut report) = (Mappings::default(), Retirement::default());
        // SAFETY: the segment is this test's own, and goes with its last attachment.
        unsafe {
            let segment = libc::shmget(libc::IPC_PRIVATE, page_size() + 1, 0o600);
            let [first, _] = [(); 2].map(|()| mappings.attach(segment, std::ptr::null_mut(), 0));
            libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
            assert_eq!(mappings.detach(first), 0);
            mappings.release(&mut report);
            assert_eq!(libc::shmctl(segment, libc::IPC_STAT, &mut std::mem::zeroed()), -1);
        }
        assert_eq!(report.mapped_bytes, 2 * page_size());
    }

    #[test]
    fn removing_the_middle_keeps_both_ends() {
        let mut spans = Spans::default();
        spans.insert(10..20, Kind::Device);
        spans.insert(30..40, Kind::Plain);
        assert_eq!(spans.gaps(&(5..45)), [40..45, 20..30, 5..10]);
        assert_eq!(spans.remove(&(15..35)), [(15..20, Kind::Device), (30..35, Kind::Plain)]);
        assert_eq!(spans.remove(&(11..12)), [(11..12, Kind::Device)]);
        assert_eq!(spans.gaps(&(10..40)), [15..35, 11..12]);
        assert!(spans.gaps(&(36..38)).is_empty());
    }
}
