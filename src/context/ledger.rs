//! The record of everything that a generation owns, and the handles into it.

use super::generation::Generation;
use super::object::{Object, take_stock};
use crate::{Error, Inventory, Result, fork};
use relight_sys::{Api, CallError, lock};
use slotmap::{DefaultKey, Key, SlotMap};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// Dropped objects may pile up behind running kernels until they weigh this much. Then an
/// allocation waits for them.
const MOST_DEFERRED: usize = 256 << 20;

fn weight(object: &Object) -> usize {
    (object.device_bytes() + object.host_bytes()).max(64 << 10)
}

#[derive(Default)]
pub(crate) struct Ledger {
    books: Mutex<Books>,
    deferred_weight: AtomicUsize,
    /// How many objects have ever been deferred.
    drops: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Books {
    pub live: SlotMap<DefaultKey, Object>,
    /// Dropped while a kernel may have been using them.
    pub deferred: VecDeque<Object>,
    /// The driver refused to release these. Asking again could free them twice.
    pub refused: Vec<Object>,
}

impl Ledger {
    pub fn inventory(&self) -> Inventory {
        let books = lock(&self.books);
        take_stock(books.live.values().chain(&books.deferred).chain(&books.refused))
    }

    /// Must be called inside the gate, so that teardown finds the object.
    #[inline(always)]
    pub fn insert(&self, object: Object) -> DefaultKey {
        lock(&self.books).live.insert(object)
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred_weight.load(SeqCst) != 0
    }

    pub(super) fn take_all(&self) -> Books {
        std::mem::take(&mut lock(&self.books))
    }

    fn defer(&self, object: Object) {
        let mut books = lock(&self.books);
        self.deferred_weight.fetch_add(weight(&object), SeqCst);
        self.drops.fetch_add(1, SeqCst);
        books.deferred.push_back(object);
    }

    /// The oldest deferred object, if it is among the first `dropped` ever deferred.
    fn next_deferred(&self, dropped: usize) -> Option<Object> {
        let mut books = lock(&self.books);
        let gone = self.drops.load(SeqCst) - books.deferred.len();
        let object = if gone < dropped { books.deferred.pop_front()? } else { return None };
        self.deferred_weight.fetch_sub(weight(&object), SeqCst);
        Some(object)
    }

    /// # Safety
    /// As [`Object::release`].
    #[inline(always)]
    unsafe fn release(&self, api: &Api, mut object: Object) -> Result<(), CallError> {
        // SAFETY: passed on to the caller.
        unsafe { object.release(api) }.inspect_err(|_| lock(&self.books).refused.push(object))
    }
}

/// A key and a generation. Dropping it releases the object, or leaves that to teardown.
pub(crate) struct Handle {
    pub generation: Arc<Generation>,
    key: DefaultKey,
    _whole: Option<Arc<Handle>>,
}

impl Handle {
    /// A handle to something that belongs to someone else.
    pub fn borrowed(generation: Arc<Generation>) -> Handle {
        Handle { generation, key: DefaultKey::null(), _whole: None }
    }

    /// A handle to a part of another object, which it keeps alive.
    pub fn part_of(whole: &Arc<Handle>) -> Handle {
        let generation = whole.generation.clone();
        Handle { generation, key: DefaultKey::null(), _whole: Some(whole.clone()) }
    }

    /// Strikes the object from the ledger without releasing it. Must be called inside the gate.
    #[inline(always)]
    pub fn disown(&self) -> Option<Object> {
        lock(&self.generation.ledger.books).live.remove(self.key)
    }

    /// Refuses a handle that `generation` does not own.
    #[inline]
    pub fn belongs_to(&self, generation: &Arc<Generation>, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.generation, generation) { Ok(()) } else { self.mismatch(what) }
    }

    #[cold]
    fn mismatch(&self, what: &str) -> Result<()> {
        if self.generation.turnstile.state().is_closed() {
            return self.generation.check();
        }
        Error::invalid(format!("the {what} belongs to another context; make one in this context"))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.key.is_null() || fork::is_child() {
            return;
        }
        let generation = &self.generation;
        let released = generation.call(|api| match self.disown() {
            Some(object) if object.may_be_in_use() && generation.queues.is_busy() => {
                generation.ledger.defer(object);
                Ok(())
            }
            // SAFETY: it was in the ledger, and no work is outstanding that could use it.
            Some(object) => unsafe { generation.ledger.release(api, object) },
            None => Ok(()),
        });
        if let Err(error @ (Error::Driver { .. } | Error::Missing { .. })) = released {
            tracing::warn!(%error, "an object is left for teardown");
        }
    }
}

impl Generation {
    /// Makes an object and enters it in the ledger, within one pass through the gate.
    #[inline]
    #[track_caller]
    pub fn create<T>(
        self: &Arc<Self>,
        make: impl FnOnce(&Api) -> Result<(Object, T), CallError>,
    ) -> Result<(Handle, T)> {
        let (key, value) = self.call(|api| {
            let (object, value) = make(api)?;
            tracing::trace!(kind = super::object::KINDS[object.rank()], "created");
            Ok((self.ledger.insert(object), value))
        })?;
        Ok((Handle { generation: self.clone(), key, _whole: None }, value))
    }

    /// Releases dropped objects, if nothing is running.
    #[inline]
    #[track_caller]
    pub fn reclaim_if_idle(&self) -> Result<()> {
        if !self.ledger.has_deferred() {
            return Ok(());
        }
        let dropped = self.ledger.drops.load(SeqCst);
        if self.queues.is_busy() { Ok(()) } else { self.release_deferred(dropped) }
    }

    /// Waits for the work that dropped objects may be part of, and releases them.
    #[track_caller]
    pub fn reclaim(&self) -> Result<()> {
        if !self.ledger.has_deferred() {
            return Ok(());
        }
        let dropped = self.ledger.drops.load(SeqCst);
        self.drain()?;
        self.release_deferred(dropped)
    }

    /// Before an allocation: keeps what has been dropped but not released within bounds.
    #[inline]
    #[track_caller]
    pub fn make_room(&self) -> Result<()> {
        if self.ledger.deferred_weight.load(SeqCst) > MOST_DEFERRED {
            self.reclaim()
        } else {
            Ok(())
        }
    }

    /// Releases what remains of the first `dropped` objects. All work that was queued when they
    /// were dropped must have ended.
    #[track_caller]
    fn release_deferred(&self, dropped: usize) -> Result<()> {
        let released = self.call_blocking(|api| {
            let mut first_failure = Ok(());
            while let Some(object) = self.ledger.next_deferred(dropped) {
                // SAFETY: it was in the ledger, and the work that could use it has ended.
                first_failure = first_failure.and(unsafe { self.ledger.release(api, object) });
            }
            first_failure
        });
        // A refusal is for teardown to report. It is no failure of the caller's own call.
        released.or_else(|_| self.check())
    }
}
