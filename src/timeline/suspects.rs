//! Each stream's latest launches: their names and source lines, which a fault lists as suspects, and
//! the jobs that made them.

use super::stops::Observer;
use crate::domain::Site;
use crate::{Fault, Suspect};
use relight_sys::lock;
use std::collections::HashMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

const REMEMBERED: u64 = 16;

/// A kernel's name, as an index that can be stored without a lock.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Name(u32);

impl Name {
    /// For an operation that is not a kernel.
    pub const NONE: Name = Name(0);
}

#[derive(Default)]
pub(super) struct Names(Mutex<HashMap<Box<str>, u32>>);

impl Names {
    pub fn index_of(&self, text: &str) -> Name {
        let mut names = lock(&self.0);
        let next = names.len() as u32 + 1;
        Name(*names.entry(text.into()).or_insert(next))
    }

    fn text_of(&self, index: u32) -> Option<String> {
        lock(&self.0).iter().find(|(_, at)| **at == index).map(|(text, _)| text.to_string())
    }
}

/// A ring of one stream's latest operations.
#[derive(Default)]
pub(super) struct Recent {
    operations: [(AtomicU32, AtomicPtr<Location<'static>>); REMEMBERED as usize],
    by_jobs: Mutex<[Option<JobLaunch>; REMEMBERED as usize]>,
}

/// A kernel that a supervisor's job has launched.
#[derive(Clone, Copy)]
pub(super) struct JobLaunch {
    pub position: u64,
    pub job: u64,
    pub at: Instant,
}

impl Recent {
    #[inline(always)]
    pub fn note(&self, position: u64, name: Name, site: Site) {
        let slot = &self.operations[(position % REMEMBERED) as usize];
        slot.0.store(name.0, Relaxed);
        slot.1.store(std::ptr::from_ref(site).cast_mut(), Relaxed);
        if Observer::current().is_job() && name != Name::NONE {
            self.note_job(position);
        }
    }

    #[cold]
    fn note_job(&self, position: u64) {
        let launch = JobLaunch { position, job: Observer::current().thread, at: Instant::now() };
        lock(&self.by_jobs)[(position % REMEMBERED) as usize] = Some(launch);
    }

    pub fn job_launches(&self) -> impl Iterator<Item = JobLaunch> + use<> {
        (*lock(&self.by_jobs)).into_iter().flatten()
    }

    /// Adds the kernels at the `unfinished` positions to the suspects of `fault`.
    pub fn accuse(&self, unfinished: Range<u64>, names: &Names, fault: &mut Fault) {
        let first = unfinished.start.max(unfinished.end.saturating_sub(REMEMBERED));
        fault.earlier_suspects += first - unfinished.start;
        for position in first..unfinished.end {
            let (name, site) = &self.operations[(position % REMEMBERED) as usize];
            // SAFETY: the pointer is null, or came from a `&'static Location`.
            let site = unsafe { site.load(Relaxed).as_ref() };
            if let (Some(kernel), Some(site)) = (names.text_of(name.load(Relaxed)), site) {
                fault.suspects.push(Suspect { kernel, location: site.to_string() });
            }
        }
    }
}
