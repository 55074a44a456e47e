//! Events that other processes use. Each process has an ordinary event for such a one, and all have
//! one page, in which a callback behind each record says how that ended.

use super::peers::Peer;
use crate::carried::kind::{Carried, Keep};
use crate::carried::memory::{self, store::Physical};
use crate::carried::record::Loss;
use crate::carried::replay::Replay;
use crate::driver::Outcome;
use crate::driver::types::{CUcontext, CUevent};
use crate::locks::{Lock, Rank};
use memmap2::{MmapOptions, MmapRaw};
use relight::{Code, Inventory};
use relight_sys::hash::WordMap;
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// A record's place is used again after this many more.
const PLACES: usize = 255;
const CODE_BITS: u32 = 16;

/// Records are numbered from one.
#[repr(C)]
struct Records {
    begun: AtomicU64,
    /// The latest whose callback is queued.
    latest: AtomicU64,
    places: [Place; PLACES],
}

#[repr(C)]
struct Place {
    recorder: AtomicU64,
    /// The number of the record that has ended, above its code.
    ending: AtomicU64,
}

pub struct Page(MmapRaw);

/// One record of an event.
pub struct Record {
    page: Arc<Page>,
    number: u64,
}

impl Page {
    pub fn create() -> io::Result<(Page, OwnedFd)> {
        let file = File::from(memfd_create("relight-event", MemfdFlags::CLOEXEC)?);
        relight_sys::resize(&file, size_of::<Records>())?;
        let descriptor = file.into();
        Ok((Page::open(&descriptor)?, descriptor))
    }

    pub fn open(descriptor: &OwnedFd) -> io::Result<Page> {
        Ok(Page(MmapOptions::new().len(size_of::<Records>()).map_raw(descriptor)?))
    }

    fn records(&self) -> &Records {
        // SAFETY: the mapping is aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// A new record, for which nobody waits until it is published.
    pub fn begin(self: &Arc<Self>, recorder: Peer) -> Record {
        let number = self.records().begun.fetch_add(1, SeqCst) + 1;
        let record = Record { page: self.clone(), number };
        record.place().recorder.store(recorder.0, SeqCst);
        record
    }

    pub fn latest(self: Arc<Self>) -> Option<Record> {
        let number = self.records().latest.load(SeqCst);
        (number > 0).then_some(Record { page: self, number })
    }
}

impl Record {
    fn place(&self) -> &Place {
        &self.page.records().places[self.number as usize % PLACES]
    }

    pub fn duplicate(&self) -> Record {
        Record { page: self.page.clone(), number: self.number }
    }

    pub fn publish(&self) {
        self.page.records().latest.fetch_max(self.number, SeqCst);
    }

    pub fn end(&self, code: Code) {
        self.place().ending.fetch_max(self.number << CODE_BITS | u64::from(code.0 as u16), SeqCst);
    }

    pub fn recorder(&self) -> Peer {
        Peer(self.place().recorder.load(SeqCst))
    }

    /// Success if the work before it has finished, and the fault's code if that was lost.
    pub fn ending(&self) -> Option<Code> {
        let ending = self.place().ending.load(SeqCst);
        (ending >> CODE_BITS >= self.number).then_some(Code((ending as u16).into()))
    }
}

struct Shared {
    page: Arc<Page>,
    context: CUcontext,
    serial: u64,
    descriptor: Physical,
}

static EVENTS: Lock<WordMap<CUevent, Shared>> = Lock::new(Rank::Clocks);
/// Until there has been one, other events take no lock here.
static MADE: AtomicU64 = AtomicU64::new(0);

pub fn add(event: CUevent, context: CUcontext, page: Page, descriptor: Physical) {
    let (page, serial) = (Arc::new(page), MADE.fetch_add(1, Relaxed) + 1);
    EVENTS.lock().insert(event, Shared { page, context, serial, descriptor });
}

#[inline]
pub fn page_of(event: CUevent) -> Option<Arc<Page>> {
    (MADE.load(Relaxed) > 0).then(|| EVENTS.lock().get(&event).map(|it| it.page.clone()))?
}

pub fn serial_of(event: CUevent) -> Option<u64> {
    EVENTS.lock().get(&event).map(|it| it.serial)
}

pub fn descriptor_of(event: CUevent, serial: u64) -> Option<OwnedFd> {
    let events = EVENTS.lock();
    let shared = events.get(&event).filter(|it| it.serial == serial)?;
    memory::lock().store.descriptor_of(&shared.descriptor).ok()
}

pub fn forget(event: CUevent) {
    if let Some(shared) = (MADE.load(Relaxed) > 0).then(|| EVENTS.lock().remove(&event)).flatten() {
        memory::lock().store.destroy(shared.descriptor);
    }
}

/// The record brings back the ordinary events, and a restart does not touch the pages.
pub struct SharedEvents;

impl Carried for SharedEvents {
    fn step(&self) -> Option<&'static str> {
        None
    }

    fn not_carried(&self) -> Vec<Loss> {
        Vec::new()
    }

    fn keep(&self, _: &mut Keep) {}

    fn note_restart(&self) {}

    fn bring_back(&self, _: &Replay) -> Outcome {
        Ok(())
    }

    fn accept_losses(&self) {}

    fn forget_context(&self, context: CUcontext) {
        for (_, shared) in EVENTS.lock().extract_if(|_, shared| shared.context == context) {
            memory::lock().store.destroy(shared.descriptor);
        }
    }

    fn count(&self, _: &mut Inventory) {}
}
