//! The record of everything that a generation owns.
//!
//! An object is *live* while it has a handle. One that is dropped under work is *deferred* until
//! that work has finished. It is then *unused*, until releasing it would not wait for other work.

use super::brief_lock::BriefLock;
use super::object::{Object, Space, take_stock};
use crate::Inventory;
use crate::domain::Domain;
use crate::timeline::{Deferred, Span};
use relight_sys::CallError;
use slotmap::{DefaultKey, SlotMap};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// What a dropped object counts for. Even a small one has its costs in the driver.
fn weight(object: &Object) -> usize {
    (object.device_bytes() + object.host_bytes()).max(64 << 10)
}

/// Its lock is never held across a driver call. It must be changed only inside the gate, so that
/// teardown finds every object.
#[derive(Default)]
pub(crate) struct Ledger {
    objects: BriefLock<Objects>,
    /// The weight of all that is deferred or unused.
    dropped_weight: AtomicUsize,
    /// The least that it has been since its growth was last dealt with.
    lowest_weight: AtomicUsize,
}

#[derive(Default)]
struct Objects {
    live: SlotMap<DefaultKey, Object>,
    deferred: Deferred<Object>,
    /// Unused objects: those that can be released at any time; memory that another allocation can
    /// take over, by its size; and the rest.
    releasable: VecDeque<Object>,
    reusable: BTreeMap<(Space, usize), Vec<Object>>,
    other_unused: VecDeque<Object>,
    /// The driver refused to release these. Asking again could free them twice.
    refused: Vec<Object>,
}

impl Objects {
    fn add_unused(&mut self, object: Object) {
        match object.as_reusable() {
            Some(key) => self.reusable.entry(key).or_default().push(object),
            None if object.needs_idle_context() => self.other_unused.push_back(object),
            None => self.releasable.push_back(object),
        }
    }

    fn take_reusable(&mut self, key: (Space, usize)) -> Option<Object> {
        let same_size = self.reusable.get_mut(&key)?;
        let object = same_size.pop();
        if same_size.is_empty() {
            self.reusable.remove(&key);
        }
        object
    }

    fn dropped(&self) -> impl Iterator<Item = &Object> {
        let unused = self.releasable.iter().chain(&self.other_unused);
        self.deferred.iter().chain(unused).chain(self.reusable.values().flatten())
    }
}

impl Ledger {
    pub fn inventory(&self) -> Inventory {
        self.objects.with(|it| take_stock(it.live.values().chain(it.dropped()).chain(&it.refused)))
    }

    #[inline(always)]
    pub(super) fn insert(&self, object: Object) -> DefaultKey {
        self.objects.with(|objects| objects.live.insert(object))
    }

    #[inline(always)]
    pub(super) fn remove(&self, key: DefaultKey) -> Option<Object> {
        self.objects.with(|objects| objects.live.remove(key))
    }

    #[inline(always)]
    pub(super) fn dropped_weight(&self) -> usize {
        self.dropped_weight.load(SeqCst)
    }

    #[inline(always)]
    pub(super) fn has_grown_by(&self, weight: usize) -> bool {
        self.dropped_weight().saturating_sub(self.lowest_weight.load(SeqCst)) > weight
    }

    pub(super) fn restart_growth(&self) {
        self.lowest_weight.store(self.dropped_weight(), SeqCst);
    }

    fn discount(&self, object: &Object) {
        let left = self.dropped_weight.fetch_sub(weight(object), SeqCst) - weight(object);
        self.lowest_weight.fetch_min(left, SeqCst);
    }

    /// The sum of `measure` over what has been dropped and not yet released.
    pub fn sum_dropped(&self, measure: impl Fn(&Object) -> usize) -> usize {
        self.objects.with(|objects| objects.dropped().map(measure).sum())
    }

    /// Keeps a dropped object until `spans` have finished.
    pub(super) fn defer(&self, object: Object, spans: Vec<Span>) {
        self.objects.with(|objects| {
            self.dropped_weight.fetch_add(weight(&object), SeqCst);
            objects.deferred.add(object, spans).into_iter().for_each(|it| objects.add_unused(it));
        })
    }

    /// Moves on the deferred objects whose work has finished.
    pub(super) fn collect(&self) {
        self.objects.with(|objects| {
            objects.deferred.take_finished().into_iter().for_each(|it| objects.add_unused(it));
        })
    }

    /// For each stream, the earliest work that a deferred object waits for.
    pub(super) fn awaited(&self) -> Vec<Span> {
        self.objects.with(|objects| objects.deferred.earliest())
    }

    /// Takes an unused object. Unless the context `is_idle`, it is one whose release cannot wait.
    pub(super) fn take_unused(&self, is_idle: bool) -> Option<Object> {
        self.objects.with(|objects| {
            let object = objects.releasable.pop_front().or_else(|| {
                let other = is_idle.then(|| objects.other_unused.pop_front())?;
                other.or_else(|| objects.take_reusable(*objects.reusable.keys().next()?))
            })?;
            self.discount(&object);
            Some(object)
        })
    }

    /// Takes unused memory that has at least `bytes`, and at most twice that.
    pub(super) fn take_reusable(&self, space: Space, bytes: usize) -> Option<Object> {
        self.objects.with(|objects| {
            let fitting = (space, bytes)..=(space, bytes.saturating_mul(2));
            let key = *objects.reusable.range(fitting).next()?.0;
            let object = objects.take_reusable(key)?;
            self.discount(&object);
            Some(object)
        })
    }

    /// Returns all that has not been released, and then what the driver has refused to release.
    pub(super) fn take_all(&self) -> (Vec<Object>, Vec<Object>) {
        let Objects { live, deferred, releasable, reusable, other_unused, refused } =
            self.objects.with(std::mem::take);
        let unused =
            releasable.into_iter().chain(other_unused).chain(reusable.into_values().flatten());
        let live = live.into_iter().map(|(_, object)| object);
        (live.chain(deferred.into_things()).chain(unused).collect(), refused)
    }

    /// # Safety
    /// As [`Object::release`].
    #[inline(always)]
    pub(super) unsafe fn release(&self, domain: &Domain, object: Object) -> Result<(), CallError> {
        // Plain memory is by far the most common, and has nothing to drop.
        if let Object::Memory { address, bytes } = object {
            std::mem::forget(object);
            // SAFETY: passed on to the caller. The address names its context.
            let free = || unsafe { domain.api().cuMemFree_v2(address) };
            let freed = free().or_else(|error| domain.again_if_taken(error, free));
            return freed.inspect_err(|_| self.keep_refused(Object::Memory { address, bytes }));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.release_any(domain, object) }
    }

    /// # Safety
    /// As [`Object::release`].
    #[inline(never)]
    unsafe fn release_any(&self, domain: &Domain, mut object: Object) -> Result<(), CallError> {
        let _binding = domain.bind_if_taken();
        // SAFETY: passed on to the caller.
        unsafe { object.release(domain.api()) }.inspect_err(|_| self.keep_refused(object))
    }

    #[cold]
    fn keep_refused(&self, object: Object) {
        self.objects.with(|objects| objects.refused.push(object));
    }
}
