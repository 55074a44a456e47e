//! Handles into a ledger: making an object, and what dropping it does.

use super::generation::Generation;
use super::object::{KINDS, Object, Space};
use crate::domain::{CallKind, Raw, Site};
use crate::timeline::{Marker, StreamOwner, Uses};
use crate::{Error, Result, fork};
use relight_sys::{Api, CallError};
use slotmap::{DefaultKey, Key};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;

#[cold]
fn trace_creation(rank: usize) {
    tracing::trace!(kind = KINDS[rank], "created");
}

#[cold]
fn warn_of_failed_drop(error: Error) {
    if matches!(error, Error::Driver { .. } | Error::Missing { .. }) {
        tracing::warn!(%error, "an object is left for teardown");
    }
}

/// A key and a generation. Dropping it releases the object, or leaves that for later.
pub(crate) struct Handle {
    pub generation: Arc<Generation>,
    /// Unless it is told otherwise, any work may be using the object.
    pub uses: Uses,
    key: DefaultKey,
    _whole: Option<Arc<Handle>>,
}

impl Handle {
    #[inline(always)]
    fn new(generation: Arc<Generation>, key: DefaultKey, whole: Option<Arc<Handle>>) -> Handle {
        Handle { generation, uses: Uses::exposed(), key, _whole: whole }
    }

    /// Makes an object and enters it in the ledger, within one pass through the gate.
    #[inline(always)]
    #[track_caller]
    pub fn create<T>(
        generation: Arc<Generation>,
        make: impl FnOnce(&Api) -> Result<(Object, T), CallError>,
    ) -> Result<(Handle, T)> {
        Handle::create_as(CallKind::Blocking, Location::caller(), generation, make)
    }

    #[inline(always)]
    pub fn create_as<T>(
        kind: CallKind,
        site: Site,
        generation: Arc<Generation>,
        make: impl FnOnce(&Api) -> Result<(Object, T), CallError>,
    ) -> Result<(Handle, T)> {
        let (key, value) = generation.domain.call_as(
            kind,
            site,
            #[inline(always)]
            |api| {
                let (object, value) = make(api)?;
                if tracing::level_filters::LevelFilter::current() == tracing::Level::TRACE {
                    trace_creation(object.rank());
                }
                Ok((generation.ledger.insert(object), value))
            },
        )?;
        Ok((Handle::new(generation, key, None), value))
    }

    /// Takes over memory that was dropped and cannot be freed yet, because the driver would wait
    /// for other streams. `describe` gives what the caller needs to know of it.
    #[inline(always)]
    #[track_caller]
    pub fn reuse<T>(
        generation: &Arc<Generation>,
        space: Space,
        bytes: usize,
        describe: impl FnOnce(&Object) -> Option<T>,
    ) -> Result<Option<(Handle, T)>> {
        let ledger = &generation.ledger;
        if ledger.dropped_weight() == 0 {
            return Ok(None);
        }
        let found = generation.domain.call(|_| {
            ledger.collect();
            Ok(ledger.take_reusable(space, bytes).map(|it| (describe(&it), ledger.insert(it))))
        })?;
        let with_handle =
            |(value, key)| Some(Handle::new(generation.clone(), key, None)).zip(value);
        Ok(found.and_then(with_handle))
    }

    /// A handle to something that belongs to someone else.
    pub fn borrowed(generation: Arc<Generation>) -> Handle {
        Handle::new(generation, DefaultKey::null(), None)
    }

    /// A handle to a part of another object, which it keeps alive.
    pub fn part_of(whole: &Arc<Handle>) -> Handle {
        Handle::new(whole.generation.clone(), DefaultKey::null(), Some(whole.clone()))
    }

    /// Takes the object out of the ledger without releasing it. Must be called inside the gate.
    #[inline(always)]
    pub fn disown(&self) -> Option<Object> {
        self.generation.ledger.remove(self.key)
    }

    /// Refuses a handle that `generation` does not own.
    #[inline]
    pub fn belongs_to(&self, generation: &Arc<Generation>, what: &str) -> Result<()> {
        generation.require(&self.generation, what)
    }

    /// Releases an object that was dropped while there is work, or keeps it until that is safe.
    #[cold]
    fn drop_under_work(&self, object: Object) -> Result<(), CallError> {
        let Generation { domain, timeline, ledger, .. } = &*self.generation;
        let spans = timeline.unfinished_uses(&self.uses);
        if spans.is_empty() && !object.needs_idle_context() {
            // SAFETY: it was in the ledger, and the work that could use it has finished.
            return unsafe { ledger.release(domain, object) };
        }
        ledger.defer(object, spans);
        Ok(())
    }
}

impl Generation {
    /// Refuses a `what` whose `owner` is another generation.
    #[inline]
    pub fn require(self: &Arc<Self>, owner: &Arc<Generation>, what: &str) -> Result<()> {
        if Arc::ptr_eq(self, owner) { Ok(()) } else { Err(self.refuse(owner, what)) }
    }

    /// A lost generation's things are stale to its successor, even before it has been torn down.
    #[cold]
    fn refuse(&self, owner: &Generation, what: &str) -> Error {
        match (owner.domain.check(), self.domain.check()) {
            (Ok(()), Ok(())) => Error::Invalid(format!(
                "the {what} belongs to another context; make one in this context"
            )),
            (Err(Error::Lost(fault)), _) => Error::Stale { fault: Some(fault) },
            (Err(error), _) | (_, Err(error)) => error,
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.key.is_null() || fork::is_child() {
            return;
        }
        let Generation { domain, timeline, ledger, .. } = &*self.generation;
        let released = domain.call_as(
            CallKind::Release,
            Location::caller(),
            #[inline(always)]
            |_| match self.disown() {
                Some(object) if object.may_be_in_use() && timeline.is_busy() => {
                    self.drop_under_work(object)
                }
                // SAFETY: it was in the ledger, and no work is outstanding that could use it.
                Some(object) => unsafe { ledger.release(domain, object) },
                None => Ok(()),
            },
        );
        released.unwrap_or_else(warn_of_failed_drop);
    }
}

impl StreamOwner for Handle {
    fn new_marker(&self, flags: u32, site: Site) -> Result<Marker> {
        let (handle, raw) =
            Handle::create_as(CallKind::Quick, site, self.generation.clone(), |api| {
                let mut raw = null_mut();
                // SAFETY: the pointer is to a live value.
                unsafe { api.cuEventCreate(&mut raw, flags) }?;
                Ok((Object::Event(Raw(raw)), Raw(raw)))
            })?;
        Ok(Marker { raw, _owner: Box::new(handle) })
    }
}
