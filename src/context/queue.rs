//! What relight knows of the work in each stream.
//!
//! An operation takes its number after the driver has accepted it. So when a stream is found
//! idle, everything up to the number read beforehand has finished.

use super::gate::is_ready;
use super::generation::{Generation, Raw};
use super::ledger::Handle;
use super::object::Object;
use super::pages::Pinned;
use crate::{Deadline, Fault, Result, Suspect};
use once_cell::sync::OnceCell;
use relight_sys::types::*;
use relight_sys::{Api, CallError, lock};
use std::collections::{HashMap, VecDeque};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};

/// The driver blocks a launch when about a thousand are queued, and then blocks queries of that
/// stream too. So a marker is recorded at this interval, and with two outstanding, relight waits
/// for the older one itself, where it can keep a deadline. The device never runs dry.
const PACE: u64 = 256;

/// With fewer operations outstanding than this, the driver's queue cannot be full.
const SURELY_ROOM: u64 = 32;

const REMEMBERED: u64 = 16;

/// A kernel's name, as an index that can be stored without a lock.
#[derive(Clone, Copy)]
pub(crate) struct Name(u32);

impl Name {
    /// For an operation that is not a kernel.
    pub const NONE: Name = Name(0);
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Owned,
    /// The host's, which may be capturing.
    Borrowed,
    /// It records a graph, and runs nothing.
    Capturing,
}

#[derive(Default)]
struct Recent {
    name: AtomicU32,
    site: AtomicPtr<Location<'static>>,
}

/// An event, owned by the ledger.
pub(crate) struct Marker {
    pub handle: Handle,
    pub raw: Raw<CUevent_st>,
}

pub(crate) struct Queue {
    pub handle: Handle,
    pub raw: Raw<CUstream_st>,
    pub kind: Kind,
    issued: AtomicU64,
    completed: AtomicU64,
    /// Whether it is in the generation's list of busy queues.
    listed: AtomicBool,
    paced: AtomicU64,
    /// A bit for each thread that has queued work here. Threads can share a bit.
    users: AtomicU64,
    markers: Mutex<VecDeque<(Marker, u64)>>,
    recent: [Recent; REMEMBERED as usize],
    pub flag: OnceCell<Pinned>,
    /// Odd while the stop flag is raised.
    pub stops: AtomicU64,
}

thread_local! {
    /// Zero until the thread first queues work.
    static THREAD_BIT: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

impl Queue {
    pub fn new(handle: Handle, raw: CUstream, kind: Kind) -> Arc<Queue> {
        Arc::new(Queue {
            handle,
            raw: Raw(raw),
            kind,
            issued: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            listed: AtomicBool::new(false),
            paced: AtomicU64::new(0),
            users: AtomicU64::new(0),
            markers: Mutex::default(),
            recent: Default::default(),
            flag: OnceCell::new(),
            stops: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn generation(&self) -> &Arc<Generation> {
        &self.handle.generation
    }

    /// The number of the latest operation.
    #[inline]
    pub fn position(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    #[inline]
    pub fn has_reached(&self, position: u64) -> bool {
        self.completed.load(SeqCst) >= position
    }

    pub fn is_idle(&self) -> bool {
        self.has_reached(self.position())
    }

    #[inline]
    pub fn confirm(&self, position: u64) {
        self.completed.fetch_max(position, SeqCst);
    }

    /// Queues an operation. It is counted even if it fails, since part of it may be running.
    #[inline(always)]
    #[track_caller]
    pub fn submit(
        self: &Arc<Self>,
        name: Name,
        work: impl FnOnce(&Api, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        let position = self.issued.load(Relaxed);
        if self.kind == Kind::Owned && position >= self.paced.load(Relaxed) + PACE {
            self.pace()?;
        }
        let site = Location::caller();
        let counted = |api: &Api| {
            let result = work(api, self.raw.0);
            self.count(if result.is_ok() { name } else { Name::NONE }, site);
            result
        };
        let may_block = position >= self.completed.load(Relaxed) + SURELY_ROOM;
        self.generation().call_blocking_if(may_block, counted)
    }

    /// Must be called inside the gate, so that teardown finds the queue in the list.
    #[inline]
    pub fn count(self: &Arc<Self>, name: Name, site: &'static Location<'static>) {
        if self.kind == Kind::Capturing {
            return;
        }
        let recent = &self.recent[(self.issued.fetch_add(1, SeqCst) % REMEMBERED) as usize];
        recent.name.store(name.0, Relaxed);
        recent.site.store(std::ptr::from_ref(site).cast_mut(), Relaxed);
        if !(self.listed.load(SeqCst) && self.users.load(Relaxed) & THREAD_BIT.get() != 0) {
            self.take_into_use();
        }
    }

    #[cold]
    fn take_into_use(self: &Arc<Self>) {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        if THREAD_BIT.get() == 0 {
            THREAD_BIT.set(1u64.rotate_left(THREADS.fetch_add(1, Relaxed)));
        }
        self.users.fetch_or(THREAD_BIT.get(), Relaxed);
        if !self.listed.load(SeqCst) {
            self.generation().queues.list(self);
        }
    }

    #[inline]
    pub fn was_used_by_this_thread(&self) -> bool {
        self.users.load(Relaxed) & THREAD_BIT.get() != 0
    }

    #[cold]
    #[track_caller]
    fn pace(self: &Arc<Self>) -> Result<()> {
        crate::fork::check()?;
        let limit = self.paced.load(SeqCst).saturating_sub(PACE);
        let mut markers = match Deadline::current().lock(&self.markers) {
            Ok(markers) => markers,
            Err(error) => {
                return Err(self.generation().escalate(error, std::slice::from_ref(self)));
            }
        };
        let position = self.position();
        if position < self.paced.load(SeqCst) + PACE {
            return Ok(());
        }
        if let Some((marker, at)) = markers.front().filter(|(_, at)| *at <= limit) {
            self.wait_for_marker(marker, *at)?;
        }
        let spare = markers.front().is_some_and(|(_, at)| self.has_reached(*at));
        let marker = match spare.then(|| markers.pop_front()).flatten() {
            Some((marker, _)) => marker,
            None => self.generation().marker(CU_EVENT_DISABLE_TIMING)?,
        };
        self.record(&marker)?;
        markers.push_back((marker, position));
        self.paced.store(position, SeqCst);
        Ok(())
    }

    #[track_caller]
    pub fn record(&self, marker: &Marker) -> Result<()> {
        // SAFETY: both are alive in this generation.
        self.generation()
            .call_blocking(|api| unsafe { api.cuEventRecord(marker.raw.0, self.raw.0) })
    }

    /// Asks the driver whether the stream is idle.
    ///
    /// # Safety
    /// The stream must be alive, as it is inside the gate.
    #[inline]
    pub unsafe fn query(&self, api: &Api) -> Result<bool, CallError> {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.kind == Kind::Borrowed {
                // A query would spoil the host's capture, so that counts as work in progress.
                let mut capturing = 0;
                api.cuStreamIsCapturing(self.raw.0, &mut capturing)?;
                if capturing != 0 {
                    return Ok(false);
                }
            }
            is_ready(api.cuStreamQuery(self.raw.0))
        }
    }
}

impl Generation {
    #[track_caller]
    pub fn marker(self: &Arc<Self>, flags: u32) -> Result<Marker> {
        let (handle, raw) = self.create(|api| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a live value.
            unsafe { api.cuEventCreate(&mut raw, flags) }?;
            Ok((Object::Event(Raw(raw)), Raw(raw)))
        })?;
        Ok(Marker { handle, raw })
    }
}

/// The queues of a generation that may have work outstanding. Being listed keeps a dropped
/// stream alive until its work has been seen to end.
#[derive(Default)]
pub(crate) struct Queues {
    busy: Mutex<Vec<Arc<Queue>>>,
    any_listed: AtomicBool,
    names: Mutex<HashMap<Box<str>, u32>>,
}

impl Queues {
    #[cold]
    fn list(&self, queue: &Arc<Queue>) {
        let mut busy = lock(&self.busy);
        // Set first: whoever sees `listed` goes on to trust that the list is not empty.
        self.any_listed.store(true, SeqCst);
        if !queue.listed.swap(true, SeqCst) {
            busy.push(queue.clone());
        }
    }

    /// Takes idle queues off the list, and shows `look` the rest.
    fn prune<T>(&self, look: impl FnOnce(&[Arc<Queue>]) -> T) -> T {
        let mut busy = lock(&self.busy);
        let is_done = |queue: &mut Arc<Queue>| {
            // An operation that came between the two looks may have seen the queue as listed.
            let done = queue.is_idle() && {
                queue.listed.store(false, SeqCst);
                queue.is_idle()
            };
            queue.listed.store(!done, SeqCst);
            done
        };
        // Dropping a queue can call the driver, so that waits until the lock is released.
        let _done: Vec<_> = busy.extract_if(.., is_done).collect();
        self.any_listed.store(!busy.is_empty(), SeqCst);
        let found = look(&busy);
        drop(busy);
        found
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.any_listed.load(SeqCst) && self.prune(|busy| !busy.is_empty())
    }

    pub fn busy(&self) -> Vec<Arc<Queue>> {
        self.prune(<[_]>::to_vec)
    }

    pub(super) fn take_all(&self) -> Vec<Arc<Queue>> {
        std::mem::take(&mut lock(&self.busy))
    }

    pub fn name(&self, text: &str) -> Name {
        let mut names = lock(&self.names);
        let next = names.len() as u32 + 1;
        Name(*names.entry(text.into()).or_insert(next))
    }

    pub(super) fn name_suspects(&self, fault: &mut Fault) {
        let (busy, names) = (lock(&self.busy), lock(&self.names));
        for queue in busy.iter() {
            let (completed, issued) = (queue.completed.load(SeqCst), queue.position());
            let first = completed.max(issued.saturating_sub(REMEMBERED));
            fault.earlier_suspects += first - completed;
            for recent in (first..issued).map(|at| &queue.recent[(at % REMEMBERED) as usize]) {
                let index = recent.name.load(Relaxed);
                let kernel = names.iter().find(|(_, at)| **at == index).map(|(text, _)| text);
                // SAFETY: the pointer is null, or came from a `&'static Location`.
                let site = unsafe { recent.site.load(Relaxed).as_ref() };
                if let (Some(kernel), Some(site)) = (kernel, site) {
                    let location = site.to_string();
                    fault.suspects.push(Suspect { kernel: kernel.to_string(), location });
                }
            }
        }
    }
}
